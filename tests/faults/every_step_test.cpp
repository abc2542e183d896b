// A kill or power loss after each single change to the disk, in the work that rewrites what is stored.
#include <cstring>

#include "compat/frozen.h"
#include "faults/faulty_disk.h"
#include "faults/power_loss.h"

namespace statecache::test {
namespace {

// Runs `work` with the stopped daemon. Then, for each change that it made, starts the daemon on what a crash
// just after that could leave, and calls `check`.
void crash_at_every_step(Daemon& daemon, const std::function<void()>& work,
                         const std::function<void()>& check) {
  const FaultyDisk shim(daemon, true);
  SimulatedDisk disk(daemon.data_dir());
  work();
  ASSERT_EQ(daemon.stop().status, 0);
  const std::string trace = shim.take_trace();
  ASSERT_FALSE(trace.empty());
  daemon.options().environment.pop_back();  // no more tracing
  std::mt19937_64 random(fault_seed());
  int steps = 0;
  for (std::string_view rest = trace; !rest.empty() && !::testing::Test::HasFailure(); ++steps) {
    TraceRecord record;
    std::memcpy(&record, rest.data(), sizeof record);
    const size_t bytes = sizeof record + record.path_bytes + record.data_bytes;
    disk.replay(rest.substr(0, bytes));
    rest.remove_prefix(bytes);
    // A kill loses nothing that was written.
    for (const double survival : {1.0, steps % 2 == 0 ? 0.0 : 0.5}) {
      SCOPED_TRACE(fmt::format("step {}, survival {}", steps, survival));
      std::filesystem::remove_all(daemon.data_dir());
      disk.write_image(daemon.data_dir(), survival, random);
      daemon.start();
      check();
      daemon.kill();
    }
  }
  fmt::print("{} steps\n", steps);
}

TEST_P(Frozen, TheFirstStartCanBeCutShortAtAnyStep) {
  crash_at_every_step(
      daemon_,
      [&] {
        daemon_.start();
        order(daemon_, "list --pinned");  // it waits for the load
      },
      [&] { expect_store(); });
}

TEST(Merges, CanBeCutShortAtAnyStep) {
  Daemon daemon;
  const Client client = daemon.client();
  for (uint64_t tokens = 3; tokens <= 48; tokens += 3) {
    must(put_state(client, hybrid(), make_prompt(tokens)));
  }
  order(daemon, "pin " + id_of(client, hybrid(), make_prompt(30)));
  daemon.stop();
  crash_at_every_step(
      daemon,
      [&] {
        daemon.start();
        ASSERT_TRUE(eventually(
            [&] { return client.lookup(hybrid(), make_prompt(48)) && daemon.stat("merged_files") > 0; }));
        order(daemon, "flush");
      },
      [&] {
        EXPECT_TRUE(contains(order(daemon, "list --pinned"), R"("tokens":30,"expires")"));
        for (uint64_t tokens = 3; tokens <= 48; tokens += 3) {
          EXPECT_TRUE(restores(client, hybrid(), make_prompt(tokens), tokens));
        }
      });
}

}  // namespace
}  // namespace statecache::test
