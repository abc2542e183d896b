// The `report` command: what the cache saved, what it lost and why, and what another disk would change.
#include <cmath>

#include "daemon/admin/handlers.h"
#include "util/clock.h"
#include "util/text.h"
#include "util/try.h"
#include "util/units.h"

namespace statecache::daemon::admin {
namespace {

using usage::Totals;

constexpr int64_t kMicrosecondsPerHour = 3'600'000'000;
constexpr int64_t kMaxHourlyPeriods = 48;
constexpr size_t kMaxClientRows = 1000;

struct Period {
  int64_t first_hour = 0;
  Totals totals;
  uint64_t written_bytes = 0;
};

Json json_of(const Totals& totals) {
  Json fields = {{"requests", totals.requests},
                 {"prompt_tokens", totals.prompt_tokens},
                 {"engine_cached_tokens", totals.engine_cached_tokens},
                 {"restored_tokens", totals.restored_tokens},
                 {"new_tokens", totals.new_tokens()},
                 {"untimed_tokens", totals.untimed_tokens},
                 {"hit_rate", share_of(totals.restored_tokens, totals.prompt_tokens)},
                 {"saved_prefill_seconds", rounded(totals.saved_prefill_seconds)},
                 {"restore_seconds", rounded(totals.restore_seconds)}};
  fields["lost_tokens"] = losses_of(totals);
  return fields;
}

// The period whose hit rate lies furthest below that of the periods before it, and what took its place.
Json steepest_drop(std::span<const Period> periods, const Totals& whole) {
  constexpr size_t kBaselinePeriods = 6;
  constexpr double kLeastDrop = 0.05;
  // A quiet hour's rate says little.
  const uint64_t least_tokens =
      std::max<uint64_t>(whole.prompt_tokens / std::max<size_t>(periods.size(), 1) / 10, 1);
  Json drop;
  double steepest = kLeastDrop;
  for (size_t i = 1; i < periods.size(); ++i) {
    const Totals& now = periods[i].totals;
    Totals before;
    for (const Period& earlier : periods.first(i).last(std::min(i, kBaselinePeriods))) {
      before += earlier.totals;
    }
    const auto growth = [&](uint64_t earlier, uint64_t later) {
      return share_of(later, now.prompt_tokens) - share_of(earlier, before.prompt_tokens);
    };
    const double fall = -growth(before.restored_tokens, now.restored_tokens);
    if (std::min(now.prompt_tokens, before.prompt_tokens) < least_tokens || fall < steepest) {
      continue;
    }
    steepest = fall;
    std::pair<double, std::string_view> cause = std::max<std::pair<double, std::string_view>>(
        {growth(before.new_tokens(), now.new_tokens()), "new"},
        {growth(before.engine_cached_tokens, now.engine_cached_tokens), "engine_cached"});
    for (size_t loss = 0; loss < usage::kLossNames.size(); ++loss) {
      cause =
          std::max(cause, {growth(before.lost_tokens[loss], now.lost_tokens[loss]), usage::kLossNames[loss]});
    }
    drop = {{"start", util::format_time(periods[i].first_hour * kMicrosecondsPerHour)},
            {"hit_rate_before", share_of(before.restored_tokens, before.prompt_tokens)},
            {"hit_rate", share_of(now.restored_tokens, now.prompt_tokens)},
            {"cause", cause.second},
            {"cause_growth", rounded(cause.first)}};
  }
  return drop;
}

Json json_of(const usage::DiskTotals& disk, const store::Stats& stats, uint64_t disk_bytes) {
  const eviction::GhostCounts& ghosts = disk.ghosts;
  Json sizes = Json::array();
  for (size_t size = 0; size < eviction::kGhostSizes.size() && disk.capacity_bytes == disk_bytes; ++size) {
    const double gain = share_of(ghosts.hit_tokens[size], ghosts.lookup_tokens) -
                        share_of(ghosts.hit_tokens[eviction::kRealSize], ghosts.lookup_tokens);
    if (size != eviction::kRealSize) {
      sizes.push_back(
          {{"factor", eviction::kGhostSizes[size]},
           {"capacity_bytes", std::llround(eviction::kGhostSizes[size] * static_cast<double>(disk_bytes))},
           {"hit_rate_gain", rounded(std::clamp(gain, -1.0, 1.0))}});
    }
  }
  return {{"capacity_bytes", disk_bytes},
          {"written_bytes", disk.written_bytes},
          {"evicted_bytes", disk.evicted_bytes},
          {"other_sizes", sizes},
          // After an upgrade or a new capacity, the sample starts empty.
          {"is_sample_complete",
           stats.counters.evicted_bytes == 0 || stats.counters.ghost_bytes >= stats.held.disk_bytes / 2}};
}

Json rows_of(const std::map<usage::Series, Totals>& by_series, const std::map<Digest, std::string>& models) {
  std::vector<std::pair<usage::Series, Totals>> rows(by_series.begin(), by_series.end());
  std::ranges::stable_sort(rows, std::greater(), [](const auto& row) { return row.second.prompt_tokens; });
  Json all = Json::array();
  for (const auto& [series, totals] : std::span(rows).first(std::min(rows.size(), kMaxClientRows))) {
    const auto model = models.find(series.manifest);
    all.push_back({{"namespace", text_or_null(series.namespace_name)},
                   {"manifest", series.manifest == Digest{} ? Json() : Json(to_hex(series.manifest))},
                   {"model", model == models.end() ? Json() : Json(model->second)},
                   {"client", text_or_null(series.client)}});
    all.back().update(json_of(totals));
  }
  return all;
}

}  // namespace

Json losses_of(const Totals& totals) {
  Json fields;
  for (size_t loss = 0; loss < usage::kLossNames.size(); ++loss) {
    fields[std::string(usage::kLossNames[loss])] = totals.lost_tokens[loss];
  }
  return fields;
}

Result<Json> report(Service& service, const Request& request) {
  SC_ASSIGN(const auto span, duration_of(request, "--since"));
  const int64_t now_us = util::now_us();
  const std::chrono::microseconds since = span.value_or(std::chrono::days(7));
  const int64_t first_hour = std::max<int64_t>(now_us - since.count(), 0) / kMicrosecondsPerHour;
  SC_ASSIGN(usage::Records records, service.ledger().read(first_hour));
  records.hours.erase(records.hours.upper_bound(now_us / kMicrosecondsPerHour), records.hours.end());
  records.models.merge(usage::model_names(service.store()));

  const int64_t first = records.hours.empty() ? 0 : records.hours.begin()->first;
  const int64_t step = now_us / kMicrosecondsPerHour - first < kMaxHourlyPeriods ? 1 : 24;
  std::vector<Period> periods;
  std::map<usage::Series, Totals> by_series;
  Totals whole;
  usage::DiskTotals disk;
  for (const auto& [number, hour] : records.hours) {
    while (periods.empty() || periods.back().first_hour + step <= number) {
      periods.push_back({periods.empty() ? number / step * step : periods.back().first_hour + step});
    }
    disk += hour.disk;
    periods.back().written_bytes += hour.disk.written_bytes;
    for (const auto& [series, totals] : hour.series.rows) {
      if (is_shown(request, series.namespace_name)) {
        periods.back().totals += totals;
        by_series[series] += totals;
        whole += totals;
      }
    }
  }
  Json all_periods = Json::array();
  for (const Period& period : periods) {
    all_periods.push_back({{"start", util::format_time(period.first_hour * kMicrosecondsPerHour)}});
    all_periods.back().update(json_of(period.totals));
    all_periods.back()["disk_written_bytes"] = period.written_bytes;
  }
  return Json{{"since", util::format_time(std::max(first, first_hour) * kMicrosecondsPerHour)},
              {"until", util::format_time(now_us)},
              {"totals", json_of(whole)},
              {"period", step == 1 ? "hour" : "day"},
              {"periods", all_periods},
              {"drop", steepest_drop(periods, whole)},
              {"clients", rows_of(by_series, records.models)},
              {"disk", json_of(disk, service.store().stats(), service.config()->store.capacity_bytes)}};
}

}  // namespace statecache::daemon::admin
