#include "util/text_file.h"

#include <fcntl.h>

#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"
#include "util/unique_fd.h"

namespace statecache::util {
namespace {

Result<std::string> read_bounded(const std::string& path, uint64_t max_bytes) {
  const std::string action = "can't read " + printable(path);
  // Without O_NONBLOCK, opening would wait for ever on a named pipe that nobody writes to.
  const UniqueFd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file || ::fcntl(file.get(), F_SETFL, 0) != 0) {
    return os_error(ErrorCode::InvalidArgument, action, errno);
  }
  std::string content(max_bytes + 1, '\0');
  for (size_t size = 0; size < content.size();) {
    const ssize_t count = ::read(file.get(), content.data() + size, content.size() - size);
    if (count < 0 && errno != EINTR) {
      return os_error(ErrorCode::InvalidArgument, action, errno);
    }
    if (count == 0) {
      content.resize(size);
      return content;
    }
    size += count > 0 ? count : 0;
  }
  return invalid("{} is larger than the limit of {}", printable(path), format_bytes(max_bytes));
}

}  // namespace

Result<std::vector<std::string>> read_lines(const std::string& path, uint64_t max_bytes) {
  SC_ASSIGN(const std::string content, read_bounded(path, max_bytes));
  const auto decoded = decode_text(content);
  if (!decoded) {
    return invalid("{}: {}", printable(path), decoded.error().message);
  }
  const std::string_view text = *decoded;
  std::vector<std::string> lines(1);
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\n' || (text[i] == '\r' && !text.substr(i + 1).starts_with('\n'))) {
      lines.emplace_back();
    } else if (text[i] != '\r') {
      lines.back() += text[i];
    }
  }
  return lines;
}

std::string_view trim(std::string_view text) {
  const size_t begin = text.find_first_not_of(" \t");
  return begin == std::string_view::npos ? "" : text.substr(begin, text.find_last_not_of(" \t") + 1 - begin);
}

}  // namespace statecache::util
