#include "bench/report.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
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

double cpu_seconds(test::Daemon* daemon) {
  clockid_t clock{};
  const bool has_daemon = daemon != nullptr && ::clock_getcpuclockid(daemon->process().pid(), &clock) == 0;
  return seconds_on(CLOCK_PROCESS_CPUTIME_ID) + (has_daemon ? seconds_on(clock) : 0);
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
    const double cpu_start = cpu_seconds(side->daemon);
    const double start = seconds_on(CLOCK_MONOTONIC);
    side->run();
    wall_s.push_back(seconds_on(CLOCK_MONOTONIC) - start);
    cpu_s.push_back(cpu_seconds(side->daemon) - cpu_start);
    others_cpu_s += machine_cpu_seconds() - machine_start - cpu_s.back();
    side->verify();
  }
};

}  // namespace

double peak_rss_mib(test::Daemon& daemon) {
  constexpr std::string_view kField = "VmHWM:";
  const std::string status = test::read_file(fmt::format("/proc/{}/status", daemon.process().pid()));
  return std::stod(status.substr(status.find(kField) + kField.size())) / 1024;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void Report::add_ratio(const std::string& name, double ratio) {
  ratios_[name] = ratio;
  fmt::print("  {:.2f} {}\n", ratio, name);
}

void Report::compare(std::string_view title, uint64_t bytes, const Side& baseline,
                     const std::vector<Side>& sides) {
  std::vector<Timings> all = {{&baseline}};
  for (const Side& side : sides) {
    if (wants(side.ratio)) {
      all.push_back({&side});
    }
  }
  for (int round = 0; round < kRounds; ++round) {
    std::ranges::for_each(all, &Timings::add_run);
  }

  const double gigabytes = static_cast<double>(bytes) / 1e9;
  const double gibibytes = static_cast<double>(bytes) / (1 << 30);
  double peak_mib = 0;
  double others_cpu_s = 0;
  double wall_s = 0;
  fmt::print("{:<28}{:>7}{:>17}{:>11}  ratio\n", title, "GB/s", "spread", "CPU s/GiB");
  for (const Timings& timings : all) {
    const Side& side = *timings.side;
    const auto [fastest, slowest] = std::ranges::minmax(timings.wall_s);
    fmt::print("  {:<26}{:>7.2f}{:>17}{:>11.3f}", side.label, gigabytes / median(timings.wall_s),
               fmt::format("{:.2f} to {:.2f}", gigabytes / slowest, gigabytes / fastest),
               median(timings.cpu_s) / gibibytes);
    if (!side.ratio.empty()) {
      ratios_[side.ratio] = median(all.front().wall_s) / median(timings.wall_s);
      fmt::print("  {:.2f} {}", ratios_[side.ratio], side.ratio);
    }
    fmt::print("\n");
    peak_mib = std::max(peak_mib, side.daemon == nullptr ? 0 : peak_rss_mib(*side.daemon));
    others_cpu_s += timings.others_cpu_s;
    wall_s += median(timings.wall_s) * kRounds;
  }
  fmt::print("  The daemon's peak RSS was {:.0f} MiB.\n", peak_mib);
  if (others_cpu_s > kBusyCores * wall_s) {
    fmt::print("  The machine was busy: the kernel's threads and other programs used {:.1f} cores.\n",
               others_cpu_s / wall_s);
  }
}

std::string Report::json() const {
  std::string fields;
  for (const auto& [name, ratio] : ratios_) {
    fields += fmt::format(R"({}"{}": {:.3f})", fields.empty() ? "" : ", ", name, ratio);
  }
  return R"({"ratios": {)" + fields + "}}";
}

}  // namespace statecache::bench
