#include <algorithm>
#include <thread>

#include "cli/admin.h"
#include "cli/dashboard.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

constexpr Parameter kIntervalFlag = {"--interval", "DURATION", "The time between frames; default 1s"};
constexpr milliseconds kMinInterval{100};
// Keys aren't read while an answer is awaited.
constexpr milliseconds kLiveWait{2000};
constexpr size_t kMaxPipedRows = 1000;

Result<Sample> take_sample(const Arguments& arguments, milliseconds wait) {
  Sample sample;
  SC_ASSIGN(sample.status, ask(arguments, "status", wait));
  SC_ASSIGN(sample.stats, ask(arguments, "stats", wait));
  sample.time = Clock::now();
  SC_ASSIGN(sample.manifests, ask(arguments, "manifests", wait));
  SC_ASSIGN(sample.clients, ask(arguments, "clients", wait));
  return sample;
}

void show_live(const Arguments& arguments, Sample now, milliseconds interval) {
  const Screen screen;
  Sample before = now;
  std::string problem;
  for (Clock::time_point next = now.time + interval;;) {
    const TerminalSize size = terminal_size();
    std::vector<std::string> lines = frame_lines(before, now, problem, {size.columns, size.rows - 1});
    lines.resize(size.rows - 1);
    lines.emplace_back("q quits");
    const Screen::Event event = screen.draw(lines) ? screen.wait(next) : Screen::Event::Quit;
    if (event == Screen::Event::Quit) {
      return;
    }
    if (event == Screen::Event::Time) {
      const Result<Sample> sample = take_sample(arguments, kLiveWait);
      problem = sample ? "" : util::printable(sample.error().message);
      if (sample) {
        before = std::exchange(now, *sample);
      }
      next = Clock::now() + interval;
    }
  }
}

Result<Report> run_top(const Arguments& arguments) {
  SC_ASSIGN(const auto wanted, arguments.duration(kIntervalFlag.name));
  const milliseconds interval = std::max(wanted.value_or(milliseconds(1000)), kMinInterval);
  SC_ASSIGN(const Sample first, take_sample(arguments, kQuickWait));
  if (is_terminal(stdout) && !arguments.has("--json")) {
    show_live(arguments, first, interval);
    return Report();
  }
  std::this_thread::sleep_for(interval);
  SC_ASSIGN(const Sample second, take_sample(arguments, kQuickWait));
  Report report = {.json = frame_json(first, second)};
  for (const std::string& line : frame_lines(first, second, "", {kPageColumns, kMaxPipedRows})) {
    report.text += line + "\n";
  }
  return report;
}

}  // namespace

Command top_command() {
  return {"top", "Watch hit rate, throughput, latency and space", {kIntervalFlag}, run_top};
}

}  // namespace statecache::cli
