// Writes the metadata of a GGUF file without tensors. A plain value.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace statecache::test {

// A key without "split." before it goes under the architecture's name.
class GgufWriter {
 public:
  explicit GgufWriter(const std::string& architecture) : architecture_(architecture) {
    body_ = text("general.architecture") + raw(kString) + text(architecture);
    body_ +=
        text("tokenizer.ggml.tokens") + raw(kArray) + raw(kString) + raw<uint64_t>(2) + text("a") + text("b");
  }

  GgufWriter& number(const std::string& key, uint32_t value) { return add(key, raw(kUint32) + raw(value)); }
  GgufWriter& list(const std::string& key, const std::vector<uint32_t>& values) {
    std::string value = raw(kArray) + raw(kUint32) + raw<uint64_t>(values.size());
    for (const uint32_t each : values) {
      value += raw(each);
    }
    return add(key, value);
  }

  std::string bytes() const { return "GGUF" + raw<uint32_t>(3) + raw<uint64_t>(0) + raw(keys_) + body_; }

 private:
  static constexpr uint32_t kUint32 = 4;
  static constexpr uint32_t kString = 8;
  static constexpr uint32_t kArray = 9;

  template <class Number>
  static std::string raw(Number number) {
    return {reinterpret_cast<const char*>(&number), sizeof number};
  }
  static std::string text(const std::string& value) { return raw<uint64_t>(value.size()) + value; }

  GgufWriter& add(const std::string& key, const std::string& value) {
    body_ += text(key.starts_with("split.") ? key : architecture_ + "." + key) + value;
    ++keys_;
    return *this;
  }

  std::string architecture_;
  std::string body_;
  uint64_t keys_ = 2;
};

}  // namespace statecache::test
