#include "daemon/usage/ledger.h"

#include "store/admin/inspector.h"
#include "store/disk/data_dir.h"
#include "store/disk/state_file.h"
#include "util/archive.h"
#include "util/log.h"
#include "util/units.h"

namespace statecache::daemon::usage {
namespace {

constexpr std::chrono::seconds kSaveInterval{30};
constexpr int64_t kHoursPerDay = 24;
constexpr size_t kMaxModelNameBytes = 200;

struct DayFile {
  uint8_t version = 1;
  Records records;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(version, records);
  }
};

bool is_home_there(const store::Stats& stats) {
  return std::ranges::any_of(stats.volumes, [](const store::VolumeStats& volume) {
    return volume.has_index && (volume.state == "serving" || volume.state == "draining");
  });
}

}  // namespace

DiskTotals& DiskTotals::operator+=(const DiskTotals& later) {
  written_bytes += later.written_bytes;
  evicted_bytes += later.evicted_bytes;
  if (later.ghosts.lookup_tokens > 0 &&
      std::exchange(capacity_bytes, later.capacity_bytes) != later.capacity_bytes) {
    ghosts = {};
  }
  ghosts.lookup_tokens += later.ghosts.lookup_tokens;
  std::ranges::transform(ghosts.hit_tokens, later.ghosts.hit_tokens, ghosts.hit_tokens.begin(), std::plus());
  return *this;
}

DiskTotals DiskTotals::since(const DiskTotals& earlier) const {
  DiskTotals added{written_bytes - earlier.written_bytes,
                   evicted_bytes - earlier.evicted_bytes,
                   {ghosts.lookup_tokens - earlier.ghosts.lookup_tokens},
                   capacity_bytes};
  std::ranges::transform(ghosts.hit_tokens, earlier.ghosts.hit_tokens, added.ghosts.hit_tokens.begin(),
                         std::minus());
  return added;
}

void Records::add(const Records& later) {
  for (const auto& [number, more] : later.hours) {
    Hour& hour = hours[number];
    hour.disk += more.disk;
    for (const auto& [series, totals] : more.series.rows) {
      hour.series.add(series, totals);
    }
  }
  models.insert(later.models.begin(), later.models.end());
  rates = later.rates;
}

std::map<Digest, std::string> model_names(store::Store& store) {
  std::map<Digest, std::string> names;
  for (const store::ModelInfo& model : store.inspector().models()) {
    if (model.manifest) {
      const std::string& label = model.manifest->label();
      names[model.key.manifest] =
          (label.empty() ? model.manifest->identity().weights : label).substr(0, kMaxModelNameBytes);
    }
  }
  return names;
}

Ledger::Ledger(Meter& meter, store::Store& store) : meter_(meter), store_(store) {
  // Before the first request, which would otherwise find no rate.
  if (const auto days = saved_days(); days && !days->empty()) {
    if (const auto latest = load_day(days->back())) {
      meter_.restore_rates(latest->rates);
    }
  }
  thread_.repeat([] { return kSaveInterval; }, [this] { save_now(); });
}

Ledger::~Ledger() {
  save();
}

std::string Ledger::path_of(int64_t day) const {
  return fmt::format("{}/{}", store_.path_of(store::kUsageFolder), day);
}

Result<std::vector<int64_t>> Ledger::saved_days() const {
  std::vector<int64_t> days;
  const Status listed = util::list_directory(store_.path_of(store::kUsageFolder), [&](std::string_view name) {
    if (const auto day = util::parse_count(name, 0, INT32_MAX)) {
      days.push_back(static_cast<int64_t>(*day));
    }
  });
  if (!listed && listed.error().code != ErrorCode::Damaged) {
    return listed.error();
  }
  std::ranges::sort(days);
  return days;
}

Result<Records> Ledger::load_day(int64_t day) const {
  SC_ASSIGN(const auto bytes, store::read_state(path_of(day)));
  if (!bytes) {
    return Records();
  }
  SC_ASSIGN(DayFile file,
            util::decode<DayFile>(util::as_bytes(*bytes), ErrorCode::VersionMismatch, "usage file"));
  return std::move(file.records);
}

void Ledger::collect() {
  Records more{.rates = meter_.rates()};
  for (auto& [hour, series] : meter_.take_hours()) {
    more.hours[hour].series = std::move(series);
  }
  const store::Stats stats = store_.stats();
  const DiskTotals disk{stats.disk_written_bytes, stats.counters.evicted_bytes, stats.counters.ghosts,
                        stats.counters.ghost_capacity_bytes};
  if (const DiskTotals added = disk.since(std::exchange(collected_, disk)); !added.empty()) {
    more.hours[current_hour()].disk = added;
  }
  const auto names = more.hours.empty() ? std::map<Digest, std::string>() : model_names(store_);
  for (const auto& [number, hour] : more.hours) {
    Records own{.hours = {{number, hour}}, .rates = more.rates};
    for (const auto& [series, totals] : hour.series.rows) {
      if (const auto name = names.find(series.manifest); name != names.end()) {
        own.models.insert(*name);
      }
    }
    unsaved_[number / kHoursPerDay].add(own);
  }
  unsaved_.erase(unsaved_.begin(), unsaved_.lower_bound(current_hour() / kHoursPerDay - kKeptDays));
}

Status Ledger::save_day(int64_t day, const Records& more) {
  SC_TRY(util::make_directory(store_.path_of(store::kUsageFolder)));
  SC_ASSIGN(const std::vector<int64_t> days, saved_days());
  // By their count, so that a clock that jumps ahead can't take them all.
  for (size_t oldest = 0; oldest + kKeptDays < days.size(); ++oldest) {
    SC_TRY(util::remove_file(path_of(days[oldest])));
  }
  DayFile file;
  SC_ASSIGN(file.records, load_day(day));
  file.records.add(more);
  return util::replace_small_file(path_of(day), store::seal_state(path_of(day), util::encode(file)));
}

void Ledger::save_now() {
  collect();
  while (!unsaved_.empty() && is_home_there(store_.stats())) {
    const Status saved = save_day(unsaved_.begin()->first, unsaved_.begin()->second);
    if (!std::exchange(has_failed_, !saved) && !saved) {
      log::warning("the totals for `statecache report` wait to be saved: {}", saved.error().message);
    }
    if (!saved) {
      return;
    }
    unsaved_.erase(unsaved_.begin());
  }
}

void Ledger::save() {
  thread_.call([this] { save_now(); });
}

Result<Records> Ledger::read(int64_t first_hour) {
  return thread_.call([&]() -> Result<Records> {
    collect();
    Records all;
    SC_ASSIGN(const std::vector<int64_t> days, saved_days());
    for (const int64_t day : days) {
      SC_ASSIGN(const Records saved, day >= first_hour / kHoursPerDay ? load_day(day) : Records());
      all.add(saved);
    }
    for (const auto& [day, records] : unsaved_) {
      all.add(records);
    }
    all.hours.erase(all.hours.begin(), all.hours.lower_bound(first_hour));
    return all;
  });
}

}  // namespace statecache::daemon::usage
