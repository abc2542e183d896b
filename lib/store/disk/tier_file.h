// What the shared tier keeps with the store, such as the clears that it has yet to send. The store doesn't
// read it, but keeps it in memory, so that it outlasts the disk that it lies on. Thread-safe.
#pragma once

#include "store/disk/data_dir.h"

namespace statecache::store {

class TierFile {
 public:
  struct Version {
    uint64_t changes = 0;
    std::shared_ptr<const std::string> content;  // null without a file
  };

  explicit TierFile(const DataDir& dir) : dir_(dir) {}

  std::string path() const { return dir_.path_of(kTierFile); }
  Version latest() const { return latest_.get(); }

  Status load();
  Status save(std::string content);
  // For a new home.
  Status save_again();

 private:
  const DataDir& dir_;
  util::Guarded<Version> latest_;
  util::WorkerThread writer_;  // last, so that it ends first
};

}  // namespace statecache::store
