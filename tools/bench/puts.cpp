// Puts of new prompts on the Unix socket, until they are acknowledged.
#include "bench/measurements.h"
#include "bench/workload.h"
#include "support/tensors.h"

namespace statecache::bench {

void measure_puts(Report& report) {
  // One for each side, so that neither fills its store and starts to evict.
  test::Daemon exact_daemon(Workload::daemon_options());
  test::Daemon q8_daemon(Workload::daemon_options());
  Workload workload;
  Prompt prompt;
  uint32_t seed = 0;

  const auto side = [&](const char* label, const char* ratio, Stored stored, test::Daemon& daemon) {
    const Client client = daemon.client();
    const auto verify = [&, client, stored] {
      workload.clear_buffers();
      workload.restore(client, stored, prompt, 1);
      workload.verify_buffers(stored);
      // This sends nothing, and keeps the write-back out of the next side's time.
      workload.put(client, stored, prompt, {.sync = true});
    };
    return Side{.label = label,
                .ratio = ratio,
                .daemon = &daemon,
                .prepare = [&] { prompt = test::make_prompt(Workload::kTokens, ++seed); },
                .run = [&, client, stored] { workload.put(client, stored, prompt); },
                .verify = verify};
  };
  report.compare("Put of 1 GiB", Workload::kBytes, workload.memcpy_side(),
                 {side("exact", "put_memcpy", Stored::Exact, exact_daemon),
                  side("q8_0", "put_q8_memcpy", Stored::Q8, q8_daemon)});
}

}  // namespace statecache::bench
