#include "store/index/index_reader.h"

#include "store/index/index_batch.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::store {
namespace {

constexpr char kAfterGroup = '\xff';
constexpr size_t kPageNodes = 2048;

}  // namespace

Result<std::optional<uint64_t>> IndexReader::watermark() const {
  SC_ASSIGN(const auto value, database_.get(std::string{kWatermarkTag}));
  uint64_t swapped = 0;
  if (!value || value->size() != sizeof swapped) {
    return std::nullopt;
  }
  std::memcpy(&swapped, value->data(), sizeof swapped);
  return __builtin_bswap64(swapped);
}

Result<std::optional<HighWaterMarks>> IndexReader::high_water_marks() const {
  SC_ASSIGN(const auto value, database_.get(std::string{kHighWaterTag}));
  if (!value) {
    return std::nullopt;
  }
  SC_ASSIGN(const HighWaterMarks marks, decode_record<HighWaterMarks>(util::as_bytes(*value)));
  return marks;
}

// From `begin` to the last key with its tag.
template <class Record>
Result<std::vector<Record>> IndexReader::scan_records(const std::string& begin) const {
  std::vector<Record> records;
  const std::string end(1, static_cast<char>(begin.front() + 1));
  SC_TRY(database_.scan(begin, end, [&](std::string_view, std::string_view value) -> Result<bool> {
    SC_ASSIGN(records.emplace_back(), decode_record<Record>(util::as_bytes(value)));
    return true;
  }));
  return records;
}

Result<std::vector<ModelRecord>> IndexReader::models() const {
  return scan_records<ModelRecord>({kModelTag});
}

Result<std::vector<JournalRecord>> IndexReader::journal_after(uint64_t sequence) const {
  return scan_records<JournalRecord>(journal_key(sequence + 1));
}

Result<ExtentGroup> IndexReader::group_with(const Digest& node) const {
  SC_ASSIGN(const auto owner, database_.get(node_key(kInnerNodeTag, node)));
  Digest first_node = node;
  if (owner && owner->size() == first_node.size()) {
    std::memcpy(first_node.data(), owner->data(), first_node.size());
  }
  const std::string key = node_key(kExtentTag, first_node);
  SC_ASSIGN(auto groups, scan_groups(key, key + kAfterGroup));
  return groups.empty() ? ExtentGroup() : std::move(groups.front());
}

Result<std::vector<ExtentGroup>> IndexReader::groups_after(const std::optional<Digest>& after) const {
  return scan_groups(after ? node_key(kExtentTag, *after) + kAfterGroup : std::string{kExtentTag},
                     {kExtentTag + 1});
}

Result<std::vector<ExtentGroup>> IndexReader::scan_groups(const std::string& begin,
                                                          const std::string& end) const {
  std::vector<ExtentGroup> groups;
  size_t nodes = 0;
  SC_TRY(database_.scan(begin, end, [&](std::string_view key, std::string_view value) -> Result<bool> {
    auto record = decode_extent_record(util::as_bytes(value));
    if (!record || extent_key(record->id()) != key) {
      return util::fail(ErrorCode::Damaged, "the index holds a malformed entry");
    }
    if (groups.empty() || groups.back().front().node != record->node) {
      if (nodes >= kPageNodes) {
        return false;
      }
      groups.emplace_back();
    }
    nodes += 1 + record->nodes.size();
    groups.back().push_back(*std::move(record));
    return true;
  }));
  return groups;
}

}  // namespace statecache::store
