// Warm reads on the Unix socket, lookup and checksums included.
#include "bench/measurements.h"
#include "bench/workload.h"
#include "support/tensors.h"

namespace statecache::bench {

void measure_reads(Report& report) {
  test::Daemon daemon(Workload::daemon_options());
  const Client client = daemon.client();
  const Prompt prompt = test::make_prompt(Workload::kTokens);
  Workload workload;

  const auto side = [&](const char* label, const char* ratio, Stored stored, uint32_t threads) {
    if (report.wants(ratio)) {
      // Synced, so that no write-back runs beside the reads. A second put of it sends nothing.
      workload.put(client, stored, prompt, {.sync = true});
    }
    return Side{.label = label,
                .ratio = ratio,
                .daemon = &daemon,
                .prepare = [&] { workload.clear_buffers(); },
                .run = [&, stored, threads] { workload.restore(client, stored, prompt, threads); },
                .verify = [&, stored] { workload.verify_buffers(stored); }};
  };
  report.compare("Warm read of 1 GiB", Workload::kBytes, workload.memcpy_side(),
                 {side("exact, 1 thread", "read_one_thread", Stored::Exact, 1),
                  side("exact, 2 threads", "read_memcpy", Stored::Exact, 2),
                  side("q8_0, 1 thread", "read_q8_one_thread", Stored::Q8, 1),
                  side("q8_0, 2 threads", "read_q8_memcpy", Stored::Q8, 2)});
}

}  // namespace statecache::bench
