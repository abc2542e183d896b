// When each object was last used, by the use logs of all daemons. For one run of `gc`, on one thread.
#pragma once

#include <unordered_map>

#include "remote/bucket/use_log.h"
#include "remote/names.h"
#include "remote/s3/bucket.h"

namespace statecache::remote {

// The lowest goes first. A use covers all of a prompt up to some length, so a tail never outranks its head.
struct Rank {
  int64_t used_us = 0;
  int64_t minus_position = 0;

  auto operator<=>(const Rank&) const = default;
};

class LastUses {
 public:
  // It borrows the bucket.
  explicit LastUses(s3::Bucket& bucket) : bucket_(bucket) {}

  // Reads the latest logs, up to a limit.
  Status load();

  // An object that no log names counts as used when it was uploaded.
  Rank rank_of(const s3::Object& object, const Place& place) const;

  // A log is needed while it has the last use of an object that stays.
  void keep(const s3::Object& object, const Place& place);
  void keep_none();
  // Also deletes those that were damaged, or past the limit.
  Status remove_needless_logs();

 private:
  struct Entry {
    int64_t used_us = 0;
    uint32_t position = 0;
    uint32_t log = 0;  // its place in logs_
  };
  struct Log {
    std::string name;
    bool is_needed = false;
    bool is_from_later_release = false;
  };

  Status read(std::span<const s3::Object> objects);
  std::vector<Entry> entries_of(const s3::Object& object, const Place& place) const;

  s3::Bucket& bucket_;
  std::vector<Log> logs_;                        // by name
  std::unordered_map<uint64_t, Entry> entries_;  // by id
};

// Deletes the logs whose names sort after that one, or all if it is empty.
Status remove_use_logs(s3::Bucket& bucket, const std::string& after = {});

}  // namespace statecache::remote
