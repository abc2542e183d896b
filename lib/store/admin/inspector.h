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

// A node in which a stored prompt ends, or that has a checkpoint or a pin. In a ranking, also a prefix that
// several prompts share, with the id of the node in which it ends.
struct PrefixInfo {
  Digest id{};
  ModelNamespace scope;
  uint64_t tokens = 0;
  std::vector<uint64_t> checkpoints;  // the lengths, within the node
  std::vector<PinRecord> pins;
  std::string writer;
  int64_t last_used_us = 0;
  uint64_t uses = 0;      // the requests that went this far, the first one included
  uint64_t branches = 0;  // for a shared prefix: how many prompts part there

  uint64_t reused_tokens() const { return tokens * (std::max<uint64_t>(uses, 1) - 1); }
};

enum class Ranking : bool { ByUses, ByReusedTokens };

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
  // The first `limit`, greatest first. It ignores `after`.
  Result<std::vector<PrefixInfo>> rank(const ListRequest& request, Ranking ranking);

  // Each takes the first kMinIdDigits or more hex digits of an id, if only one has them. A manifest also goes
  // by its label.
  Result<Digest> find_manifest(std::string_view name);
  Result<Digest> find_prefix(std::string_view digits);

 private:
  // Calls `visit` on the committer's thread for the nodes after that one, by id, while it gives true.
  Status visit_nodes(const ListRequest& request, const std::optional<Digest>& after,
                     const std::function<bool(Catalog&, const NodeRef&)>& visit);

  const ExtentMap& map_;
  ManifestRegistry& manifests_;
  IndexLoader& loader_;
  Committer& committer_;
};

}  // namespace statecache::store
