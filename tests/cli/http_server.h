// A small HTTP server on a free loopback port, which stands in for an engine. Failures to start it throw.
#pragma once

#include <functional>
#include <string>
#include <thread>

namespace statecache::test {

struct HttpRequest {
  std::string path;
  std::string headers;  // as they were sent, each with its line ending
  std::string body;
};

struct HttpResponse {
  int status = 200;
  std::string body;
};

// It owns one thread, on which it calls the handler for one request at a time. The destructor joins it.
class HttpServer {
 public:
  using Handler = std::function<HttpResponse(const HttpRequest&)>;

  explicit HttpServer(Handler handler);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  const std::string& url() const { return url_; }

 private:
  void serve() const;

  const Handler handler_;
  const int listener_;
  std::string url_;
  std::thread thread_;
};

}  // namespace statecache::test
