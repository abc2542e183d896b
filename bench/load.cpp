// Figures without a peer: latency beside bulk puts, a small model, and a prompt ten times the usual.
#include <fmt/core.h>

#include <atomic>
#include <future>
#include <thread>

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

std::string percentiles(std::vector<double> seconds) {
  std::ranges::sort(seconds);
  return fmt::format("{:>12.2f}{:>8.2f}", seconds[seconds.size() / 2] * 1e3,
                     seconds[seconds.size() * 99 / 100] * 1e3);
}

// Each client looks up a prompt and reads it, again and again, with a pause in between.
void print_latency(test::Daemon& daemon, uint32_t clients, bool has_puts) {
  const Manifest manifest = small_model();
  const Prompt prompt = test::make_prompt(kReadTokens);
  const test::Tensors expected = test::make_state(manifest, prompt);
  must(test::put_state(daemon.client(), manifest, prompt));
  std::mutex mutex;
  std::vector<double> lookups_s;
  std::vector<double> reads_s;
  const auto end = std::chrono::steady_clock::now() + 3s;
  in_parallel(clients, [&](uint32_t) {
    const Client client = daemon.client();
    test::Tensors actual = test::blank(expected);
    const std::vector<TensorBuffer> buffers = test::buffers_of(actual);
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
}

}  // namespace

void measure_latency(Report& /*report*/) {
  test::Daemon daemon({.arguments = {"--capacity", "2GiB"}});
  const Workload workload;
  fmt::print("{:<28}{:>12}{:>8}{:>12}{:>8}\n", "Latency, ms", "lookup p50", "p99", "read p50", "p99");
  print_latency(daemon, 1, false);
  std::atomic<bool> is_done = false;
  auto puts = std::async(std::launch::async, [&] {
    for (uint32_t seed = 0; !is_done; ++seed) {
      workload.put(daemon.client(), Stored::Exact, test::make_prompt(Workload::kTokens / 4, seed));
    }
  });
  const std::shared_ptr<void> stop(nullptr, [&](void*) { is_done = true; });
  for (const uint32_t clients : {1, 8, 64}) {
    print_latency(daemon, clients, true);
  }
  is_done = true;
  puts.get();
}

void measure_small_model(Report& report) {
  constexpr uint32_t kPrompts = 32;
  constexpr uint64_t kTokens = 2048;
  test::Daemon daemon;
  const Client client = daemon.client();
  const Manifest manifest = small_model();
  const test::Tensors state = test::make_state(manifest, test::make_prompt(kTokens));
  std::vector<test::Tensors> copies(kPrompts, state);
  const auto for_each_prompt = [&](const std::function<void(const Prompt&, test::Tensors&)>& call) {
    return [&, call] {
      for (uint32_t number = 0; number < kPrompts; ++number) {
        call(test::make_prompt(kTokens, number), copies[number]);
      }
    };
  };
  const auto check = for_each_prompt([&](const Prompt&, test::Tensors& copy) {
    if (copy != state) {
      throw std::runtime_error("a small model's state came back wrong");
    }
  });
  const Side copy{.label = "memcpy, 1 thread",
                  .run = for_each_prompt([&](auto&, auto& into) { into = state; })};
  const Side put{.label = "put, 1 thread",
                 .ratio = "small_put_memcpy",
                 .daemon = &daemon,
                 .prepare = [&] { daemon.admin("clear --all"), settle_disk(); },
                 .run = for_each_prompt([&](auto& prompt, auto& from) {
                   must(client.put(manifest, prompt, test::sources_of(from)));
                 })};
  const Side read{.label = "read, 1 thread",
                  .ratio = "small_read_memcpy",
                  .daemon = &daemon,
                  .prepare = for_each_prompt([&](auto& prompt, auto& into) {
                    must(client.put(manifest, prompt, test::sources_of(state), {.sync = true}));
                    into = test::blank(std::move(into));
                  }),
                  .run = for_each_prompt([&](auto& prompt, auto& into) {
                    must(must(client.lookup(manifest, prompt)).read(test::buffers_of(into)));
                  }),
                  .verify = check};
  report.compare("4 KiB a token, 2,048 tokens", kPrompts * must(manifest.size(kTokens)).raw_bytes,
                 [&] { return copy; }, {put, read});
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
