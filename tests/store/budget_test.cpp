// The capacity, eviction, pins, the time to live and admission, through the real daemon.
#include <atomic>
#include <cmath>
#include <regex>
#include <thread>

#include "store/store.h"
#include "store/support.h"

namespace statecache::test {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kMiB = 1 << 20;
constexpr uint64_t kTokenBytes = 16 << 10;

// 64 tokens take 1 MiB, in 4 blocks.
Manifest wide() {
  return manifest_of(R"({"name": "rows", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", 16384]})");
}

DaemonOptions with_capacity(const std::string& capacity) {
  return {.arguments = {"--capacity", capacity}};
}

// Quicker than put_state(), for state that is never read.
Result<PutResult> put_filler(const Client& client, const Prompt& prompt) {
  static const std::vector<std::byte> kRow(kTokenBytes);
  const TensorSource source{"rows", kRow.data(), DType::U8, {prompt.length(), kTokenBytes}, {0, 1}};
  return client.put(wide(), prompt, {&source, 1});
}

void flood(const Client& client, uint32_t first_seed, uint32_t mebibytes) {
  for (uint32_t seed = first_seed; seed < first_seed + mebibytes; ++seed) {
    must(put_filler(client, make_prompt(64, seed)));
  }
}

uint64_t found(const Client& client, const Prompt& prompt, const Manifest& manifest = wide()) {
  return must(client.probe(manifest, prompt)).tokens;
}

TEST(Capacity, HoldsUnderTenTimesItsSizeFromFourClientsWithRestarts) {
  constexpr uint64_t kCapacity = 48 * kMiB;
  Daemon daemon(with_capacity("48M"));
  const Prompt pinned = make_prompt(100, 7);
  must(put_state(daemon.client(), hybrid(), pinned));
  order(daemon, "pin " + id_of(daemon.client(), hybrid(), pinned));

  uint64_t peak = 0;
  std::atomic<uint32_t> seed = 100;
  for (int round = 0; round < 4; ++round) {
    std::atomic<int> running = 4;
    std::vector<std::jthread> clients;
    for (int i = 0; i < 4; ++i) {
      clients.emplace_back([&] {
        const Client client = daemon.client();
        for (int put = 0; put < 10; ++put) {
          EXPECT_TRUE(put_filler(client, make_prompt(192, ++seed)));
        }
        --running;
      });
    }
    // A walk takes time, and would count a file that is evicted meanwhile along with its successor.
    while (running > 0) {
      daemon.pause();
      peak = std::max(peak, disk_usage(daemon.data_dir()));
      daemon.resume();
      std::this_thread::sleep_for(5ms);
    }
    round % 2 == 0 ? daemon.kill() : (void)daemon.stop();
    daemon.start();
  }
  EXPECT_LE(peak, kCapacity + kCapacity / 20);
  EXPECT_GT(peak, kCapacity * 3 / 4);
  EXPECT_TRUE(restores(daemon.client(), hybrid(), pinned, 100));
}

TEST(Capacity, CountsTheIndexAndSmallFiles) {
  const Daemon daemon(with_capacity("4M"));
  const Client client = daemon.client();
  const Manifest tiny =
      manifest_of(R"({"name": "rows", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens"]})");
  for (uint32_t seed = 1; seed <= 100; ++seed) {
    must(put_state(client, tiny, make_prompt(1024, seed)));
  }
  EXPECT_TRUE(eventually([&] { return disk_usage(daemon.data_dir()) <= 4 * kMiB + 8192; }))
      << disk_usage(daemon.data_dir());
  EXPECT_TRUE(restores(client, tiny, make_prompt(1024, 100), 1024));
}

TEST(Capacity, HoldsWhenItIsLoweredRunningOrStopped) {
  Daemon daemon(with_capacity("32M"));
  flood(daemon.client(), 1, 24);
  order(daemon, "set capacity 16M");
  EXPECT_LE(disk_usage(daemon.data_dir()), 16 * kMiB + kMiB / 4);
  daemon.stop();
  daemon.options().arguments = {"--capacity", "6M"};
  daemon.start();
  EXPECT_LE(disk_usage(daemon.data_dir()), 6 * kMiB);
  EXPECT_EQ(found(daemon.client(), make_prompt(64, 24)), 64);
}

TEST(Capacity, CountsWhatALeaseKeepsAfterItsRemoval) {
  const Daemon daemon(with_capacity("8M"));
  const Client client = daemon.client();
  const Prompt prompt = make_prompt(5 * 64);
  must(put_state(client, wide(), prompt));
  Hit hit = must(client.lookup(wide(), prompt));
  order(daemon, "clear --all");
  EXPECT_TRUE(fails(put_filler(client, make_prompt(4 * 64, 2)), ErrorCode::NoSpace,
                    "leases, pins and puts in flight"));
  const Tensors expected = make_state(wide(), prompt);
  EXPECT_EQ(must(read_like(hit, expected)), expected);
  hit.release();
  EXPECT_TRUE(eventually([&] { return put_filler(client, make_prompt(4 * 64, 2)).has_value(); }));
}

