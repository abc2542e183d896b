// Which nodes the store holds, for whoever tells other machines. It owns no state. Thread-safe, but only one
// caller may take the changes.
#pragma once

#include "store/recovery/index_loader.h"

namespace statecache::store {

class Holdings {
 public:
  static constexpr size_t kShards = ExtentMap::kShards;

  // It borrows them all.
  Holdings(const ExtentMap& map, ManifestRegistry& manifests, const NodeLoader& loader, Committer& committer)
      : map_(map), manifests_(manifests), loader_(loader), committer_(committer) {}

  // Until then the other calls may leave nodes out.
  bool is_loaded() const { return !loader_.is_loading(); }
  bool has(const Digest& node) const { return static_cast<bool>(map_.find(node)); }
  std::vector<Digest> nodes_in(size_t shard) const { return map_.sorted_keys_in(shard); }
  // The nodes that came or went since the last call. Nothing if they aren't known, as at the first call.
  std::optional<std::vector<Digest>> take_changed();

  std::vector<ModelNamespace> models() const;
  Result<std::optional<Manifest>> manifest(const Digest& id) { return manifests_.find(id); }

 private:
  const ExtentMap& map_;
  ManifestRegistry& manifests_;
  const NodeLoader& loader_;
  Committer& committer_;
};

}  // namespace statecache::store
