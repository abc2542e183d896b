// The admin commands that change nothing.
#include <unistd.h>

#include <cmath>

#include "daemon/admin/handlers.h"
#include "daemon/metrics/stats.h"
#include "manifest/enum_names.h"
#include "protocol/admin_line.h"
#include "protocol/messages.h"
#include "store/admin/inspector.h"
#include "store/disk/data_dir.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"
#include "util/units.h"

namespace statecache::daemon::admin {
namespace {

Json by_reason(const std::array<uint64_t, usage::kStopCounts>& counts) {
  Json fields;
  for (size_t reason = 1; reason < counts.size(); ++reason) {
    fields[std::string(usage::name_of_stop(reason))] = counts[reason];
  }
  return fields;
}

Json by_namespace(const store::Stats& stats) {
  Json all = Json::object();
  for (const store::NamespaceStats& each : stats.namespaces) {
    all[each.name] = {{"used_bytes", each.used_bytes},
                      {"held_bytes", each.held_bytes},
                      {"quota_bytes", each.quota_bytes ? Json(*each.quota_bytes) : Json()},
                      {"reserved_bytes", each.reserved_bytes}};
  }
  return all;
}

Json bucket_of(const Service& service) {
  const auto found = service.bucket_stats();
  if (!found) {
    return nullptr;
  }
  constexpr std::array kVerdicts = {"unchecked", "hold", "ignored", "refused"};
  const remote::Stats& stats = *found;
  const s3::CredentialReport& credentials = stats.access.credentials;
  return {{"url", stats.url},
          {"endpoint", stats.endpoint},
          {"failure", text_or_null(stats.failure)},
          {"read_only", stats.access.is_read_only},
          {"conditional_writes", kVerdicts.at(static_cast<size_t>(stats.access.conditional_writes))},
          {"credentials",
           {{"source", text_or_null(credentials.source)},
            {"seconds_left", credentials.seconds_left ? Json(*credentials.seconds_left) : Json()},
            {"renewal_failure", text_or_null(credentials.renewal_failure)}}},
          {"queued_uploads", stats.queued_uploads},
          {"pending_clears", stats.pending_clears}};
}

Json directory_of(const Service& service) {
  const auto stats = service.peer_stats();
  if (!stats) {
    return nullptr;
  }
  return {{"url", stats->url},
          {"fleet", stats->fleet},
          {"address", text_or_null(stats->address)},
          {"is_announcing", stats->is_announcing},
          {"pending_clears", stats->pending_clears},
          {"failure", text_or_null(stats->failure)},
          {"pull_failure", text_or_null(stats->pull_failure)}};
}

Json json_of(const store::VolumeStats& volume) {
  return {{"path", volume.path},
          {"state", volume.state},
          {"failure", text_or_null(volume.failure)},
          {"has_index", volume.has_index},
          {"used_bytes", volume.used_bytes},
          {"file_bytes", volume.file_bytes},
          {"capacity_bytes", volume.capacity_bytes},
          {"free_bytes", volume.free_bytes}};
}

Json json_of(const store::ModelInfo& scope) {
  const store::Totals& totals = scope.totals;
  return {{"id", to_hex(scope.key.manifest)},
          {"namespace", scope.key.namespace_name},
          {"label", scope.manifest ? scope.manifest->label() : ""},
          {"weights", scope.manifest ? scope.manifest->identity().weights : ""},
          {"tokens", totals.tokens},
          {"blocks", totals.blocks},
          {"windows", totals.windows},
          {"checkpoints", totals.checkpoints},
          {"raw_bytes", totals.raw_bytes},
          {"stored_bytes", totals.stored_bytes},
          {"disk_bytes", totals.disk_bytes}};
}

Json json_of(const store::PrefixInfo& prefix) {
  Json pins = Json::array();
  for (const store::PinRecord& pin : prefix.pins) {
    pins.push_back(admin::json_of(pin));
  }
  return {{"id", to_hex(prefix.id)},
          {"namespace", prefix.scope.namespace_name},
          {"manifest", to_hex(prefix.scope.manifest)},
          {"tokens", prefix.tokens},
          {"checkpoints", prefix.checkpoints},
          {"pins", pins},
          {"writer", prefix.writer},
          {"uses", prefix.uses},
          {"branches", prefix.branches},
          {"last_used", util::format_time(prefix.last_used_us)}};
}

}  // namespace

Json text_or_null(const std::string& text) {
  return text.empty() ? Json() : Json(text);
}

double rounded(double value) {
  return std::round(value * 10000) / 10000;
}

double share_of(uint64_t part, uint64_t whole) {
  return whole == 0 ? 0 : rounded(static_cast<double>(part) / static_cast<double>(whole));
}

bool is_shown(const Request& request, const std::string& namespace_name) {
  return !request.has("--namespace") || request.text("--namespace") == namespace_name;
}

Json json_of(const store::PinRecord& pin) {
  return {{"id", to_hex(pin.node)},
          {"tokens", pin.tokens},
          {"expires", pin.expires_us == 0 ? Json() : Json(util::format_time(pin.expires_us))}};
}

Result<store::ModelFilter> filter_of(Service& service, const Request& request) {
  store::ModelFilter filter;
  if (request.has("--manifest")) {
    SC_ASSIGN(filter.manifest, service.store().inspector().find_manifest(request.text("--manifest")));
  }
  if (request.has("--namespace")) {
    filter.namespace_name = request.text("--namespace");
  }
  return filter;
}

Result<uint64_t> count_of(const Request& request, std::string_view flag, uint64_t fallback,
                          uint64_t maximum) {
  auto count = request.has(flag) ? util::parse_quantity(request.text(flag), 1, maximum) : fallback;
  return count ? count
               : util::invalid("{} is {}: {}", flag, util::quote(request.text(flag)), count.error().message);
}

Result<std::optional<std::chrono::milliseconds>> duration_of(const Request& request, std::string_view flag) {
  if (!request.has(flag)) {
    return std::nullopt;
  }
  const auto parsed = util::parse_duration(request.text(flag));
  if (!parsed || parsed->count() == 0) {
    return util::invalid("{} is {}: {}", flag, util::quote(request.text(flag)),
                         parsed ? "expected more than zero" : parsed.error().message);
  }
  return std::optional(*parsed);
}

Result<Json> help(Service&, const Request& request) {
  Json all = Json::array();
  for (const Command& command : commands()) {
    if (request.words.empty() || command.name == util::to_lower(request.words.front())) {
      all.push_back({{"name", command.name}, {"arguments", command.arguments}, {"summary", command.summary}});
    }
  }
  if (all.empty()) {
    return parse_request(protocol::quote_admin_word(request.words.front())).error();
  }
  return Json{{"commands", all}};
}

Result<Json> status(Service& service, const Request&) {
  const store::Stats stats = service.store().stats();
  const Addresses& addresses = service.addresses();
  Json jobs = Json::array();
  for (const Job& job : service.jobs()) {
    jobs.push_back(
        {{"command", job.command}, {"done_bytes", job.done_bytes}, {"total_bytes", job.total_bytes}});
  }
  Json disks = Json::array();
  Json memory;
  for (const store::VolumeStats& volume : stats.volumes) {
    (volume.is_memory ? memory : disks.emplace_back()) = json_of(volume);
  }
  const char* state = service.draining               ? "draining"
                      : !stats.write_failure.empty() ? "read_only"
                      : stats.loading                ? "loading"
                                                     : "serving";
  return Json{{"state", state},
              {"write_failure", text_or_null(stats.write_failure)},
              {"version", STATECACHE_VERSION},
              {"protocol_version", protocol::kProtocolVersion},
              {"store_version", store::kFormatVersion},
              {"pid", ::getpid()},
              {"uptime_seconds", static_cast<uint64_t>(service.uptime().count())},
              {"data_dir", service.config()->directories.disks.front()},
              {"socket", text_or_null(addresses.socket)},
              {"admin_socket", addresses.admin_socket},
              {"listen", text_or_null(addresses.listen)},
              {"metrics_listen", text_or_null(addresses.metrics_listen)},
              {"used_bytes", stats.used_bytes},
              {"capacity_bytes", stats.capacity_bytes},
              {"disks", disks},
              {"memory", memory},
              {"connections", service.connections.load()},
              {"puts_in_flight", service.puts_in_flight.load()},
              {"namespaces", by_namespace(stats)},
              {"bucket", bucket_of(service)},
              {"directory", directory_of(service)},
              {"jobs", jobs}};
}

Result<Json> stats(Service& service, const Request&) {
  const store::Stats all = service.store().stats();
  const usage::Meter::SinceStart counted = service.meter().since_start();
  const usage::Totals totals = counted.sum();
  Json fields = {{"requests", totals.requests},
                 {"prompt_tokens", totals.prompt_tokens},
                 {"engine_cached_tokens", totals.engine_cached_tokens},
                 {"restored_tokens", totals.restored_tokens},
                 {"saved_prefill_seconds", rounded(totals.saved_prefill_seconds)},
                 {"restore_seconds", rounded(totals.restore_seconds)},
                 {"lost_tokens", losses_of(totals)}};
  for (const Stat& stat : stats_of(service, all)) {
    fields[std::string(stat.name)] = stat.value;
  }
  fields["token_hit_rate"] = share_of(all.counters.hit_tokens, all.counters.lookup_tokens);
  const store::EncodingCounts& encodings = all.counters.encodings;
  fields["put_types"] = Json::object();
  for (size_t type = 0; type < encodings.segments.size(); ++type) {
    if (encodings.segments[type] > 0) {
      fields["put_types"][std::string(store::EncodingCounts::name(type))] = {
          {"segments", encodings.segments[type]}, {"stored_bytes", encodings.stored_bytes[type]}};
    }
  }
  const auto in_millionths = [](double error) { return std::round(error * 1e6) / 1e6; };
  fields["put_error"] = {{"segments", encodings.measured_segments},
                         {"mean", in_millionths(encodings.mean_error())},
                         {"worst", in_millionths(encodings.worst_error)}};
  fields["namespaces"] = by_namespace(all);
  fields["misses"] = by_reason(counted.misses);
  fields["short_hits"] = by_reason(counted.short_hits);
  for (size_t call = 0; call < kCallNames.size(); ++call) {
    const Latency::Summary summary = service.latency(static_cast<Call>(call)).summary();
    fields["latency"][std::string(kCallNames[call])] = {{"count", summary.count},
                                                        {"p50_ms", rounded(summary.p50_seconds * 1000)},
                                                        {"p99_ms", rounded(summary.p99_seconds * 1000)}};
  }
  return fields;
}

Result<Json> manifests(Service& service, const Request& request) {
  std::optional<Digest> wanted;
  if (!request.words.empty()) {
    SC_ASSIGN(wanted, service.store().inspector().find_manifest(request.words.front()));
  }
  std::vector<store::ModelInfo> scopes = service.store().inspector().models();
  std::erase_if(scopes,
                [&](const store::ModelInfo& scope) { return !is_shown(request, scope.key.namespace_name); });
  std::ranges::stable_sort(scopes, std::greater(),
                           [](const store::ModelInfo& scope) { return scope.totals.disk_bytes; });
  Json fields = {{"manifests", Json::array()}};
  for (const store::ModelInfo& scope : scopes) {
    if (!wanted || wanted == scope.key.manifest) {
      fields["manifests"].push_back(json_of(scope));
    }
    if (wanted == scope.key.manifest && scope.manifest && !fields.contains("manifest")) {
      fields["manifest"] = Json::parse(scope.manifest->to_json());
    }
  }
  if (wanted && fields["manifests"].empty()) {
    return util::invalid("nothing is stored under manifest {}", to_hex(*wanted));
  }
  return fields;
}

Result<Json> list(Service& service, const Request& request) {
  store::ListRequest wanted{.pinned_only = request.has("--pinned")};
  SC_ASSIGN(wanted.filter, filter_of(service, request));
  SC_ASSIGN(wanted.limit, count_of(request, "--limit", wanted.limit, kMaxListLimit));
  const std::string order = request.has("--sort") ? util::to_lower(request.text("--sort")) : "id";
  SC_ASSIGN(const size_t sort, model::find_word("order", order, model::words("id", "uses", "reuse")));
  if (sort > 0 && request.has("--after")) {
    return usage_error(*request.command, "--after goes with --sort id; --limit shows more");
  }
  if (request.has("--after")) {
    // What it names may be gone by now, so it isn't looked up.
    const std::string& digits = request.text("--after");
    wanted.after = store::parse_digest(digits + std::string(64 - std::min<size_t>(64, digits.size()), 'f'));
    if (!wanted.after) {
      return util::invalid("--after is {}, expected up to 64 hex digits", util::quote(digits));
    }
  }
  store::Inspector& inspector = service.store().inspector();
  store::ListPage page;
  if (sort == 0) {
    SC_ASSIGN(page, inspector.list(wanted));
  } else {
    SC_ASSIGN(page.prefixes,
              inspector.rank(wanted, sort == 1 ? store::Ranking::ByUses : store::Ranking::ByReusedTokens));
  }
  Json prefixes = Json::array();
  for (const store::PrefixInfo& prefix : page.prefixes) {
    prefixes.push_back(json_of(prefix));
  }
  return Json{{"prefixes", prefixes}, {"next", page.next ? Json(to_hex(*page.next)) : Json()}};
}

Result<Json> clients(Service& service, const Request& request) {
  Json all = Json::array();
  for (const ClientRecord& client : service.clients().all()) {
    if (!is_shown(request, client.namespace_name)) {
      continue;
    }
    all.push_back({{"name", client.name},
                   {"namespace", client.namespace_name},
                   {"connections", client.connections},
                   {"lookups", client.lookups},
                   {"hits", client.hits},
                   {"token_hit_rate", share_of(client.hit_tokens, client.lookup_tokens)},
                   {"prompt_tokens", client.prompt_tokens},
                   {"restored_tokens", client.restored_tokens},
                   {"read_bytes", client.read_bytes},
                   {"puts", client.puts},
                   {"put_bytes", client.put_bytes},
                   {"non_finite_puts", client.non_finite_puts},
                   {"errors", client.errors},
                   {"last_seen", util::format_time(client.last_seen_us)}});
  }
  return Json{{"clients", all}};
}

Result<Json> config(Service& service, const Request&) {
  const auto current = service.config();
  Json fields = {{"file", text_or_null(service.config_file())}};
  for (const Setting& setting : settings()) {
    const std::string key(setting.key);
    fields["settings"][key] = setting.print(*current);
    fields["origins"][key] = current->origins.contains(key) ? current->origins.at(key) : "default";
  }
  fields["grants"] = Json::object();
  for (const auto& [name, grants] : current->grants) {
    fields["grants"][name] = {{"read", grants.read.items}, {"write", grants.write.items}};
  }
  return fields;
}

}  // namespace statecache::daemon::admin
