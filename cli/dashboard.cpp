#include "cli/dashboard.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "cli/report.h"
#include "util/text.h"

namespace statecache::cli {
namespace {

using enum Column::Kind;
using Lines = std::vector<std::string>;

constexpr size_t kBarCells = 20;
constexpr size_t kMinTableRows = 3;  // the titles, a row, and the count of the others

// How the counters of one JSON object grew. A daemon that has restarted counts from 0 again.
class Growth {
 public:
  Growth(const Sample& before, const Sample& now)
      : seconds_(std::chrono::duration<double>(now.time - before.time).count()),
        before_(before.stats),
        now_(now.stats) {
    if (before.status["pid"].number() != now.status["pid"].number() ||
        before.status["uptime_seconds"].number() > now.status["uptime_seconds"].number()) {
      seconds_ = 0;
    }
  }

  // The same time, for another object.
  Growth of(const Answer& before, const Answer& now) const {
    Growth other = *this;
    other.before_ = before;
    other.now_ = now;
    return other;
  }

  double seconds() const { return seconds_; }
  uint64_t added(std::string_view name) const {
    const uint64_t count = now_[name].number();
    return seconds_ > 0 ? count - std::min(count, before_[name].number()) : 0;
  }
  double rate(std::string_view name) const {
    return seconds_ > 0 ? static_cast<double>(added(name)) / seconds_ : 0;
  }
  std::string counts(std::string_view name) const { return seconds_ > 0 ? short_count(rate(name)) : "-"; }
  std::string bytes(std::string_view name) const {
    return seconds_ > 0 ? util::format_bytes(static_cast<uint64_t>(rate(name))) : "-";
  }

