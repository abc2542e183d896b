#include "llama/proxy/gguf.h"

#include <algorithm>
#include <fstream>
#include <map>

#include "util/fail.h"
#include "util/text.h"

namespace statecache::proxy {
namespace {

constexpr uint32_t kMagic = 0x46554747;
constexpr uint32_t kString = 8;
constexpr uint32_t kArray = 9;
constexpr uint8_t kTypeBytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
constexpr uint64_t kMaxCount = 1 << 28;  // of keys, elements or a string's bytes
constexpr uint64_t kMaxKeptBytes = 1 << 16;

class Header {
 public:
  explicit Header(const std::string& path) : file_(path, std::ios::binary) {
    require(number(4) == kMagic);
    require(number(4) >= 2);
    number(8);  // of tensors
    for (uint64_t keys = count(); keys > 0 && file_; --keys) {
      const std::string key = text();
      const uint64_t type = number(4);
      if (type == kString) {
        const std::string value = text();
        architecture_ = key == "general.architecture" ? value : architecture_;
      } else if (type == kArray) {
        skip_array();
      } else {
        numbers_[key] = number(bytes_of(type));
      }
    }
  }

  bool is_whole() const { return static_cast<bool>(file_); }
  const std::string& architecture() const { return architecture_; }
  uint64_t get(const std::string& key) const { return numbers_.contains(key) ? numbers_.at(key) : 0; }

 private:
  void require(bool holds) { file_.setstate(holds ? std::ios::goodbit : std::ios::failbit); }

  uint64_t number(std::streamsize bytes) {
    uint64_t value = 0;
    file_.read(reinterpret_cast<char*>(&value), bytes);
    return file_ ? value : 0;
  }
  uint64_t count() {
    const uint64_t value = number(8);
    require(value <= kMaxCount);
    return file_ ? value : 0;
  }
  std::streamsize bytes_of(uint64_t type) {
    require(type < std::size(kTypeBytes) && kTypeBytes[type] > 0);
    return file_ ? kTypeBytes[type] : 0;
  }
  std::string text() {
    const uint64_t size = count();
    std::string value(std::min(size, kMaxKeptBytes), '\0');
    file_.read(value.data(), static_cast<std::streamsize>(value.size()));
    file_.ignore(static_cast<std::streamsize>(size - value.size()));
    return value;
  }
  void skip_array() {
    const uint64_t type = number(4);
    uint64_t elements = count();
    if (type != kString) {
      file_.ignore(static_cast<std::streamsize>(elements) * bytes_of(type));
    }
    for (; type == kString && elements > 0 && file_; --elements) {
      text();
    }
  }

  std::ifstream file_;
  std::string architecture_;
  std::map<std::string, uint64_t> numbers_;
};

// llama.cpp has these built in: some whatever the file says, and some if it says nothing. Too large a window
// can cost hits, and too small a one gives wrong output.
uint64_t window_of(const std::string& architecture, uint64_t stated) {
  const std::map<std::string, uint64_t> fixed = {{"llama4", 8192}, {"smallthinker", 4096}};
  const std::map<std::string, uint64_t> defaults = {{"gemma2", 4096}, {"exaone4", 4096}};
  if (fixed.contains(architecture)) {
    return std::max(stated, fixed.at(architecture));
  }
  return stated == 0 && defaults.contains(architecture) ? defaults.at(architecture) : stated;
}

}  // namespace

Result<GgufFacts> read_gguf(const std::string& path) {
  const Header header(path);
  if (!header.is_whole()) {
    return util::invalid("{} can't be read as a GGUF file", util::quote(path));
  }
  const std::string& architecture = header.architecture();
  const uint64_t window = window_of(architecture, header.get(architecture + ".attention.sliding_window"));
  GgufFacts facts{{path},
                  static_cast<uint32_t>(std::min<uint64_t>(window, UINT32_MAX)),
                  header.get(architecture + ".rope.scaling.original_context_length")};
  const uint64_t splits = header.get("split.count");
  const std::string first_suffix = fmt::format("-00001-of-{:05}.gguf", splits);
  if (splits > 1 && (splits > UINT16_MAX || !path.ends_with(first_suffix))) {
    return util::invalid("{} is one of {} files, and its name doesn't end in {}", util::quote(path), splits,
                         first_suffix);
  }
  for (uint64_t split = 2; split <= splits; ++split) {
    facts.files.push_back(fmt::format("{}-{:05}-of-{:05}.gguf",
                                      path.substr(0, path.size() - first_suffix.size()), split, splits));
  }
  return facts;
}

}  // namespace statecache::proxy
