#include "store/admin/pin_keeper.h"

#include "store/disk/state_file.h"
#include "util/clock.h"
#include "util/text.h"

namespace statecache::store {

// For the committer's thread.
Result<PinKeeper::Resolved> PinKeeper::resolve(const ExtentTree& tree,
                                               const std::optional<Manifest>& manifest, PinRecord record) {
  const NodeRef node = tree.map().find(record.node);
  const auto path = node && manifest ? tree.path_to(node, node.tokens().end) : std::nullopt;
  record.tokens = path ? longest_hit(*manifest, *path, record.tokens) : 0;
  if (record.tokens == 0) {
    return util::invalid("no part of that prefix can be restored, so there is nothing to pin");
  }
  // The pin is known by the node that it ends in.
  const NodeRef last = path->node_at(record.tokens - 1);
  record.node = last.key();
  record.end_key = last.extent->end_key;
  return Resolved{record, ranges_of(*manifest, *path, record.tokens)};
}

Result<std::optional<Manifest>> PinKeeper::manifest_of(const Digest& node) {
  const NodeRef found = map_.find(node);
  if (!found) {
    return std::nullopt;
  }
  return manifests_.find(found.extent->model->scope.manifest);
}

// After racing puts or a merge, a rebuilt index may cut an extent into other nodes.
void PinKeeper::find_moved_nodes(std::vector<PinRecord>& records) const {
  std::multimap<Digest, PinRecord*> by_end_key;
  for (PinRecord& record : records) {
    if (const NodeRef node = map_.find(record.node); !node || node.tokens().end < record.tokens) {
      by_end_key.emplace(record.end_key, &record);
    }
  }
  for (size_t shard = 0; shard < ExtentMap::kShards && !by_end_key.empty(); ++shard) {
    for (const ExtentPtr& extent : map_.extents_in(shard)) {
      for (auto [moved, end] = by_end_key.equal_range(extent->end_key); moved != end; ++moved) {
        PinRecord& record = *moved->second;
        if (extent->kind == ExtentKind::Rows && !extent->is_batch() &&
            extent->tokens.contains({record.tokens - 1, record.tokens})) {
          record.node = extent->nodes[extent->node_at(record.tokens - 1)].key;
        }
      }
    }
  }
}

Status PinKeeper::load() {
  return thread_.call([&]() -> Status {
    SC_ASSIGN(auto saved, load_state<std::vector<PinRecord>>(dir_.path_of(kPinsFile)));
    find_moved_nodes(saved);
    for (const PinRecord& record : saved) {
      SC_ASSIGN(const auto manifest, manifest_of(record.node));
      const Status restored = committer_.call([&](Catalog& catalog) -> Status {
        SC_ASSIGN(Resolved pin, resolve(catalog.tree(), manifest, record));
        catalog.pins().add(pin.record, std::move(pin.ranges));
        return {};
      });
      if (!restored) {
        log::warning("dropped the pin on {}, which is no longer stored", to_hex(record.node));
        is_unsaved_ = true;
      }
    }
    if (const uint64_t pinned = committer_.summary().pinned_bytes;
        pinned > max_pinned_bytes(*settings_.get())) {
      log::warning("pins hold {}, more than max_pinned_share allows; they are kept",
                   util::format_bytes(pinned));
    }
    return {};
  });
}

Status PinKeeper::save() {
  if (is_unsaved_) {
    const auto records = committer_.call([](Catalog& catalog) { return catalog.pins().records(); });
    SC_TRY(save_state(dir_.path_of(kPinsFile), records));
    is_unsaved_ = false;
  }
  return {};
}

Result<PinRecord> PinKeeper::add(const Digest& node, uint64_t max_tokens,
                                 std::optional<std::chrono::milliseconds> life) {
  SC_TRY(syncer_.sync_puts());  // a pin promises that the prefix stays
  const int64_t expires_us = life ? util::now_us() + *life / std::chrono::microseconds(1) : 0;
  return thread_.call(
      [&] { return add_now({.node = node, .tokens = max_tokens, .expires_us = expires_us}); });
}

Result<PinRecord> PinKeeper::add_now(const PinRecord& wanted) {
  SC_ASSIGN(const auto manifest, manifest_of(wanted.node));
  const uint64_t limit = max_pinned_bytes(*settings_.get());
  std::optional<PinRecord> earlier;
  std::vector<ExtentPtr> extents;
  const auto pin = [&](Catalog& catalog) -> Result<PinRecord> {
    PinTable& pins = catalog.pins();
    SC_ASSIGN(Resolved resolved, resolve(catalog.tree(), manifest, wanted));
    const PinTable::Key key{resolved.record.node, resolved.record.tokens};
    earlier = pins.find(key);
    if (!earlier && pins.size() >= kMaxPins) {
      return util::fail(ErrorCode::Busy, "there are {} pins, which is the limit", kMaxPins);
    }
    std::ranges::transform(resolved.ranges, std::back_inserter(extents), &FileRange::extent);
    pins.add(resolved.record, std::move(resolved.ranges));
    if (const uint64_t pinned = pins.pinned_bytes(); !earlier && pinned > limit) {
      pins.remove(key);
      return util::fail(ErrorCode::NoSpace, "pins would hold {}, and max_pinned_share allows {}",
                        util::format_bytes(pinned), util::format_bytes(limit));
    }
    return resolved.record;
  };
  SC_ASSIGN(const PinRecord record, committer_.call(pin));
  is_unsaved_ = true;
  const Status moved = mover_.persist(extents);
  if (const Status saved = moved ? save() : moved; !saved) {
    committer_.call([&](Catalog& catalog) {
      catalog.pins().remove({record.node, record.tokens});
      if (auto before = earlier ? resolve(catalog.tree(), manifest, *earlier) : saved.error()) {
        catalog.pins().add(before->record, std::move(before->ranges));
      }
    });
    return saved.error();
  }
  return record;
}

Result<size_t> PinKeeper::remove(const Digest& node) {
  return thread_.call([&]() -> Result<size_t> {
    SC_ASSIGN(const auto manifest, manifest_of(node));
    const size_t count = committer_.call([&](Catalog& catalog) {
      std::vector<PinRecord> records = catalog.pins().records_of(node);
      // A pin made through this node may end above it, at the last checkpoint or whole window.
      if (const auto above = resolve(catalog.tree(), manifest, {.node = node, .tokens = UINT64_MAX});
          above && records.empty()) {
        records = {above->record};
      }
      return std::ranges::count_if(records, [&](const PinRecord& record) {
        return catalog.pins().remove({record.node, record.tokens});
      });
    });
    is_unsaved_ |= count > 0;
    SC_TRY(save());
    return count;
  });
}

Status PinKeeper::sweep() {
  return thread_.call([&] {
    if (committer_.summary().pins > 0) {
      is_unsaved_ |= committer_.call([](Catalog& catalog) {
        const bool have_moved = catalog.take_pins_moved();
        return catalog.pins().sweep(util::now_us()) > 0 || have_moved;
      });
    }
    return save();
  });
}

}  // namespace statecache::store
