#include "daemon/server/listener.h"

#include <fcntl.h>
#include <grp.h>
#include <netdb.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <filesystem>
#include <memory>

#include "protocol/address.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"
#include "util/units.h"

namespace statecache::daemon {
namespace {

constexpr int kSocketType = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;

Error cant_listen(const std::string& address, int number) {
  return util::os_error(ErrorCode::Unavailable, "can't listen on " + util::printable(address), number);
}

// bind() or connect().
int attach(int (*call)(int, const sockaddr*, socklen_t), int fd, const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  return call(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

Result<gid_t> find_group(const std::string& name) {
  if (const auto number = util::parse_count(name, 0, UINT32_MAX - 1)) {
    return static_cast<gid_t>(*number);
  }
  group entry{};
  group* found = nullptr;
  std::vector<char> buffer(1 << 20);
  ::getgrnam_r(name.c_str(), &entry, buffer.data(), buffer.size(), &found);
  if (found == nullptr) {
    return util::invalid("socket_group is {}, and there is no such group", util::quote(name));
  }
  return entry.gr_gid;
}

Status make_parent(const std::string& path) {
  const std::filesystem::path parent = std::filesystem::path(path).parent_path();
  if (parent == protocol::default_runtime_dir()) {
    return make_private_dir(parent);
  }
  std::filesystem::path directory;
  for (const std::filesystem::path& name : parent) {
    directory /= name;
    std::error_code error;
    // Others must be able to pass through each, if the socket's mode lets them in.
    if (std::filesystem::create_directory(directory, error)) {
      ::chmod(directory.c_str(), 0755);
    }
    if (error) {
      return cant_listen(path, error.value());
    }
  }
  return {};
}

}  // namespace

Status make_private_dir(const std::string& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);  // the umask keeps it private
  if (error) {
    return util::os_error(ErrorCode::Unavailable, "can't create " + util::printable(path), error.value());
  }
  return protocol::check_private_dir(path);
}

Status Listener::check_path_is_free(const std::string& path) {
  SC_TRY(protocol::check_socket_path(path));
  struct stat status {};
  if (::lstat(path.c_str(), &status) != 0) {
    return {};
  }
  if (!S_ISSOCK(status.st_mode)) {
    return util::invalid("{} exists and isn't a socket, so it is left alone; choose another path",
                         util::quote(path));
  }
  const util::UniqueFd probe(::socket(AF_UNIX, kSocketType, 0));
  if (attach(::connect, probe.get(), path) == 0 || errno == EAGAIN) {
    return util::fail(ErrorCode::Busy, "the socket {} is in use by another daemon", util::quote(path));
  }
  return errno == ECONNREFUSED || errno == ENOENT ? Status() : cant_listen(path, errno);
}

Result<Listener> Listener::on_path(const std::string& path, uint32_t mode, const std::string& group) {
  SC_TRY(check_path_is_free(path));
  SC_TRY(make_parent(path));
  SC_ASSIGN(const gid_t gid, group.empty() ? static_cast<gid_t>(-1) : find_group(group));
  ::unlink(path.c_str());
  Listener listener;
  listener.fd_.reset(::socket(AF_UNIX, kSocketType, 0));
  listener.address_ = path;
  listener.is_unix_ = true;
  struct stat status {};
  if (!listener.fd_ || attach(::bind, listener.fd(), path) != 0 || ::lstat(path.c_str(), &status) != 0) {
    return cant_listen(path, errno);
  }
  listener.own_inode_ = status.st_ino;
  if (!group.empty() && ::lchown(path.c_str(), static_cast<uid_t>(-1), gid) != 0) {
    return util::os_error(ErrorCode::Unavailable, "can't give the socket to group " + util::quote(group),
                          errno);
  }
  if (::chmod(path.c_str(), mode) != 0 || ::listen(listener.fd(), SOMAXCONN) != 0) {
    return cant_listen(path, errno);
  }
  return listener;
}

Result<Listener> Listener::on_tcp(const std::string& address) {
  SC_ASSIGN(const protocol::TcpAddress parsed, protocol::parse_tcp_address(address));
  const addrinfo hints{.ai_flags = AI_PASSIVE | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error =
          ::getaddrinfo(parsed.host.c_str(), std::to_string(parsed.port).c_str(), &hints, &found)) {
    return util::fail(ErrorCode::Unavailable, "can't listen on {}: {}", util::printable(address),
                      ::gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  int first_error = 0;
  for (const addrinfo* each = found; each != nullptr && first_error != EADDRINUSE; each = each->ai_next) {
    util::UniqueFd fd(::socket(each->ai_family, kSocketType, 0));
    const int on = 1;
    if (fd && ::setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        ::bind(fd.get(), each->ai_addr, each->ai_addrlen) == 0 && ::listen(fd.get(), SOMAXCONN) == 0) {
      return inherit(std::move(fd));
    }
    first_error = first_error == 0 ? errno : first_error;
  }
  return cant_listen(address, first_error);
}

Result<Listener> Listener::inherit(util::UniqueFd fd) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  int listening = 0;
  socklen_t option_size = sizeof listening;
  if (::getsockname(fd.get(), address, &size) != 0 ||
      ::getsockopt(fd.get(), SOL_SOCKET, SO_ACCEPTCONN, &listening, &option_size) != 0 || listening == 0 ||
      ::fcntl(fd.get(), F_SETFL, O_NONBLOCK) != 0) {
    return util::invalid("descriptor {} isn't a listening socket", fd.get());
  }
  Listener listener;
  listener.fd_ = std::move(fd);
  listener.is_unix_ = storage.ss_family == AF_UNIX;
  if (listener.is_unix_) {
    listener.address_ = reinterpret_cast<sockaddr_un*>(address)->sun_path;
    return listener;
  }
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  ::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                NI_NUMERICHOST | NI_NUMERICSERV);
  const std::string name = host.data();
  listener.address_ = (storage.ss_family == AF_INET6 ? "[" + name + "]" : name) + ":" + port.data();
  return listener;
}

Listener::~Listener() {
  struct stat status {};
  if (fd_ && own_inode_ != 0 && ::lstat(address_.c_str(), &status) == 0 && status.st_ino == own_inode_) {
    ::unlink(address_.c_str());
  }
}

}  // namespace statecache::daemon
