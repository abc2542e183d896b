#include "util/text_file.h"

#include <fcntl.h>

#include <algorithm>
#include <array>

#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"
#include "util/unique_fd.h"

namespace statecache::util {

Result<std::string> read_bounded(int fd, std::string_view name, uint64_t max_bytes) {
  std::string content;
  std::array<char, 4096> chunk{};
  while (content.size() <= max_bytes) {
    const ssize_t count = ::read(fd, chunk.data(), chunk.size());
    if (count == 0) {
      return content;
    }
    if (count > 0) {
      content.append(chunk.data(), count);
    } else if (const int number = errno; number != EINTR) {
      return os_error(ErrorCode::InvalidArgument, fmt::format("can't read {}", name), number);
    }
  }
  return invalid("{} is larger than the limit of {}", name, format_bytes(max_bytes));
}

Result<std::vector<std::string>> read_lines(const std::string& path, uint64_t max_bytes) {
  const std::string name = printable(path);
  // Without O_NONBLOCK, opening would wait for ever on a named pipe that nobody writes to.
  const UniqueFd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file || ::fcntl(file.get(), F_SETFL, 0) != 0) {
    const int number = errno;
    return os_error(ErrorCode::InvalidArgument, "can't read " + name, number);
  }
  SC_ASSIGN(const std::string content, read_bounded(file.get(), name, max_bytes));
  const auto decoded = decode_text(content);
  if (!decoded) {
    return invalid("{}: {}", name, decoded.error().message);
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
  constexpr std::string_view kSpace = " \t\r\n\v\f";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpace)));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

}  // namespace statecache::util
