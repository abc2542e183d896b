#include "eviction/demand.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace statecache::eviction {
namespace {

constexpr size_t kWays = 8;
constexpr size_t kMinHistory = 64;
constexpr size_t kMaxWatches = 1 << 15;
constexpr uint64_t kMaxOutlookAge = 128;

uint32_t tag_of(uint64_t key) {
  return static_cast<uint32_t>(key >> 32);
}

uint8_t one_more(uint8_t count) {
  return count + (count < UINT8_MAX ? 1 : 0);
}

unsigned magnitude(unsigned count, unsigned greatest) {
  return std::min<unsigned>(std::bit_width(count), greatest);
}

// Cohort 0 is for blocks of which nothing is known.
Cohort cohort_of(const Sighting& block, size_t new_blocks, bool is_short) {
  // A block that has had more uses than its conversation has turns is a shared opening or document.
  if (block.uses > block.turn + 1) {
    return static_cast<Cohort>(magnitude(block.uses - 1U, 4));
  }
  const unsigned suffix = new_blocks <= 3 ? 0 : new_blocks <= 12 ? 1 : new_blocks <= 40 ? 2 : 3;
  const unsigned turn = magnitude(block.turn, 3);
  return static_cast<Cohort>(is_short ? 8 + std::min(turn, 1U) * 4 + suffix : 16 + turn * 4 + suffix);
}

}  // namespace

void Demand::fit(size_t stored_blocks, size_t least) {
  const size_t wanted =
      std::bit_ceil(std::clamp(std::max(16 * stored_blocks, least), kMinHistory, kMaxHistory));
  if (wanted > state_.sightings.size() || 4 * wanted <= state_.sightings.size()) {
    resize(wanted);
  }
  // In a large store blocks stay long, and so must watches.
  watch_interval_ = 1 + stored_blocks / kMaxWatches / 2;
}

void Demand::resize(size_t history) {
  history = std::max(history, kMinHistory);
  max_watches_ = std::min(history / 2, kMaxWatches);
  state_.watches.resize(std::min(state_.watches.size(), max_watches_));
  if (state_.watches.size() < max_watches_) {
    state_.watches_begun = state_.watches.size();
  }
  for (const Sighting& sighting : std::exchange(state_.sightings, std::vector<Sighting>(history))) {
    if (sighting.tick != 0) {
      add(sighting.tag) = sighting;
    }
  }
}

Lessons Demand::lessons() const {
  Lessons lessons{.now = now(), .watches_begun = state_.watches_begun, .watches = state_.watches};
  std::ranges::copy_if(state_.sightings, std::back_inserter(lessons.sightings),
                       [](const Sighting& sighting) { return sighting.tick != 0; });
  return lessons;
}

void Demand::recall(Lessons lessons) {
  const size_t history = std::max({state_.sightings.size(), std::bit_ceil(lessons.sightings.size()),
                                   std::bit_ceil(2 * lessons.watches.size())});
  state_ = std::move(lessons);
  resize(std::min(history, kMaxHistory));
  outlook_.reset();
}

std::span<Sighting> Demand::set_of(uint32_t tag) {
  return std::span(state_.sightings).subspan(tag % (state_.sightings.size() / kWays) * kWays, kWays);
}

Sighting* Demand::find(uint64_t key) {
  for (Sighting& sighting : set_of(tag_of(key))) {
    if (sighting.tick != 0 && sighting.tag == tag_of(key)) {
      return &sighting;
    }
  }
  return nullptr;
}

Sighting& Demand::add(uint32_t tag) {
  const std::span<Sighting> set = set_of(tag);
  Sighting& oldest = *std::ranges::min_element(set, {}, &Sighting::tick);
  end_watch(oldest, false);
  oldest = {.tick = now(), .tag = tag};
  return oldest;
}

void Demand::end_watch(Sighting& sighting, bool reused) {
  const size_t place = std::exchange(sighting.watch, 0);
  // Its place may have gone to a later watch.
  if (place > 0 && place <= state_.watches.size() && state_.watches[place - 1].began == sighting.tick) {
    state_.watches[place - 1].ended = now();
    state_.watches[place - 1].reused = reused;
  }
}

void Demand::begin_watch(Sighting& sighting, size_t blocks) {
  const size_t place = state_.watches_begun++ % max_watches_;
  state_.watches.resize(std::max(state_.watches.size(), place + 1));
  state_.watches[place] = {
      .began = now(), .blocks = static_cast<uint32_t>(blocks), .cohort = sighting.cohort};
  sighting.watch = static_cast<uint16_t>(place + 1);
}

// Neighbours of one cohort mostly share their fate, so one of them, at random, stands for all.
void Demand::watch_runs(std::span<const uint64_t> keys, std::span<const Standing> standings) {
  for (size_t begin = 0, end = 0; begin < keys.size(); begin = end) {
    while (end < keys.size() && standings[end].cohort == standings[begin].cohort) {
      ++end;
    }
    if (Sighting* sample = find(keys[begin + (keys[end - 1] + now()) % (end - begin)])) {
      begin_watch(*sample, end - begin);
    }
  }
}

std::vector<Standing> Demand::note_lookup(const Request& request) {
  const std::span<const uint64_t> keys = request.keys;
  ++state_.now;
  size_t known = keys.size();
  const Sighting* last = nullptr;
  while (known > 0 && (last = find(keys[known - 1])) == nullptr) {
    --known;
  }
  // To go on from a block that many have used is to start a conversation, not to continue one.
  const uint8_t turn = last != nullptr && last->uses <= 2 ? one_more(last->turn) : 0;

  std::vector<Standing> standings;
  standings.reserve(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    Sighting* seen = find(keys[i]);
    Sighting& block = seen != nullptr ? *seen : add(tag_of(keys[i]));
    end_watch(block, true);
    block.tick = now();
    block.uses = one_more(block.uses);
    block.turn = turn;
    block.awaited = i >= request.stored;
    block.cohort = cohort_of(block, keys.size() - known, request.ends_short && i + 1 == keys.size());
    standings.push_back({now(), block.cohort});
  }
  if (now() % watch_interval_ == 0) {
    watch_runs(keys, standings);
  }
  return standings;
}

std::vector<Standing> Demand::note_put(const Request& request) {
  const std::span<const uint64_t> keys = request.keys;
  if (request.stored < keys.size()) {
    const Sighting* first_new = find(keys[request.stored]);
    const bool is_reply =
        first_new == nullptr && request.stored > 0 && find(keys[request.stored - 1]) != nullptr;
    if (is_reply) {
      ++state_.now;  // or else a client that never looks up would stop the clock
    } else if (first_new == nullptr || !first_new->awaited) {
      note_lookup(request);
    }
  }
  std::vector<Standing> standings;
  standings.reserve(keys.size());
  Sighting before;
  for (const uint64_t key : keys) {
    Sighting* block = find(key);
    if (block == nullptr) {
      block = &add(tag_of(key));
      block->cohort = before.cohort;
      block->turn = before.turn;
      block->uses = 1;
    }
    block->awaited = false;
    standings.push_back({now(), block->cohort});
    before = *block;
  }
  return standings;
}

const Outlook& Demand::outlook() {
  if (!outlook_ || now() - outlook_tick_ > std::min(now() / 16, kMaxOutlookAge)) {
    outlook_.emplace(state_.watches, now());
    outlook_tick_ = now();
  }
  return *outlook_;
}

}  // namespace statecache::eviction
