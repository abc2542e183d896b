// Reads the metadata at the start of a GGUF file, and never its tensors. Plain values.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <map>
#include <string>
#include <vector>

#include "statecache/error.h"

namespace statecache::model_files {

constexpr uint64_t kMaxGgufKeys = 1 << 14;
constexpr uint64_t kMaxGgufListLength = 1024;  // enough for a number for each layer

// What is kept of one value. Real numbers, long texts and long lists, such as a vocabulary, leave it empty.
struct GgufValue {
  std::vector<uint64_t> numbers;  // integers and booleans, without a sign
  bool is_list = false;
  std::string text;
};

struct GgufMetadata {
  std::map<std::string, GgufValue> values;

  static Result<GgufMetadata> parse(std::istream& input);

  // 0 and empty for a key that is absent or has another type.
  uint64_t number(const std::string& key) const;
  std::string text(const std::string& key) const;
  std::string architecture() const { return text("general.architecture"); }

  // At least the one that llama.cpp uses; 0 if unknown.
  uint32_t sliding_window() const;
  // Past it, longrope models switch their frequencies; 0 for none.
  uint64_t original_context() const;
};

struct Gguf {
  GgufMetadata metadata;
  std::vector<std::string> files;  // all of a split model's
};

// `path` is the model's only file, or its first.
Result<Gguf> read_gguf(const std::string& path);

}  // namespace statecache::model_files
