#include "bench/report.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <future>
#include <sstream>

namespace statecache::bench {
namespace {

constexpr int kRounds = 5;
constexpr double kBusyCores = 0.2;  // other programs that use more than this get a mention

double seconds_on(clockid_t clock) {
  timespec time{};
  ::clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) / 1e9;
}

double cpu_seconds(const Side& side) {
  clockid_t clock{};
  const pid_t server = side.daemon == nullptr ? side.peer : side.daemon->process().pid();
  const bool has_server = server != 0 && ::clock_getcpuclockid(server, &clock) == 0;
  return seconds_on(CLOCK_PROCESS_CPUTIME_ID) + (has_server ? seconds_on(clock) : 0);
}

double machine_cpu_seconds() {
  std::istringstream totals(test::read_file("/proc/stat"));
  std::string name;
  double user = 0;
  double nice = 0;
  double system = 0;
  totals >> name >> user >> nice >> system;
  return (user + nice + system) / static_cast<double>(::sysconf(_SC_CLK_TCK));
}

struct Timings {
  const Side* side = nullptr;
  std::vector<double> wall_s;
  std::vector<double> cpu_s;
  double others_cpu_s = 0;

  void add_run() {
    if (side->prepare) {
      side->prepare();
    }
    const double machine_start = machine_cpu_seconds();
    const double cpu_start = cpu_seconds(*side);
    wall_s.push_back(seconds_of(side->run));
    cpu_s.push_back(cpu_seconds(*side) - cpu_start);
    others_cpu_s += machine_cpu_seconds() - machine_start - cpu_s.back();
    if (side->verify) {
      side->verify();
    }
  }
};

uint64_t process_figure(test::Daemon& daemon, std::string_view file, std::string_view field) {
  const std::string text = test::read_file(fmt::format("/proc/{}/{}", daemon.process().pid(), file));
  return std::stoull(text.substr(text.find(field) + field.size()));
}

}  // namespace

Work::Work(uint64_t bytes)
    : amount(static_cast<double>(bytes) / 1e9), cpu_amount(static_cast<double>(bytes) / (1 << 30)) {}

Work Work::calls(uint64_t count) {
  Work work(0);
  work.amount = work.cpu_amount = static_cast<double>(count) / 1000;
  work.rate_unit = "1000/s";
  work.cpu_unit = "CPU ms";
  return work;
}

double seconds_of(const std::function<void()>& run) {
  const double start = seconds_on(CLOCK_MONOTONIC);
  run();
  return seconds_on(CLOCK_MONOTONIC) - start;
}

void in_parallel(uint32_t threads, const std::function<void(uint32_t)>& run) {
  std::vector<std::future<void>> running;
  for (uint32_t index = 0; index < threads; ++index) {
    running.push_back(std::async(std::launch::async, run, index));
  }
  std::ranges::for_each(running, &std::future<void>::get);
}

Side fastest(const std::vector<Side>& sides) {
  std::vector<double> best_s;
  for (const Side& side : sides) {
    Timings timings{&side};
    timings.add_run();
    timings.add_run();
    best_s.push_back(std::ranges::min(timings.wall_s));
  }
  return sides[std::ranges::min_element(best_s) - best_s.begin()];
}

void run_admin(const test::Daemon& daemon, const std::string& command) {
  if (daemon.admin(command).find(R"("ok":true)") == std::string::npos) {
    throw std::runtime_error("the daemon failed at " + command);
  }
}

test::DaemonOptions full_store_options(uint32_t capacity_gibibytes) {
  return {.arguments = {"--capacity", fmt::format("{}GiB", capacity_gibibytes), "--eviction", "lru"}};
}

void fill_store(const test::Daemon& daemon, const std::function<void()>& put) {
  while (daemon.stat("evicted_files") == 0) {
    put();
  }
}

uint64_t disk_written_bytes(test::Daemon& daemon) {
  return process_figure(daemon, "io", "\nwrite_bytes:");
}

uint64_t rss_bytes(test::Daemon& daemon) {
  return process_figure(daemon, "status", "VmRSS:") * 1024;
}

double peak_rss_mib(test::Daemon& daemon) {
  return static_cast<double>(process_figure(daemon, "status", "VmHWM:")) / 1024;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void Report::add_ratio(const std::string& name, double ratio) {
  ratios_[name] = ratio;
  fmt::print("  {:.2f} {}\n", ratio, name);
}

void Report::compare(std::string_view title, const Work& work, const std::function<Side()>& make_baseline,
                     const std::vector<Side>& sides) {
  if (std::ranges::none_of(sides, [&](const Side& side) { return wants(side.ratio); })) {
    return;
  }
  const Side baseline = make_baseline();
  std::vector<Timings> all = {{&baseline}};
  for (const Side& side : sides) {
    if (wants(side.ratio)) {
      all.push_back({&side});
    }
  }
  for (int round = 0; round < kRounds; ++round) {
    std::ranges::for_each(all, &Timings::add_run);
  }

  double peak_mib = 0;
  double others_cpu_s = 0;
  double wall_s = 0;
  fmt::print("{:<28}{:>7}{:>17}{:>11}  ratio\n", title, work.rate_unit, "spread", work.cpu_unit);
  for (const Timings& timings : all) {
    const Side& side = *timings.side;
    const auto [least_s, most_s] = std::ranges::minmax(timings.wall_s);
    fmt::print("  {:<26}{:>7.2f}{:>17}{:>11.3f}", side.label, work.amount / median(timings.wall_s),
               fmt::format("{:.2f} to {:.2f}", work.amount / most_s, work.amount / least_s),
               median(timings.cpu_s) / work.cpu_amount);
    if (side.ratio.empty()) {
      fmt::print("\n");
    } else {
      add_ratio(side.ratio, median(all.front().wall_s) / median(timings.wall_s));
    }
    peak_mib = std::max(peak_mib, side.daemon == nullptr ? 0 : peak_rss_mib(*side.daemon));
    others_cpu_s += timings.others_cpu_s;
    wall_s += median(timings.wall_s) * kRounds;
  }
  fmt::print("  The daemon's peak RSS was {:.0f} MiB.\n", peak_mib);
  if (others_cpu_s > kBusyCores * wall_s) {
    fmt::print("  The machine was busy: the kernel's threads and other programs used {:.1f} cores.\n",
               others_cpu_s / wall_s);
  }
  std::fflush(stdout);
}

std::string Report::json() const {
  std::string fields;
  for (const auto& [name, ratio] : ratios_) {
    fields += fmt::format(R"({}"{}": {:.3f})", fields.empty() ? "" : ", ", name, ratio);
  }
  return R"({"ratios": {)" + fields + "}}";
}

}  // namespace statecache::bench
