// Reads, lookup and checksums included.
#include "bench/measurements.h"
#include "bench/peers.h"
#include "support/certificates.h"
#include "support/tensors.h"

namespace statecache::bench {
namespace {

// The same read from a second daemon, whose port speaks TLS.
void compare_tls(Report& report, Workload& workload, const Prompt& prompt, const Side& plain) {
  test::Authority authority;
  test::DaemonOptions daemon_options = Workload::daemon_options();
  std::ranges::copy(authority.issue().flags(), std::back_inserter(daemon_options.arguments));
  test::Daemon daemon(daemon_options);
  ClientOptions options = test::Daemon::client_options("tls://" + daemon.tcp_address());
  options.tls_ca = authority.file();
  const Client client(options);
  const auto prepare = [&] {
    workload.put(client, Stored::Exact, prompt, {.sync = true});
    workload.clear_buffers();
  };
  report.compare("The same, loopback TCP", Workload::kBytes, [&] { return plain; },
                 {{.label = "exact, TLS",
                   .ratio = "tls_tcp",
                   .daemon = &daemon,
                   .prepare = prepare,
                   .run = [&] { workload.restore(client, prompt, {}); },
                   .verify = plain.verify}});
}

}  // namespace

void measure_reads(Report& report) {
  test::Daemon daemon(Workload::daemon_options());
  const Prompt prompt = test::make_prompt(Workload::kTokens);
  Workload workload;

  const auto side = [&](const char* label, const char* ratio, const Restore& restore, bool over_tcp = false) {
    const Client client(test::Daemon::client_options(over_tcp ? daemon.tcp_address() : daemon.socket()));
    // Synced, so that no write-back runs beside the reads. A second put of it sends nothing.
    const auto prepare = [&, client, restore] {
      workload.put(client, restore.stored, prompt, {.sync = true});
      workload.clear_buffers();
    };
    return Side{.label = label,
                .ratio = ratio,
                .daemon = &daemon,
                .prepare = prepare,
                .run = [&, client, restore] { workload.restore(client, prompt, restore); },
                .verify = [&, restore] { workload.verify_buffers(restore.stored, restore.order); }};
  };
  report.compare("Warm read of 1 GiB", Workload::kBytes, [&] { return workload.memcpy_side(); },
                 {side("exact, 1 thread", "read_one_thread", {.threads = 1}),
                  side("exact, 2 threads", "read_memcpy", {}),
                  side("q8_0, 1 thread", "read_q8_one_thread", {.stored = Stored::Q8, .threads = 1}),
                  side("q8_0, 2 threads", "read_q8_memcpy", {.stored = Stored::Q8}),
                  side("exact, layer by layer", "read_layers_memcpy", {.is_by_layer = true}),
                  side("exact, tokens first", "read_tokens_first_memcpy", {.order = Order::TokensFirst}),
                  side("q8_0, tokens first", "read_q8_tokens_first_memcpy", {Stored::Q8, Order::TokensFirst}),
                  side("exact, loopback TCP", "tcp_memcpy", {}, true),
                  side("exact, pages of 16", "read_paged_memcpy", {.order = Order::Paged})});

  report.compare("The same, 2 threads", Workload::kBytes,
                 [&] { return side("q8_0", "", {.stored = Stored::Q8}); },
                 {side("q5_0, q4_0, transform", "read_transform_q8", {.stored = Stored::Transformed})});

  if (report.wants("tls_tcp")) {
    compare_tls(report, workload, prompt, side("exact, plain", "", {}, true));
  }

  if (report.wants("read_valkey") || report.wants("tcp_valkey")) {
    if (const auto program = Valkey::find("read_valkey and tcp_valkey")) {
      const Valkey valkey(*program, false);
      report.compare("The same, Unix socket", Workload::kBytes,
                     [&] { return valkey_get(valkey, workload, false); }, {side("exact", "read_valkey", {})});
      report.compare("The same, loopback TCP", Workload::kBytes,
                     [&] { return valkey_get(valkey, workload, true); },
                     {side("exact", "tcp_valkey", {}, true)});
    }
  }

  std::vector<Side> cold = {side("exact", "cold_disk", {}),
                            side("exact, layer by layer", "cold_layers_disk", {.is_by_layer = true})};
  for (Side& each : cold) {
    each.prepare = [&, prepare = each.prepare] {
      prepare();
      std::ranges::for_each(daemon.block_files(), drop_from_cache);
    };
  }
  report.compare(
      "Cold read of 1 GiB", Workload::kBytes,
      [&] { return plain_cold_read(daemon.dir().path("plain"), workload); }, cold);
}

}  // namespace statecache::bench
