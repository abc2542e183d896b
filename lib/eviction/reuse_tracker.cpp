#include "eviction/reuse_tracker.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace statecache::eviction {
namespace {

constexpr size_t kWays = 8;
constexpr size_t kMinHistory = 64;
constexpr size_t kMaxSamples = 1 << 15;
constexpr uint64_t kMaxEstimateAge = 128;
constexpr double kOctave = 8;  // in LastAccess::gap

uint32_t tag_of(uint64_t key) {
  return static_cast<uint32_t>(key >> 32);
}

uint8_t one_more(uint8_t count) {
  return count + (count < UINT8_MAX ? 1 : 0);
}

unsigned magnitude(unsigned count, unsigned greatest) {
  return std::min<unsigned>(std::bit_width(count), greatest);
}

// The kind of use. Kind 0 is for blocks of which nothing is known.
AccessClass class_of(const LastAccess& block, size_t new_blocks, bool is_short) {
  // A block that has had more uses than its conversation has turns is a shared opening or document.
  if (block.uses > block.turn + 1) {
    return static_cast<AccessClass>(magnitude(block.uses - 1U, 4));
  }
  const unsigned suffix = new_blocks <= 3 ? 0 : new_blocks <= 12 ? 1 : new_blocks <= 40 ? 2 : 3;
  const unsigned turn = magnitude(block.turn, 3);
  return static_cast<AccessClass>(is_short ? 8 + std::min(turn, 1U) * 4 + suffix : 16 + turn * 4 + suffix);
}

}  // namespace

void ReuseTracker::fit(size_t stored_blocks, size_t least) {
  const size_t wanted =
      std::bit_ceil(std::clamp(std::max(16 * stored_blocks, least), kMinHistory, kMaxHistory));
  if (wanted > state_.history.size() || 4 * wanted <= state_.history.size()) {
    resize(wanted);
  }
  // Sample less often in a large store, so that the samples span a block's lifetime.
  sample_interval_ = 1 + stored_blocks / kMaxSamples / 2;
}

void ReuseTracker::resize(size_t slots) {
  slots = std::max(slots, kMinHistory);
  max_samples_ = std::min(slots / 2, kMaxSamples);
  state_.samples.resize(std::min(state_.samples.size(), max_samples_));
  if (state_.samples.size() < max_samples_) {
    state_.samples_begun = state_.samples.size();
  }
  for (const LastAccess& access : std::exchange(state_.history, std::vector<LastAccess>(slots))) {
    if (access.tick != 0) {
      add(access.tag) = access;
    }
  }
}

PolicyState ReuseTracker::state() const {
  PolicyState saved{.now = now(), .samples_begun = state_.samples_begun, .samples = state_.samples};
  std::ranges::copy_if(state_.history, std::back_inserter(saved.history),
                       [](const LastAccess& access) { return access.tick != 0; });
  return saved;
}

void ReuseTracker::restore(PolicyState saved) {
  const size_t slots = std::max(
      {state_.history.size(), std::bit_ceil(saved.history.size()), std::bit_ceil(2 * saved.samples.size())});
  state_ = std::move(saved);
  resize(std::min(slots, kMaxHistory));
  estimate_.reset();
}

std::span<LastAccess> ReuseTracker::set_of(uint32_t tag) {
  return std::span(state_.history).subspan(tag % (state_.history.size() / kWays) * kWays, kWays);
}

LastAccess* ReuseTracker::find(uint64_t key) {
  for (LastAccess& access : set_of(tag_of(key))) {
    if (access.tick != 0 && access.tag == tag_of(key)) {
      return &access;
    }
  }
  return nullptr;
}

LastAccess& ReuseTracker::add(uint32_t tag) {
  const std::span<LastAccess> set = set_of(tag);
  LastAccess& oldest = *std::ranges::min_element(set, {}, &LastAccess::tick);
  end_sample(oldest, false);
  oldest = {.tick = now(), .tag = tag};
  return oldest;
}

void ReuseTracker::end_sample(LastAccess& access, bool reused) {
  const size_t place = std::exchange(access.sample, 0);
  // Its place may have gone to a later sample.
  if (place > 0 && place <= state_.samples.size() && state_.samples[place - 1].began == access.tick) {
    state_.samples[place - 1].ended = now();
    state_.samples[place - 1].reused = reused;
  }
}

void ReuseTracker::begin_sample(LastAccess& access, size_t blocks) {
  const size_t place = state_.samples_begun++ % max_samples_;
  state_.samples.resize(std::max(state_.samples.size(), place + 1));
  state_.samples[place] = {
      .began = now(), .blocks = static_cast<uint32_t>(blocks), .access_class = access.access_class};
  access.sample = static_cast<uint16_t>(place + 1);
}

