// Small checksummed files beside the index, for what must outlive it. Thread-safe for different paths.
#pragma once

#include <optional>
#include <string>

#include "store/index/records.h"
#include "util/files.h"
#include "util/try.h"

namespace statecache::store {

// Adds a checksum that also covers the file's name, so that one file can't pass for another.
std::string seal_state(const std::string& path, std::string record);
// Nothing if the file is missing. A damaged one is logged, and counts as missing.
Result<std::optional<std::string>> read_state(const std::string& path);

// Synced, and whole or not at all.
template <class Record>
Status save_state(const std::string& path, const Record& record) {
  return util::replace_small_file(path, seal_state(path, encode_record(record)));
}

template <class Record>
Result<Record> load_state(const std::string& path) {
  SC_ASSIGN(const auto bytes, read_state(path));
  return bytes ? decode_record<Record>(util::as_bytes(*bytes)) : Record{};
}

}  // namespace statecache::store
