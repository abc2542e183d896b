// The admin commands that change nothing.
#include <fmt/core.h>

#include <algorithm>
#include "cli/admin.h"
#include "cli/command_line.h"
#include "cli/dashboard.h"
#include "cli/manifests.h"
#include "cli/table.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

std::string describe_writes(const Answer& bucket) {
  const std::string verdict = bucket["conditional_writes"].text();
  if (bucket["read_only"].text() == "true") {
    return "none: this daemon is read-only (s3_read_only)";
  }
  if (verdict == "ignored") {
    return "the server ignores conditional writes, so clear and evict from one daemon at a time";
  }
  if (verdict == "refused") {
    return "the server refuses conditional writes, which uploads, clears and evictions need";
  }
  if (verdict == "unchecked") {
    return "conditional writes haven't been checked yet";
  }
  return verdict == "hold" ? "allowed, and the server honors conditional writes" : verdict;
}

std::string describe_credentials(const Answer& credentials) {
  std::string text = credentials["source"].text();
  if (const Answer left = credentials["seconds_left"]; !left.is_null()) {
    text += ", with " + short_duration(left.number()) + " left";
  }
  if (const Answer failure = credentials["renewal_failure"]; !failure.is_null()) {
    text += "; their renewal fails: " + failure.text();
  }
  return text;
}

using enum Column::Kind;

Result<Report> run_help(const Arguments& arguments) {
  const std::string subcommand = arguments.has("subcommand") ? " " + arguments.text("subcommand") : "";
  SC_ASSIGN(const std::string text, help_of(arguments.text("command") + subcommand));
  std::vector<JsonObject> all;
  for (const Command& command : commands()) {
    if (!arguments.has("command") || command.name == arguments.text("command") + subcommand) {
      all.push_back(JsonObject().text("name", command.name).text("summary", command.summary));
    }
  }
  return Report{.text = text, .json = succeeded().objects("commands", all).text("text", text).dump()};
}

Result<Report> run_status(const Arguments& arguments) {
  SC_ASSIGN(const Answer status, ask(arguments, "status"));
  std::string text;
  const auto add = [&](std::string_view name, const std::string& value) {
    text += value.empty() ? "" : fmt::format("{:<14}{}\n", name, value);
  };
  const uint64_t used = status["used_bytes"].number();
  const uint64_t capacity = status["capacity_bytes"].number();
  add("state", status["state"].text());
  add("write failure", status["write_failure"].text());
  add("version", fmt::format("{} (protocol {}, store {})", status["version"].text(),
                             status["protocol_version"].text(), status["store_version"].text()));
  add("pid", status["pid"].text());
  add("uptime", short_duration(status["uptime_seconds"].number()));
  add("space", fmt::format("{} of {} ({})", util::format_bytes(used), util::format_bytes(capacity),
                           percent(used, capacity)));
  add("engines", fmt::format("{}, {} in flight", count_of(status["connections"].number(), "connection"),
                             count_of(status["puts_in_flight"].number(), "put")));
  const auto describe = [](const Answer& volume) {
    const std::string state = volume["state"].text();
    const std::string failure = volume["failure"].text();
    return fmt::format("{}: {} of {}{}{}{}", volume["path"].text(),
                       util::format_bytes(volume["used_bytes"].number()),
                       util::format_bytes(volume["capacity_bytes"].number()),
                       volume["has_index"].text() == "true" ? ", with the index" : "",
                       state == "serving" ? "" : "; " + state, failure.empty() ? "" : " (" + failure + ")");
  };
  if (const std::vector<Answer> disks = status["disks"].items();
      disks.size() <= 1 && status["memory"].is_null()) {
    add("data dir", status["data_dir"].text());
  } else {
    for (const Answer& disk : disks) {
      add("disk", describe(disk));
    }
    add("memory", status["memory"].is_null() ? "" : describe(status["memory"]));
  }
  add("socket", status["socket"].text());
  add("admin socket", status["admin_socket"].text());
  add("listen", status["listen"].text());
  add("metrics", status["metrics_listen"].text());
  if (const Answer bucket = status["bucket"]; !bucket.is_null()) {
    add("bucket", fmt::format("{} at {}; waiting: {}, {}", bucket["url"].text(), bucket["endpoint"].text(),
                              count_of(bucket["queued_uploads"].number(), "upload"),
                              count_of(bucket["pending_clears"].number(), "clear")));
    add("bucket writes", describe_writes(bucket));
    add("credentials", describe_credentials(bucket["credentials"]));
    add("bucket fails", bucket["failure"].text());
  }
  if (const Answer directory = status["directory"]; !directory.is_null()) {
    const uint64_t clears = directory["pending_clears"].number();
    add("directory",
        fmt::format("{}, fleet {}; {}{}", directory["url"].text(), directory["fleet"].text(),
                    directory["address"].is_null()
                        ? "this daemon fetches from peers but doesn't serve them, since listen is off"
                        : "peers connect to " + directory["address"].text(),
                    clears == 0 ? "" : "; waiting: " + count_of(clears, "clear")));
    add("directory fails", directory["failure"].text());
    add("peer fails", directory["pull_failure"].text());
  }
  for (const std::string& name : status["namespaces"].names()) {
    const Answer space = status["namespaces"][name];
    const Answer quota = space["quota_bytes"];
    add("namespace", fmt::format("{}: {}{}, {} reserved", util::printable(name),
                                 util::format_bytes(space["used_bytes"].number()),
                                 quota.is_null() ? "" : " of " + util::format_bytes(quota.number()),
                                 util::format_bytes(space["reserved_bytes"].number())));
  }
  for (const Answer& job : status["jobs"].items()) {
    add("running",
        fmt::format("{}: {} of {}", job["command"].text(), util::format_bytes(job["done_bytes"].number()),
                    util::format_bytes(job["total_bytes"].number())));
  }
  return report_of(status, text);
}

