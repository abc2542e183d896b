// The largest inputs that must work, and a soak.
#include "faults/ledger.h"
#include "statecache/admin.h"
#include "util/bytes.h"

namespace statecache::test {
namespace {

using namespace std::chrono_literals;

TEST(Scale, APromptOfTwoMillionTokens) {
  constexpr uint64_t kTokens = 2 << 20;
  Daemon daemon;
  const Manifest manifest =
      manifest_of(R"({"name": "rows", "role": "rows", "dtype": "f16", "shape": ["prefix_tokens", 4]})", "");
  const Prompt prompt = make_prompt(kTokens);
  must(put_state(daemon.client(), manifest, prompt));
  daemon.kill();
  daemon.start();
  EXPECT_TRUE(restores(daemon.client(), manifest, branch(prompt, kTokens - 7, kTokens), kTokens - 7));
}

TEST(Scale, ACheckpointOfFourGibibytes) {
  if (!is_long_run()) {
    GTEST_SKIP() << "it takes 4 GiB of disk, and runs with --long";
  }
  constexpr uint64_t kRows = 4096;
  constexpr uint64_t kWidth = 1 << 20;
  const Daemon daemon;
  const Manifest manifest = manifest_of(fmt::format(
      R"({{"name": "state", "role": "state", "dtype": "u8", "shape": [{}, {}]}})", kRows, kWidth));
  // Each row starts one byte further into the same memory.
  std::string memory(kRows + kWidth, '\0');
  std::ranges::generate(memory, std::mt19937());
  const TensorSource source{"state", memory.data(), DType::U8, {kRows, kWidth}, {1, 1}};
  must(daemon.client().put(manifest, make_prompt(10), {&source, 1}, {.timeout = 10min}));

  uint64_t right_bytes = 0;
  const auto compare = [&](const StoredSegment& segment) {
    const uint64_t start = segment.first_value / kWidth + segment.first_value % kWidth;
    right_bytes += util::as_text(segment.bytes) == std::string_view(memory).substr(start, segment.values)
                       ? segment.values
                       : 0;
  };
  must(must(daemon.client().lookup(manifest, make_prompt(10)))
           .read_stored(std::vector<std::string>{"state"}, compare, {.timeout = 10min}));
  EXPECT_EQ(right_bytes, kRows * kWidth);
}

struct Footprint {
  uint64_t rss_kib = 0;
  uint64_t descriptors = 0;
  uint64_t disk_kib = 0;

