// cereal archives over byte strings, for input that can't be trusted.
//
// The encoding is little-endian and unpadded, with a u32 count before each string or vector. cereal's
// own binary archive allocates whatever a count claims; this one refuses counts that the input can't
// back, bools other than 0 and 1, and trailing bytes.
#pragma once

#include <cereal/cereal.hpp>
#include <cereal/types/array.hpp>
#include <cereal/types/common.hpp>
#include <cereal/types/map.hpp>
#include <cereal/types/optional.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/vector.hpp>
#include <cstring>
#include <string>
#include <type_traits>

#include "util/bytes.h"
#include "util/fail.h"
#include "util/trailing.h"

namespace statecache::util {

class OutputArchive : public cereal::OutputArchive<OutputArchive, cereal::AllowEmptyClassElision> {
 public:
  explicit OutputArchive(std::string& output)
      : cereal::OutputArchive<OutputArchive, cereal::AllowEmptyClassElision>(this), output_(output) {}

  void write(const void* data, size_t size) { output_.append(static_cast<const char*>(data), size); }

 private:
  std::string& output_;
};

class InputArchive : public cereal::InputArchive<InputArchive, cereal::AllowEmptyClassElision> {
 public:
  explicit InputArchive(Bytes input)
      : cereal::InputArchive<InputArchive, cereal::AllowEmptyClassElision>(this),
        input_(input),
        memory_budget_(input.size() * kMaxExpansion + kBaseBudgetBytes) {}

  void read(void* data, size_t size) {
    if (size > input_.size()) {
      throw cereal::Exception("it ends early");
    }
    if (size > 0) {
      std::memcpy(data, input_.data(), size);
    }
    input_ = input_.subspan(size);
  }

  // Reads a count, and charges the memory that its elements will take.
  uint32_t read_count(size_t element_bytes) {
    uint32_t count = 0;
    read(&count, sizeof count);
    if (count > input_.size() || count * element_bytes > memory_budget_) {
      throw cereal::Exception(fmt::format("a count of {} exceeds the {} bytes left", count, input_.size()));
    }
    memory_budget_ -= count * element_bytes;
    return count;
  }

  size_t remaining() const { return input_.size(); }

 private:
  static constexpr size_t kMaxExpansion = 3;
  static constexpr size_t kBaseBudgetBytes = 1 << 20;

  Bytes input_;
  size_t memory_budget_;
};

template <class T>
requires std::is_arithmetic_v<T>
void save(OutputArchive& archive, const T& value) {
  archive.write(&value, sizeof value);
}

template <class T>
requires std::is_arithmetic_v<T>
void load(InputArchive& archive, T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    uint8_t byte = 0;
    archive.read(&byte, 1);
    if (byte > 1) {
      throw cereal::Exception("a flag is neither 0 nor 1");
    }
    value = byte == 1;
  } else {
    archive.read(&value, sizeof value);
  }
}

template <class T>
void save(OutputArchive& archive, const cereal::SizeTag<T>& tag) {
  archive(static_cast<uint32_t>(tag.size));
}

template <class T>
void load(InputArchive& archive, cereal::SizeTag<T>& tag) {
  tag.size = archive.read_count(1);
}

// Preferred to cereal's overloads, which don't tell the archive how large an element is.
template <class T>
void load(InputArchive& archive, std::vector<T>& vector) {
  vector.resize(archive.read_count(sizeof(T)));
  if constexpr (std::is_arithmetic_v<T>) {
    archive.read(vector.data(), vector.size() * sizeof(T));
  } else {
    for (T& element : vector) {
      archive(element);
    }
  }
}

// cereal's would take the keys in any order, and so give one value many encodings.
template <class Key, class Value>
void load(InputArchive& archive, std::map<Key, Value>& map) {
  map.clear();
  for (uint32_t left = archive.read_count(1); left > 0; --left) {
    std::pair<Key, Value> item;
    archive(item.first, item.second);
    if (!map.empty() && !(map.rbegin()->first < item.first)) {
      throw cereal::Exception("its keys aren't in order");
    }
    map.insert(map.end(), std::move(item));
  }
}

template <class T>
void save(OutputArchive& archive, const cereal::BinaryData<T>& binary) {
  archive.write(binary.data, binary.size);
}

template <class T>
void load(InputArchive& archive, cereal::BinaryData<T>& binary) {
  archive.read(binary.data, binary.size);
}

template <class T>
void save(OutputArchive& archive, const cereal::NameValuePair<T>& pair) {
  archive(pair.value);
}

template <class T>
void load(InputArchive& archive, cereal::NameValuePair<T>& pair) {
  archive(pair.value);
}

template <class T>
void save(OutputArchive& archive, const Trailing<T>& field) {
  if (!(field.value == T{})) {
    archive(field.value);
  }
}

template <class T>
void load(InputArchive& archive, Trailing<T>& field) {
  if (archive.remaining() > 0) {
    archive(field.value);
    if (field.value == T{}) {
      throw cereal::Exception("its last field is empty, and should have been left out");
    }
  }
}

template <class T>
std::string encode(const T& value) {
  std::string output;
  OutputArchive archive(output);
  archive(value);
  return output;
}

// Fails with `code`, and a message that starts "malformed <what>".
template <class T>
Result<T> decode(Bytes input, ErrorCode code, std::string_view what) {
  try {
    T value{};
    InputArchive archive(input);
    archive(value);
    if (archive.remaining() > 0) {
      return fail(code, "malformed {}: {} bytes follow its end", what, archive.remaining());
    }
    return value;
  } catch (const cereal::Exception& exception) {
    return fail(code, "malformed {}: {}", what, exception.what());
  }
}

}  // namespace statecache::util

CEREAL_SETUP_ARCHIVE_TRAITS(statecache::util::InputArchive, statecache::util::OutputArchive)