// Whether a statistic belongs to a feature that this daemon doesn't use.
bool is_off(const std::string& name, const Answer& status) {
  const bool has_one_volume = status["memory"].is_null() && status["disks"].items().size() <= 1;
  return (name.starts_with("s3_") && status["bucket"].is_null()) ||
         ((name.starts_with("directory_") || name.starts_with("peer_")) && status["directory"].is_null()) ||
         (name == "memory_only_bytes" && status["memory"].is_null()) ||
         (name == "moved_bytes" && has_one_volume) ||
         (name == "namespaces" && status["namespaces"].names().empty());
}

Result<Report> run_stats(const Arguments& arguments) {
  SC_ASSIGN(const Answer stats, ask(arguments, "stats"));
  SC_ASSIGN(const Answer status, ask(arguments, "status"));
  const auto tokens = [&](std::string_view name) {
    return fmt::format("{} tokens, {} of all", short_count(stats[name].real()),
                       percent(stats[name].number(), stats["prompt_tokens"].number()));
  };
  const auto bytes = [&](std::string_view name) { return util::format_bytes(stats[name].number()); };
  const auto time = [&](std::string_view call, std::string_view field) {
    return stats["latency"][call][field].real();
  };
  const std::pair<std::string_view, std::string> headlines[] = {
      {"requests",
       fmt::format("{} with {} prompt tokens, in {} of uptime", short_count(stats["requests"].real()),
                   short_count(stats["prompt_tokens"].real()),
                   short_duration(status["uptime_seconds"].number()))},
      {"restored", tokens("restored_tokens")},
      {"engines had", tokens("engine_cached_tokens")},
      {"lost", largest_counts(stats["lost_tokens"])},
      {"time saved",
       fmt::format("{} of prefill, for {} of restoring", time_of(stats["saved_prefill_seconds"].real()),
                   time_of(stats["restore_seconds"].real()))},
      {"space", fmt::format("{} of {} ({}), {} pinned", bytes("used_bytes"), bytes("capacity_bytes"),
                            percent(stats["used_bytes"].number(), stats["capacity_bytes"].number()),
                            bytes("pinned_bytes"))},
      {"holds", fmt::format("{} tokens under {}", short_count(stats["tokens"].real()),
                            count_of(stats["manifests"].number(), "manifest"))},
      {"written", fmt::format("{} to disk, {} evicted", bytes("disk_written_bytes"), bytes("evicted_bytes"))},
      {"lookup time", fmt::format("{:.2f} ms at the median, {:.2f} ms at the 99th percentile",
                                  time("lookup", "p50_ms"), time("lookup", "p99_ms"))},
      {"faults", fmt::format("{}, {}, {}", count_of(stats["refused_puts"].number(), "refused put"),
                             count_of(stats["damaged_files"].number(), "damaged file"),
                             count_of(stats["disk_errors"].number(), "disk error"))}};
  std::string text;
  for (const auto& [name, value] : headlines) {
    text += cut(fmt::format("{:<13}{}", name, value), kPageColumns) + "\n";
  }
  return report_of(
      stats, text + "\n" + stats.as_fields([&](const std::string& name) { return is_off(name, status); }));
}

Result<Report> run_manifests(const Arguments& arguments) {
  const std::string id = arguments.has("id") ? admin_word(arguments.text("id")) : "";
  SC_ASSIGN(const Answer answer, ask(arguments, "manifests" + id + admin_flags(arguments, {"--namespace"}),
                                     id.empty() ? kQuickWait : kIndexWait));
  const std::vector<Answer> manifests = answer["manifests"].items();
  std::string text = manifests.empty() ? "nothing is stored\n" : manifest_table(manifests).text();
  if (const Answer manifest = answer["manifest"]; !manifest.is_null()) {
    text += fmt::format("\nid {}\n{} (--json lists them), batch {}, {} tokens a block\n",
                        manifests.at(0)["id"].text(), count_of(manifest["tensors"].items().size(), "tensor"),
                        manifest["batch"].text(), manifest["block_tokens"].text());
    text += "\n" + manifest["identity"].as_fields() + "\n" + manifest["storage"].as_fields();
  }
  return report_of(answer, text);
}

