// What one tenant can learn of another, and take from it.
#include "store/store.h"
#include "tenants/fixture.h"

namespace statecache::test {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;

constexpr uint64_t kMiB = 1 << 20;

class Isolation : public Tenants {
 protected:
  // Each takes a little over 1 MiB, in 4 files.
  Prompt large(uint32_t seed) const { return make_prompt(1024, seed); }

  void flood(const std::string& name, uint32_t begin, uint32_t end) const {
    const Client writer = client(name);
    const Tensors state = make_state(bulky_, large(0));
    for (uint32_t seed = begin; seed < end; ++seed) {
      must(writer.put(bulky_, large(seed), sources_of(state)));
    }
  }

  uint64_t stored(const std::string& name, uint32_t seed) const {
    return must(client(name).probe(bulky_, large(seed))).tokens;
  }

  Result<Put> begin(const std::string& name, uint64_t tokens, uint32_t seed) const {
    return client(name).begin_put(bulky_, make_prompt(tokens, seed),
                                  std::vector<TensorOffer>{{"key.0"}, {"key.1"}, {"value.0"}, {"value.1"}});
  }

  Manifest bulky_ = manifest_of(kDenseTensors, R"("block_tokens": 256,)");
};

TEST_F(Isolation, NothingIsFoundOrSharedAcrossNamespaces) {
  start(table("red") + table("blue"));
  const Client red = client("red");
  const Client blue = client("blue");
  Prompt other_batch;
  other_batch.tokens = {{1}, {2}};
  const auto seen_by_blue = [&] {
    std::vector<std::string> seen;
    for (const Prompt& prompt : {prompt_, Prompt(), other_batch}) {
      for (const uint32_t align : {1, 64}) {
        const auto match = blue.probe(std::vector{hybrid(), manifest_}, prompt, {.align = align});
        seen.push_back(match ? fmt::format("{} {} {} {}", match->tokens, match->matched_tokens,
                                           to_string(match->reason), to_hex(match->prefix_id))
                             : match.error().message);
      }
    }
    seen.emplace_back(
        to_string(must(blue.get_blocks(manifest_, std::vector<std::string>{"key"})).at(0).match().reason));
    return seen;
  };
  must(put_state(blue, hybrid(), prompt_));
  const std::vector<std::string> before = seen_by_blue();
  const PutResult first = must(put_state(red, manifest_, prompt_));
  EXPECT_EQ(seen_by_blue(), before);

  const Hit hit = must(red.lookup(manifest_, prompt_));
  EXPECT_TRUE(fails(blue.attach(hit.lease_id(), manifest_), ErrorCode::LeaseGone));
  const size_t files = daemon_.block_files().size();
  EXPECT_EQ(must(put_state(blue, manifest_, prompt_)), first);
  EXPECT_EQ(daemon_.block_files().size(), files + 1);
}

TEST_F(Isolation, RefusalsForSpaceQuoteNothingOfOthers) {
  start("capacity = '32M'\n" + table("red") + table("blue"));
  const Put held = must(begin("red", 20'000, 1));
  const auto told = [&] {
    std::string text;
    for (const uint64_t tokens : {15'000, 50'000}) {
      const Admission admission = must(client("blue").admit(bulky_, {1, tokens, 1}));
      EXPECT_FALSE(admission.admitted);
      text += fmt::format("{} {} {}\n", admission.fitting_tokens, admission.reason,
                          begin("blue", tokens, 1).error().message);
    }
    return text;
  };
  const std::string before = told();
  const Put more = must(begin("red", 100, 2));
  EXPECT_EQ(told(), before);
  EXPECT_THAT(before, AllOf(HasSubstr("hold 0 B"), Not(HasSubstr("store"))));
}

TEST_F(Isolation, ANamespaceOverItsQuotaEvictsItsOwn) {
  start("eviction = 'lru'\n" + table("red", "quota = '4M'") + table("blue"));
  flood("blue", 0, 2);
  for (uint32_t seed = 0; seed < 10; ++seed) {
    flood("red", seed, seed + 1);
    EXPECT_LE(used_bytes("red"), 4 * kMiB);
  }
  EXPECT_GT(used_bytes("red"), 3 * kMiB);
  EXPECT_EQ(stored("red", 0), 0);
  EXPECT_EQ(stored("red", 9), 1024);
  EXPECT_EQ(stored("blue", 0), 1024);

  const uint64_t evicted = daemon_.stat("evicted_files");
  EXPECT_TRUE(fails(begin("red", 5000, 20), ErrorCode::NoSpace, "quota of 4.0 MiB"));
  EXPECT_EQ(daemon_.stat("evicted_files"), evicted);
  const Put open = must(begin("red", 3000, 20));
  EXPECT_TRUE(fails(begin("red", 3000, 21), ErrorCode::NoSpace, "puts in flight"));
}

TEST_F(Isolation, QuotasApplyToWhatIsStoredAtAReloadAndAtAStart) {
  start("");
  flood("red", 0, 8);
  flood("blue", 0, 2);
  reload(table("red", "quota = '6M'") + table("blue"));
  EXPECT_THAT(used_bytes("red"), AllOf(::testing::Le(6 * kMiB), ::testing::Gt(5 * kMiB)));
  reload(table("red", "quota = '4M'"));
  EXPECT_THAT(used_bytes("red"), AllOf(::testing::Le(4 * kMiB), ::testing::Gt(3 * kMiB)));
  daemon_.stop();
  start(table("red", "quota = '2M'") + table("blue"));
  EXPECT_TRUE(eventually([&] { return used_bytes("red") <= 2 * kMiB && used_bytes("red") > kMiB; }));
  EXPECT_EQ(stored("blue", 0) + stored("blue", 1), 2048);

  order(daemon_, "clear --all");
  EXPECT_EQ(used_bytes("red") + used_bytes("blue"), 0);
}

TEST_F(Isolation, AFloodLeavesAReservedShare) {
  for (const char* policy : {"default", "lru"}) {
    start(fmt::format("capacity = '16M'\neviction = '{}'\n", policy) + table("red") +
          table("blue", "reserved = '4M'") + table("green"));
    flood("green", 0, 2);
    flood("blue", 0, 8);
    flood("red", 0, 40);
    EXPECT_GE(used_bytes("blue"), 4 * kMiB) << policy;
    // The last put's entry in the index may have made one more eviction due.
    EXPECT_TRUE(eventually([&] { return daemon_.stat("used_bytes") <= 16 * kMiB; })) << policy;
    if (policy == std::string("lru")) {
      EXPECT_LT(used_bytes("blue"), 4 * kMiB + kMiB / 2);
      EXPECT_EQ(stored("blue", 7), 1024);
      EXPECT_EQ(used_bytes("green"), 0);
    }
    order(daemon_, "clear --all");
    daemon_.stop();
  }
}

TEST_F(Isolation, LeasesAndPutsInFlightLeaveAnEmptyShareFree) {
  start("capacity = '16M'\n" + table("red") + table("blue", "reserved = '6M'"));
  const Client red = client("red");
  std::vector<Hit> hits;
  for (uint32_t seed = 0; seed < 4; ++seed) {
    flood("red", seed, seed + 1);
    hits.push_back(must(red.lookup(bulky_, large(seed))));
  }
  std::vector<Put> puts;
  for (auto put = begin("red", 256, 100); put; put = begin("red", 256, 100 + puts.size())) {
    puts.push_back(*std::move(put));
  }
  EXPECT_GT(puts.size(), 8);
  flood("blue", 0, 5);
  for (uint32_t seed = 0; seed < 5; ++seed) {
    EXPECT_EQ(stored("blue", seed), 1024);
  }
  flood("blue", 5, 12);
  EXPECT_LE(daemon_.stat("used_bytes"), 16 * kMiB);
}

TEST_F(Isolation, SharesThatFillTheCapacityLeaveRoomForTheIndex) {
  start("capacity = '16M'\n" + table("red", "reserved = '8M'") + table("blue", "reserved = '8M'"));
  flood("blue", 0, 5);
  flood("red", 0, 20);
  EXPECT_GT(used_bytes("red"), 6 * kMiB);
  EXPECT_EQ(stored("blue", 0), 1024);
  flood("blue", 5, 20);
  EXPECT_GT(used_bytes("red"), 6 * kMiB);
  EXPECT_LE(daemon_.stat("used_bytes"), 16 * kMiB);
  EXPECT_THAT(daemon_.admin("set capacity 15M"), HasSubstr("reserved shares"));
}

TEST_F(Isolation, APutThatAnothersLastFileLeavesNoRoomForEvictsNothing) {
  start("capacity = '32M'\n" + table("red") + table("blue", "reserved = '5M'"));
  // Two files of 4 MiB. They pass the share, and neither can go without taking blue below it.
  must(put_state(client("blue"), manifest_of(kDenseTensors, R"("block_tokens": 4096,)"), make_prompt(8192)));
  flood("red", 1, 3);

  EXPECT_TRUE(fails(begin("red", 25'000, 9), ErrorCode::NoSpace));
  EXPECT_EQ(daemon_.stat("evicted_files"), 0);
  EXPECT_EQ(stored("red", 1), 1024);
  EXPECT_TRUE(begin("red", 22'000, 9));
}

TEST_F(Isolation, OneTenantCantTakeEveryLease) {
  start("extent_size = 0\n" + table("red") + table("blue"));
  const Manifest manifest = manifest_of(
      R"({"name": "t", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens"]})", R"("block_tokens": 1,)");
  const Prompt prompt = make_prompt(1024);
  must(put_state(client("red"), manifest, prompt));
  must(put_state(client("blue"), manifest_, prompt_));
  std::vector<Hit> hits;
  for (int connection = 0; connection < 8; ++connection) {
    const Client red = client("red");
    for (int lease = 0; lease < 128; ++lease) {
      hits.push_back(must(red.lookup(manifest, prompt, {.lease = 1h})));
    }
  }
  EXPECT_TRUE(
      fails(client("red").lookup(manifest, prompt), ErrorCode::Busy, "the namespace holds 1024 leases"));
  EXPECT_TRUE(restores(client("blue"), manifest_, prompt_, 40));
}

// On the store itself, with the manifests' files in place, since syncing each would take a minute in all.
TEST_F(Isolation, OneTenantCantTakeEveryManifest) {
  const store::StoreOptions options{
      {{dir_.path("store")}}, {.namespaces = {{"red", {}}, {"blue", {}}}}, true};
  must(store::Store::open(options));
  std::vector<Manifest> manifests;
  for (size_t i = 0; i < store::kMaxManifests + 2; ++i) {
    manifests.push_back(manifest_of(
        fmt::format(R"({{"name": "t{}", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens"]}})", i)));
    if (i < store::kMaxManifests) {
      write_file(dir_.path("store/manifests/" + to_hex(manifests[i].id()) + ".json"), manifests[i].to_json());
    }
  }
  const auto store = must(store::Store::open(options));
  const auto put_under = [&](const std::string& name, size_t manifest, uint32_t seed = 1) {
    const auto put = must(store->begin_put({1, name, "test"}, manifests[manifest], make_prompt(1, seed),
                                           std::vector<model::Offer>{{0}}, {}));
    must(put->write(std::vector<model::Piece>{{.rows = 1, .values = 1}}, {},
                    util::as_bytes(std::string_view("x"))));
    return put->commit(false);
  };
  const auto holds = [&](const std::string& name, size_t manifest) {
    const store::LookupRequest request{{manifests[manifest].id()}, make_prompt(1, 1)};
    return must(store->lookup({1, name, "test"}, request)).match.tokens == 1;
  };
  must(put_under("blue", store::kMaxManifests));
  for (size_t i = 0; i + 1 < store::kMaxManifests; ++i) {
    must(put_under("red", i));
  }
  must(put_under("red", 0, 2));
  // Its own coldest gives way, though the other tenant's is colder.
  must(put_under("red", store::kMaxManifests + 1));
  EXPECT_TRUE(holds("red", store::kMaxManifests + 1));
  EXPECT_TRUE(holds("blue", store::kMaxManifests));
  EXPECT_TRUE(holds("red", 0));
  EXPECT_FALSE(holds("red", 1));
  EXPECT_TRUE(holds("red", 2));
}

TEST_F(Isolation, OperatorsSeeEachNamespacesSpace) {
  start(table("red", "quota = '4M'\nreserved = '2M'") + table("blue"));
  flood("red", 0, 1);
  EXPECT_GT(used_bytes("red"), kMiB);
  EXPECT_THAT(
      metrics(),
      AllOf(HasSubstr(fmt::format(R"(namespace_used_bytes{{namespace="red"}} {})", used_bytes("red"))),
            HasSubstr(R"(namespace_quota_bytes{namespace="red"} 4194304)"),
            HasSubstr(R"(namespace_reserved_bytes{namespace="red"} 2097152)"),
            Not(HasSubstr(R"(quota_bytes{namespace="blue"})"))));
  const auto cli = [&](const char* command) {
    return run_program({program_path("statecache"), command, "--admin-socket", daemon_.admin_socket()}).out;
  };
  EXPECT_THAT(cli("status"), AllOf(HasSubstr("red: 1.0 MiB of 4.0 MiB, 2.0 MiB reserved"),
                                   HasSubstr("blue: 0 B, 0 B reserved")));
  EXPECT_THAT(cli("stats"), HasSubstr("red"));
  EXPECT_THAT(cli("config"), HasSubstr("namespace red: write for token-file:" + dir_.path("red")));
}

}  // namespace
}  // namespace statecache::test
