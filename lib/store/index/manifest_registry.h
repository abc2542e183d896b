// The manifests that stored state was written under, each in a small synced file that is read when it is
// first needed. Thread-safe. No file is touched under its lock.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "statecache/manifest.h"
#include "util/mutex.h"

namespace statecache::store {

class ManifestRegistry {
 public:
  // Keeps a manifest registered while a put is being committed under it.
  using Claim = std::shared_ptr<const void>;

  // The directory may change while the store runs.
  explicit ManifestRegistry(std::function<std::string()> directory) : directory_(std::move(directory)) {}

  // Learns which manifests there are, from the files' names.
  Status open();

  // A damaged file is removed. The next put under that manifest brings its state back within reach.
  Result<std::optional<Manifest>> find(const Digest& id);
  // The same, where one that can't be read just now may count as unknown.
  std::optional<Manifest> find_readable(const Digest& id) {
    auto found = find(id);
    return found ? *std::move(found) : std::nullopt;
  }
  // Never waits for the disk.
  std::optional<Manifest> find_cached(const Digest& id) const;
  bool contains(const Digest& id) const;
  size_t size() const;
  std::vector<Digest> ids() const;
  // Rises whenever one is added or removed.
  uint64_t changes() const { return changes_; }

  // Saves the manifest if it is new. It replaces nothing, so the first label stays.
  Result<Claim> add(const Manifest& manifest);

  // Removes the unclaimed manifests that `used` leaves out.
  void remove_unused(const std::function<std::set<Digest>()>& used);

 private:
  struct Entry {
    std::optional<Manifest> manifest;  // nothing until it has been read
    Claim claim = std::make_shared<int>();
    uint64_t claims_made = 0;
  };

  // A thread's exclusive use of one manifest's file.
  class FileTurn;

  std::string path_of(const Digest& id) const;
  std::optional<Claim> claim_if_cached(const Digest& id);
  Result<std::optional<Manifest>> read(const Digest& id);

  const std::function<std::string()> directory_;
  std::atomic<uint64_t> changes_ = 0;
  mutable util::Mutex mutex_;
  util::CondVar file_released_;
  std::map<Digest, Entry> entries_ SC_GUARDED_BY(mutex_);
  std::set<Digest> files_in_use_ SC_GUARDED_BY(mutex_);
};

}  // namespace statecache::store
