#include "store/records.h"

#include "eviction/reuse_tracker.h"
#include "store/clears.h"
#include "store/history.h"
#include "tensor/prompt_archive.h"
#include "util/archive.h"

namespace statecache::store {
namespace {

constexpr char kRecordVersion = 1;

}  // namespace

std::string_view to_string(EntryKind kind) {
  return kind == EntryKind::Rows ? "rows" : kind == EntryKind::Window ? "window" : "checkpoint";
}

template <class Record>
std::string encode_record(const Record& record) {
  std::string bytes(1, kRecordVersion);
  util::OutputArchive archive(bytes);
  archive(record);
  return bytes;
}

template <class Record>
Result<Record> decode_record(util::Bytes bytes) {
  if (bytes.empty() || bytes.front() != std::byte{kRecordVersion}) {
    return util::fail(ErrorCode::Damaged, "malformed record: its version isn't {}", int{kRecordVersion});
  }
  return util::decode<Record>(bytes.subspan(1), ErrorCode::Damaged, "record");
}

#define SC_INSTANTIATE(Record)                       \
  template std::string encode_record(const Record&); \
  template Result<Record> decode_record(util::Bytes)

SC_INSTANTIATE(Run);
SC_INSTANTIATE(EntryRecord);
SC_INSTANTIATE(JournalRecord);
SC_INSTANTIATE(Footer);
SC_INSTANTIATE(Clears);
SC_INSTANTIATE(std::vector<PinRecord>);
SC_INSTANTIATE(std::vector<Removal>);
SC_INSTANTIATE(eviction::PolicyState);
SC_INSTANTIATE(uint64_t);

}  // namespace statecache::store
