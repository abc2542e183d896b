// Figures without a peer: latency beside bulk puts, a small model, and a prompt ten times the usual.
#include <fmt/core.h>

#include <atomic>
#include <future>
#include <latch>
#include <thread>

#include "bench/lookups.h"
#include "bench/measurements.h"
#include "bench/peers.h"
#include "support/must.h"
#include "support/tensors.h"

namespace statecache::bench {
namespace {

using namespace std::chrono_literals;
using test::must;

constexpr uint64_t kReadTokens = 256;

// 4 KiB a token, in 16 tensors.
Manifest small_model() {
  return must(Manifest::parse(R"({"version": 1, "identity": {"weights": "small"}, "tensors": [
      {"name": "layers.{layer}", "layers": 16, "role": "rows", "dtype": "f16",
       "shape": ["batch", 2, "prefix_tokens", 64]}]})"));
}

// 8 KiB a token, in 128 tensors.
Manifest many_tensors_model() {
  return must(Manifest::parse(R"({"version": 1, "identity": {"weights": "many"}, "tensors": [
      {"name": "layers.{layer}", "layers": 128, "role": "rows", "dtype": "f16",
       "shape": ["batch", 1, "prefix_tokens", 32]}]})"));
}

double percentile(std::vector<double> seconds, size_t percent) {
  std::ranges::sort(seconds);
  return seconds[seconds.size() * percent / 100];
}

std::string percentiles(const std::vector<double>& seconds) {
  return fmt::format("{:>12.2f}{:>8.2f}", percentile(seconds, 50) * 1e3, percentile(seconds, 99) * 1e3);
}

// Each client looks up a prompt and reads it, again and again, with a pause in between. Returns the lookups'
// p99.
double print_latency(test::Daemon& daemon, uint32_t clients, bool has_puts) {
  const Manifest manifest = small_model();
  const Prompt stored = test::make_prompt(kReadTokens);
  const Prompt prompt = parted(stored);
  const test::Tensors expected = test::make_state(manifest, prompt, kReadTokens - kOwnTokens);
  must(test::put_state(daemon.client(), manifest, stored));
  std::vector<Client> warm;
  while (warm.size() < clients) {
    must(warm.emplace_back(daemon.client()).lookup(manifest, prompt));
  }
  std::mutex mutex;
  std::vector<double> lookups_s;
  std::vector<double> reads_s;
  std::latch ready(clients);
  in_parallel(clients, [&](uint32_t index) {
    const Client& client = warm[index];
    test::Tensors actual = test::blank(expected);
    const std::vector<TensorBuffer> buffers = test::buffers_of(actual);
    ready.arrive_and_wait();
    const auto end = std::chrono::steady_clock::now() + 5s;
    while (std::chrono::steady_clock::now() < end) {
      std::optional<Hit> hit;
      const double lookup_s = seconds_of([&] { hit = must(client.lookup(manifest, prompt)); });
      const double read_s = seconds_of([&] { must(hit->read(buffers)); });
      hit.reset();
      std::this_thread::sleep_for(std::max<uint32_t>(clients, 4) * 1ms);
      const std::lock_guard lock(mutex);
      lookups_s.push_back(lookup_s);
      reads_s.push_back(read_s);
    }
    if (actual != expected) {
      throw std::runtime_error("a small read came back wrong");
    }
  });
  fmt::print("  {:<26}{}{}\n", fmt::format("{} clients, {}", clients, has_puts ? "bulk puts" : "idle"),
             percentiles(lookups_s), percentiles(reads_s));
  return percentile(lookups_s, 99);
}

