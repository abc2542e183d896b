// Changes to the index that haven't been written yet. They reach the disk in order, and together or not at
// all. For one thread.
#pragma once

#include <span>

#include "store/index/database.h"
#include "store/index/records.h"

namespace statecache::store {

// The first byte of a key. docs/store-format.md specifies the rest.
constexpr char kExtentTag = 'E';
constexpr char kHighWaterTag = 'H';
constexpr char kJournalTag = 'J';
constexpr char kInnerNodeTag = 'K';
constexpr char kVersion1TokensTag = 'T';
constexpr char kModelTag = 'U';
constexpr char kWatermarkTag = 'W';

std::string node_key(char tag, const Digest& node);
std::string extent_key(const ExtentId& id);
std::string journal_key(uint64_t sequence);

class IndexBatch {
 public:
  void add_extent(const ExtentRecord& record);
  // For an extent whose nodes are in the index already.
  void update_extent(const ExtentRecord& record);
  void remove_extent(const ExtentId& id, std::span<const Node> nodes);

  void set_model(const ModelRecord& record);
  void remove_model(const ModelNamespace& scope);
  void set_high_water_marks(const HighWaterMarks& marks);
  // Version 1 kept each node's tokens here as well as in its file.
  void remove_version_1_tokens();

  void add_journal(const JournalRecord& record);
  // Puts up to `sequence` are on the disk, so their journal records go.
  void set_watermark(uint64_t previous, uint64_t sequence);

  const std::vector<IndexChange>& changes() const { return changes_; }
  void clear() { changes_.clear(); }

 private:
  void put(std::string key, std::string value) {
    changes_.push_back({IndexChange::Put, std::move(key), std::move(value)});
  }
  void remove(std::string key) { changes_.push_back({IndexChange::Delete, std::move(key)}); }

  std::vector<IndexChange> changes_;
};

}  // namespace statecache::store
