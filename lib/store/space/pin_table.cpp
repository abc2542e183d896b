#include "store/space/pin_table.h"

#include "util/log.h"

namespace statecache::store {

void PinTable::count(const Pin& pin, bool is_added) {
  ++changes_;
  for (const FileRange& range : pin.ranges) {
    Extent& extent = *range.extent;
    if (is_added && extent.tree.pins++ == 0) {
      pinned_bytes_ += extent.disk_bytes();
      ++extent.model->pinned_extents;
    } else if (!is_added && --extent.tree.pins == 0) {
      pinned_bytes_ -= extent.disk_bytes();
      --extent.model->pinned_extents;
    }
  }
}

void PinTable::add(const PinRecord& record, std::vector<FileRange> ranges) {
  const Key key{record.node, record.tokens};
  Pin pin{record, std::move(ranges), ExtentRefs(tracker_)};
  pin.refs.add_all(pin.ranges);
  count(pin, true);
  remove(key);
  pins_.emplace(key, std::move(pin));
}

bool PinTable::remove(const Key& key) {
  const auto found = pins_.find(key);
  if (found == pins_.end()) {
    return false;
  }
  count(found->second, false);
  pins_.erase(found);
  return true;
}

size_t PinTable::sweep(int64_t now_us) {
  const auto is_lost = [](const FileRange& range) { return range.extent->is_gone(); };
  std::vector<Key> ended;
  for (const auto& [key, pin] : pins_) {
    if (std::ranges::any_of(pin.ranges, is_lost)) {
      log::warning("dropped the pin on {}: a part of it was removed", to_hex(pin.record.node));
      ended.push_back(key);
    } else if (pin.record.expires_us != 0 && pin.record.expires_us <= now_us) {
      ended.push_back(key);
    }
  }
  for (const Key& key : ended) {
    remove(key);
  }
  return ended.size();
}

bool PinTable::replace(std::span<const ExtentPtr> originals, const ExtentPtr& copy) {
  if (std::ranges::none_of(originals, [](const ExtentPtr& original) { return original->tree.pins > 0; })) {
    return false;
  }
  const auto place_in_copy = [&](const Digest& key) {
    return static_cast<uint32_t>(std::ranges::find(copy->nodes, key, &Node::key) - copy->nodes.begin());
  };
  std::vector<std::pair<PinRecord, std::vector<FileRange>>> moved;
  for (const auto& [key, pin] : pins_) {
    std::vector<FileRange> ranges = pin.ranges;
    bool has_moved = false;
    // A range that the copy lacks stays as it is, and sweep() then ends its pin.
    for (FileRange& range : ranges) {
      if (std::ranges::count(originals, range.extent) > 0 &&
          place_in_copy(range.last_node().key()) < copy->nodes.size()) {
        range = {copy, range.tokens, place_in_copy(range.extent->nodes[range.first_node].key)};
        has_moved = true;
      }
    }
    if (has_moved) {
      PinRecord& record = moved.emplace_back(pin.record, std::move(ranges)).first;
      record.end_key = place_in_copy(record.node) < copy->nodes.size() ? copy->end_key : record.end_key;
    }
  }
  for (auto& [record, ranges] : moved) {
    add(record, std::move(ranges));
  }
  return !moved.empty();
}

std::optional<PinRecord> PinTable::find(const Key& key) const {
  const auto found = pins_.find(key);
  return found == pins_.end() ? std::nullopt : std::optional(found->second.record);
}

bool PinTable::covers(const NodeRef& node) const {
  const auto has_node = [&](const FileRange& range) {
    return range.extent == node.extent && range.first_node <= node.index &&
           node.index <= range.last_node().index;
  };
  return node.extent->tree.pins > 0 && std::ranges::any_of(pins_, [&](const auto& pin) {
           return std::ranges::any_of(pin.second.ranges, has_node);
         });
}

std::vector<PinRecord> PinTable::records() const {
  std::vector<PinRecord> all;
  all.reserve(pins_.size());
  for (const auto& [key, pin] : pins_) {
    all.push_back(pin.record);
  }
  return all;
}

std::vector<PinRecord> PinTable::records_of(const Digest& node) const {
  std::vector<PinRecord> found;
  for (auto pin = pins_.lower_bound({node, 0}); pin != pins_.end() && pin->first.first == node; ++pin) {
    found.push_back(pin->second.record);
  }
  return found;
}

}  // namespace statecache::store
