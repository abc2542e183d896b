#include "daemon/metrics/metrics.h"

#include <fmt/core.h>
#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <limits>
#include <span>

#include <set>
#include "daemon/metrics/stats.h"
#include "store/admin/inspector.h"
#include "util/text.h"

namespace statecache::daemon {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricFamily;
using prometheus::MetricType;

constexpr size_t kMaxManifestSeries = 16;

MetricFamily family(std::string_view name, MetricType type, std::string_view help) {
  return {fmt::format("statecache_{}{}", name, type == MetricType::Counter ? "_total" : ""),
          std::string(help), type};
}

ClientMetric sample(double value, std::vector<ClientMetric::Label> labels = {}) {
  ClientMetric metric;
  metric.label = std::move(labels);
  metric.counter.value = metric.gauge.value = value;
  return metric;
}

MetricFamily single(std::string_view name, MetricType type, std::string_view help, ClientMetric metric) {
  MetricFamily result = family(name, type, help);
  result.metric.push_back(std::move(metric));
  return result;
}

MetricFamily by_reason(std::string_view name, std::string_view help,
                       const std::array<uint64_t, usage::kStopCounts>& counts) {
  MetricFamily result = family(name, MetricType::Counter, help);
  for (size_t reason = 1; reason < counts.size(); ++reason) {
    result.metric.push_back(
        sample(static_cast<double>(counts[reason]), {{"reason", std::string(usage::name_of_stop(reason))}}));
  }
  return result;
}

MetricFamily by_type(std::string_view name, std::string_view help, std::span<const uint64_t> counts) {
  MetricFamily result = family(name, MetricType::Counter, help);
  for (size_t type = 0; type < counts.size(); ++type) {
    result.metric.push_back(sample(static_cast<double>(counts[type]),
                                   {{"type", std::string(store::EncodingCounts::name(type))}}));
  }
  return result;
}

MetricFamily latencies(Service& service) {
  MetricFamily result =
      family("call_duration_seconds", MetricType::Histogram,
             "Time in the daemon for a lookup, a batch of a read, and a put from begin to commit.");
  for (size_t call = 0; call < kCallNames.size(); ++call) {
    const Latency::Summary summary = service.latency(static_cast<Call>(call)).summary();
    ClientMetric metric = sample(0, {{"call", std::string(kCallNames[call])}});
    metric.histogram = {summary.count, summary.sum_seconds};
    for (size_t i = 0; i < summary.at_most.size(); ++i) {
      metric.histogram.bucket.push_back({summary.at_most[i], Latency::kBoundsSeconds[i]});
    }
    metric.histogram.bucket.push_back({summary.count, std::numeric_limits<double>::infinity()});
    result.metric.push_back(std::move(metric));
  }
  return result;
}

std::string label_of(const Digest& manifest) {
  return manifest == Digest{} ? "other" : to_hex(manifest).substr(0, 12);
}

MetricFamily ghost_hits(const eviction::GhostCounts& counts) {
  MetricFamily result =
      family("ghost_hit_tokens", MetricType::Counter,
             "Tokens that lookups would have found with that multiple of the disk, from a sample.");
  for (size_t size = 0; size < counts.hit_tokens.size(); ++size) {
    result.metric.push_back(sample(static_cast<double>(counts.hit_tokens[size]),
                                   {{"size", fmt::format("{:g}", eviction::kGhostSizes[size])}}));
  }
  return result;
}

void add_usage(const usage::SeriesTable& table, const std::map<Digest, std::string>& models,
               std::vector<MetricFamily>& families) {
  using usage::Totals;
  const auto labels_of = [](const usage::Series& series) -> std::vector<ClientMetric::Label> {
    const auto or_other = [](const std::string& name) { return name.empty() ? "(other)" : name; };
    return {{"namespace", or_other(series.namespace_name)},
            {"manifest", label_of(series.manifest)},
            {"client", or_other(series.client)}};
  };
  const auto add = [&](std::string_view name, std::string_view help, auto field) {
    MetricFamily& result = families.emplace_back(family(name, MetricType::Counter, help));
    for (const auto& [series, totals] : table.rows) {
      result.metric.push_back(sample(static_cast<double>(totals.*field), labels_of(series)));
    }
  };
  add("requests", "Requests of engines.", &Totals::requests);
  add("prompt_tokens", "Tokens of their prompts.", &Totals::prompt_tokens);
  add("engine_cached_tokens", "Those that the engine's own cache had.", &Totals::engine_cached_tokens);
  add("restored_tokens", "Those that the engine took from statecache.", &Totals::restored_tokens);
  add("saved_prefill_seconds", "What computing the restored tokens would have taken.",
      &Totals::saved_prefill_seconds);
  add("restore_seconds", "What restoring them took.", &Totals::restore_seconds);

  MetricFamily lost = family("lost_tokens", MetricType::Counter, "Tokens that an engine computed again.");
  MetricFamily info =
      family("manifest_info", MetricType::Gauge, "The model of each manifest in those series.");
  std::set<Digest> named;
  for (const auto& [series, totals] : table.rows) {
    for (size_t loss = 0; loss < usage::kLossNames.size(); ++loss) {
      lost.metric.push_back(sample(static_cast<double>(totals.lost_tokens[loss]), labels_of(series)));
      lost.metric.back().label.push_back({"reason", std::string(usage::kLossNames[loss])});
    }
    if (const auto model = models.find(series.manifest); named.insert(series.manifest).second) {
      const std::string id = label_of(series.manifest);
      info.metric.push_back(sample(
          1, {{"manifest", id}, {"model", model == models.end() ? id : util::printable(model->second)}}));
    }
  }
  families.push_back(std::move(lost));
  families.push_back(std::move(info));
}

MetricFamily space_by_manifest(Service& service) {
  std::map<Digest, uint64_t> bytes;
  for (const store::ModelInfo& scope : service.store().inspector().models()) {
    bytes[scope.key.manifest] += scope.totals.disk_bytes;
  }
  std::vector<std::pair<Digest, uint64_t>> largest(bytes.begin(), bytes.end());
  std::ranges::stable_sort(largest, std::greater(), [](const auto& item) { return item.second; });
  MetricFamily result =
      family("manifest_disk_bytes", MetricType::Gauge, "Block files by manifest, for the largest ones.");
  uint64_t other_bytes = 0;
  for (const auto& [id, size] : largest) {
    if (result.metric.size() < kMaxManifestSeries) {
      result.metric.push_back(sample(static_cast<double>(size), {{"manifest", label_of(id)}}));
    } else {
      other_bytes += size;
    }
  }
  result.metric.push_back(sample(static_cast<double>(other_bytes), {{"manifest", "other"}}));
  return result;
}

void add_namespaces(std::span<const store::NamespaceStats> all, std::vector<MetricFamily>& families) {
  const auto add = [&](std::string_view name, std::string_view help, auto field) {
    MetricFamily result = family(name, MetricType::Gauge, help);
    for (const store::NamespaceStats& each : all) {
      if (const std::optional<uint64_t> bytes = each.*field) {
        result.metric.push_back(sample(static_cast<double>(*bytes), {{"namespace", each.name}}));
      }
    }
    if (!result.metric.empty()) {
      families.push_back(std::move(result));
    }
  };
  using Stats = store::NamespaceStats;
  add("namespace_used_bytes", "All that counts against the namespace's quota.", &Stats::used_bytes);
  add("namespace_held_bytes", "What the namespace's leases, pins and puts keep from eviction.",
      &Stats::held_bytes);
  add("namespace_quota_bytes", "The most that the namespace may take, if it has a quota.",
      &Stats::quota_bytes);
  add("namespace_reserved_bytes", "What is set aside for the namespace.", &Stats::reserved_bytes);
}

void add_volumes(std::span<const store::VolumeStats> all, std::vector<MetricFamily>& families) {
  const auto add = [&](std::string_view name, std::string_view help, const auto& value_of) {
    MetricFamily result = family(name, MetricType::Gauge, help);
    for (const store::VolumeStats& each : all) {
      result.metric.push_back(
          sample(static_cast<double>(std::invoke(value_of, each)),
                 {{"directory", each.is_memory ? "memory" : util::printable(each.path)}}));
    }
    families.push_back(std::move(result));
  };
  using Stats = store::VolumeStats;
  add("directory_used_bytes", "What the store takes on that disk, or in memory.", &Stats::used_bytes);
  add("directory_capacity_bytes", "The most that it may take there.", &Stats::capacity_bytes);
  add("directory_failed", "1 while it is full, stalled, gone or takes no writes.",
      [](const Stats& each) { return each.state == "serving" || each.state == "draining" ? 0 : 1; });
}

}  // namespace

