#include <fmt/core.h>

#include "cli/admin.h"
#include "cli/files.h"
#include "cli/savings.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

using enum Column::Kind;

constexpr size_t kBarCells = 20;

std::string text_of(const Table& table) {
  return table.is_empty() ? "" : table.text();
}

std::string totals_of(const Savings& savings) {
  const Answer totals = savings.totals();
  std::string text = fmt::format("{} {} with {} prompt tokens\n", short_count(totals["requests"].real()),
                                 totals["requests"].number() == 1 ? "request" : "requests",
                                 short_count(totals["prompt_tokens"].real()));
  for (const Share& share : shares_of(totals)) {
    text += fmt::format("{:>7} {:>7}  {}\n", short_count(static_cast<double>(share.tokens)),
                        percent(share.tokens, totals["prompt_tokens"].number()), share.name);
  }
  return text + wrap(savings.time_saved());
}

std::string periods_of(const Savings& savings) {
  Table table(
      {{"UTC"}, {"TOKENS", Number}, {"RESTORED", Number}, {""}, {"LOST", Number}, {"WRITTEN", Number}});
  for (const Answer& period : savings.periods()) {
    const uint64_t all = period["prompt_tokens"].number();
    const auto shares = shares_of(period);
    if (all > 0) {
      table.add({savings.name_of(period), short_count(static_cast<double>(all)),
                 percent(shares[0].tokens, all), bar(shares[0].tokens, all, kBarCells),
                 percent(shares[2].tokens, all), util::format_bytes(period["disk_written_bytes"].number())});
    }
  }
  return text_of(table) + wrap(savings.drop());
}

std::string causes_of(const Savings& savings) {
  std::string text;
  for (const Cause& cause : savings.causes()) {
    text += wrap(fmt::format(
        "{}: {} tokens ({}). {} {}", cause.name, short_count(static_cast<double>(cause.tokens)),
        percent(cause.tokens, savings.totals()["prompt_tokens"].number()), cause.meaning, cause.advice));
  }
  return text;
}

std::string text_of(const Savings& savings) {
  const std::pair<std::string, std::string> sections[] = {
      {"Saved, " + savings.time_span(), totals_of(savings)},
      {"Hit rate over time", periods_of(savings)},
      {"Why tokens were lost", causes_of(savings)},
      {"Disk", wrap(savings.disk_use()) + wrap(savings.larger_disk())},
      {"The hottest prefixes", text_of(savings.hottest_prefixes())},
      {"By model and client", text_of(savings.clients())}};
  std::string text;
  for (const auto& [title, body] : sections) {
    text += body.empty() ? "" : fmt::format("{}== {}\n{}", text.empty() ? "" : "\n", title, body);
  }
  return text;
}

Result<Report> run_report(const Arguments& arguments) {
  SC_ASSIGN(const Answer report,
            ask(arguments, "report" + admin_flags(arguments, {"--since", "--namespace"}), kIndexWait));
  SC_ASSIGN(
      const Answer hottest,
      ask(arguments, "list --sort reuse --limit 10" + admin_flags(arguments, {"--namespace"}), kIndexWait));
  const Savings savings(report, hottest);
  JsonObject json;
  for (const std::string& name : report.names()) {
    json.raw(name, report[name].json());
  }
  json.raw("hottest", hottest["prefixes"].json());
  if (!arguments.has("--html")) {
    return Report{.text = text_of(savings), .json = json.dump()};
  }
  OutputFile page(arguments.text("--html"));
  SC_TRY(page.open());
  SC_TRY(page.append(util::as_bytes(page_of(savings))));
  SC_TRY(page.commit());
  return Report{.text = fmt::format("wrote {}\n", util::printable(arguments.text("--html"))),
                .json = json.dump()};
}

}  // namespace

Command report_command() {
  return {"report",
          "Show what the cache saved, what it lost, and why",
          {{"--since", "DURATION", "The period to report on, such as 24h or 30d; default 7d"},
           {"--html", "FILE", "Write the report to this file, as one HTML page with charts"}},
          run_report};
}

}  // namespace statecache::cli