TEST(Capacity, CountsSegmentsThatFallBackToExact) {
  const Daemon daemon(with_capacity("4M"));
  const Manifest manifest = manifest_of(
      R"({"name": "rows", "role": "rows", "dtype": "f32", "store": "q4_0", "shape": ["prefix_tokens", 4096]})");
  const std::vector<float> row(4096, INFINITY);
  const TensorSource source{"rows", row.data(), DType::F32, {512, 4096}, {0, 1}};
  EXPECT_TRUE(fails(daemon.client().put(manifest, make_prompt(512), {&source, 1}), ErrorCode::NoSpace));
  EXPECT_TRUE(eventually([&] { return daemon.block_files().empty(); }));
}

TEST(Eviction, TakesTheLeastRecentlyUsedTailFirstAndRemembersAcrossARestart) {
  Daemon daemon(with_capacity("8M"));
  const Client client = daemon.client();
  flood(client, 1, 7);
  must(client.lookup(wide(), make_prompt(64, 1)));
  must(client.probe(wide(), make_prompt(64, 2)));
  daemon.stop();
  daemon.start();
  uint32_t seed = 100;
  while (found(client, make_prompt(64, 2)) == 64) {
    must(put_filler(client, make_prompt(16, ++seed)));
  }
  const Match cut = must(client.probe(wide(), make_prompt(64, 2)));
  EXPECT_EQ(cut.tokens, 48);
  EXPECT_EQ(cut.reason, StopReason::Evicted);
  EXPECT_EQ(found(client, make_prompt(64, 1)), 64);
  EXPECT_EQ(found(client, make_prompt(64, 3)), 64);
}

TEST(Eviction, TakesAnOldCheckpointApartFromTheRowsUnderIt) {
  const Daemon daemon(with_capacity("4M"));
  const Client client = daemon.client();
  must(put_state(client, hybrid(), make_prompt(20)));
  must(put_state(client, hybrid(), make_prompt(60)));
  for (uint32_t seed = 2; seed < 10; ++seed) {
    flood(client, seed, 1);
    EXPECT_TRUE(restores(client, hybrid(), make_prompt(60), 60));
  }
  const Match early = must(client.probe(hybrid(), make_prompt(20)));
  EXPECT_EQ(early, (Match{0, 20, StopReason::Evicted, early.prefix_id}));
}

TEST(Eviction, ByAnOperatorSparesAShorterPromptsCheckpoint) {
  const Daemon daemon;
  const Client client = daemon.client();
  must(put_state(client, hybrid(), make_prompt(32)));
  must(put_state(client, hybrid(), make_prompt(52)));
  order(daemon, "evict " + id_of(client, hybrid(), make_prompt(52)));
  EXPECT_TRUE(restores(client, hybrid(), make_prompt(52), 32));
}

TEST(Eviction, ForgetsTheManifestsThatItEmpties) {
  const Daemon daemon(with_capacity("2M"));
  for (int number = 1; number <= 20; ++number) {
    must(put_state(daemon.client(), manifest_of(kDenseTensors, fmt::format(R"("block_tokens": {},)", number)),
                   make_prompt(1)));
  }
  flood(daemon.client(), 1, 3);
  EXPECT_TRUE(eventually([&] { return daemon.stat("manifests") == 1; }));
}

TEST(Eviction, SparesWhatIsLeased) {
  const Daemon daemon(with_capacity("4M"));
  const Client client = daemon.client();
  must(put_state(client, hybrid(), make_prompt(60)));
  const Hit hit = must(client.lookup(hybrid(), make_prompt(60), {.lease = 10min}));
  flood(client, 2, 12);
  EXPECT_TRUE(restores(client, hybrid(), make_prompt(60), 60));
}

TEST(Eviction, TakesALeaseThatHasExpired) {
  const Daemon daemon;
  const Client client = daemon.client();
  must(put_state(client, dense(), make_prompt(20)));
  const Hit hit = must(client.lookup(dense(), make_prompt(20), {.lease = 20ms}));
  EXPECT_TRUE(eventually([&] { return daemon.stat("expired_leases") == 1; }));
  EXPECT_EQ(daemon.stat("held_bytes"), 0);
  EXPECT_TRUE(fails(read_like(hit, make_state(dense(), make_prompt(20))), ErrorCode::LeaseGone));
}

TEST(TooLargePut, NamesALengthThatFitsAndEvictsNothing) {
  const Daemon daemon(with_capacity("8M"));
  const Client client = daemon.client();
  flood(client, 1, 4);
  const auto refused = put_filler(client, make_prompt(1000, 9));
  ASSERT_TRUE(fails(refused, ErrorCode::NoSpace, "would fit"));
  EXPECT_EQ(daemon.stat("evicted_files"), 0);
  std::smatch number;
  ASSERT_TRUE(std::regex_search(refused.error().message, number, std::regex(R"((\d+) tokens would fit)")));
  EXPECT_GT(std::stoul(number[1]), 7 * 64);
  EXPECT_TRUE(put_filler(client, make_prompt(std::stoul(number[1]), 9)));
}

