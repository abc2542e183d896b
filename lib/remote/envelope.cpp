#include "remote/envelope.h"

#include <cstring>

#include "util/checksum.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

constexpr uint32_t kMagic = 0x424f4353;  // "SCOB"

// The same in every version, so that a later one is never taken for damage.
struct Head {
  uint32_t magic = kMagic;
  uint32_t version = kObjectVersion;
  uint64_t record_bytes = 0;
  uint64_t checksum = 0;
};
static_assert(sizeof(Head) == kEnvelopeHeadBytes);

Head head_of(std::string_view envelope) {
  Head head;
  std::memcpy(&head, envelope.data(), sizeof head);
  return head;
}

uint64_t checksum_of(std::string_view name, uint32_t version, std::string_view record) {
  return util::checksum(util::as_bytes(record), util::checksum(util::as_bytes(name), version));
}

}  // namespace

std::string seal(std::string_view name, std::string_view record, uint32_t version) {
  const Head head{
      .version = version, .record_bytes = record.size(), .checksum = checksum_of(name, version, record)};
  return std::string(util::as_text(std::as_bytes(std::span(&head, 1)))).append(record);
}

Result<uint64_t> envelope_bytes(std::string_view head) {
  if (head.size() < sizeof(Head) || head_of(head).magic != kMagic ||
      head_of(head).record_bytes > kMaxEnvelopeBytes - sizeof(Head)) {
    return util::fail(ErrorCode::Damaged, "it doesn't start like one of statecache's objects");
  }
  return sizeof(Head) + head_of(head).record_bytes;
}

Result<std::string_view> unseal(std::string_view name, std::string_view envelope, uint32_t max_version) {
  SC_ASSIGN(const uint64_t bytes, envelope_bytes(envelope));
  const Head head = head_of(envelope);
  const std::string_view record = envelope.substr(sizeof head);
  if (bytes != envelope.size() || head.checksum != checksum_of(name, head.version, record)) {
    return util::fail(ErrorCode::Damaged, "its record fails its checksum");
  }
  if (head.version == 0 || head.version > max_version) {
    return util::fail(ErrorCode::VersionMismatch,
                      "{} has format version {}, and this statecached reads version {}; upgrade it", name,
                      head.version, max_version);
  }
  return record;
}

uint32_t version_of(std::string_view envelope) {
  return head_of(envelope).version;
}

}  // namespace statecache::remote
