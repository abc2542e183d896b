// What starts each object: a record, with a version and a checksum that also covers the object's name.
// docs/store-format.md specifies it. Safe to call from any thread.
#pragma once

#include <string>

#include "statecache/error.h"
#include "util/bytes.h"

namespace statecache::remote {

constexpr uint32_t kObjectVersion = 1;
// Of blocks with packed segments, or with terms.
constexpr uint32_t kPackedVersion = 2;
// Of a list of clears that has evictions too. A daemon that can't honour those stops using the bucket.
constexpr uint32_t kEvictionsVersion = 2;
constexpr size_t kEnvelopeHeadBytes = 24;
constexpr uint64_t kMaxEnvelopeBytes = 64 << 20;

std::string seal(std::string_view name, std::string_view record, uint32_t version = kObjectVersion);

// The size of the envelope that starts with those kEnvelopeHeadBytes.
Result<uint64_t> envelope_bytes(std::string_view head);
// Fails with Damaged, or with VersionMismatch for a sound one from a later release. It borrows `envelope`.
Result<std::string_view> unseal(std::string_view name, std::string_view envelope,
                                uint32_t max_version = kObjectVersion);
// Whether it is one of those two, so that no later try would do better.
inline bool is_unreadable(const Error& error) {
  return error.code == ErrorCode::Damaged || error.code == ErrorCode::VersionMismatch;
}
// Of one that unseal() took.
uint32_t version_of(std::string_view envelope);

}  // namespace statecache::remote
