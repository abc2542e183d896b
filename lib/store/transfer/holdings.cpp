#include "store/transfer/holdings.h"

namespace statecache::store {

std::optional<std::vector<Digest>> Holdings::take_changed() {
  const auto touched =
      committer_.call([](Catalog& catalog) { return catalog.tree().changes().take_touched(); });
  if (!touched) {
    return std::nullopt;
  }
  std::vector<Digest> nodes;
  for (const ExtentPtr& extent : *touched) {
    std::ranges::transform(extent->nodes, std::back_inserter(nodes), &Node::key);
  }
  return nodes;
}

std::vector<ModelNamespace> Holdings::models() const {
  std::vector<ModelNamespace> scopes;
  for (auto& [scope, totals] : map_.models()) {
    scopes.push_back(std::move(scope));
  }
  return scopes;
}

}  // namespace statecache::store
