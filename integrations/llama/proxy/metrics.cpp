#include "llama/proxy/metrics.h"

#include <fmt/format.h>

#include <future>
#include <map>
#include <sstream>

namespace statecache::proxy {
namespace {

// An older server answers between two batches. A scrape is better without it than late.
constexpr std::chrono::seconds kScrapeTime{8};

struct Described {
  const char* name;
  Counters::Count Counters::*count;
  const char* help;
};
constexpr Described kCounters[] = {
    {"computed_tokens", &Counters::computed_tokens, "Prompt tokens that the servers computed."},
    {"reused_tokens", &Counters::reused_tokens, "Prompt tokens from a slot, the RAM cache or the daemon."},
    {"restored_tokens", &Counters::restored_tokens, "Prompt tokens from the daemon."},
    {"restores", &Counters::restores, "Restores from the daemon."},
    {"ram_restores", &Counters::ram_restores, "Restores from the RAM cache."},
    {"saves", &Counters::saves, "Saves of a slot that succeeded."},
    {"skipped_saves", &Counters::skipped_saves, "Saves that would have added too little to the daemon."},
    {"failed_saves", &Counters::failed_saves, "Saves that failed, or didn't reach the daemon."},
    {"stored_puts", &Counters::stored_puts, "Puts that the daemon stored."},
    {"refused_puts", &Counters::refused_puts, "Puts that the daemon refused."},
    {"dropped_puts", &Counters::dropped_puts, "Puts that found the queue full."},
    {"failed_puts", &Counters::failed_puts, "Puts that failed otherwise."}};

// Prometheus's text format wants each family's lines together.
class Families {
 public:
  void add(const std::string& name, std::string_view type, std::string_view help, std::string_view labels,
           uint64_t value) {
    const std::string full = "statecache_llama_" + name;
    families_[full].header = fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", full, help, type);
    families_[full].samples += fmt::format("{}{} {}\n", full, labels, value);
  }

  void add_page(const std::string& page, size_t replica) {
    std::istringstream lines(page);
    std::string header;
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with('#')) {
        header += line + "\n";
      } else if (const size_t end = line.find_first_of("{ "); end != std::string::npos) {
        Family& family = families_[line.substr(0, end)];
        family.header = header.empty() ? family.header : std::exchange(header, "");
        const bool has_labels = line[end] == '{';
        family.samples += fmt::format("{}{{replica=\"{}\"{}{}\n", line.substr(0, end), replica,
                                      has_labels ? "," : "} ", line.substr(end + 1));
      }
    }
  }

  std::string text() const {
    std::string text;
    for (const auto& [name, family] : families_) {
      text += family.header + family.samples;
    }
    return text;
  }

 private:
  struct Family {
    std::string header;
    std::string samples;
  };
  std::map<std::string, Family> families_;
};

uint64_t ram_bytes_of(const ReplicaStatus& replica) {
  return replica.admission.ram_cache ? replica.admission.ram_cache->bytes() : 0;
}

}  // namespace

std::string status_page(Pool& pool, DaemonLink& daemon, const Counters& counters) {
  Json page = {{"daemon_up", daemon.is_up()}, {"queued_puts", daemon.queued_puts()}};
  for (const Described& counter : kCounters) {
    page[counter.name] = (counters.*counter.count).load();
  }
  for (size_t number = 0; number < pool.size(); ++number) {
    const ReplicaStatus replica = pool.status(number);
    const auto& cache = replica.admission.cache;
    page["replicas"].push_back(
        {{"ready", replica.is_ready},
         {"cached", cache != nullptr},
         {"manifest", cache ? Json(to_hex(cache->translator.manifest().id())) : Json()},
         {"busy_slots", replica.busy_slots},
         {"ram_cache_bytes", ram_bytes_of(replica)}});
  }
  return to_text(page);
}

Response metrics_page(const Request& request, Pool& pool, DaemonLink& daemon, const Counters& counters) {
  Families families;
  const Request scrape{.target = "/metrics", .headers = credentials_of(request)};
  std::map<size_t, std::future<Result<Response>>> pages;
  for (size_t number = 0; number < pool.size(); ++number) {
    const ReplicaStatus replica = pool.status(number);
    const std::string label = fmt::format("{{replica=\"{}\"}}", number);
    families.add("replica_ready", "gauge", "Whether the replica takes requests.", label,
                 replica.is_ready ? 1 : 0);
    families.add("replica_cached", "gauge", "Whether the replica uses the daemon.", label,
                 replica.admission.cache ? 1 : 0);
    families.add("ram_cache_bytes", "gauge", "Slot files in the replica's RAM cache.", label,
                 ram_bytes_of(replica));
    if (replica.is_ready) {
      pages[number] =
          std::async(std::launch::async, fetch, pool.server(number).address(), scrape, kScrapeTime, -1);
    }
  }
  for (auto& [number, coming] : pages) {
    const Result<Response> page = coming.get();
    if (page && page->status == 401) {
      return *page;
    }
    families.add_page(page && page->status == 200 ? page->body : "", number);
  }
  for (const Described& counter : kCounters) {
    families.add(std::string(counter.name) + "_total", "counter", counter.help, "", counters.*counter.count);
  }
  for (size_t reason = 0; reason < kBypassNames.size(); ++reason) {
    families.add("bypasses_total", "counter", "Requests whose state isn't stored in the daemon.",
                 fmt::format("{{reason=\"{}\"}}", kBypassNames[reason]), counters.bypasses[reason]);
  }
  families.add("daemon_up", "gauge", "Whether the daemon answers.", "", daemon.is_up() ? 1 : 0);
  return {200, families.text()};
}

}  // namespace statecache::proxy
