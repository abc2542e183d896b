// What an operator can see of a running store. It owns no state. Thread-safe. All but models() wait for the
// index to be loaded.
#pragma once

#include "store/recovery/index_loader.h"

namespace statecache::store {

constexpr size_t kMinIdDigits = 4;

struct ModelInfo {
  ModelNamespace key;
  std::optional<Manifest> manifest;  // nothing if its file was lost
  Totals totals;
};

// A node in which a stored prompt ends, or that has a checkpoint or a pin.
struct PrefixInfo {
  Digest id{};
  ModelNamespace scope;
  uint64_t tokens = 0;
  std::vector<uint64_t> checkpoints;  // the lengths, within the node
  std::vector<PinRecord> pins;
  std::string writer;
  int64_t last_used_us = 0;
  uint32_t uses = 0;
};

struct ListRequest {
  ModelFilter filter;
  bool pinned_only = false;
  std::optional<Digest> after;
  size_t limit = 100;
};

struct ListPage {
  std::vector<PrefixInfo> prefixes;  // by id
  std::optional<Digest> next;        // the next request's `after`; nothing at the end
};

class Inspector {
 public:
  // It borrows them all.
  Inspector(const ExtentMap& map, ManifestRegistry& manifests, IndexLoader& loader, Committer& committer)
      : map_(map), manifests_(manifests), loader_(loader), committer_(committer) {}

  std::vector<ModelInfo> models();
  Result<ListPage> list(const ListRequest& request);

  // Each takes the first kMinIdDigits or more hex digits of an id, if only one has them.
  Result<Digest> find_manifest(std::string_view digits);
  Result<Digest> find_prefix(std::string_view digits);

 private:
  const ExtentMap& map_;
  ManifestRegistry& manifests_;
  IndexLoader& loader_;
  Committer& committer_;
};

}  // namespace statecache::store