TEST(TooLargePut, NamesTheReservedSharesThatLeaveItNoRoom) {
  const TempDir dir;
  const store::Settings settings{.capacity_bytes = 8 * kMiB,
                                 .namespaces = {{"red", {.reserved_bytes = 8 * kMiB}}, {"blue", {}}}};
  const auto opened = must(store::Store::open({{{dir.path("store")}}, settings}));
  const store::Caller blue{.namespace_name = "blue"};
  const model::Offer offer{};
  EXPECT_TRUE(fails(opened->begin_put(blue, wide(), make_prompt(1), {&offer, 1}, {}), ErrorCode::NoSpace,
                    "reserved shares take all"));
  const model::BlockName block{.key = "key", .tokens = 1};
  EXPECT_TRUE(fails(opened->begin_blocks(blue, wide(), {&block, 1}, {}), ErrorCode::NoSpace,
                    "reserved shares take all"));
}

TEST(FreeSpaceFloor, RefusesPutsAndKeepsReads) {
  const Daemon daemon;
  must(put_state(daemon.client(), dense(), make_prompt(20)));
  order(daemon, "set min_free 1000P");
  EXPECT_TRUE(fails(put_state(daemon.client(), dense(), make_prompt(20, 2)), ErrorCode::NoSpace, "min_free"));
  EXPECT_TRUE(restores(daemon.client(), dense(), make_prompt(20), 20));
}

TEST(Pins, KeepWithinTheirShareAndExpire) {
  const Daemon daemon(with_capacity("8M"));
  const Client client = daemon.client();
  must(put_filler(client, make_prompt(3 * 64, 1)));
  must(put_filler(client, make_prompt(2 * 64, 2)));
  const std::string first = id_of(client, wide(), make_prompt(3 * 64, 1));
  order(daemon, "pin " + first);
  EXPECT_TRUE(
      contains(daemon.admin("pin " + id_of(client, wide(), make_prompt(2 * 64, 2))), "max_pinned_share"));
  EXPECT_TRUE(contains(daemon.admin("set capacity 4M"), "unpin"));
  flood(client, 10, 10);
  EXPECT_EQ(found(client, make_prompt(3 * 64, 1)), 3 * 64);

  order(daemon, "pin " + first + " --for 50ms");
  EXPECT_TRUE(eventually([&] { return daemon.stat("pins") == 0; }));
  flood(client, 20, 10);
  EXPECT_EQ(found(client, make_prompt(3 * 64, 1)), 0);
}

TEST(TimeToLive, RemovesWhatIsNeitherUsedNorPinned) {
  const Daemon daemon;
  const Client client = daemon.client();
  must(put_state(client, hybrid(), make_prompt(40, 1)));
  must(put_state(client, hybrid(), make_prompt(40, 2)));
  order(daemon, "pin " + id_of(client, hybrid(), make_prompt(40, 2)));
  order(daemon, "set time_to_live 100ms");
  EXPECT_TRUE(eventually([&] { return found(client, make_prompt(40, 1), hybrid()) == 0; }));
  EXPECT_EQ(must(client.probe(hybrid(), make_prompt(40, 1))).reason, StopReason::Expired);
  EXPECT_TRUE(restores(client, hybrid(), make_prompt(40, 2), 40));
}

TEST(Admission, SizesARequestAndTellsWhetherItWouldBeTaken) {
  const Daemon daemon(with_capacity("8M"));
  const Client client = daemon.client();
  EXPECT_EQ(must(client.admit(wide(), {1, 100, 29})),
            (Admission{true, {128 * kTokenBytes, 128 * kTokenBytes}, 128}));
  const Admission large = must(client.admit(wide(), {1, 100, 1000}));
  EXPECT_FALSE(large.admitted);
  EXPECT_EQ(large.size.raw_bytes, 1099 * kTokenBytes);
  EXPECT_TRUE(must(client.admit(wide(), {1, large.fitting_tokens, 1})).admitted);
  EXPECT_TRUE(fails(client.admit(wide(), {2, 100, 1}), ErrorCode::InvalidArgument, "batch"));

  must(put_filler(client, make_prompt(large.fitting_tokens)));
  EXPECT_TRUE(must(client.admit(wide(), {1, 128, 1})).admitted);
  EXPECT_EQ(daemon.stat("evicted_files"), 0);
  const Hit hit = must(client.lookup(wide(), make_prompt(large.fitting_tokens)));
  EXPECT_TRUE(contains(must(client.admit(wide(), {1, 128, 1})).reason, "leases"));
  order(daemon, "drain");
  EXPECT_TRUE(contains(must(client.admit(wide(), {1, 1, 1})).reason, "draining"));
}

}  // namespace
}  // namespace statecache::test
