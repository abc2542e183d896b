// Valkey's wire format, version 2. hiredis would allocate whatever a reply claims, and Debian's has no TLS.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "statecache/error.h"
#include "util/bytes.h"

namespace statecache::peers {

// For all the replies of one reader.
constexpr size_t kMaxReplyBytes = 32 << 20;
constexpr size_t kMaxReplyValues = 1 << 18;
constexpr size_t kMaxReplyDepth = 8;

// A plain value.
struct Command {
  // `key` is the one key that the words name, or empty.
  Command(std::string_view key, std::initializer_list<std::string_view> words);

  uint16_t slot = 0;  // of Valkey Cluster
  std::string bytes;
};

// A plain value.
struct Value {
  enum class Kind : uint8_t { Null, Integer, Text, Error, Array };

  Kind kind = Kind::Null;
  int64_t integer = 0;
  std::string text;
  std::vector<Value> items;
};

// For one thread at a time. After a failure the stream can't be followed any further.
class ReplyReader {
 public:
  // Gives at least one byte.
  using Source = std::function<Result<size_t>(util::MutableBytes bytes)>;

  explicit ReplyReader(Source source) : source_(std::move(source)) {}

  Result<Value> next() { return read_value(0); }
  // Whether all that it has received is read.
  bool is_drained() const { return position_ == received_.size(); }

 private:
  Result<Value> read_value(size_t depth);
  Result<std::string> read_line();
  Status receive();

  const Source source_;
  std::string received_;
  size_t position_ = 0;
  size_t values_ = 0;
};

}  // namespace statecache::peers
