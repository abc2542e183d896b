#include "protocol/credential_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "util/fail.h"
#include "util/text.h"
#include "util/text_file.h"
#include "util/try.h"
#include "util/unique_fd.h"

namespace statecache::protocol {
namespace {

constexpr size_t kMaxTokenFileBytes = 64 << 10;
constexpr size_t kMaxTokenBytes = 4096;

}  // namespace

Result<std::string> read_credential_file(std::string_view what, const std::string& path, size_t max_bytes) {
  const std::string name = fmt::format("{} '{}'", what, util::printable(path));

  // Opening a pipe would otherwise wait for its writer.
  const util::UniqueFd fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  struct stat status {};
  if (!fd || ::fstat(fd.get(), &status) != 0) {
    const int number = errno;
    return util::os_error(ErrorCode::InvalidArgument, "can't read " + name, number);
  }
  if (!S_ISREG(status.st_mode)) {
    return util::invalid("{} isn't a regular file", name);
  }
  SC_ASSIGN(const std::string content, util::read_bounded(fd.get(), name, max_bytes));
  auto text = util::decode_text(content);
  if (!text) {
    return util::invalid("{} isn't text in UTF-8 or UTF-16: {}", name, text.error().message);
  }
  return text;
}

Status check_is_no_token(std::string_view name, const std::string& path) {
  const bool looks_random = name.size() >= 16 && name.find_first_of("./") == std::string_view::npos &&
                            name.find_first_of("0123456789") != std::string_view::npos;
  if (looks_random && ::access(path.c_str(), F_OK) != 0) {
    return util::invalid("the token file doesn't exist, and its name looks like a token; put that in a file");
  }
  return {};
}

Result<std::string> read_token(const std::string& path) {
  constexpr std::string_view kSpace = " \t\r\n";
  SC_TRY(check_is_no_token(path, path));
  SC_ASSIGN(const std::string text, read_credential_file("the token file", path, kMaxTokenFileBytes));
  for (size_t begin = text.find_first_not_of(kSpace); begin != std::string::npos;) {
    const size_t end = text.find_first_of("\r\n", begin);
    if (text[begin] != '#') {
      std::string token = text.substr(begin, end - begin);
      token.erase(token.find_last_not_of(kSpace) + 1);
      if (token.size() > kMaxTokenBytes) {
        return util::invalid("the token in {} is longer than {} bytes", util::quote(path), kMaxTokenBytes);
      }
      if (token.ends_with(',') || token.ends_with(';')) {
        return util::invalid("the token in {} ends with a separator; remove it", util::quote(path));
      }
      return token;
    }
    begin = text.find_first_not_of(kSpace, end);
  }
  return util::invalid("the token file {} holds no token", util::quote(path));
}

}  // namespace statecache::protocol
