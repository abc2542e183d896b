// What became of the tokens of engines' prompts. Plain values.
#pragma once

#include <array>
#include <map>
#include <numeric>
#include <string>

#include <algorithm>
#include "statecache/manifest.h"

namespace statecache::daemon::usage {

// Why an engine computed tokens that it, or another, had computed before. The numbers are stored.
enum class Loss : uint8_t {
  Evicted,
  Expired,
  Damaged,
  NoCheckpoint,
  IncompleteWindow,
  Diverged,     // the same text came before, after another beginning
  OtherModel,   // under another manifest
  OtherSalt,    // with another salt
  NotStored,    // just so, but no put of it is remembered
  NotRestored,  // the store had it, and the engine didn't take it
};
constexpr std::array<std::string_view, 10> kLossNames = {
    "evicted",  "expired",     "damaged",    "no_checkpoint", "incomplete_window",
    "diverged", "other_model", "other_salt", "not_stored",    "not_restored"};

struct Totals {
  uint64_t requests = 0;
  uint64_t prompt_tokens = 0;
  uint64_t engine_cached_tokens = 0;
  uint64_t restored_tokens = 0;
  uint64_t untimed_tokens = 0;  // restored while the model's prefill rate was unknown
  double saved_prefill_seconds = 0;
  double restore_seconds = 0;
  std::array<uint64_t, kLossNames.size()> lost_tokens{};

  uint64_t& lost(Loss loss) { return lost_tokens[static_cast<size_t>(loss)]; }
  // What no cache could have had.
  uint64_t new_tokens() const {
    const uint64_t known =
        std::accumulate(lost_tokens.begin(), lost_tokens.end(), engine_cached_tokens + restored_tokens);
    return prompt_tokens - std::min(prompt_tokens, known);
  }

  Totals& operator+=(const Totals& other) {
    requests += other.requests;
    prompt_tokens += other.prompt_tokens;
    engine_cached_tokens += other.engine_cached_tokens;
    restored_tokens += other.restored_tokens;
    untimed_tokens += other.untimed_tokens;
    saved_prefill_seconds += other.saved_prefill_seconds;
    restore_seconds += other.restore_seconds;
    for (size_t loss = 0; loss < lost_tokens.size(); ++loss) {
      lost_tokens[loss] += other.lost_tokens[loss];
    }
    return *this;
  }

  template <class Archive>
  void serialize(Archive& archive) {
    archive(requests, prompt_tokens, engine_cached_tokens, restored_tokens, untimed_tokens,
            saved_prefill_seconds, restore_seconds, lost_tokens);
  }
};

// Whose tokens they were. An empty name, or a manifest of zeros, stands for several.
struct Series {
  Digest manifest{};
  std::string namespace_name;
  std::string client;

  auto operator<=>(const Series&) const = default;
  template <class Archive>
  void serialize(Archive& archive) {
    archive(manifest, namespace_name, client);
  }
};

// Clients choose their names, so there is a limit. Later series lose their client, and then the rest.
struct SeriesTable {
  static constexpr size_t kMaxNamed = 64;

  std::map<Series, Totals> rows;

  void add(const Series& series, const Totals& more) {
    auto row = rows.find(series);
    if (row == rows.end()) {
      const auto named = static_cast<size_t>(
          std::ranges::count_if(rows, [](const auto& each) { return !each.first.client.empty(); }));
      const Series coarser{series.manifest, series.namespace_name};
      const bool has_coarser = rows.size() - named < kMaxNamed || rows.contains(coarser);
      row = rows.try_emplace(named < kMaxNamed && !series.client.empty() ? series
                             : has_coarser                               ? coarser
                                                                         : Series())
                .first;
    }
    row->second += more;
  }

  template <class Archive>
  void serialize(Archive& archive) {
    archive(rows);
  }
};

}  // namespace statecache::daemon::usage
