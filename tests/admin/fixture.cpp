#include "admin/fixture.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <sstream>

namespace statecache::test {
namespace {

void require(bool condition, const std::string& failure) {
  if (!condition) {
    throw std::runtime_error(failure);
  }
}

// Reads until `received` holds `end`, and takes all up to there out of it.
std::string take_until(int fd, std::string& received, std::string_view end) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (received.find(end) == std::string::npos) {
    require(std::chrono::steady_clock::now() < deadline,
            "'" + std::string(end) + "' never came: " + received);
    pollfd ready = {.fd = fd, .events = POLLIN};
    if (::poll(&ready, 1, 100) > 0) {
      std::array<char, 4096> chunk{};
      const ssize_t count = ::read(fd, chunk.data(), chunk.size());
      require(count > 0, "the other side closed after: " + received);
      received.append(chunk.data(), static_cast<size_t>(count));
    }
  }
  std::string taken = received.substr(0, received.find(end) + end.size());
  received.erase(0, taken.size());
  return taken;
}

}  // namespace

AdminConnection::AdminConnection(const std::string& path)
    : fd_(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  require(::connect(fd_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0,
          "can't connect to " + path);
}

void AdminConnection::send(std::string_view bytes) {
  require(::send(fd_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes), "can't send");
}

void AdminConnection::finish() {
  ::shutdown(fd_.get(), SHUT_WR);
}

Json AdminConnection::receive() {
  return Json::parse(take_until(fd_.get(), received_, "\n"));
}

OnTerminal::OnTerminal(const Words& command_line, ProcessOptions options)
    : master_(::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC)) {
  std::array<char, 64> path{};
  require(::unlockpt(master_.get()) == 0 && ::ptsname_r(master_.get(), path.data(), path.size()) == 0,
          "can't open a pseudo-terminal");
  slave_ = util::UniqueFd(::open(path.data(), O_RDWR | O_NOCTTY | O_CLOEXEC));
  resize(80, 24);
  options.environment.emplace_back("TERM=xterm");
  process_.emplace(Words{"/bin/sh", "-c", R"(exec "$@" <"$0" >"$0" 2>"$0")", path.data()} + command_line,
                   options);
}

std::string OnTerminal::read_until(std::string_view text) {
  return take_until(master_.get(), received_, text);
}

void OnTerminal::type(std::string_view keys) {
  require(::write(master_.get(), keys.data(), keys.size()) == std::ssize(keys), "can't type");
}

void OnTerminal::resize(uint16_t columns, uint16_t rows) {
  const winsize size = {.ws_row = rows, .ws_col = columns};
  require(::ioctl(master_.get(), TIOCSWINSZ, &size) == 0, "can't resize");
  if (process_) {
    process_->signal(SIGWINCH);  // it isn't the process's controlling terminal
  }
}

bool OnTerminal::echoes() const {
  termios modes{};
  require(::tcgetattr(slave_.get(), &modes) == 0, "can't read the terminal's modes");
  return (modes.c_lflag & ECHO) != 0;
}

::testing::AssertionResult holds(const std::string& text, std::string_view part) {
  return ::testing::AssertionResult(text.find(part) != std::string::npos) << "the text is:\n" << text;
}

::testing::AssertionResult fits(const std::string& text, size_t columns) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (line.size() > columns || line.find('\x1b') != std::string::npos) {
      return ::testing::AssertionFailure() << "too wide, or not plain text: " << line;
    }
  }
  return ::testing::AssertionSuccess();
}

Manifest small_manifest(const std::string& weights, const std::string& more) {
  return must(Manifest::parse(R"({"version": 1, "block_tokens": 64, "identity": {"weights": ")" + weights +
                              R"("},
      "tensors": [{"name": "key", "role": "key", "dtype": "f32", "shape": ["batch", "prefix_tokens", 32]})" +
                              more + "]}"));
}

AdminFixture::AdminFixture() {
  process_.environment = {"STATECACHE_ADDRESS=" + daemon_.socket(),
                          "STATECACHE_ADMIN_SOCKET=" + daemon_.admin_socket()};
}

Json AdminFixture::raw(const std::string& line) const {
  AdminConnection connection(daemon_.admin_socket());
  connection.send(line + "\n");
  return connection.receive();
}

Client AdminFixture::client_named(const std::string& name, const std::string& namespace_name) const {
  ClientOptions options = Daemon::client_options(daemon_.socket());
  options.name = name;
  options.namespace_name = namespace_name;
  return Client(options);
}

Words AdminFixture::naming(const Prompt& prompt) const {
  return {"--manifest", write("manifest.json", manifest_.to_json()), "--tokens",
          write("tokens.json", Json(prompt.tokens).dump())};
}

void AdminFixture::damage_a_block() const {
  daemon_.admin("set scrub_interval never");  // or it might find the damage first
  const std::string path = daemon_.block_files().at(0);
  std::string content = read_file(path);
  content.at(content.size() / 2) ^= 1;
  write_file(path, content);
}

}  // namespace statecache::test