 private:
  double seconds_;
  Answer before_;
  Answer now_;
};

std::string latencies(const Answer& calls, std::string_view field) {
  std::string text;
  for (const std::string& call : calls.names()) {
    const std::string time =
        calls[call]["count"].number() == 0 ? "-" : fmt::format("{:.2f} ms", calls[call][field].real());
    text += fmt::format("{:<22}", util::printable(call) + " " + time);
  }
  return text.erase(text.find_last_not_of(' ') + 1);
}

Lines summary(const Sample& now, const Growth& growth, const std::string& problem) {
  const Answer& status = now.status;
  const Answer& stats = now.stats;
  const uint64_t used = stats["used_bytes"].number();
  const uint64_t capacity = stats["capacity_bytes"].number();
  const auto row = [](std::string_view name, std::string_view a, std::string_view b, std::string_view c) {
    return fmt::format("{:<11}{:<22}{:<22}{}", name, a, b, c);
  };
  return {
      fmt::format("statecached {}, {}, up {}, {}, {}", status["version"].text(),
                  problem.empty() ? status["state"].text() : "NOT ANSWERING",
                  short_duration(status["uptime_seconds"].number()),
                  count_of(stats["connections"].number(), "connection"),
                  count_of(stats["leases"].number(), "lease")),
      problem.empty() ? status["write_failure"].text() : problem,
      fmt::format("space      {} {} of {}, {} pinned", bar(used, capacity, kBarCells),
                  util::format_bytes(used), util::format_bytes(capacity),
                  util::format_bytes(stats["pinned_bytes"].number())),
      fmt::format("restored   {} {} now, {} since the start",
                  bar(growth.added("restored_tokens"), growth.added("prompt_tokens"), kBarCells),
                  percent(growth.added("restored_tokens"), growth.added("prompt_tokens")),
                  percent(stats["restored_tokens"].number(), stats["prompt_tokens"].number())),
      row("calls/s", "lookups " + growth.counts("lookups"), "puts " + growth.counts("puts"),
          "refused " + growth.counts("refused_puts")),
      row("bytes/s", "read " + growth.bytes("read_bytes"), "stored " + growth.bytes("put_stored_bytes"),
          "evicted " + growth.bytes("evicted_bytes")),
      "p50        " + latencies(stats["latency"], "p50_ms"),
      "p99        " + latencies(stats["latency"], "p99_ms"),
      "misses     " + largest_counts(stats["misses"]),
      "lost       " + largest_counts(stats["lost_tokens"]),
  };
}

// The busiest first.
Table client_table(const Sample& before, const Sample& now, const Growth& growth) {
  const auto key_of = [](const Answer& client) { return client["name"].json() + client["namespace"].json(); };
  std::map<std::string, Answer> earlier;
  for (const Answer& client : before.clients["clients"].items()) {
    earlier[key_of(client)] = client;
  }
  std::multimap<std::pair<uint64_t, uint64_t>, Lines, std::greater<>> rows;
  for (const Answer& client : now.clients["clients"].items()) {
    const Growth own = growth.of(earlier[key_of(client)], client);
    rows.emplace(std::pair(own.added("read_bytes") + own.added("put_bytes"), client["connections"].number()),
                 Lines{client["name"].text(), client["namespace"].text(), client["connections"].text(),
                       own.counts("lookups"), client_hit_rate(client), own.bytes("read_bytes"),
                       own.bytes("put_bytes")});
  }
  Table table({{"CLIENT", Name},
               {"NAMESPACE", Name},
               {"CONNS", Number},
               {"LOOKUPS/s", Number},
               {"   HIT", Number},
               {"    READ/s", Number},
               {"     PUT/s", Number}});
  for (const auto& [load, cells] : rows) {
    table.add(cells);
  }
  return table;
}

// A blank line, then as much of the table as `rows` more lines hold.
void append(Lines& lines, Lines table, size_t rows) {
  if (rows < std::min(table.size(), kMinTableRows)) {
    return;
  }
  if (table.size() > rows) {
    table[rows - 1] = fmt::format("and {} more", table.size() - rows + 1);
    table.resize(rows);
  }
  lines.emplace_back();
  lines.insert(lines.end(), table.begin(), table.end());
}

}  // namespace

Table manifest_table(std::span<const Answer> manifests) {
  Table table({{"MANIFEST"},
               {"NAMESPACE", Name},
               {"TOKENS", Number},
               {"RAW", Number},
               {"ON DISK", Number},
               {"LABEL", Name}});
  for (const Answer& manifest : manifests) {
    const std::string label = manifest["label"].text();
    table.add({short_id(manifest["id"].text()), manifest["namespace"].text(),
               short_count(manifest["tokens"].real()), util::format_bytes(manifest["raw_bytes"].number()),
               util::format_bytes(manifest["disk_bytes"].number()),
               label.empty() ? manifest["weights"].text() : label});
  }
  return table;
}

std::string largest_counts(const Answer& counts) {
  std::vector<std::string> names = counts.names();
  std::ranges::stable_sort(names, std::greater(),
                           [&](const std::string& name) { return counts[name].number(); });
  std::string text;
  for (const std::string& name : names) {
    if (counts[name].number() > 0) {
      text += fmt::format("{}{} {}", text.empty() ? "" : ", ", util::printable(name),
                          short_count(counts[name].real()));
    }
  }
  return text.empty() ? "none" : text;
}

std::string client_hit_rate(const Answer& client) {
  return percent(client["restored_tokens"].number(), client["prompt_tokens"].number());
}

Lines frame_lines(const Sample& before, const Sample& now, const std::string& problem, TerminalSize size) {
  const Growth growth(problem.empty() ? before : now, now);
  Lines lines = summary(now, growth, problem);
  const Lines manifests = manifest_table(now.manifests["manifests"].items()).lines(size.columns);
  const Lines clients = client_table(before, now, growth).lines(size.columns);
  // Each table has half of the rest, and whatever the other doesn't need.
  const size_t room = size.rows - std::min(size.rows, lines.size() + 2);
  const size_t spare =
      std::max(room < 2 * kMinTableRows ? 0 : room / 2, room - std::min(room, manifests.size()));
  const size_t client_rows = std::min(clients.size(), spare);
  append(lines, manifests, room - client_rows);
  append(lines, clients, client_rows);
  lines.resize(std::min(lines.size(), size.rows));
  for (std::string& line : lines) {
    line = cut(line, size.columns);
  }
  return lines;
}

std::string frame_json(const Sample& before, const Sample& now) {
  const Growth growth(before, now);
  JsonObject rates;
  for (const std::string_view name :
       {"lookups", "lookup_tokens", "hit_tokens", "prompt_tokens", "restored_tokens", "read_bytes", "puts",
        "put_stored_bytes", "refused_puts", "evicted_bytes"}) {
    rates.raw(name, fmt::format("{:.3f}", growth.rate(name)));
  }
  return succeeded()
      .raw("seconds", fmt::format("{:.3f}", growth.seconds()))
      .raw("per_second", rates.dump())
      .raw("status", now.status.json())
      .raw("stats", now.stats.json())
      .raw("manifests", now.manifests["manifests"].json())
      .raw("clients", now.clients["clients"].json())
      .dump();
}

}  // namespace statecache::cli
