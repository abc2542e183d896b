#include "cli/progress.h"

#include <fmt/core.h>

#include <condition_variable>
#include <cstdio>
#include <mutex>

#include "cli/table.h"
#include "cli/terminal.h"
#include "util/text.h"

namespace statecache::cli {
namespace {

constexpr std::chrono::milliseconds kPeriod{250};
constexpr size_t kBarCells = 20;

}  // namespace

Progress::Progress(std::string activity, std::function<void(Progress&)> update, Unit unit)
    : activity_(std::move(activity)), update_(std::move(update)), unit_(unit) {
  if (is_terminal(stdout) && is_terminal(stderr)) {
    thread_ = std::jthread([this](const std::stop_token& stop) { show(stop); });
  }
}

void Progress::show(const std::stop_token& stop) {
  const auto start = std::chrono::steady_clock::now();
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any stopped;
  bool is_drawn = false;
  while (!stopped.wait_for(lock, stop, kPeriod, [&] { return stop.stop_requested(); })) {
    if (update_) {
      update_(*this);
    }
    const auto amount = [&](uint64_t count) {
      return unit_ == Unit::Bytes ? util::format_bytes(count) : std::to_string(count);
    };
    std::string line = activity_;
    if (total > 0) {
      line += fmt::format(" {} {} of {}", bar(done, total, kBarCells), amount(done), amount(total));
    }
    line += fmt::format(", {}s", (std::chrono::steady_clock::now() - start) / std::chrono::seconds(1));
    std::fputs(fmt::format("\r{}\x1b[K", cut(line, terminal_size().columns - 1)).c_str(), stderr);
    is_drawn = true;
  }
  if (is_drawn) {
    std::fputs("\r\x1b[K", stderr);
  }
}

}  // namespace statecache::cli
