// Puts of new prompts on the Unix socket, into a store that is full.
#include <fmt/core.h>

#include "bench/measurements.h"
#include "bench/peers.h"
#include "support/tensors.h"

namespace statecache::bench {
namespace {

constexpr uint32_t kPromptsPerGibibyte = 4;
constexpr uint64_t kPromptTokens = Workload::kTokens / kPromptsPerGibibyte;

struct PutKind {
  const char* title = nullptr;
  const char* ratio = nullptr;
  Stored stored = Stored::Exact;
  uint32_t gibibytes = 1;
  bool syncs = false;
};

// Returns the bytes written to disk for each byte of the engine's.
double compare_puts(Report& report, Workload& workload, const PutKind& kind,
                    const std::function<Side()>& make_baseline) {
  test::Daemon daemon(full_store_options(kind.gibibytes + 1));
  const Client client = daemon.client();
  const uint32_t prompts = kind.gibibytes * kPromptsPerGibibyte;
  uint32_t first_seed = 0;
  const auto prompt = [&](uint32_t number) { return test::make_prompt(kPromptTokens, first_seed + number); };
  const auto first_token = [](uint32_t number) { return number % kPromptsPerGibibyte * kPromptTokens; };
  const auto run = [&] {
    first_seed += prompts;
    in_parallel(kConnections, [&](uint32_t first) {
      for (uint32_t number = first; number < prompts; number += kConnections) {
        workload.put(client, kind.stored, prompt(number), {}, first_token(number));
      }
    });
    if (kind.syncs) {
      run_admin(daemon, "flush");
    }
  };
  fill_store(daemon, run);
  uint64_t written_before = 0;
  double written_per_byte = 0;
  const auto verify = [&] {
    run_admin(daemon, "flush");
    written_per_byte = static_cast<double>(disk_written_bytes(daemon) - written_before) /
                       static_cast<double>(kind.gibibytes * Workload::kBytes);
    workload.clear_buffers();
    for (uint32_t number = 0; number < prompts; ++number) {
      workload.restore(client, prompt(number), {.stored = kind.stored}, first_token(number));
      if ((number + 1) % kPromptsPerGibibyte == 0) {
        workload.verify_buffers(kind.stored);
      }
    }
  };
  report.compare(kind.title, kind.gibibytes * Workload::kBytes, make_baseline,
                 {{.label = kind.stored == Stored::Exact ? "exact, full store" : "q8_0, full store",
                   .ratio = kind.ratio,
                   .daemon = &daemon,
                   .prepare = [&] { settle_disk(), written_before = disk_written_bytes(daemon); },
                   .run = run,
                   .verify = verify}});
  return written_per_byte;
}

}  // namespace

void measure_puts(Report& report) {
  Workload workload;
  if (const auto program = report.wants("put_valkey") ? Valkey::find("put_valkey") : std::nullopt) {
    const Valkey valkey(*program, true);
    compare_puts(report, workload, {"Put of 1 GiB, acknowledged", "put_valkey"},
                 [&] { return valkey_set(valkey, workload); });
  }
  const test::TempDir dir;
  for (const PutKind& kind : {PutKind{"Put of 1 GiB, synced", "durable_q8_disk", Stored::Q8, 1, true},
                              PutKind{"Put of 4 GiB, synced", "put_disk", Stored::Exact, 4, true}}) {
    if (report.wants(kind.ratio)) {
      const double written = compare_puts(report, workload, kind, [&] {
        return plain_durable_write(dir.path("plain"), workload, kind.gibibytes);
      });
      fmt::print("  It wrote {:.4f} bytes to disk for each of the engine's.\n", written);
    }
  }
}

}  // namespace statecache::bench
