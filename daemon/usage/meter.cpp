#include "daemon/usage/meter.h"

#include "util/checksum.h"
#include "util/clock.h"

namespace statecache::daemon::usage {
namespace {

constexpr size_t kMaxPending = 16384;
constexpr size_t kMaxPendingRanges = 32;
constexpr size_t kMaxUnsavedHours = 48;
constexpr size_t kMaxRates = 1024;
constexpr double kRateTokens = 1 << 18;  // older prefills fade once this many tokens have been timed
constexpr double kMaxSeconds = 86400;

std::optional<Loss> loss_of(StopReason reason) {
  switch (reason) {
    case StopReason::Evicted:
      return Loss::Evicted;
    case StopReason::Expired:
      return Loss::Expired;
    case StopReason::Damaged:
      return Loss::Damaged;
    case StopReason::NoCheckpoint:
      return Loss::NoCheckpoint;
    case StopReason::IncompleteWindow:
      return Loss::IncompleteWindow;
    default:
      return std::nullopt;
  }
}

uint64_t key_of(const Series& series, uint64_t request) {
  return util::checksum(util::as_bytes(series.namespace_name), request);
}

// Also false for NaN.
bool is_plausible(double seconds) {
  return seconds > 0 && seconds <= kMaxSeconds;
}

void add_losses(Totals& totals, std::span<const LostRange> losses, model::Range computed) {
  for (const LostRange& range : losses) {
    totals.lost(range.loss) += range.tokens.clip(computed).size();
  }
}

}  // namespace

std::string_view name_of_stop(size_t index) {
  return index + 1 == kStopCounts ? "new" : to_string(static_cast<StopReason>(index));
}

int64_t current_hour() {
  return std::chrono::microseconds(util::now_us()) / std::chrono::hours(1);
}

Totals Meter::SinceStart::sum() const {
  Totals all;
  for (const auto& [key, totals] : series.rows) {
    all += totals;
  }
  return all;
}

Totals Meter::add(const Series& series, Totals totals) {
  if (totals.restored_tokens > 0) {
    if (const auto rate = rates_.find({series.manifest, series.namespace_name}); rate == rates_.end()) {
      totals.untimed_tokens = totals.restored_tokens;
    } else {
      totals.saved_prefill_seconds =
          static_cast<double>(totals.restored_tokens) * rate->second.seconds / rate->second.tokens;
    }
  }
  since_start_.series.add(series, totals);
  hours_[current_hour()].add(series, totals);
  if (hours_.size() > kMaxUnsavedHours) {
    hours_.erase(hours_.begin());
  }
  return totals;
}

void Meter::count_stop(const Match& match, bool has_diverged) {
  if (match.reason != StopReason::Complete) {
    const bool is_new = match.reason == StopReason::Diverged && !has_diverged;
    ++(match.tokens == 0
           ? since_start_.misses
           : since_start_.short_hits)[is_new ? kStopCounts - 1 : static_cast<size_t>(match.reason)];
  }
}

Totals Meter::note_lookup(const Series& series, const Prompt& prompt, const store::LookupResult& found,
                          uint64_t request) {
  const Match& match = found.match;
  const uint64_t key = key_of(series, request);
  if (const util::MutexLock lock(mutex_); request != 0 && pending_.contains(key)) {
    count_stop(match, false);
    return {};  // an engine asks again while a request waits, and would recognise its own text
  }
  const uint64_t known_tokens =
      std::clamp(found.former_tokens, match.tokens, std::max(found.wanted_tokens, match.tokens));
  std::vector<LostRange> losses;
  if (match.reason != StopReason::Complete) {
    losses = seen_.recognise(series, prompt, {known_tokens, found.wanted_tokens});
  }
  if (const auto loss = loss_of(match.reason)) {
    // The store can't vouch for a removed prompt's last tokens where this one ends or parts among them.
    for (LostRange& range : losses) {
      range.loss = range.loss == Loss::NotStored && *loss <= Loss::Damaged ? *loss : range.loss;
    }
    losses.insert(losses.begin(), {{match.tokens, known_tokens}, *loss});
  }

  const util::MutexLock lock(mutex_);
  count_stop(match, std::ranges::count(losses, Loss::Diverged, &LostRange::loss) > 0);
  if (request == 0) {
    Totals totals{.requests = 1, .prompt_tokens = prompt.length()};
    add_losses(totals, losses, {0, prompt.length()});
    return add(series, totals);
  }
  if (losses.size() > kMaxPendingRanges) {
    std::ranges::sort(losses, std::greater(), [](const LostRange& range) { return range.tokens.size(); });
    losses = {losses.begin(), losses.begin() + kMaxPendingRanges};
  }
  pending_[key] = {match.tokens, std::move(losses)};
  pending_order_.push_back(key);
  if (pending_order_.size() > kMaxPending) {
    pending_.erase(pending_order_.front());
    pending_order_.pop_front();
  }
  return {};
}

Totals Meter::note_blocks(const Series& series, const store::BlockLookupRequest& request,
                          std::span<const store::LookupResult> results) {
  const bool is_probe = request.lease.count() == 0;
  Totals totals{.requests = request.is_reported ? 0U : 1U};
  const util::MutexLock lock(mutex_);
  for (const store::LookupResult& found : results) {
    if (!is_probe) {
      count_stop(found.match, false);
    }
    totals.prompt_tokens += request.is_reported ? 0 : found.wanted_tokens;
    if (const auto loss = loss_of(found.match.reason)) {
      totals.lost(*loss) += found.former_tokens;
    }
  }
  // A client that reports asks with a probe, and then gets only what that found.
  return is_probe == request.is_reported ? add(series, totals) : Totals();
}

Totals Meter::note_read(const Series& series, uint64_t tokens) {
  const util::MutexLock lock(mutex_);
  return add(series, {.restored_tokens = tokens});
}

Totals Meter::note_outcome(const Series& series, const Outcome& outcome) {
  Totals totals{.requests = outcome.prompt_tokens > 0 ? 1U : 0U,
                .prompt_tokens = std::min<uint64_t>(outcome.prompt_tokens, UINT32_MAX)};
  totals.engine_cached_tokens = std::min(outcome.engine_cached_tokens, totals.prompt_tokens);
  totals.restored_tokens =
      std::min(outcome.restored_tokens, totals.prompt_tokens - totals.engine_cached_tokens);
  totals.restore_seconds = is_plausible(outcome.restore_seconds) ? outcome.restore_seconds : 0;
  const model::Range computed{totals.engine_cached_tokens + totals.restored_tokens, totals.prompt_tokens};

  const util::MutexLock lock(mutex_);
  if (const auto pending = pending_.extract(key_of(series, outcome.request))) {
    totals.lost(Loss::NotRestored) = computed.clip({0, pending.mapped().hit_tokens}).size();
    add_losses(totals, pending.mapped().losses, computed);
  }
  if (outcome.prefill_tokens > 0 && is_plausible(outcome.prefill_seconds)) {
    const Series model{series.manifest, series.namespace_name};
    if (rates_.size() >= kMaxRates && !rates_.contains(model)) {
      rates_.erase(std::ranges::min_element(rates_, {}, [](const auto& each) { return each.second.tokens; }));
    }
    PrefillRate& rate = rates_[model];
    const double kept = rate.tokens > kRateTokens ? kRateTokens / rate.tokens : 1;
    rate = {rate.tokens * kept + static_cast<double>(outcome.prefill_tokens),
            rate.seconds * kept + outcome.prefill_seconds};
  }
  return add(series, totals);
}

Meter::SinceStart Meter::since_start() const {
  const util::MutexLock lock(mutex_);
  return since_start_;
}

std::map<int64_t, SeriesTable> Meter::take_hours() {
  const util::MutexLock lock(mutex_);
  return std::exchange(hours_, {});
}

PrefillRates Meter::rates() const {
  const util::MutexLock lock(mutex_);
  return rates_;
}

void Meter::restore_rates(const PrefillRates& saved) {
  const util::MutexLock lock(mutex_);
  rates_.insert(saved.begin(), saved.end());
}

}  // namespace statecache::daemon::usage