// Each prompt has memory of its own, and together they are far more than the processor's caches hold.
void compare_small_model(Report& report, std::string_view title, const std::string& name,
                         const Manifest& manifest) {
  constexpr uint64_t kTokens = 2048;
  constexpr uint64_t kBytes = 512 << 20;
  if (!report.wants(name + "_put_memcpy") && !report.wants(name + "_read_memcpy")) {
    return;
  }
  const uint64_t prompts = kBytes / must(manifest.size(kTokens)).raw_bytes;
  test::Daemon daemon(full_store_options(1));
  const Client client = daemon.client();
  const std::vector<test::Tensors> states(prompts, test::make_state(manifest, test::make_prompt(kTokens)));
  std::vector<test::Tensors> copies = states;
  uint32_t first_seed = 0;
  const auto prompt = [&](uint32_t number) { return test::make_prompt(kTokens, first_seed + number); };
  const auto put_all = [&] {
    first_seed += prompts;
    for (uint32_t number = 0; number < prompts; ++number) {
      must(client.put(manifest, prompt(number), test::sources_of(states[number])));
    }
  };
  fill_store(daemon, put_all);
  const Side put{"put, 1 thread", name + "_put_memcpy", &daemon, 0, settle_disk, put_all};
  const Side read{
      .label = "read, 1 thread",
      .ratio = name + "_read_memcpy",
      .daemon = &daemon,
      .prepare =
          [&] {
            run_admin(daemon, "flush");
            for (test::Tensors& copy : copies) {
              copy = test::blank(std::move(copy));
            }
          },
      .run =
          [&] {
            for (uint32_t number = 0; number < prompts; ++number) {
              must(must(client.lookup(manifest, prompt(number))).read(test::buffers_of(copies[number])));
            }
          },
      .verify =
          [&] {
            if (copies != states) {
              throw std::runtime_error("a small model's state came back wrong");
            }
          }};
  report.compare(title, kBytes,
                 [&] { return Side{.label = "memcpy, 1 thread", .run = [&] { copies = states; }}; },
                 {put, read});
}

}  // namespace

void measure_latency(Report& report) {
  test::Daemon daemon(full_store_options(2));
  const Workload workload;
  uint32_t seed = 0;
  const auto put = [&, client = daemon.client()] {
    workload.put(client, Stored::Exact, test::make_prompt(Workload::kTokens / 4, seed++));
  };
  fill_store(daemon, put);
  run_admin(daemon, "flush");
  fmt::print("{:<28}{:>12}{:>8}{:>12}{:>8}\n", "Latency, ms", "lookup p50", "p99", "read p50", "p99");
  const double idle_s = print_latency(daemon, 1, false);
  std::atomic<bool> is_done = false;
  auto puts = std::async(std::launch::async, [&] {
    while (!is_done) {
      put();
    }
  });
  const std::shared_ptr<void> stop(nullptr, [&](void*) { is_done = true; });
  print_latency(daemon, 1, true);
  const double loaded_s = print_latency(daemon, 8, true);
  print_latency(daemon, 64, true);
  is_done = true;
  puts.get();
  report.add_ratio("lookup_loaded_idle", idle_s / loaded_s);
}

void measure_small_models(Report& report) {
  compare_small_model(report, "16 tensors, 4 KiB a token", "small", small_model());
  compare_small_model(report, "128 tensors, 8 KiB a token", "many", many_tensors_model());
}

void measure_scale(Report& report) {
  constexpr uint32_t kFactor = 10;
  Workload workload;
  std::vector<double> put_s;
  std::vector<double> read_s;
  fmt::print("{:<28}{:>12}{:>13}{:>14}\n", "One prompt, synced", "put, s/GiB", "read, s/GiB", "peak RSS MiB");
  for (const uint32_t gibibytes : {1U, kFactor}) {
    test::Daemon daemon({.arguments = {"--capacity", "16GiB"}});
    const Client client = daemon.client();
    const Prompt prompt = test::make_prompt(gibibytes * Workload::kTokens);
    settle_disk();
    put_s.push_back(seconds_of([&] { workload.put_repeated(client, prompt); }) / gibibytes);
    workload.restore_repeated(client, prompt);  // the system may have let go of what was written first
    workload.clear_buffers();
    read_s.push_back(seconds_of([&] { workload.restore_repeated(client, prompt); }) / gibibytes);
    workload.verify_buffers(Stored::Exact);
    workload.clear_buffers();
    fmt::print("  {:<26}{:>12.3f}{:>13.3f}{:>14.0f}\n", fmt::format("{} tokens", prompt.length()),
               put_s.back(), read_s.back(), peak_rss_mib(daemon));
  }
  report.add_ratio("put_scale", put_s.front() / put_s.back());
  report.add_ratio("read_scale", read_s.front() / read_s.back());
}

}  // namespace statecache::bench