// Neighbours of one access class mostly share their fate, so one of them, at random, stands for all.
void ReuseTracker::sample_runs(std::span<const uint64_t> keys, std::span<const EvictionRank> ranks) {
  for (size_t begin = 0, end = 0; begin < keys.size(); begin = end) {
    while (end < keys.size() && ranks[end].access_class == ranks[begin].access_class) {
      ++end;
    }
    if (LastAccess* sample = find(keys[begin + (keys[end - 1] + now()) % (end - begin)])) {
      begin_sample(*sample, end - begin);
    }
  }
}

// Gives the conversation's gap, a moving average. One long break says little of the next turn, so a turn
// counts as at most four times the usual.
uint8_t ReuseTracker::note_turn(const LastAccess& previous) {
  double gap = 1 + kOctave * std::log2(std::max<uint64_t>(now() - previous.tick, 1));
  if (previous.gap > 0) {
    gap = previous.gap + std::min(gap - previous.gap, 2 * kOctave) / 3;
  }
  gap = std::min<double>(std::round(gap), UINT8_MAX);
  turns_ = std::min<uint64_t>(turns_ + 1, kMaxSamples / 2);
  mean_gap_ += (gap - mean_gap_) / static_cast<double>(turns_);
  return static_cast<uint8_t>(gap);
}

// Half an octave each, like the ages, around the mean.
AccessClass ReuseTracker::pace_of(uint8_t gap) const {
  const double pace = std::round((gap - mean_gap_) / (kOctave / 2) + kPaces / 2.0);
  return gap == 0 ? 0 : static_cast<AccessClass>(std::clamp<double>(pace, 1, kPaces - 1));
}

// Samples always have their pace. A rank has it only if it tells something, since it also adds noise.
EvictionRank ReuseTracker::rank_of(AccessClass access_class) const {
  const bool has_pace = estimate_ && estimate_->does_pace_matter();
  return {now(), static_cast<AccessClass>(has_pace ? access_class : access_class % kKindsOfUse)};
}

std::vector<EvictionRank> ReuseTracker::note_lookup(const Request& request) {
  const std::span<const uint64_t> keys = request.keys;
  ++state_.now;
  size_t known = keys.size();
  const LastAccess* last = nullptr;
  while (known > 0 && (last = find(keys[known - 1])) == nullptr) {
    --known;
  }
  // To go on from a block that many have used is to start a conversation, not to continue one.
  const uint8_t turn = last != nullptr && last->uses <= 2 ? one_more(last->turn) : 0;
  const uint8_t gap = last != nullptr && (last->uses <= 2 || last->ended_prompt) ? note_turn(*last) : 0;
  const AccessClass pace = pace_of(gap);

  std::vector<EvictionRank> ranks;
  ranks.reserve(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    LastAccess* seen = find(keys[i]);
    LastAccess& block = seen != nullptr ? *seen : add(tag_of(keys[i]));
    end_sample(block, true);
    block.tick = now();
    block.uses = one_more(block.uses);
    block.turn = turn;
    block.awaited = i >= request.stored;
    block.ended_prompt = i + 2 >= keys.size();
    block.gap = gap;
    block.access_class =
        pace * kKindsOfUse + class_of(block, keys.size() - known, request.ends_short && i + 1 == keys.size());
    ranks.push_back({now(), block.access_class});
  }
  if (now() % sample_interval_ == 0) {
    sample_runs(keys, ranks);
  }
  for (EvictionRank& rank : ranks) {
    rank = rank_of(rank.access_class);
  }
  return ranks;
}

std::vector<EvictionRank> ReuseTracker::note_put(const Request& request) {
  const std::span<const uint64_t> keys = request.keys;
  if (request.stored < keys.size()) {
    const LastAccess* first_new = find(keys[request.stored]);
    const bool is_reply =
        first_new == nullptr && request.stored > 0 && find(keys[request.stored - 1]) != nullptr;
    if (is_reply) {
      ++state_.now;  // or else a client that never looks up would stop the clock
    } else if (first_new == nullptr || !first_new->awaited) {
      note_lookup(request);
    }
  }
  std::vector<EvictionRank> ranks;
  ranks.reserve(keys.size());
  LastAccess before;
  for (const uint64_t key : keys) {
    LastAccess* block = find(key);
    if (block == nullptr) {
      block = &add(tag_of(key));
      block->access_class = before.access_class;
      block->turn = before.turn;
      block->gap = before.gap;
      block->uses = 1;
    }
    block->awaited = false;
    ranks.push_back(rank_of(block->access_class));
    before = *block;
  }
  return ranks;
}

EvictionRank ReuseTracker::rank_of_block(uint64_t key) {
  const LastAccess* block = find(key);
  return block == nullptr ? rank_of(0) : EvictionRank{block->tick, rank_of(block->access_class).access_class};
}

const ReuseEstimate& ReuseTracker::estimate() {
  if (!estimate_ || now() - estimate_tick_ > std::min(now() / 16, kMaxEstimateAge)) {
    estimate_.emplace(state_.samples, now());
    estimate_tick_ = now();
  }
  return *estimate_;
}

}  // namespace statecache::eviction
