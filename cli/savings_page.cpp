#include <fmt/core.h>

#include <algorithm>

#include "cli/savings.h"
#include "util/text.h"

namespace statecache::cli {
namespace {

// In the order of shares_of(). They differ in lightness too, for print and for colour blindness.
constexpr std::array kColours = {"#1b6e53", "#8cc7b0", "#d9822b", "#d5d9de"};

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>statecache report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2329; background: #fff; max-width: 920px; margin: 28px auto; padding: 0 20px }
h1 { font-size: 26px; margin: 0 }
h2 { font-size: 18px; margin: 30px 0 8px }
p { margin: 8px 0 }
.note, th, .card span { color: #56616c }
.cards { display: grid; grid-template-columns: repeat(auto-fit, minmax(170px, 1fr)); gap: 12px; margin: 18px 0 }
.card { background: #f3f5f7; border-radius: 8px; padding: 12px 16px }
.card b { display: block; font-size: 27px }
.legend span { display: inline-block; margin-right: 18px; font-size: 13px }
.legend i { display: inline-block; width: 11px; height: 11px; margin-right: 6px }
svg { width: 100%; height: auto; font-size: 12px; fill: #56616c }
.scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100% }
th { font-size: 12px; font-weight: 600 }
th, td { text-align: left; padding: 5px 14px 5px 0; border-bottom: 1px solid #e3e6ea; vertical-align: top }
.name { overflow-wrap: anywhere; min-width: 90px }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.bar { width: 20%; min-width: 60px }
.bar div { height: 14px; margin-top: 4px; min-width: 1px }
</style></head><body>
)";

std::string escaped(std::string_view text) {
  std::string html;
  for (const char c : text) {
    html += std::string_view("<>&\"'").find(c) == std::string_view::npos
                ? std::string(1, c)
                : fmt::format("&#{};", static_cast<int>(c));
  }
  return html;
}

double ratio(uint64_t part, uint64_t whole) {
  return whole == 0 ? 0 : std::min(1.0, static_cast<double>(part) / static_cast<double>(whole));
}

std::string paragraph(std::string_view text) {
  return text.empty() ? "" : fmt::format("<p>{}</p>\n", escaped(text));
}

std::string cards_of(const Savings& savings) {
  const Answer totals = savings.totals();
  const bool is_timed = totals["saved_prefill_seconds"].real() > 0;
  const std::pair<std::string, std::string_view> cards[] = {
      {short_count(totals["restored_tokens"].real()), "tokens restored"},
      {percent(totals["restored_tokens"].number(), totals["prompt_tokens"].number()), "of all prompt tokens"},
      {is_timed ? time_of(totals["saved_prefill_seconds"].real()) : "-", "of prefill saved"},
      {util::format_bytes(savings.disk()["written_bytes"].number()), "written to disk"}};
  std::string html;
  for (const auto& [value, name] : cards) {
    html += fmt::format(R"(<div class="card"><b>{}</b><span>{}</span></div>)", value, name);
  }
  return fmt::format("<div class=\"cards\">{}</div>\n", html);
}

// A stack of the four shares for each period.
std::string chart_of(const Savings& savings) {
  constexpr double kLeft = 44;
  constexpr double kTop = 8;
  constexpr double kWidth = 870;
  constexpr double kHeight = 190;
  constexpr size_t kMaxLabels = 7;
  const std::vector<Answer> periods = savings.periods();
  const double step = kWidth / static_cast<double>(std::max(periods.size(), kMaxLabels));
  std::string svg;
  for (int line = 0; line <= 4; ++line) {
    svg += fmt::format(
        R"(<path d="M{0} {1}h{2}" stroke="#e3e6ea"/><text x="{3}" y="{4}" text-anchor="end">{5}%</text>)",
        kLeft, kTop + kHeight * line / 4, kWidth, kLeft - 6, kTop + kHeight * line / 4 + 4, 100 - 25 * line);
  }
  for (size_t i = 0; i < periods.size(); ++i) {
    const double x = kLeft + step * static_cast<double>(i);
    const uint64_t all = periods[i]["prompt_tokens"].number();
    const std::string name = escaped(savings.name_of(periods[i]));
    double y = kTop + kHeight;
    size_t colour = 0;
    for (const Share& share : shares_of(periods[i])) {
      const double height = std::min(kHeight * ratio(share.tokens, all), y - kTop);
      y -= height;
      svg += fmt::format(
          R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" fill="{}"><title>{}: {} {}</title></rect>)",
          x + step * 0.1, y, step * 0.8, height, kColours[colour++], name, percent(share.tokens, all),
          escaped(share.name));
    }
    if (i % ((periods.size() + kMaxLabels - 1) / kMaxLabels) == 0) {
      svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)",
                         std::min(x + step / 2, kLeft + kWidth - 32), kTop + kHeight + 18,
                         name.substr(std::min<size_t>(name.size(), 5)));
    }
  }
  std::string legend;
  size_t colour = 0;
  for (const Share& share : shares_of(savings.totals())) {
    legend +=
        fmt::format(R"(<span><i style="background: {}"></i>{} {}</span>)", kColours[colour++],
                    percent(share.tokens, savings.totals()["prompt_tokens"].number()), escaped(share.name));
  }
  return fmt::format(
      R"(<svg viewBox="0 0 920 224" role="img" aria-label="What became of the prompt tokens, over time">{}</svg><div class="legend">{}</div>)",
      svg, legend);
}

std::string bar_of(double share, std::string_view colour) {
  return fmt::format(R"(<td class="bar"><div style="width: {:.1f}%; background: {}"></div></td>)",
                     100 * share, colour);
}

std::string causes_of(const Savings& savings) {
  const std::vector<Cause> causes = savings.causes();
  std::string rows;
  for (const Cause& cause : causes) {
    rows += fmt::format(
        R"(<tr><td>{}</td>{}<td class="number">{}</td><td class="number">{}</td><td>{} <span class="note">{}</span></td></tr>)",
        escaped(cause.name), bar_of(ratio(cause.tokens, causes.front().tokens), kColours[2]),
        short_count(static_cast<double>(cause.tokens)),
        percent(cause.tokens, savings.totals()["prompt_tokens"].number()), escaped(cause.meaning),
        escaped(cause.advice));
  }
  return causes.empty() ? paragraph("None were lost.")
                        : fmt::format(R"(<div class="scroll"><table>{}</table></div>)", rows);
}

std::string table_of(const Table& table) {
  constexpr std::array kClasses = {"text", "name", "number"};
  std::string rows;
  for (const std::vector<std::string>& row : table.rows()) {
    std::string cells;
    for (size_t i = 0; i < row.size(); ++i) {
      cells += fmt::format(R"(<{0} class="{1}">{2}</{0}>)", rows.empty() ? "th" : "td",
                           kClasses[static_cast<size_t>(table.columns()[i].kind)], escaped(row[i]));
    }
    rows += fmt::format("<tr>{}</tr>\n", cells);
  }
  return table.is_empty() ? paragraph("There are none yet.")
                          : fmt::format(R"(<div class="scroll"><table>{}</table></div>)", rows);
}

}  // namespace

std::string page_of(const Savings& savings) {
  const Answer totals = savings.totals();
  const std::pair<std::string_view, std::string> sections[] = {
      {"Hit rate over time", chart_of(savings) + paragraph(savings.drop())},
      {"Why tokens were lost", causes_of(savings)},
      {"Would a larger disk help?", paragraph(savings.larger_disk()) + paragraph(savings.disk_use())},
      {"The hottest prefixes", table_of(savings.hottest_prefixes())},
      {"By model and client", table_of(savings.clients())}};
  std::string html = fmt::format("{}<h1>What statecache saved</h1><p class=\"note\">{}</p>\n{}", kHead,
                                 escaped(savings.time_span()), cards_of(savings));
  html += paragraph(
      fmt::format("Engines had {} requests with {} prompt tokens, and took {} of those from statecache. {}",
                  short_count(totals["requests"].real()), short_count(totals["prompt_tokens"].real()),
                  short_count(totals["restored_tokens"].real()), savings.time_saved()));
  for (const auto& [title, body] : sections) {
    html += fmt::format("<h2>{}</h2>\n{}\n", title, body);
  }
  return html + "</body></html>\n";
}

}  // namespace statecache::cli
