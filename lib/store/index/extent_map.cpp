#include "store/index/extent_map.h"

#include <algorithm>

namespace statecache::store {

NodeRef ExtentMap::find_even_if_detached(const Digest& key) const {
  const Shard& shard = shards_[key[0]];
  const util::MutexLock lock(shard.mutex);
  const auto found = shard.slots.find(key);
  return found == shard.slots.end() ? NodeRef() : NodeRef{ExtentPtr(found->extent), found->node};
}

NodeRef ExtentMap::find(const Digest& key) const {
  NodeRef node = find_even_if_detached(key);
  return node && node.extent->model->is_detached ? NodeRef() : node;
}

Attachments ExtentMap::attachments_of(const Extent& extent) const {
  if (!extent.has_attachments) {
    return nullptr;
  }
  const Shard& shard = shards_[extent.nodes[0].key[0]];
  const util::MutexLock lock(shard.mutex);
  const auto found = shard.attachments.find(&extent);
  return found == shard.attachments.end() ? nullptr : found->second;
}

std::vector<Digest> ExtentMap::sorted_keys_in(size_t shard) const {
  std::vector<Digest> keys;
  {
    const Shard& own = shards_[shard];
    const util::MutexLock lock(own.mutex);
    for (const Slot& slot : own.slots) {
      if (!slot.extent->model->is_detached) {
        keys.push_back(ByKey::key(slot));
      }
    }
  }
  std::ranges::sort(keys);
  return keys;
}

std::vector<ExtentPtr> ExtentMap::extents_in(size_t shard) const {
  std::vector<ExtentPtr> extents;
  const Shard& own = shards_[shard];
  const util::MutexLock lock(own.mutex);
  for (const Slot& slot : own.slots) {
    if (slot.node != 0 || slot.extent->model->is_detached) {
      continue;
    }
    const ExtentPtr extent(slot.extent);
    extents.push_back(extent);
    if (const auto found = own.attachments.find(extent.get()); found != own.attachments.end()) {
      extents.insert(extents.end(), found->second->begin(), found->second->end());
    }
  }
  return extents;
}

bool ExtentMap::has_model(const ModelNamespace& scope) const {
  const util::MutexLock lock(models_mutex_);
  return models_.contains(scope);
}

std::vector<std::pair<ModelNamespace, Totals>> ExtentMap::models() const {
  const util::MutexLock lock(models_mutex_);
  return {models_.begin(), models_.end()};
}

void ExtentMap::insert(Extent& extent) {
  // The first node comes last, since it is what makes the others reachable.
  for (size_t node = extent.nodes.size(); node-- > 0;) {
    const Digest& key = extent.nodes[node].key;
    Shard& shard = shards_[key[0]];
    const Slot slot{&extent, static_cast<uint16_t>(node)};
    const util::MutexLock lock(shard.mutex);
    if (const auto [other, is_new] = shard.slots.insert(slot); !is_new) {
      shard.slots.erase(other);
      shard.slots.insert(slot);
    }
  }
}

void ExtentMap::erase(Extent& extent) {
  for (const Node& node : extent.nodes) {
    Shard& shard = shards_[node.key[0]];
    const util::MutexLock lock(shard.mutex);
    if (const auto found = shard.slots.find(node.key);
        found != shard.slots.end() && found->extent == &extent) {
      shard.slots.erase(found);
    }
  }
  set_attachments(extent, {});
}

void ExtentMap::set_attachments(Extent& extent, std::vector<ExtentPtr> attachments) {
  if (attachments.empty() && !extent.has_attachments) {
    return;
  }
  extent.has_attachments = true;
  // The old list is freed after the lock is released.
  Attachments list = std::make_shared<const std::vector<ExtentPtr>>(std::move(attachments));
  Shard& shard = shards_[extent.nodes[0].key[0]];
  const util::MutexLock lock(shard.mutex);
  const auto entry = shard.attachments.try_emplace(&extent).first;
  entry->second.swap(list);
  if (entry->second->empty()) {
    shard.attachments.erase(entry);
  }
}

void ExtentMap::set_totals(const ModelNamespace& scope, const Totals& totals) {
  const util::MutexLock lock(models_mutex_);
  if (totals.files() == 0) {
    models_.erase(scope);
  } else {
    models_[scope] = totals;
  }
}

}  // namespace statecache::store
