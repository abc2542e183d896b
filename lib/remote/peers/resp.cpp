#include "remote/peers/resp.h"

#include <array>
#include <boost/crc.hpp>
#include <charconv>

#include "util/fail.h"
#include "util/try.h"

namespace statecache::peers {
namespace {

constexpr std::string_view kLineEnd = "\r\n";
constexpr size_t kMaxLineBytes = 4096;
constexpr uint16_t kSlotMask = 16383;

Error malformed(std::string_view fault) {
  return util::fail(ErrorCode::Protocol, "the directory's answer isn't one of Valkey's: {}", fault);
}

}  // namespace

Command::Command(std::string_view key, std::initializer_list<std::string_view> words)
    : slot(boost::crc<16, 0x1021, 0, 0, false, false>(key.data(), key.size()) & kSlotMask),
      bytes(fmt::format("*{}\r\n", words.size())) {
  for (const std::string_view word : words) {
    bytes.append("$").append(std::to_string(word.size())).append(kLineEnd).append(word).append(kLineEnd);
  }
}

Status ReplyReader::receive() {
  if (received_.size() >= kMaxReplyBytes) {
    return malformed("it is too long");
  }
  std::array<std::byte, 16 << 10> chunk;  // NOLINT(*-member-init)
  SC_ASSIGN(const size_t bytes, source_(chunk));
  received_ += util::as_text(std::span(chunk).first(bytes));
  return {};
}

Result<std::string> ReplyReader::read_line() {
  while (true) {
    const std::string_view rest = std::string_view(received_).substr(position_, kMaxLineBytes);
    if (const size_t end = rest.find(kLineEnd); end != std::string_view::npos) {
      position_ += end + kLineEnd.size();
      return std::string(rest.substr(0, end));
    }
    if (rest.size() == kMaxLineBytes) {
      return malformed("a line is too long");
    }
    SC_TRY(receive());
  }
}

Result<Value> ReplyReader::read_value(size_t depth) {
  if (++values_ > kMaxReplyValues || depth > kMaxReplyDepth) {
    return malformed("it has too many parts");
  }
  SC_ASSIGN(const std::string line, read_line());
  if (line.starts_with('+') || line.starts_with('-')) {
    return Value{.kind = line[0] == '+' ? Value::Kind::Text : Value::Kind::Error, .text = line.substr(1)};
  }
  int64_t number = 0;
  const char* end = line.data() + line.size();
  if (line.size() < 2 || std::string_view(":$*").find(line[0]) == std::string_view::npos ||
      std::from_chars(line.data() + 1, end, number) != std::from_chars_result{end, {}}) {
    return malformed("a value has no known type");
  }
  if (line[0] == ':') {
    return Value{.kind = Value::Kind::Integer, .integer = number};
  }
  if (number < 0) {
    return Value();
  }
  const auto count = static_cast<size_t>(number);
  if (count > (line[0] == '$' ? kMaxReplyBytes : kMaxReplyValues)) {
    return malformed("a value claims to be too large");
  }
  if (line[0] == '$') {
    while (received_.size() - position_ < count + kLineEnd.size()) {
      SC_TRY(receive());
    }
    const size_t begin = std::exchange(position_, position_ + count + kLineEnd.size());
    return Value{.kind = Value::Kind::Text, .text = received_.substr(begin, count)};
  }
  Value array{.kind = Value::Kind::Array};
  while (array.items.size() < count) {
    SC_ASSIGN(array.items.emplace_back(), read_value(depth + 1));
  }
  return array;
}

}  // namespace statecache::peers
