#include "store/index/index_batch.h"

namespace statecache::store {
namespace {

// Big-endian, so that keys sort by number.
std::string number_bytes(uint64_t number) {
  const uint64_t swapped = __builtin_bswap64(number);
  return std::string(util::as_text(std::as_bytes(std::span(&swapped, 1))));
}

std::string_view bytes_of(const Digest& digest) {
  return util::as_text(std::as_bytes(std::span(digest)));
}

std::string model_key(const ModelNamespace& scope) {
  return node_key(kModelTag, scope.manifest) + scope.namespace_name;
}

}  // namespace

std::string node_key(char tag, const Digest& node) {
  std::string key(1 + node.size(), tag);
  std::memcpy(key.data() + 1, node.data(), node.size());
  return key;
}

// An extent sorts just before its attachments.
std::string extent_key(const ExtentId& id) {
  const std::string key = node_key(kExtentTag, id.node) + static_cast<char>(id.kind);
  return id.kind == ExtentKind::Rows ? key : key + number_bytes(id.file_id);
}

std::string journal_key(uint64_t sequence) {
  return kJournalTag + number_bytes(sequence);
}

void IndexBatch::add_extent(const ExtentRecord& record) {
  update_extent(record);
  for (size_t node = 1; node < record.nodes.size(); ++node) {
    put(node_key(kInnerNodeTag, record.nodes[node].key), std::string(bytes_of(record.node)));
  }
}

void IndexBatch::update_extent(const ExtentRecord& record) {
  put(extent_key(record.id()), encode_record(record));
}

void IndexBatch::remove_extent(const ExtentId& id, std::span<const Node> nodes) {
  remove(extent_key(id));
  for (size_t node = 1; node < nodes.size(); ++node) {
    remove(node_key(kInnerNodeTag, nodes[node].key));
  }
}

void IndexBatch::set_model(const ModelRecord& record) {
  put(model_key(record.scope), encode_record(record));
}

void IndexBatch::remove_model(const ModelNamespace& scope) {
  remove(model_key(scope));
}

void IndexBatch::set_high_water_marks(const HighWaterMarks& marks) {
  put({kHighWaterTag}, encode_record(marks));
}

void IndexBatch::remove_version_1_tokens() {
  changes_.push_back({IndexChange::DeleteUpToValue, {kVersion1TokensTag}, {kVersion1TokensTag + 1}});
}

void IndexBatch::add_journal(const JournalRecord& record) {
  put(journal_key(record.sequence), encode_record(record));
}

void IndexBatch::set_watermark(uint64_t previous, uint64_t sequence) {
  for (uint64_t done = previous + 1; done <= sequence; ++done) {
    remove(journal_key(done));
  }
  put({kWatermarkTag}, number_bytes(sequence));
}

}  // namespace statecache::store
