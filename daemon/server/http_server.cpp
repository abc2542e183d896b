// /metrics, /healthz and /readyz. It shares no thread with the data path.
#include <sys/socket.h>

#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>

#include "daemon/metrics/metrics.h"
#include "daemon/server/reactor.h"
#include "daemon/server/servers.h"

namespace statecache::daemon {
namespace {

namespace http = boost::beast::http;
using namespace std::chrono_literals;

constexpr size_t kMaxHttpConnections = 64;
constexpr uint32_t kMaxHeaderBytes = 8192;
constexpr auto kRequestTimeout = 10s;

struct Page {
  http::status status = http::status::ok;
  std::string body;
  std::string_view type = "text/plain; charset=utf-8";
};

std::string response_of(const Page& page, bool with_body) {
  const auto reason = http::obsolete_reason(page.status);
  return fmt::format(
      "HTTP/1.1 {} {}\r\nContent-Type: {}\r\nContent-Length: {}\r\n{}Connection: close\r\n\r\n{}",
      static_cast<int>(page.status), std::string_view(reason.data(), reason.size()), page.type,
      page.body.size(), page.status == http::status::method_not_allowed ? "Allow: GET, HEAD\r\n" : "",
      with_body ? page.body : "");
}

Page health_page(std::string_view path, const Service* service) {
  if (path == "/healthz") {
    return {.body = "ok\n"};
  }
  if (path != "/readyz" && path != "/metrics") {
    return {http::status::not_found, "try /metrics, /healthz or /readyz\n"};
  }
  if (service == nullptr || service->draining) {
    return {http::status::service_unavailable, service == nullptr ? "opening the store\n" : "draining\n"};
  }
  return {.body = "ready\n"};
}

class HttpServer final : public Server {
 public:
  HttpServer(const std::atomic<Service*>& service, std::span<const Listener> listeners) : service_(service) {
    reactor_.serve_all(listeners, [this](Socket& socket) { return serve(socket); });
  }

  bool is_responsive() const override { return reactor_.is_responsive(); }

 private:
  awaitable<void> serve(Socket& socket) {
    if (open_.size() >= kMaxHttpConnections) {
      ::shutdown(open_.front()->fd(), SHUT_RDWR);
      open_.pop_front();
    }
    open_.push_back(&socket);
    const std::shared_ptr<void> leave(nullptr, [this, &socket](void*) { open_.remove(&socket); });
    socket.expire_after(kRequestTimeout);

    http::request_parser<http::empty_body> parser;
    parser.header_limit(kMaxHeaderBytes);
    std::vector<std::byte> received(kMaxHeaderBytes);
    boost::system::error_code error = http::error::need_more;
    for (size_t size = 0, parsed = 0; error == http::error::need_more && size < received.size();) {
      const util::MutableBytes space = std::span(received).subspan(size);
      const size_t count = co_await socket.read_some(space);
      if (count == 0) {
        co_return;
      }
      size += count;
      error = {};
      parsed += parser.put(asio::const_buffer(received.data() + parsed, size - parsed), error);
    }

    const http::verb method = parser.get().method();
    const std::string_view target(parser.get().target().data(), parser.get().target().size());
    const std::string_view path = target.substr(0, target.find('?'));
    Service* service = service_;
    Page page = health_page(path, service);
    if (error) {
      page = {http::status::bad_request, "expected an HTTP request of at most 8 KiB\n"};
    } else if (method != http::verb::get && method != http::verb::head) {
      page = {http::status::method_not_allowed, "expected GET or HEAD\n"};
    } else if (path == "/metrics" && service != nullptr) {
      const std::function<void()> collect = [&] {
        page = {.body = metrics_text(*service), .type = "text/plain; version=0.0.4; charset=utf-8"};
      };
      co_await run_on(pool_, collect);
    }
    const std::string response = response_of(page, method != http::verb::head);
    const util::Bytes bytes = util::as_bytes(response);
    co_await socket.write(bytes);
  }

  const std::atomic<Service*>& service_;
  asio::thread_pool pool_{1};
  std::list<Socket*> open_;  // the oldest first
  Reactor reactor_;
};

}  // namespace

std::unique_ptr<Server> serve_http(const std::atomic<Service*>& service,
                                   std::span<const Listener> listeners) {
  return std::make_unique<HttpServer>(service, listeners);
}

}  // namespace statecache::daemon
