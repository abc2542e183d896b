#include "store/pins.h"

#include "store/matcher.h"
#include "store/state_file.h"
#include "util/fail.h"
#include "util/log.h"
#include "util/text.h"

namespace statecache::store {

namespace {

void find_moved_nodes(PrefixTree& tree, std::vector<PinRecord>& records) {
  std::multimap<Digest, PinRecord*> by_end_key;
  for (PinRecord& record : records) {
    if (const Entry* node = tree.find(record.node); node == nullptr || node->end_key != record.end_key) {
      by_end_key.emplace(record.end_key, &record);
    }
  }
  if (by_end_key.empty()) {
    return;
  }
  tree.for_each([&](const Entry& entry) {
    for (auto [moved, end] = by_end_key.equal_range(entry.end_key); moved != end; ++moved) {
      moved->second->node = entry.node;
    }
  });
}

}  // namespace

Pins::~Pins() {
  release_if([](const Pin&) { return true; });
}

Result<Pins::Pin> Pins::hold(PinRecord record) {
  Entry* node = core_.tree.find(record.node);
  const auto path = node == nullptr ? std::nullopt : path_to(node, node->tokens.end);
  const auto manifest = path ? core_.manifests.find(node->scope->key.manifest) : std::nullopt;
  record.tokens = manifest ? longest_hit(*manifest, *path, record.tokens) : 0;
  if (record.tokens == 0) {
    return util::invalid("no part of that prefix can be restored, so there is nothing to pin");
  }
  Pin pin{record};
  for (const Share& share : shares_of(*manifest, *path, record.tokens)) {
    pin.held.push_back(share.entry);
    core_.tree.hold(*share.entry, true);
  }
  // The pin is known by the node that it ends in, which it holds.
  const Entry& last = *path->step_of(record.tokens - 1).node;
  pin.record.node = last.node;
  pin.record.end_key = last.end_key;
  return pin;
}

void Pins::release(const Pin& pin) {
  for (Entry* entry : pin.held) {
    core_.tree.release(*entry, true);
  }
}

template <class Predicate>
size_t Pins::release_if(const Predicate& predicate) {
  const TreeLock lock(core_);
  const size_t count = std::erase_if(pins_, [&](const auto& item) {
    if (!predicate(item.second)) {
      return false;
    }
    release(item.second);
    return true;
  });
  unsaved_ |= count > 0;
  return count;
}

Status Pins::save() {
  if (!unsaved_) {
    return {};
  }
  std::vector<PinRecord> all;
  {
    const TreeLock lock(core_);
    all = records();
  }
  SC_TRY(save_state(core_.dir.path_of(kPinsFile), all));
  unsaved_ = false;
  return {};
}

Status Pins::load() {
  const std::lock_guard change_lock(change_mutex_);
  SC_ASSIGN(auto saved, load_state<std::vector<PinRecord>>(core_.dir.path_of(kPinsFile)));
  const TreeLock lock(core_);
  find_moved_nodes(core_.tree, saved);
  for (const PinRecord& record : saved) {
    const auto pin = hold(record);
    if (pin && !pins_.try_emplace({pin->record.node, pin->record.tokens}, *pin).second) {
      release(*pin);
    }
    if (!pin) {
      log::warning("dropped the pin on {}, which is no longer stored", to_hex(record.node));
      unsaved_ = true;
    }
  }
  return {};
}

Result<PinRecord> Pins::add(const Digest& node, uint64_t max_tokens,
                            std::optional<std::chrono::milliseconds> life) {
  const std::lock_guard change_lock(change_mutex_);
  PinRecord record{.node = node, .tokens = max_tokens};
  std::optional<int64_t> earlier_expiry_us;
  {
    const TreeLock lock(core_);
    record.expires_us = life ? core_.now_us() + *life / std::chrono::microseconds(1) : 0;
    SC_ASSIGN(Pin pin, hold(record));
    record = pin.record;
    const uint64_t pinned = core_.tree.pinned_bytes();
    const uint64_t limit = max_pinned_bytes(core_.settings);
    if (const auto same = pins_.find({record.node, record.tokens}); same != pins_.end()) {
      release(pin);
      earlier_expiry_us = std::exchange(same->second.record.expires_us, record.expires_us);
    } else if (pinned > limit || pins_.size() >= kMaxPins) {
      release(pin);
      return pinned > limit
                 ? util::fail(ErrorCode::NoSpace, "pins would hold {}, and max_pinned_share allows {}",
                              util::format_bytes(pinned), util::format_bytes(limit))
                 : util::fail(ErrorCode::Busy, "there are {} pins, which is the limit", kMaxPins);
    } else {
      pins_.emplace(Key{record.node, record.tokens}, std::move(pin));
    }
    unsaved_ = true;
  }
  if (const Status saved = save(); !saved) {
    const TreeLock lock(core_);
    const auto pin = pins_.find({record.node, record.tokens});
    if (earlier_expiry_us) {
      pin->second.record.expires_us = *earlier_expiry_us;
    } else {
      release(pin->second);
      pins_.erase(pin);
    }
    return saved.error();
  }
  return record;
}

Result<size_t> Pins::remove(const Digest& node) {
  const std::lock_guard change_lock(change_mutex_);
  size_t count = release_if([&](const Pin& pin) { return pin.record.node == node; });
  // A pin made through this node may end above it, at the last checkpoint or whole window.
  if (count == 0) {
    std::optional<Key> above;
    {
      const TreeLock lock(core_);
      if (Entry* entry = core_.tree.find(node)) {
        if (const auto pin = hold({.node = node, .tokens = entry->tokens.end})) {
          above = {pin->record.node, pin->record.tokens};
          release(*pin);
        }
      }
    }
    count = release_if([&](const Pin& pin) { return Key{pin.record.node, pin.record.tokens} == above; });
  }
  SC_TRY(save());
  return count;
}

Status Pins::sweep() {
  const std::lock_guard change_lock(change_mutex_);
  release_if([&](const Pin& pin) {
    if (std::ranges::any_of(pin.held, [](const Entry* entry) { return entry->state != EntryState::Live; })) {
      log::warning("dropped the pin on {}: a part of it was removed", to_hex(pin.record.node));
      return true;
    }
    return pin.record.expires_us != 0 && pin.record.expires_us <= core_.now_us();
  });
  return save();
}

std::vector<PinRecord> Pins::records() const {
  std::vector<PinRecord> all;
  all.reserve(pins_.size());
  for (const auto& [key, pin] : pins_) {
    all.push_back(pin.record);
  }
  return all;
}

std::vector<PinRecord> Pins::records_of(const Digest& node) const {
  std::vector<PinRecord> found;
  for (auto pin = pins_.lower_bound({node, 0}); pin != pins_.end() && pin->first.first == node; ++pin) {
    found.push_back(pin->second.record);
  }
  return found;
}

}  // namespace statecache::store
