#include "statecache/admin.h"

#include <vector>

#include "client/route.h"
#include "client/socket.h"
#include "protocol/address.h"
#include "util/try.h"

namespace statecache {
namespace {

constexpr size_t kMaxAnswerBytes = 64 << 20;
constexpr size_t kChunkBytes = 64 << 10;

client::Endpoint admin_endpoint(const AdminOptions& options) {
  std::string path = client::option_or_variable(options.socket, "STATECACHE_ADMIN_SOCKET");
  if (path.empty()) {
    path = protocol::default_admin_socket();
  }
  return {.address = path, .in_default_dir = path == protocol::default_admin_socket()};
}

Result<std::string> receive_answer(client::Socket& socket, const client::Deadline& deadline) {
  std::string answer;
  std::vector<std::byte> chunk(kChunkBytes);
  while (answer.size() <= kMaxAnswerBytes) {
    SC_ASSIGN(const size_t received, socket.receive_some(chunk, deadline));
    const std::string_view text = util::as_text(std::span(chunk).first(received));
    const size_t end = text.find('\n');
    answer.append(text.substr(0, end));
    if (!answer.starts_with('{')) {
      return util::fail(ErrorCode::Protocol,
                        "the answer isn't a JSON object; is this a statecache admin socket?");
    }
    if (end != std::string_view::npos) {
      return answer;
    }
  }
  return util::fail(ErrorCode::Protocol, "the answer is longer than {}", util::format_bytes(kMaxAnswerBytes));
}

}  // namespace

Result<std::string> admin_command(std::string_view line, const AdminOptions& options) {
  return client::without_exceptions([&]() -> Result<std::string> {
    if (line.find_first_not_of(" \t") == std::string_view::npos ||
        line.find_first_of("\r\n") != std::string_view::npos) {
      return util::invalid("the admin command is {}, expected one line that isn't blank", util::quote(line));
    }
    const client::Deadline deadline(options.timeout);
    const client::Endpoint endpoint = admin_endpoint(options);
    SC_ASSIGN(client::ProcessFd fd, client::dial(endpoint, deadline));
    client::Socket socket(std::move(fd), endpoint);
    const Status sent = socket.send(util::as_bytes(line), util::as_bytes("\n"), deadline);
    // A daemon that refuses a line may answer and close before it has taken all of it.
    auto answer = receive_answer(socket, sent ? deadline : client::Deadline::now());
    if (!answer && !sent) {
      return sent.error();
    }
    return answer;
  });
}

}  // namespace statecache