std::string metrics_text(Service& service) {
  const store::Stats stats = service.store().stats();
  const store::EncodingCounts& encodings = stats.counters.encodings;
  const usage::Meter::SinceStart counted = service.meter().since_start();
  std::vector<MetricFamily> families = {
      single("build_info", MetricType::Gauge, "The daemon's version.",
             sample(1, {{"version", STATECACHE_VERSION}})),
      single("uptime_seconds", MetricType::Gauge, "Time since the store was opened.",
             sample(service.uptime().count())),
      single("draining", MetricType::Gauge, "1 while an operator has stopped puts.",
             sample(service.draining ? 1 : 0)),
      single("writable", MetricType::Gauge, "0 while a disk error stops puts.",
             sample(stats.write_failure.empty() ? 1 : 0)),
      by_reason("misses", "Lookups that found nothing.", counted.misses),
      by_reason("short_hits", "Hits that stopped before their limit.", counted.short_hits),
      by_type("put_type_segments", "Segments written, by the type that they are stored as.",
              encodings.segments),
      by_type("put_type_bytes", "Payload written, by the type that it is stored as.", encodings.stored_bytes),
      single("put_error_mean", MetricType::Gauge,
             "Mean relative RMS error of the segments that were measured.", sample(encodings.mean_error())),
      single("put_error_worst", MetricType::Gauge, "The greatest relative RMS error of a measured segment.",
             sample(encodings.worst_error)),
      latencies(service),
      space_by_manifest(service),
      ghost_hits(stats.counters.ghosts),
      single("ghost_lookup_tokens", MetricType::Counter, "The tokens that ghost_hit_tokens are a share of.",
             sample(static_cast<double>(stats.counters.ghosts.lookup_tokens))),
  };
  add_usage(counted.series, usage::model_names(service.store()), families);
  add_namespaces(stats.namespaces, families);
  add_volumes(stats.volumes, families);
  for (const Stat& stat : stats_of(service, stats)) {
    const MetricType type = stat.kind == Stat::Kind::Counter ? MetricType::Counter : MetricType::Gauge;
    families.push_back(single(stat.name, type, stat.help, sample(static_cast<double>(stat.value))));
  }
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace statecache::daemon
