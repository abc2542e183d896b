#include "cli/savings.h"

#include <fmt/core.h>

#include <algorithm>

#include "util/text.h"

namespace statecache::cli {
namespace {

using enum Column::Kind;

constexpr size_t kMaxClientRows = 20;

Cause cause_named(const std::string& name) {
  const Cause known[] = {
      {"evicted", 0, "The state was removed to make room, or by an operator.",
       "A larger disk, or quantized storage, keeps more."},
      {"expired", 0, "The state had outlived its time to live.",
       "Raise time_to_live, or pin what must stay."},
      {"damaged", 0, "The state failed its checksum, or its disk was gone.",
       "Look at the daemon's log and at the disk."},
      {"no_checkpoint", 0, "The rows were stored, but the model's fixed state wasn't saved that far.",
       "Warming a shared prefix saves it there."},
      {"incomplete_window", 0, "The rows were stored, but a sliding window had a gap.",
       "Warming a shared prefix fills it."},
      {"diverged", 0, "The prompt repeated known text, but its beginning had changed.",
       "Move dates, ids and other changing text to the end of the prompt."},
      {"other_model", 0, "The same text was seen with another model, or with other engine settings.",
       "`statecache manifest diff` shows what differs."},
      {"other_salt", 0, "The same text was seen with another salt.",
       "Requests share state only within one salt."},
      {"not_stored", 0, "The prompt was seen before, but its state wasn't stored.",
       "Check for refused puts, and for requests that ask not to be stored."},
      {"not_restored", 0, "The state was there, and the engine computed it anyway.",
       "An engine recomputes when that is faster, or when a load fails."},
      {"new", 0, "The prompts had more text that was never seen before."},
      {"engine_cached", 0, "The engines' own caches served more tokens, so fewer had to be restored."}};
  const Cause* found = std::ranges::find(known, name, &Cause::name);
  return found == std::end(known) ? Cause{util::printable(name)} : *found;
}

// From "2026-01-31T12:00:00Z" to "2026-01-31 12:00".
std::string minute_of(const Answer& time) {
  std::string text = time.text().substr(0, 16);
  std::ranges::replace(text, 'T', ' ');
  return text;
}

std::string name_or_others(const Answer& name) {
  return name.is_null() ? "(others)" : name.text();
}

}  // namespace

std::array<Share, 4> shares_of(const Answer& totals) {
  const uint64_t restored = totals["restored_tokens"].number();
  const uint64_t cached = totals["engine_cached_tokens"].number();
  const uint64_t fresh = totals["new_tokens"].number();
  const uint64_t all = totals["prompt_tokens"].number();
  return {{{"restored by statecache", restored},
           {"in the engine's own cache", cached},
           {"lost, and computed again", all - std::min(all, restored + cached + fresh)},
           {"new, and computed once", fresh}}};
}

std::string Savings::name_of(const Answer& period) const {
  return minute_of(period["start"]).substr(0, report_["period"].text() == "day" ? 10 : 16);
}

std::string Savings::time_span() const {
  return fmt::format("{} to {} UTC", minute_of(report_["since"]), minute_of(report_["until"]));
}

std::string Savings::time_saved() const {
  const Answer all = totals();
  const uint64_t untimed = all["untimed_tokens"].number();
  if (untimed == all["restored_tokens"].number()) {
    return untimed == 0 ? ""
                        : "The time saved is unknown, because no engine had reported its prefill speed "
                          "before these hits.";
  }
  return fmt::format("That spared the engines {} of prefill, and restoring took {}.{}",
                     time_of(all["saved_prefill_seconds"].real()), time_of(all["restore_seconds"].real()),
                     untimed == 0 ? ""
                                  : fmt::format(" The estimate omits {} tokens that were restored before "
                                                "their engine had reported a prefill speed.",
                                                short_count(static_cast<double>(untimed))));
}

std::string Savings::drop() const {
  const Answer drop = report_["drop"];
  if (drop.is_null()) {
    return periods().size() < 2 ? "" : "The hit rate had no drop of 5 points or more.";
  }
  const Cause cause = cause_named(drop["cause"].text());
  return fmt::format(
      "The hit rate fell most at {}, from {:.1f}% to {:.1f}%. The main cause was {}, which grew by {:.1f} "
      "points. {}",
      name_of(drop), 100 * drop["hit_rate_before"].real(), 100 * drop["hit_rate"].real(), cause.name,
      100 * drop["cause_growth"].real(), cause.meaning);
}

std::string Savings::disk_use() const {
  return fmt::format("The store has {} of disk. It wrote {}, and evicted {}.",
                     util::format_bytes(disk()["capacity_bytes"].number()),
                     util::format_bytes(disk()["written_bytes"].number()),
                     util::format_bytes(disk()["evicted_bytes"].number()));
}

std::string Savings::larger_disk() const {
  const std::vector<Answer> sizes = disk()["other_sizes"].items();
  const auto points_at = [&](double factor) {
    const auto found =
        std::ranges::find(sizes, factor, [](const Answer& size) { return size["factor"].real(); });
    return found == sizes.end()
               ? 0
               : std::max(0.0, 100 * (*found)["hit_rate_gain"].real() * (factor < 1 ? -1 : 1));
  };
  if (sizes.empty()) {
    return "There have been too few lookups at this capacity to estimate other sizes.";
  }
  return fmt::format(
      "Twice the disk would give {:.1f} more points of hit rate, and four times the disk {:.1f}. Half the "
      "disk would cost {:.1f}.{}",
      points_at(2), points_at(4), points_at(0.5),
      disk()["is_sample_complete"].text() == "true"
          ? ""
          : " These are low for now: the estimate began after the store had filled.");
}

std::vector<Cause> Savings::causes() const {
  const Answer lost = totals()["lost_tokens"];
  std::vector<Cause> all;
  for (const std::string& name : lost.names()) {
    if (lost[name].number() > 0) {
      all.push_back(cause_named(name));
      all.back().tokens = lost[name].number();
    }
  }
  std::ranges::stable_sort(all, std::greater(), &Cause::tokens);
  return all;
}

std::string Savings::model_of(const Answer& manifest) const {
  for (const Answer& row : report_["clients"].items()) {
    if (row["manifest"].text() == manifest.text() && !row["model"].is_null()) {
      return row["model"].text();
    }
  }
  return manifest.is_null() ? "(others)" : short_id(manifest.text());
}

Table Savings::hottest_prefixes() const {
  Table table(
      {{"PREFIX"}, {"MODEL", Name}, {"NAMESPACE", Name}, {"TOKENS", Number}, {"USES", Number}, {"PINNED"}});
  for (const Answer& prefix : hottest_["prefixes"].items()) {
    if (prefix["uses"].number() > 1) {
      table.add({short_id(prefix["id"].text()), model_of(prefix["manifest"]), prefix["namespace"].text(),
                 prefix["tokens"].text(), short_count(prefix["uses"].real()),
                 prefix["pins"].items().empty() ? "no" : "yes"});
    }
  }
  return table;
}

Table Savings::clients() const {
  Table table({{"MODEL", Name},
               {"CLIENT", Name},
               {"NAMESPACE", Name},
               {"REQUESTS", Number},
               {"RESTORED", Number},
               {"HIT", Number},
               {"SAVED", Number}});
  for (const Answer& row : report_["clients"].items()) {
    if (table.rows().size() <= kMaxClientRows) {
      table.add(
          {model_of(row["manifest"]), name_or_others(row["client"]), name_or_others(row["namespace"]),
           short_count(row["requests"].real()), short_count(row["restored_tokens"].real()),
           percent(row["restored_tokens"].number(), row["prompt_tokens"].number()),
           row["saved_prefill_seconds"].real() > 0 ? time_of(row["saved_prefill_seconds"].real()) : "-"});
    }
  }
  return table;
}

}  // namespace statecache::cli
