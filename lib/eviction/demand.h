// Learns from requests, hit or miss, which blocks are asked for again, and how soon. It decides no hit, which
// is why short keys will do. Not thread-safe.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "eviction/outlook.h"

namespace statecache::eviction {

// A block's last use, remembered whether or not the block is still stored.
struct Sighting {
  uint64_t tick = 0;  // 0 for an empty slot
  uint32_t tag = 0;
  uint16_t watch = 0;  // its place among the watches, plus 1; 0 for none
  Cohort cohort = 0;
  uint8_t turn = 0;  // how often its conversation had been continued
  uint8_t uses = 0;
  bool awaited = false;  // a request lacked it, and its put is yet to come

  template <class Archive>
  void serialize(Archive& archive) {
    archive(tick, tag, watch, cohort, turn, uses, awaited);
  }
};

// All that a Demand has learned.
struct Lessons {
  uint64_t now = 0;
  uint64_t watches_begun = 0;
  std::vector<Sighting> sightings;
  std::vector<Watch> watches;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(now, watches_begun, sightings, watches);
  }
};

// A prompt, as the policy sees it. It borrows the keys.
struct Request {
  std::span<const uint64_t> keys;  // well mixed; one for each block, in order
  size_t stored = 0;               // how many of the first are in the store
  bool ends_short = false;         // its last block isn't full
};

class Demand {
 public:
  // The history that a store of large blocks starts with, and the most that any gets.
  static constexpr size_t kUsualHistory = 1 << 16;
  static constexpr size_t kMaxHistory = 1 << 20;

  Demand() { resize(0); }

  // Sizes the history to 16 times the blocks stored, within `least` and kMaxHistory. Quick unless that
  // changes it.
  void fit(size_t stored_blocks, size_t least);

  // Each gives the standing of every block.
  std::vector<Standing> note_lookup(const Request& request);
  // A put that follows its lookup, or adds the reply, is no new request.
  std::vector<Standing> note_put(const Request& request);

  uint64_t now() const { return state_.now; }
  // For a standing from before a crash, which the lessons may lag behind.
  void catch_up(uint64_t tick) { state_.now = std::max(state_.now, tick); }
  const Outlook& outlook();

  Lessons lessons() const;
  void recall(Lessons lessons);

 private:
  void resize(size_t history);
  std::span<Sighting> set_of(uint32_t tag);
  Sighting* find(uint64_t key);
  Sighting& add(uint32_t tag);
  void end_watch(Sighting& sighting, bool reused);
  void begin_watch(Sighting& sighting, size_t blocks);
  void watch_runs(std::span<const uint64_t> keys, std::span<const Standing> standings);

  Lessons state_;  // its sightings are a set-associative table, and its watches a ring
  size_t max_watches_ = 0;
  uint64_t watch_interval_ = 1;  // in requests
  std::optional<Outlook> outlook_;
  uint64_t outlook_tick_ = 0;
};

}  // namespace statecache::eviction
