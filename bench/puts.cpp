// Puts of new prompts on the Unix socket.
#include <fmt/core.h>

#include "bench/measurements.h"
#include "bench/peers.h"
#include "support/tensors.h"

namespace statecache::bench {
namespace {

constexpr uint32_t kPromptsPerGibibyte = 4;
constexpr uint64_t kPromptTokens = Workload::kTokens / kPromptsPerGibibyte;

}  // namespace

void measure_puts(Report& report) {
  test::Daemon daemon(Workload::daemon_options());
  const Client client = daemon.client();
  Workload workload;
  const auto prompt = [](uint32_t number) { return test::make_prompt(kPromptTokens, number); };
  const auto first_token = [](uint32_t number) { return number % kPromptsPerGibibyte * kPromptTokens; };
  uint64_t written_before = 0;
  double written_per_stored = 0;

  const auto side = [&](const char* label, const char* ratio, Stored stored, uint32_t gibibytes, bool syncs) {
    const uint32_t prompts = gibibytes * kPromptsPerGibibyte;
    const auto run = [&, stored, prompts, syncs] {
      in_parallel(kConnections, [&](uint32_t first) {
        for (uint32_t number = first; number < prompts; number += kConnections) {
          workload.put(client, stored, prompt(number), {}, first_token(number));
        }
      });
      if (syncs && daemon.admin("flush").find(R"("ok":true)") == std::string::npos) {
        throw std::runtime_error("the daemon's flush failed");
      }
    };
    const auto verify = [&, stored, prompts] {
      daemon.admin("flush");
      written_per_stored = static_cast<double>(disk_written_bytes(daemon) - written_before) /
                           static_cast<double>(daemon.stat("stored_bytes"));
      workload.clear_buffers();
      for (uint32_t number = 0; number < prompts; ++number) {
        workload.restore(client, prompt(number), {.stored = stored}, first_token(number));
        if ((number + 1) % kPromptsPerGibibyte == 0) {
          workload.verify_buffers(stored);
        }
      }
      daemon.admin("clear --all");
      test::eventually([&] { return daemon.block_files().empty(); });
    };
    return Side{.label = label,
                .ratio = ratio,
                .daemon = &daemon,
                .prepare = [&] { settle_disk(), written_before = disk_written_bytes(daemon); },
                .run = run,
                .verify = verify};
  };

  if (const auto program = report.wants("put_valkey") ? Valkey::find("put_valkey") : std::nullopt) {
    const Valkey valkey(*program, true);
    report.compare("Put of 1 GiB, acknowledged", Workload::kBytes,
                   [&] { return valkey_set(valkey, workload); },
                   {side("exact", "put_valkey", Stored::Exact, 1, false)});
  }
  const auto plain = [&](uint32_t gibibytes) {
    return [&, gibibytes] { return plain_durable_write(daemon.dir().path("plain"), workload, gibibytes); };
  };
  report.compare("Put of 1 GiB, synced", Workload::kBytes, plain(1),
                 {side("q8_0", "durable_q8_disk", Stored::Q8, 1, true)});
  report.compare("Put of 4 GiB, synced", 4 * Workload::kBytes, plain(4),
                 {side("exact", "put_disk", Stored::Exact, 4, true)});
  if (written_per_stored > 0) {
    fmt::print("  It wrote {:.4f} bytes to disk for each byte stored.\n", written_per_stored);
  }
}

}  // namespace statecache::bench
