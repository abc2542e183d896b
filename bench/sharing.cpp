// What requests have in common: the daemon's locks and its single threads. The daemon has the threads of a
// machine with 64 cores, and 64 connections take turns, so that nothing waits and each time is a request's
// own.
#include <fmt/core.h>

#include <filesystem>
#include <sstream>

#include "bench/lock_counts.h"
#include "bench/lookups.h"
#include "bench/measurements.h"
#include "bench/workload.h"
#include "support/must.h"
#include "support/tensors.h"

namespace statecache::bench {
namespace {

constexpr uint32_t kCores = 64;
constexpr uint64_t kPromptTokens = 2048;
constexpr uint64_t kTransferTokens = 256;

struct Reading {
  Reading(test::Daemon& daemon, std::span<const LockCount> counts)
      : own_cpu_ns(1e9 * static_cast<double>(std::clock()) / CLOCKS_PER_SEC) {
    for (const auto& task :
         std::filesystem::directory_iterator(fmt::format("/proc/{}/task", daemon.process().pid()))) {
      std::istringstream(test::read_file(task.path() / "schedstat")) >> thread_cpu_ns[task.path()];
      const std::string status = test::read_file(task.path() / "status");
      constexpr std::string_view kField = "\nvoluntary_ctxt_switches:";
      wake_ups += std::stod(status.substr(status.find(kField) + kField.size()));
    }
    for (const LockCount& count : counts) {
      locks_taken += static_cast<double>(count.taken);
      held_ns.push_back(static_cast<double>(count.held_ns));
    }
  }

  double own_cpu_ns = 0;
  std::map<std::string, double> thread_cpu_ns;
  double wake_ups = 0;
  double locks_taken = 0;
  std::vector<double> held_ns;
};

void print_row(std::string_view label, const Reading& before, const Reading& after, double requests) {
  double cpu_ns = after.own_cpu_ns - before.own_cpu_ns;
  double thread_ns = 0;
  for (const auto& [thread, earlier] : before.thread_cpu_ns) {
    const double spent = after.thread_cpu_ns.contains(thread) ? after.thread_cpu_ns.at(thread) - earlier : 0;
    cpu_ns += spent;
    thread_ns = std::max(thread_ns, spent);
  }
  double lock_ns = 0;
  for (size_t lock = 0; lock < before.held_ns.size(); ++lock) {
    lock_ns = std::max(lock_ns, after.held_ns[lock] - before.held_ns[lock]);
  }
  const double microseconds = 1e3 * requests;
  fmt::print("  {:<26}{:>7.1f}{:>10.1f}{:>9.0f}{:>15.2f}{:>17.1f}{:>7.0f}\n", label,
             (after.locks_taken - before.locks_taken) / requests,
             (after.wake_ups - before.wake_ups) / requests, cpu_ns / microseconds, lock_ns / microseconds,
             thread_ns / microseconds, cpu_ns / std::max(lock_ns, thread_ns));
}

}  // namespace

void measure_sharing(Report& /*report*/) {
  const test::TempDir dir;
  const std::span<const LockCount> counts = map_lock_counts(dir.path("counts").c_str());
  test::DaemonOptions options = full_store_options(2);
  options.arguments.push_back(fmt::format("--threads={}", kCores));
  options.environment = {"LD_PRELOAD=" LOCK_COUNTER,
                         fmt::format("{}={}", kLockCountsVariable, dir.path("counts"))};
  test::Daemon daemon(options);
  std::vector<Client> clients;
  while (clients.size() < kCores) {
    clients.push_back(daemon.client());
  }
  const auto measure = [&](std::string_view label, uint32_t rounds,
                           const std::function<void(const Client&)>& request) {
    std::ranges::for_each(clients, request);
    run_admin(daemon, "flush");
    const Reading before(daemon, counts);
    for (uint32_t round = 0; round < rounds; ++round) {
      std::ranges::for_each(clients, request);
    }
    print_row(label, before, Reading(daemon, counts), rounds * kCores);
  };

  Workload workload;
  const Manifest manifest = Workload::manifest(Stored::Exact);
  uint32_t seed = 1;
  const auto put = [&](const Client& client) {
    workload.put(client, Stored::Exact, test::make_prompt(kTransferTokens, seed++));
  };
  fill_store(daemon, [&] { put(clients.front()); });
  fmt::print("{:<28}{:>7}{:>10}{:>9}{:>15}{:>17}{:>7}\n", "For each request", "locks", "wake-ups", "CPU us",
             "one lock, us", "one thread, us", "cores");
  measure("put of 256 tokens", 2, put);
  const Prompt stored = test::make_prompt(kPromptTokens, 0);
  workload.put(clients.front(), Stored::Exact, stored);
  measure("lookup of 2,048 tokens", 400, [&, prompt = parted(stored)](const Client& client) {
    test::must(client.lookup(manifest, prompt));
  });
  measure("lookup and read of 256", 4,
          [&, prompt = test::make_prompt(kTransferTokens, 0)](const Client& client) {
            workload.restore(client, prompt, {.threads = 1});
          });
}

}  // namespace statecache::bench
