// Learns from requests, hit or miss, which blocks are asked for again, and how soon. It decides no hit, which
// is why short keys will do. Not thread-safe.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "eviction/reuse_estimate.h"

namespace statecache::eviction {

// A block's last use, remembered whether or not the block is still stored.
struct LastAccess {
  uint64_t tick = 0;  // 0 for an empty slot
  uint32_t tag = 0;
  uint16_t sample = 0;  // its place among the samples, plus 1; 0 for none
  AccessClass access_class = 0;
  uint8_t turn = 0;  // how often its conversation had been continued
  uint8_t uses = 0;
  bool awaited = false;  // a request lacked it, and its put is yet to come
  // These two aren't saved, since a conversation's next turns bring them back.
  bool ended_prompt = false;  // it was one of its prompt's last two blocks
  uint8_t gap = 0;  // the usual ticks between its conversation's turns, as 1 + 8 log2; 0 if it had only one

  template <class Archive>
  void serialize(Archive& archive) {
    archive(tick, tag, sample, access_class, turn, uses, awaited);
  }
};

// All that a ReuseTracker has learned.
struct PolicyState {
  uint64_t now = 0;
  uint64_t samples_begun = 0;
  std::vector<LastAccess> history;
  std::vector<ReuseSample> samples;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(now, samples_begun, history, samples);
  }
};

// A prompt, as the policy sees it. It borrows the keys.
struct Request {
  std::span<const uint64_t> keys;  // well mixed; one for each block, in order
  size_t stored = 0;               // how many of the first are in the store
  bool ends_short = false;         // its last block isn't full
};

class ReuseTracker {
 public:
  // The history that a store of large blocks starts with, and the most that any gets.
  static constexpr size_t kUsualHistory = 1 << 16;
  static constexpr size_t kMaxHistory = 1 << 20;

  ReuseTracker() { resize(0); }

  // Sizes the history to 16 times the blocks stored, within `least` and kMaxHistory. Quick unless that
  // changes it.
  void fit(size_t stored_blocks, size_t least);

  // Each gives the rank of every block.
  std::vector<EvictionRank> note_lookup(const Request& request);
  // A put that follows its lookup, or adds the reply, is no new request.
  std::vector<EvictionRank> note_put(const Request& request);

  // As of its last use, or of no class if that is forgotten.
  EvictionRank rank_of_block(uint64_t key);
  uint64_t now() const { return state_.now; }
  // After a crash, the saved clock may be behind the ranks in the index.
  void catch_up(uint64_t tick) { state_.now = std::max(state_.now, tick); }
  const ReuseEstimate& estimate();

  PolicyState state() const;
  void restore(PolicyState saved);

 private:
  void resize(size_t slots);
  std::span<LastAccess> set_of(uint32_t tag);
  LastAccess* find(uint64_t key);
  LastAccess& add(uint32_t tag);
  void end_sample(LastAccess& access, bool reused);
  void begin_sample(LastAccess& access, size_t blocks);
  uint8_t note_turn(const LastAccess& previous);
  AccessClass pace_of(uint8_t gap) const;
  EvictionRank rank_of(AccessClass access_class) const;
  void sample_runs(std::span<const uint64_t> keys, std::span<const EvictionRank> ranks);

  PolicyState state_;  // its history is a set-associative table, and its samples a ring
  size_t max_samples_ = 0;
  uint64_t sample_interval_ = 1;  // in requests
  std::optional<ReuseEstimate> estimate_;
  uint64_t estimate_tick_ = 0;
  double mean_gap_ = 0;  // over all conversations, as in LastAccess
  uint64_t turns_ = 0;
};

}  // namespace statecache::eviction
