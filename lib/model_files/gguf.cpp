#include "model_files/gguf.h"

#include <algorithm>
#include <fstream>

#include "util/fail.h"
#include "util/text.h"

namespace statecache::model_files {
namespace {

constexpr uint32_t kMagic = 0x46554747;
constexpr uint32_t kFloat32 = 6;
constexpr uint32_t kString = 8;
constexpr uint32_t kArray = 9;
constexpr uint32_t kFloat64 = 12;
constexpr uint8_t kTypeBytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
constexpr uint64_t kMaxCount = 1 << 28;  // of a list's elements or a string's bytes
constexpr uint64_t kMaxKeptBytes = 1024;

// After the first fault it reads nothing more, and returns zeros.
class Reader {
 public:
  explicit Reader(std::istream& input) : input_(input) {}

  const std::string& fault() const { return fault_; }
  bool is_sound() const { return fault_.empty(); }
  void require(bool holds, std::string_view otherwise) {
    if (!holds && is_sound()) {
      fault_ = otherwise;
    }
  }

  uint64_t number(uint64_t bytes) {
    uint64_t value = 0;
    read(reinterpret_cast<char*>(&value), bytes);
    return is_sound() ? value : 0;
  }

  std::string text() {
    const uint64_t size = count();
    std::string value(size <= kMaxKeptBytes ? size : 0, '\0');
    read(value.empty() ? nullptr : value.data(), size);
    return value;
  }

  GgufValue value() {
    GgufValue value;
    uint64_t type = number(4);
    value.is_list = type == kArray;
    type = value.is_list ? number(4) : type;
    const uint64_t elements = value.is_list ? count() : 1;
    if (type == kString) {
      for (uint64_t left = elements; left > 0 && is_sound(); --left) {
        value.text = text();
      }
      return value.is_list ? GgufValue{.is_list = true} : value;
    }
    require(type < std::size(kTypeBytes) && kTypeBytes[type] > 0, "a value has an unknown type");
    const uint64_t bytes = is_sound() ? kTypeBytes[type] : 0;
    if (type == kFloat32 || type == kFloat64 || elements > kMaxGgufListLength) {
      read(nullptr, elements * bytes);
      return value;
    }
    while (value.numbers.size() < elements) {
      value.numbers.push_back(number(bytes));
    }
    return value;
  }

 private:
  uint64_t count() {
    const uint64_t value = number(8);
    require(value <= kMaxCount, "a list or a string is longer than the limit of 268435456");
    return is_sound() ? value : 0;
  }

  // Skips the bytes if there is no output.
  void read(char* output, uint64_t bytes) {
    if (!is_sound()) {
      return;
    }
    const auto wanted = static_cast<std::streamsize>(bytes);
    const std::istream& done = output != nullptr ? input_.read(output, wanted) : input_.ignore(wanted);
    require(done.gcount() == wanted, "it ends within its metadata");
  }

  std::istream& input_;
  std::string fault_;
};

}  // namespace

Result<GgufMetadata> GgufMetadata::parse(std::istream& input) {
  Reader reader(input);
  reader.require(reader.number(4) == kMagic, "it doesn't start with GGUF");
  const uint64_t version = reader.number(4);
  reader.require(version >= 2, "its version is older than 2");
  reader.require(version <= UINT16_MAX, "it isn't little-endian");
  reader.number(8);  // of tensors
  uint64_t keys = reader.number(8);
  reader.require(keys <= kMaxGgufKeys, fmt::format("it has more than the limit of {} keys", kMaxGgufKeys));
  GgufMetadata metadata;
  for (; keys > 0 && reader.is_sound(); --keys) {
    const std::string key = reader.text();
    metadata.values[key] = reader.value();
  }
  if (!reader.is_sound()) {
    return util::invalid("{}", reader.fault());
  }
  return metadata;
}

uint64_t GgufMetadata::number(const std::string& key) const {
  const auto found = values.find(key);
  const bool is_number = found != values.end() && !found->second.is_list && !found->second.numbers.empty();
  return is_number ? found->second.numbers.front() : 0;
}

std::string GgufMetadata::text(const std::string& key) const {
  const auto found = values.find(key);
  return found == values.end() ? "" : found->second.text;
}

// llama.cpp has these built in: some whatever the file says, and some if it says nothing. Too large a window
// can cost hits, and too small a one gives wrong output.
uint32_t GgufMetadata::sliding_window() const {
  const std::map<std::string, uint32_t> fixed = {{"llama4", 8192}, {"smallthinker", 4096}};
  const std::map<std::string, uint32_t> defaults = {{"gemma2", 4096}, {"exaone4", 4096}};
  const std::string name = architecture();
  const auto stated =
      static_cast<uint32_t>(std::min<uint64_t>(number(name + ".attention.sliding_window"), UINT32_MAX));
  if (fixed.contains(name)) {
    return std::max(stated, fixed.at(name));
  }
  return stated == 0 && defaults.contains(name) ? defaults.at(name) : stated;
}

uint64_t GgufMetadata::original_context() const {
  return number(architecture() + ".rope.scaling.original_context_length");
}

Result<Gguf> read_gguf(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  auto metadata = file ? GgufMetadata::parse(file) : util::invalid("it can't be opened");
  if (!metadata) {
    return util::invalid("{} can't be read as a GGUF file: {}", util::quote(path), metadata.error().message);
  }
  Gguf gguf{*std::move(metadata), {path}};
  const uint64_t splits = gguf.metadata.number("split.count");
  const std::string first_suffix = fmt::format("-00001-of-{:05}.gguf", splits);
  if (splits > 1 && (splits > UINT16_MAX || !path.ends_with(first_suffix))) {
    return util::invalid("{} is one of {} files, and its name doesn't end in {}", util::quote(path), splits,
                         first_suffix);
  }
  for (uint64_t split = 2; split <= splits; ++split) {
    gguf.files.push_back(fmt::format("{}-{:05}-of-{:05}.gguf",
                                     path.substr(0, path.size() - first_suffix.size()), split, splits));
  }
  return gguf;
}

}  // namespace statecache::model_files
