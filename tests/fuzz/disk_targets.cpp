// Targets for packed segments, and for the files of the eviction policy and the report.
#include <array>

#include "codec/packing.h"
#include "daemon/usage/ledger.h"
#include "eviction/ghost_caches.h"
#include "fuzz/checks.h"
#include "store/index/records.h"
#include "util/archive.h"

namespace statecache::test {
namespace {

// The number of values comes first, as a u16.
bool parse_packed_segment(util::Bytes input) {
  uint16_t count = 0;
  if (input.size() < sizeof count) {
    return false;
  }
  std::memcpy(&count, input.data(), sizeof count);
  const size_t values = count;
  const auto packed = codec::PackedValues::parse(input.subspan(sizeof count), values);
  if (!packed) {
    return false;
  }
  std::vector<std::byte> whole(2 * values);
  packed->unpack(0, values, whole.data(), codec::Packer::Portable);
  for (const size_t first : {size_t{0}, values / 3}) {
    std::vector<std::byte> part(2 * (values - first - first / 2));
    packed->unpack(first, part.size() / 2, part.data());
    require(std::ranges::equal(part, std::span(whole).subspan(2 * first, part.size())),
            "a value depends on how it is unpacked");
  }
  return true;
}

Seeds packed_segment_seeds() {
  constexpr uint16_t kCount = 1000;
  std::vector<uint16_t> values(kCount);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<uint16_t>(i % 100 == 7 ? 0x0100 : 0x3f00 + i % 512);  // a few are escapes
  }
  std::vector<std::byte> room(2 * values.size());
  const size_t bytes = codec::pack(std::as_bytes(std::span(values)), room.data()).value().bytes;
  return {util::encode(kCount).append(util::as_text(std::span(room).first(bytes)))};
}

constexpr uint64_t kDiskBytes = 1 << 20;
constexpr std::array<uint64_t, 3> kKeys = {1, uint64_t{2} << 32, uint64_t{3} << 32};

// Goes on as the evictor would, with a put that makes every cache evict.
bool parse_ghosts(util::Bytes input) {
  const auto saved = store::decode_record<eviction::GhostState>(input);
  if (!taken(saved)) {
    return false;
  }
  eviction::ReuseTracker tracker;
  for (const eviction::Ghost& ghost : saved->ghosts) {
    tracker.catch_up(ghost.rank.tick);
  }
  eviction::GhostCaches caches;
  caches.configure(kDiskBytes, 0, eviction::Policy::Default);
  caches.restore(*saved);
  const std::array cells = {eviction::Cell{.key = 1, .tokens = 8, .is_asked = true, .is_stored = true}};
  const std::array ranks = {eviction::EvictionRank{.tick = tracker.now()}};
  caches.note({cells, ranks, kDiskBytes, kDiskBytes}, tracker);
  require(caches.held_bytes() <= kDiskBytes, "the sample holds more than its disk");
  return true;
}

Seeds ghost_seeds() {
  return {store::encode_record(
      eviction::GhostState{kDiskBytes, {{1, 8192, 5, {2, 3, 1}, 15}, {2, 8192, 6, {3, 17, 0}, 6}}})};
}

bool parse_demand(util::Bytes input) {
  auto saved = store::decode_record<eviction::PolicyState>(input);
  if (!taken(saved)) {
    return false;
  }
  eviction::ReuseTracker tracker;
  tracker.restore(*std::move(saved));
  for (const uint64_t key : kKeys) {
    eviction::worth_of(tracker.rank_of_block(key), tracker);
  }
  for (const eviction::EvictionRank& rank : tracker.note_put({kKeys})) {
    eviction::worth_of(rank, tracker);
  }
  tracker.note_lookup({kKeys, 1});
  return true;
}

Seeds demand_seeds() {
  eviction::ReuseTracker tracker;
  tracker.note_put({kKeys});
  tracker.note_lookup({kKeys, kKeys.size()});
  return {store::encode_record(tracker.state())};
}

// The input is what follows a day file's version.
bool parse_usage(util::Bytes input) {
  const auto day = util::decode<daemon::usage::Records>(input, ErrorCode::Damaged, "usage file");
  if (!taken(day)) {
    return false;
  }
  daemon::usage::Records sum;
  sum.add(*day);
  sum.add(*day);
  for (const auto& [number, hour] : sum.hours) {
    require(hour.series.rows.size() <= 2 * daemon::usage::SeriesTable::kMaxNamed + 1,
            "an hour has too many rows");
  }
  return true;
}

Seeds usage_seeds() {
  const daemon::usage::Series series{Digest{1}, "default", "engine"};
  daemon::usage::Records day{.models = {{Digest{1}, "model"}}, .rates = {{series, {100, 2}}}};
  day.hours[438'000].series.add(series, {.requests = 1, .prompt_tokens = 9, .restored_tokens = 8});
  day.hours[438'001].disk = {
      .written_bytes = 5, .ghosts = {.lookup_tokens = 9}, .capacity_bytes = kDiskBytes};
  return {util::encode(day)};
}

}  // namespace

std::vector<FuzzTarget> disk_targets() {
  return {{"packed_segments", parse_packed_segment, packed_segment_seeds},
          {"ghosts", parse_ghosts, ghost_seeds},
          {"demand", parse_demand, demand_seeds},
          {"usage", parse_usage, usage_seeds}};
}

}  // namespace statecache::test
