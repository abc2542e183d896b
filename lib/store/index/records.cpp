#include "store/index/records.h"

#include "eviction/ghost_caches.h"
#include "eviction/reuse_tracker.h"
#include "store/index/clears.h"
#include "store/index/removal_history.h"
#include "tensor/prompt_archive.h"
#include "util/archive.h"
#include "util/try.h"

namespace statecache::store {
namespace {

template <class Record>
constexpr char version_of() {
  if constexpr (requires { Record::kVersion; }) {
    return Record::kVersion;
  } else {
    return 1;
  }
}

bool is_version_1(util::Bytes bytes) {
  return !bytes.empty() && bytes.front() == std::byte{1};
}

struct ExtentRecordV1 : ExtentRecord {
  static constexpr char kVersion = 1;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(metadata, node, parent, owner_file_id, file, usage);
  }
};

struct BlockList {
  std::vector<BlockFooter> blocks;

  template <class Archive>
  void serialize(Archive& archive) {
    serialize_blocks(archive, blocks);
  }
};

bool has_sound_nodes(const ExtentRecord& record) {
  const std::vector<Node>& nodes = record.nodes;
  if (record.metadata.kind != ExtentKind::Rows) {
    return nodes.empty();
  }
  if (nodes.empty() || nodes.size() > kMaxExtentNodes || nodes.front().key != record.node) {
    return false;
  }
  const Range tokens = record.metadata.tokens;
  return record.chaining != Chaining::Prefix ||
         (nodes.front().end > tokens.begin && nodes.back().end == tokens.end &&
          std::ranges::adjacent_find(nodes, [](const Node& a, const Node& b) { return a.end >= b.end; }) ==
              nodes.end());
}

}  // namespace

std::string_view to_string(ExtentKind kind) {
  return kind == ExtentKind::Rows ? "rows" : kind == ExtentKind::Window ? "window" : "checkpoint";
}

template <class Record>
std::string encode_record(const Record& record) {
  std::string bytes(1, version_of<Record>());
  util::OutputArchive archive(bytes);
  archive(record);
  return bytes;
}

template <class Record>
Result<Record> decode_record(util::Bytes bytes) {
  if (bytes.empty() || bytes.front() != std::byte{version_of<Record>()}) {
    return util::fail(ErrorCode::Damaged, "malformed record: its version isn't {}",
                      int{version_of<Record>()});
  }
  return util::decode<Record>(bytes.subspan(1), ErrorCode::Damaged, "record");
}

Result<ExtentRecord> decode_extent_record(util::Bytes bytes) {
  ExtentRecord record;
  if (is_version_1(bytes)) {
    SC_ASSIGN(record, decode_record<ExtentRecordV1>(bytes));
    record.stored_us = microseconds_of(record.file.id);
    if (record.metadata.kind == ExtentKind::Rows) {
      record.nodes = {{.key = record.node, .end = static_cast<uint32_t>(record.metadata.tokens.end)}};
    }
  } else {
    SC_ASSIGN(record, decode_record<ExtentRecord>(bytes));
  }
  if (record.metadata.kind > ExtentKind::Checkpoint || record.chaining > Chaining::LooseBlocks ||
      !has_sound_nodes(record)) {
    return util::fail(ErrorCode::Damaged, "malformed record: it contradicts itself");
  }
  return record;
}

Result<Footer> decode_footer(util::Bytes bytes) {
  if (!is_version_1(bytes)) {
    return decode_record<Footer>(bytes);
  }
  Footer footer;
  SC_ASSIGN(footer.blocks.emplace_back(), decode_record<BlockFooter>(bytes));
  footer.file_id = footer.blocks.front().file_id;
  return footer;
}

std::string encode_blocks(std::vector<BlockFooter> blocks) {
  return util::encode(BlockList{std::move(blocks)});
}

Result<std::vector<BlockFooter>> decode_blocks(util::Bytes bytes) {
  SC_ASSIGN(BlockList list, util::decode<BlockList>(bytes, ErrorCode::Damaged, "record"));
  return std::move(list.blocks);
}

#define SC_INSTANTIATE(Record)                       \
  template std::string encode_record(const Record&); \
  template Result<Record> decode_record(util::Bytes)

SC_INSTANTIATE(ExtentRecord);
SC_INSTANTIATE(ModelRecord);
SC_INSTANTIATE(HighWaterMarks);
SC_INSTANTIATE(JournalRecord);
SC_INSTANTIATE(Footer);
SC_INSTANTIATE(Clears);
SC_INSTANTIATE(std::vector<PinRecord>);
SC_INSTANTIATE(std::vector<Removal>);
SC_INSTANTIATE(eviction::PolicyState);
SC_INSTANTIATE(eviction::GhostState);
SC_INSTANTIATE(VolumeLabel);
SC_INSTANTIATE(WriteBalance);
SC_INSTANTIATE(uint64_t);

}  // namespace statecache::store
