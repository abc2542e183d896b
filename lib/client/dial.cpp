// Opens Unix and TCP connections within a deadline.
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <future>
#include <memory>

#include "client/socket.h"
#include "protocol/address.h"
#include "util/try.h"

namespace statecache::client {
namespace {

constexpr int kSocketType = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr int kUnixSendBufferBytes = 2 << 20;  // lets a put gather one frame while the daemon takes another
constexpr std::chrono::milliseconds kBacklogRetry{2};
constexpr int kMaxResolvers = 32;

using Addresses = std::shared_ptr<addrinfo>;

Error unreachable(const Endpoint& endpoint, int number) {
  return util::os_error(ErrorCode::Unavailable, fmt::format("can't reach {}", endpoint.name()), number);
}

Error too_slow(const Endpoint& endpoint, const Deadline& deadline) {
  return deadline.error(fmt::format("connecting to {}", endpoint.name()));
}

// Each is a tuning hint, so a refusal is harmless.
void set_option(const ProcessFd& fd, int level, int name, int value) {
  ::setsockopt(fd.get(), level, name, &value, sizeof value);
}

Result<ProcessFd> dial_unix(const Endpoint& endpoint, const Deadline& deadline) {
  const std::string& path = endpoint.address;
  SC_TRY(protocol::check_socket_path(path));
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, path.size());
  ProcessFd fd(::socket(AF_UNIX, kSocketType, 0));
  if (fd.get() < 0) {
    return unreachable(endpoint, errno);
  }
  while (::connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    if (errno != EAGAIN && errno != EINTR) {
      return unreachable(endpoint, errno);
    }
    if (deadline.passed()) {
      return too_slow(endpoint, deadline);
    }
    // poll can't wait for room in a backlog.
    std::this_thread::sleep_for(std::min(kBacklogRetry, deadline.left()));
  }
  set_option(fd, SOL_SOCKET, SO_SNDBUF, kUnixSendBufferBytes);
  return fd;
}

Result<Addresses> get_addresses(const protocol::TcpAddress& address, int flags) {
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  const int code = ::getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &list);
  if (code != 0) {
    return util::fail(ErrorCode::Unavailable, "can't resolve the host {}: {}", util::quote(address.host),
                      ::gai_strerror(code));
  }
  return Addresses(list, ::freeaddrinfo);
}

// Counts this process's resolver threads. False if there would be too many.
bool count_resolvers(int change) {
  static constinit uint64_t generation = 0;
  static constinit int running = 0;
  const auto lock = lock_process();
  if (std::exchange(generation, process_generation()) != process_generation()) {
    running = 0;
  }
  if (running + change > kMaxResolvers) {
    return false;
  }
  running += change;
  return true;
}

// getaddrinfo has no time limit, so a name is resolved on a thread that the caller can walk away from.
Result<Addresses> resolve(const protocol::TcpAddress& address, const Deadline& deadline) {
  if (auto numeric = get_addresses(address, AI_NUMERICHOST)) {
    return numeric;
  }
  const auto promise = std::make_shared<std::promise<Result<Addresses>>>();
  auto future = promise->get_future();
  if (!count_resolvers(1)) {
    return util::fail(ErrorCode::Busy, "can't resolve the host {}: {} earlier attempts are still waiting",
                      util::quote(address.host), kMaxResolvers);
  }
  std::jthread thread = start_thread([promise, address] {
    auto result = without_exceptions([&] { return get_addresses(address, 0); });
    count_resolvers(-1);
    promise->set_value(std::move(result));
  });
  if (!thread.joinable()) {
    count_resolvers(-1);
    return util::fail(ErrorCode::Busy, "can't start a thread to resolve {}", util::quote(address.host));
  }
  thread.detach();
  if (future.wait_for(deadline.left()) != std::future_status::ready) {
    return deadline.error(fmt::format("resolving the host {}", util::quote(address.host)));
  }
  return future.get();
}

// Gives 0 or an errno value.
int connect_tcp(const ProcessFd& fd, const addrinfo& address, const Deadline& deadline) {
  if (fd.get() < 0) {
    return errno;
  }
  if (::connect(fd.get(), address.ai_addr, address.ai_addrlen) == 0) {
    return 0;
  }
  if (errno != EINPROGRESS && errno != EINTR) {
    return errno;
  }
  if (!wait_for(fd.get(), POLLOUT, deadline)) {
    return ETIMEDOUT;
  }
  int number = 0;
  socklen_t size = sizeof number;
  return ::getsockopt(fd.get(), SOL_SOCKET, SO_ERROR, &number, &size) == 0 ? number : errno;
}

Result<ProcessFd> dial_tcp(const Endpoint& endpoint, const Deadline& deadline) {
  SC_ASSIGN(const protocol::TcpAddress parsed, protocol::parse_tcp_address(endpoint.address));
  SC_ASSIGN(const Addresses addresses, resolve(parsed, deadline));
  int number = 0;
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    // An address that never answers leaves time for those after it.
    const Deadline share = address->ai_next != nullptr ? Deadline(deadline.left() / 2) : deadline;
    ProcessFd fd(::socket(address->ai_family, kSocketType, 0));
    number = connect_tcp(fd, *address, share);
    if (number == 0) {
      set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
      set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
      return fd;
    }
  }
  return deadline.passed() ? too_slow(endpoint, deadline) : unreachable(endpoint, number);
}

}  // namespace

Result<ProcessFd> dial(const Endpoint& endpoint, const Deadline& deadline) {
  if (endpoint.in_default_dir) {
    const std::string dir = endpoint.address.substr(0, endpoint.address.rfind('/'));
    if (const Status status = protocol::check_private_dir(dir); !status) {
      return util::fail(ErrorCode::Unavailable, "can't reach the daemon at {}: {}",
                        util::quote(endpoint.address), status.error().message);
    }
  }
  return endpoint.is_unix ? dial_unix(endpoint, deadline) : dial_tcp(endpoint, deadline);
}

}  // namespace statecache::client
