// Reads what an IndexBatch wrote. Only a start and fsck do: a running store has it all in memory. It borrows
// the database. Thread-safe.
#pragma once

#include <optional>

#include "store/index/database.h"
#include "store/index/records.h"

namespace statecache::store {

class IndexReader {
 public:
  explicit IndexReader(const Database& database) : database_(database) {}

  // Nothing if the index was never completed: it is new, or a rebuild was cut short.
  Result<std::optional<uint64_t>> watermark() const;
  // Nothing in an index that has no totals either, as in version 1.
  Result<std::optional<HighWaterMarks>> high_water_marks() const;
  Result<std::vector<ModelRecord>> models() const;
  Result<std::vector<JournalRecord>> journal_after(uint64_t sequence) const;

  // The extent with that node, wherever in it the node lies. Empty if there is none.
  Result<ExtentGroup> group_with(const Digest& node) const;
  // The next few groups in order of their first nodes. Empty at the end.
  Result<std::vector<ExtentGroup>> groups_after(const std::optional<Digest>& after) const;

 private:
  Result<std::vector<ExtentGroup>> scan_groups(const std::string& begin, const std::string& end) const;
  template <class Record>
  Result<std::vector<Record>> scan_records(const std::string& begin) const;

  const Database& database_;
};

}  // namespace statecache::store