Result<Report> run_list(const Arguments& arguments) {
  SC_ASSIGN(const std::string filter, admin_filter(arguments));
  SC_ASSIGN(const Answer page,
            ask(arguments,
                "list" + filter + admin_flags(arguments, {"--sort", "--limit", "--after"}) +
                    (arguments.has("--pinned") ? " --pinned" : ""),
                kIndexWait));
  Table table({{"PREFIX"},
               {"MANIFEST"},
               {"NAMESPACE", Name},
               {"TOKENS", Number},
               {"PINNED", Number},
               {"USES", Number},
               {"IDLE", Number},
               {"WRITER", Name}});
  const std::vector<Answer> prefixes = page["prefixes"].items();
  for (const Answer& prefix : prefixes) {
    const std::vector<Answer> pins = prefix["pins"].items();
    table.add({short_id(prefix["id"].text()), prefix["manifest"].text().substr(0, 8),
               prefix["namespace"].text(), prefix["tokens"].text(),
               pins.empty() ? "-" : pins.back()["tokens"].text(), short_count(prefix["uses"].real()),
               short_age(prefix["last_used"].text()), prefix["writer"].text()});
  }
  std::string text = prefixes.empty() ? "no prefixes\n" : table.text();
  if (const auto shared =
          std::ranges::find_if(prefixes, [](const Answer& each) { return each["branches"].number() > 0; });
      shared != prefixes.end()) {
    text += fmt::format("to keep a shared prefix: statecache pin {} --max-tokens {}\n",
                        short_id((*shared)["id"].text()), (*shared)["tokens"].text());
  }
  if (!page["next"].is_null()) {
    text += fmt::format("more follow: add --after {}\n", short_id(page["next"].text()));
  }
  return report_of(page, text);
}

Result<Report> run_clients(const Arguments& arguments) {
  SC_ASSIGN(const Answer answer, ask(arguments, "clients" + admin_flags(arguments, {"--namespace"})));
  Table table({{"NAME", Name},
               {"NAMESPACE", Name},
               {"CONNS", Number},
               {"LOOKUPS", Number},
               {"HIT", Number},
               {"PUTS", Number},
               {"NAN/INF", Number},
               {"ERRORS", Number},
               {"IDLE", Number}});
  const std::vector<Answer> clients = answer["clients"].items();
  for (const Answer& client : clients) {
    table.add({client["name"].text(), client["namespace"].text(), client["connections"].text(),
               short_count(client["lookups"].real()), client_hit_rate(client),
               short_count(client["puts"].real()), short_count(client["non_finite_puts"].real()),
               short_count(client["errors"].real()), short_age(client["last_seen"].text())});
  }
  return report_of(answer, clients.empty() ? "no client has connected\n" : table.text());
}

Result<Report> run_config(const Arguments& arguments) {
  SC_ASSIGN(const Answer config, ask(arguments, "config"));
  Table table({{"SETTING"}, {"VALUE", Name}, {"FROM", Name}});
  for (const std::string& key : config["settings"].names()) {
    const std::string value = config["settings"][key].text();
    table.add({util::printable(key), value.empty() ? "-" : value, config["origins"][key].text()});
  }
  std::string grants;
  for (const std::string& name : config["grants"].names()) {
    for (const char* right : {"read", "write"}) {
      for (const Answer& item : config["grants"][name][right].items()) {
        grants += fmt::format("namespace {}: {} for {}\n", util::printable(name), right, item.text());
      }
    }
  }
  return report_of(
      config, fmt::format("config file: {}\n{}{}", config["file"].is_null() ? "none" : config["file"].text(),
                          table.text(), grants));
}

}  // namespace

Command help_command() {
  return {"help",
          "List the commands, or describe one",
          {{"command", "COMMAND", "The command to describe"},
           {"subcommand", "COMMAND", "The subcommand to describe"}},
          run_help};
}

Command status_command() {
  return {"status", "Show whether the daemon is serving, and where", {}, run_status};
}

Command stats_command() {
  return {"stats", "Show what the store holds, and its counters", {}, run_stats};
}

Command manifests_command() {
  return {"manifests",
          "Show the space that each manifest takes",
          {{"id", "ID", "Show the manifest with this id or label in more detail"}},
          run_manifests};
}

Command list_command() {
  return {"list",
          "List a page of stored prefixes",
          {kManifestFilterFlag,
           {"--pinned", "", "List only pinned prefixes"},
           {"--sort", "ORDER",
            "Sort by id, uses, or reuse (uses times tokens); the last two also list shared prefixes"},
           {"--limit", "N", "At most N, up to 10000; default 100"},
           {"--after", "ID", "Start the page after the prefix with this id"}},
          run_list};
}

Command clients_command() {
  return {"clients", "Show each client's connections and counters", {}, run_clients};
}

Command config_command() {
  return {"config", "Show the settings, and where each came from", {}, run_config};
}

}  // namespace statecache::cli