  // The peak over a stretch of time.
  static Footprint of(Daemon& daemon, std::chrono::milliseconds time) {
    Footprint peak;
    const std::string proc = fmt::format("/proc/{}", daemon.process().pid());
    for (const auto end = std::chrono::steady_clock::now() + time; std::chrono::steady_clock::now() < end;) {
      std::this_thread::sleep_for(time / 20);
      daemon.pause();
      const std::string status = read_file(proc + "/status");
      peak.rss_kib = std::max<uint64_t>(peak.rss_kib, std::stoull(status.substr(status.find("VmRSS:") + 6)));
      peak.descriptors = std::max<uint64_t>(
          peak.descriptors, std::distance(std::filesystem::directory_iterator(proc + "/fd"), {}));
      peak.disk_kib = std::max(peak.disk_kib, disk_usage(daemon.data_dir()) / 1024);
      daemon.resume();
    }
    fmt::print("peak RSS {} KiB, {} descriptors, {} KiB of disk; {} puts and {} hits so far\n", peak.rss_kib,
               peak.descriptors, peak.disk_kib, daemon.stat("puts"), daemon.stat("hits"));
    std::fflush(stdout);
    return peak;
  }
};

// Half of the connections use TCP, and a quarter are the second tenant's.
TEST(Soak, With256ConnectionsAndEverythingStaysFlat) {
  constexpr uint64_t kCapacityKib = 3 * (8 << 10);
  Daemon daemon(Fleet::options("8M", "8M"));
  Fleet fleet(daemon, "8M");
  daemon.start();
  const Manifest manifest = packed_hybrid();
  std::atomic<uint32_t> last_seed = 100;
  const auto serve = [&](const Client& client, std::mt19937_64& random) {
    // Only the bucket still has the oldest of these.
    const uint32_t max_age = random() % 8 == 0 ? std::min(5000U, last_seed.load()) : 50;
    const uint32_t seed = random() % 2 == 0 ? ++last_seed : last_seed - random() % max_age;
    const Prompt prompt = branch(make_prompt(40, seed % 10), 40, 50 + seed % 50, seed);
    const auto match = read_checked(client, manifest, prompt);
    ASSERT_TRUE(match) << match.error().message;
    if (match->tokens != prompt.length()) {
      const auto put = put_state(client, manifest, prompt);
      EXPECT_TRUE(put) << put.error().message;
    }
  };
  int collections = 0;
  std::vector<std::jthread> threads;
  for (uint32_t thread = 0; thread < 8; ++thread) {
    threads.emplace_back([&, thread](const std::stop_token& stop) {
      const auto connect = [&] {
        return fleet.client(thread % 2 == 0 ? daemon.socket() : daemon.tcp_address(),
                            thread < 2 ? Fleet::kSecondTenant : "default");
      };
      std::vector<Client> clients;
      std::mt19937_64 random(thread);
      for (size_t turn = 0; !stop.stop_requested(); ++turn) {
        Client& client = clients.size() < 32 ? clients.emplace_back(connect()) : clients[turn % 32];
        client = random() % 50 == 0 ? connect() : client;
        serve(client, random);
        std::this_thread::sleep_for(std::chrono::milliseconds(clients.size() < 32 ? 0 : random() % 400));
      }
    });
  }
  threads.emplace_back([&](const std::stop_token& stop) {
    const Client peer = fleet.client(fleet.peer().socket());
    FeedMirror mirror(fleet.client(daemon.socket()), manifest);
    std::mt19937_64 random;
    for (int turn = 1; !stop.stop_requested(); ++turn) {
      serve(peer, random);
      EXPECT_TRUE(mirror.catch_up());
      if (turn % 500 == 0) {
        // On a busy machine the bucket may be too slow for one.
        const auto answer = admin_command("gc --max-size 64M", {.socket = daemon.admin_socket()});
        collections += answer && is_ok(*answer) ? 1 : 0;
      }
      std::this_thread::sleep_for(100ms);
    }
  });
  ASSERT_TRUE(eventually([&] { return daemon.stat("connections") >= 256; }));
  std::vector<Footprint> quarters;
  while (quarters.size() < 4) {
    quarters.push_back(Footprint::of(daemon, is_long_run() ? std::chrono::milliseconds(5min) : 1s));
    EXPECT_LE(quarters.back().disk_kib, kCapacityKib * 105 / 100);
    EXPECT_LE(quarters.back().descriptors, 256 + 8 * 32);
  }
  // A short run ends while the caches still fill.
  if (is_long_run()) {
    EXPECT_LE(quarters[3].rss_kib, quarters[1].rss_kib * 11 / 10);
  }
  threads.clear();
  fmt::print("gc: {}\n", collections);
  EXPECT_TRUE(!is_long_run() || collections > 0);
  for (const char* counter :
       {"peer_pulls", "peer_served_hits", "s3_uploaded_objects", "s3_fetched_objects"}) {
    fmt::print("{}: {}\n", counter, daemon.stat(counter));
    EXPECT_TRUE(!is_long_run() || daemon.stat(counter) > 0);
  }
  EXPECT_EQ(fleet.peer().stop().status, 0);
  EXPECT_TRUE(eventually([&] { return daemon.stat("connections") + daemon.stat("held_bytes") == 0; }));
  EXPECT_EQ(daemon.stop().status, 0);
}

}  // namespace
}  // namespace statecache::test
