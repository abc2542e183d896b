// HTTP/1.1 with a thread for each connection, and a limit on every wait. All of Beast is behind this.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "statecache/error.h"

namespace statecache::proxy {

using Headers = std::vector<std::pair<std::string, std::string>>;

struct Request {
  std::string method = "GET";
  std::string target;
  Headers headers;  // without those that concern one hop
  std::string body;
};

// Without its query, and with its escapes decoded, as the server routes it.
std::string path_of(const Request& request);

struct Response {
  unsigned status = 200;
  std::string body;
};

// A server's address: a Unix socket's path, or host:port.
using Address = std::string;

// What came of passing a request on.
struct Relayed {
  unsigned status = 0;    // 0 if the client was sent nothing
  bool is_whole = false;  // the server finished its response
  std::optional<Error> server_fault;
};

// Sees the body of a response with status 200, piece by piece, and gives what to send in its place.
struct BodyFilter {
  std::function<std::string(std::string_view piece, bool is_last)> pass;  // empty for none
  bool changes_length = false;
};

// A client's connection. For one thread.
class Caller {
 public:
  struct State;
  explicit Caller(State& state) : state_(state) {}

  int fd() const;
  bool has_left() const;
  void reply(const Response& response, std::string_view content_type = "application/json; charset=utf-8");
  void reply_error(unsigned status, std::string_view message);

  // Passes the server's response on as it arrives, with further headers. If the client leaves, the server's
  // connection is closed, which cancels its work.
  Relayed relay(const Address& server, const Request& request, const Headers& added,
                const BodyFilter& filter);

 private:
  State& state_;
};

// One exchange on a connection of its own. It fails early if `watched_fd` is a socket whose peer leaves.
Result<Response> fetch(const Address& server, const Request& request, std::chrono::seconds timeout,
                       int watched_fd = -1);

class Listener {
 public:
  using Handler = std::function<void(Caller&, Request&)>;

  static Result<Listener> open(const std::string& address);
  const std::string& address() const { return address_; }

  // Calls the handler from many threads, for as long as the process lives.
  [[noreturn]] void serve(const Handler& handler) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
  std::string address_;
};

}  // namespace statecache::proxy
