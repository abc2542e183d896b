#include "store/index.h"

#include "util/fail.h"
#include "util/try.h"

namespace statecache::store {
namespace {

constexpr char kEntryTag = 'E';
constexpr char kJournalTag = 'J';
constexpr char kRunTag = 'T';
constexpr std::string_view kWatermarkKey = "W";
constexpr char kAfterGroup = '\xff';

// Big-endian, so that keys sort by number.
std::string number_bytes(uint64_t number) {
  const uint64_t swapped = __builtin_bswap64(number);
  return std::string(util::as_text(std::as_bytes(std::span(&swapped, 1))));
}

std::string node_key(char tag, const Digest& node) {
  return tag + std::string(util::as_text(std::as_bytes(std::span(node))));
}

// A node sorts just before its attachments.
std::string entry_key(const EntryRef& entry) {
  const std::string key = node_key(kEntryTag, entry.node) + static_cast<char>(entry.kind);
  return entry.kind == EntryKind::Rows ? key : key + number_bytes(entry.file_id);
}

std::string journal_key(uint64_t sequence) {
  return kJournalTag + number_bytes(sequence);
}

// Moves `newer` over `older`, and leaves the result in `older`.
void overlay(Changes& older, Changes& newer) {
  older.merge(newer);
  for (auto& [key, value] : newer) {
    older[key] = std::move(value);
  }
  newer.clear();
}

}  // namespace

Status Index::reset() {
  const std::lock_guard flush_lock(flush_mutex_);
  {
    const std::lock_guard lock(mutex_);
    sealed_.clear();
    writing_.clear();
  }
  return database_.reset();
}

void Index::stage_entry(const EntryRecord& record) {
  unsealed_[entry_key(record.ref())] = encode_record(record);
}

void Index::stage_run(const Digest& node, const Run& run) {
  unsealed_[node_key(kRunTag, node)] = encode_record(run);
}

void Index::stage_removal(const EntryRef& entry) {
  unsealed_[entry_key(entry)] = std::nullopt;
  if (entry.kind == EntryKind::Rows) {
    unsealed_[node_key(kRunTag, entry.node)] = std::nullopt;
  }
}

void Index::stage_journal(const JournalRecord& record) {
  unsealed_[journal_key(record.sequence)] = encode_record(record);
}

void Index::stage_watermark(uint64_t previous, uint64_t sequence) {
  for (uint64_t done = previous + 1; done <= sequence; ++done) {
    unsealed_[journal_key(done)] = std::nullopt;
  }
  unsealed_[std::string(kWatermarkKey)] = number_bytes(sequence);
}

bool Index::seal() {
  if (unsealed_.empty()) {
    return false;
  }
  const std::lock_guard lock(mutex_);
  overlay(sealed_, unsealed_);
  return true;
}

Status Index::flush(bool sync) {
  const std::lock_guard flush_lock(flush_mutex_);
  {
    const std::lock_guard lock(mutex_);
    overlay(writing_, sealed_);
  }
  if (writing_.empty() && !sync) {
    return {};
  }
  SC_TRY(database_.write(writing_, sync));
  Changes written;  // freed outside the lock
  const std::lock_guard lock(mutex_);
  written.swap(writing_);
  return {};
}

Status Index::reopen() {
  const std::lock_guard flush_lock(flush_mutex_);
  return database_.open();
}

Result<Run> Index::run(const Digest& node) const {
  const std::string key = node_key(kRunTag, node);
  {
    const std::lock_guard lock(mutex_);
    for (const Changes* changes : {&unsealed_, &sealed_, &writing_}) {
      if (const auto found = changes->find(key); found != changes->end()) {
        return decode_record<Run>(util::as_bytes(found->second.value_or("")));
      }
    }
  }
  SC_ASSIGN(const auto value, database_.get(key));
  return decode_record<Run>(util::as_bytes(value.value_or("")));
}

Result<std::optional<uint64_t>> Index::watermark() const {
  SC_ASSIGN(const auto value, database_.get(kWatermarkKey));
  uint64_t swapped = 0;
  if (!value || value->size() != sizeof swapped) {
    return std::nullopt;
  }
  std::memcpy(&swapped, value->data(), sizeof swapped);
  return __builtin_bswap64(swapped);
}

Result<std::vector<JournalRecord>> Index::journal_after(uint64_t sequence) const {
  std::vector<JournalRecord> records;
  Status decoded;
  SC_TRY(database_.scan(journal_key(sequence + 1), std::string(1, kJournalTag + 1),
                        [&](std::string_view, std::string_view value) {
                          auto record = decode_record<JournalRecord>(util::as_bytes(value));
                          if (record) {
                            records.push_back(*std::move(record));
                          } else {
                            decoded = record.error();
                          }
                          return decoded.has_value();
                        }));
  SC_TRY(std::move(decoded));
  return records;
}

Result<EntryGroup> Index::group(const Digest& node) const {
  const std::string key = node_key(kEntryTag, node);
  SC_ASSIGN(auto groups, scan_groups(key, key + kAfterGroup, 1));
  return groups.empty() ? EntryGroup() : std::move(groups.front());
}

Result<std::vector<EntryGroup>> Index::groups_after(const std::optional<Digest>& after, size_t count) const {
  return scan_groups(after ? node_key(kEntryTag, *after) + kAfterGroup : std::string(1, kEntryTag),
                     std::string(1, kEntryTag + 1), count);
}

Result<std::vector<EntryGroup>> Index::scan_groups(const std::string& begin, const std::string& end,
                                                   size_t count) const {
  std::vector<EntryGroup> groups;
  Status decoded;
  SC_TRY(database_.scan(begin, end, [&](std::string_view key, std::string_view value) {
    auto record = decode_record<EntryRecord>(util::as_bytes(value));
    if (!record || entry_key(record->ref()) != key) {
      decoded = util::fail(ErrorCode::Damaged, "the index holds a malformed entry");
      return false;
    }
    if (groups.empty() || groups.back().front().node != record->node) {
      if (groups.size() == count) {
        return false;
      }
      groups.emplace_back();
    }
    groups.back().push_back(*std::move(record));
    return true;
  }));
  SC_TRY(std::move(decoded));
  return groups;
}

Result<std::vector<EntryGroup>> GroupPages::next() {
  SC_ASSIGN(auto groups, index_.groups_after(after_, kPageGroups));
  if (!groups.empty()) {
    after_ = groups.back().front().node;
  }
  return groups;
}

}  // namespace statecache::store
