// Moves the admin socket's lines. It shares no thread with the data path.
#include <sys/socket.h>

#include "daemon/admin/commands.h"
#include "daemon/server/reactor.h"
#include "daemon/server/servers.h"
#include "protocol/admin_line.h"
#include "util/fail.h"

namespace statecache::daemon {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxAdminConnections = 64;
constexpr auto kIdleTimeout = 10min;
constexpr auto kAnswerTimeout = 60s;

class AdminServer final : public Server {
 public:
  AdminServer(Service& service, std::span<const Listener> listeners) : service_(service) {
    reactor_.serve_all(listeners, [this](Socket& socket) { return serve(socket); });
  }

  bool is_responsive() const override { return reactor_.is_responsive(); }

 private:
  awaitable<void> serve(Socket& socket) {
    // An operator must always get in, so the connection that has been silent longest makes room.
    if (connections_ >= kMaxAdminConnections && !idle_.empty()) {
      ::shutdown(idle_.front()->fd(), SHUT_RDWR);
      idle_.pop_front();
    } else if (connections_ >= kMaxAdminConnections) {
      const std::string refusal = admin::error_answer(util::fail(
          ErrorCode::Busy, "{} admin commands are running, which is the limit", kMaxAdminConnections));
      co_await send(socket, refusal);
      co_return;
    }
    ++connections_;
    const std::shared_ptr<void> leave(nullptr, [this](void*) { --connections_; });
    co_await serve_lines(socket);
  }

  awaitable<void> serve_lines(Socket& socket) {
    std::string line;
    bool is_overlong = false;  // it has been answered, and its rest is skipped
    std::array<std::byte, 4096> chunk{};
    const util::MutableBytes space = chunk;
    for (bool open = true; open;) {
      socket.expire_after(kIdleTimeout);
      idle_.push_back(&socket);
      const size_t count = co_await socket.read_some(space);
      idle_.remove(&socket);
      // A last line needs no line end.
      std::string_view text = count > 0 ? util::as_text(space.first(count)) : "\n";
      while (open && !text.empty()) {
        const size_t end = std::min(text.find('\n'), text.size());
        const bool is_whole = end < text.size();
        line += is_overlong ? "" : text.substr(0, end);
        text.remove_prefix(is_whole ? end + 1 : end);
        if (!is_overlong && (is_whole || line.size() > protocol::kMaxAdminLineBytes)) {
          open = co_await answer(socket, line);
          line.clear();
          is_overlong = true;
        }
        is_overlong &= !is_whole;
      }
      open &= count > 0;
    }
  }

  awaitable<bool> answer(Socket& socket, const std::string& line) {
    if (line.size() <= protocol::kMaxAdminLineBytes && line.find_first_not_of(" \t\r") == std::string::npos) {
      co_return true;
    }
    socket.never_expire();
    const Result<admin::Request> request = admin::parse_request(line);
    std::string text;
    const std::function<void()> run = [&] {
      text = request ? admin::answer(service_, *request) : admin::error_answer(request.error());
    };
    asio::thread_pool& pool = request && request->command->may_take_long ? slow_ : quick_;
    co_await run_on(pool, run);
    const bool sent = co_await send(socket, text);
    co_return sent;
  }

  static awaitable<bool> send(Socket& socket, const std::string& text) {
    socket.expire_after(kAnswerTimeout);
    const util::Bytes bytes = util::as_bytes(text);
    const bool sent = co_await socket.write(bytes);
    co_return sent;
  }

  Service& service_;
  asio::thread_pool quick_{2};
  asio::thread_pool slow_{4};
  size_t connections_ = 0;
  std::list<Socket*> idle_;  // the longest first
  Reactor reactor_;
};

}  // namespace

std::unique_ptr<Server> serve_admin(Service& service, std::span<const Listener> listeners) {
  return std::make_unique<AdminServer>(service, listeners);
}

}  // namespace statecache::daemon
