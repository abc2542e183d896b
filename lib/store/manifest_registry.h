// The manifests that stored state was written under, each in a small synced file. Thread-safe.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "statecache/manifest.h"

namespace statecache::store {

class ManifestRegistry {
 public:
  // Keeps a manifest registered while a put is being committed under it.
  using Claim = std::shared_ptr<const Manifest>;

  explicit ManifestRegistry(std::string directory) : directory_(std::move(directory)) {}

  // A damaged file is removed. The next put under that manifest brings its state back within reach.
  Status load();

  std::optional<Manifest> find(const Digest& id) const;
  std::vector<Manifest> all() const;
  size_t size() const;

  // Saves the manifest if it is new. It replaces nothing, so the first label stays.
  Result<Claim> add(const Manifest& manifest);

  // Removes the unclaimed manifests that `used` leaves out. It is called once no new claim can arise.
  void remove_unused(const std::function<std::set<Digest>()>& used);

 private:
  std::string path_of(const Digest& id) const;

  const std::string directory_;
  std::mutex change_mutex_;   // held across file I/O, which must not delay lookups
  mutable std::mutex mutex_;  // guards manifests_
  std::map<Digest, Claim> manifests_;
};

}  // namespace statecache::store
