// How a record with clears is stored, in a file or on a board. docs/store-format.md specifies it.
#pragma once

#include "remote/envelope.h"
#include "util/archive.h"
#include "util/try.h"

namespace statecache::remote {

template <class Record>
struct WithEvictions {
  Record record;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(record);
    record.serialize_evictions(archive);
  }
};

// Until the first eviction, daemons that know none can share the bucket.
template <class Record>
std::string seal_record(std::string_view name, const Record& record) {
  return record.has_evictions() ? seal(name, util::encode(WithEvictions<Record>{record}), kEvictionsVersion)
                                : seal(name, util::encode(record));
}

template <class Record>
Result<Record> open_record(std::string_view name, std::string_view envelope) {
  SC_ASSIGN(const std::string_view record, unseal(name, envelope, kEvictionsVersion));
  if (version_of(envelope) == kObjectVersion) {
    return util::decode<Record>(util::as_bytes(record), ErrorCode::Damaged, "record");
  }
  SC_ASSIGN(auto whole,
            util::decode<WithEvictions<Record>>(util::as_bytes(record), ErrorCode::Damaged, "record"));
  return std::move(whole.record);
}

}  // namespace statecache::remote
