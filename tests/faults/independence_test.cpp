// One call to the disk that never returns holds up only the work that needs it.
#include <future>

#include "faults/faulty_disk.h"

namespace statecache::test {
namespace {

using namespace std::chrono_literals;

class OneStalledCall : public ::testing::Test {
 protected:
  OneStalledCall() { daemon_.start(); }
  ~OneStalledCall() override { disk_->stalled = false; }

  Client client_in(const std::string& name) const {
    ClientOptions options = Daemon::client_options(daemon_.socket());
    options.namespace_name = name;
    return Client(options);
  }

  void stall(std::string_view path_part, bool only_unlinks = false) const {
    disk_->stalled_path_part = {};
    path_part.copy(disk_->stalled_path_part.data(), disk_->stalled_path_part.size() - 1);
    disk_->stalls_only_unlinks = only_unlinks;
    disk_->stalled = true;
  }

  bool a_call_waits() const {
    return eventually([&] { return disk_->waiting_calls > 0; });
  }

  void expect_others_to_be_served() const {
    const Client other = client_in("other");
    const Prompt prompt = make_prompt(100, 99);
    must(put_state(other, hybrid(), prompt));
    EXPECT_TRUE(restores(other, hybrid(), prompt, 100));
    EXPECT_EQ(must(other.probe(hybrid(), branch(prompt, 20, 40))).matched_tokens, 20);
    order(daemon_, "status");
    order(daemon_, "stats");
    EXPECT_GT(disk_->waiting_calls, 0);
  }

  Daemon daemon_{{.arguments = {"--capacity", "32M", "--scrub-interval", "never"}, .started = false}};
  FaultyDisk disk_{daemon_};
  Client client_ = client_in("first");
  Prompt prompt_ = make_prompt(100);
};

TEST_F(OneStalledCall, ForTheTokensOfAPromptThatPartsInsideABlock) {
  must(put_state(client_, dense(), prompt_));
  daemon_.stop();
  daemon_.start();
  order(daemon_, "list --pinned");  // it waits for the load
  stall(std::filesystem::path(files_by_age(daemon_).at(1)).filename().string());
  auto parted =
      std::async(std::launch::async, [&] { return client_.probe(dense(), branch(prompt_, 20, 40)); });
  EXPECT_TRUE(a_call_waits());
  EXPECT_EQ(must(client_in("first").probe(dense(), prompt_)).tokens, 100);
  expect_others_to_be_served();
  disk_->stalled = false;
  EXPECT_EQ(must(parted.get()).tokens, 20);
}

TEST_F(OneStalledCall, ToWriteTheIndex) {
  must(put_state(client_, dense(), prompt_));
  stall("/index/");
  auto put = std::async(std::launch::async, [&] { return put_state(client_, dense(), make_prompt(100, 2)); });
  EXPECT_TRUE(a_call_waits());
  EXPECT_TRUE(restores(client_in("first"), dense(), branch(prompt_, 20, 40), 20));
  order(daemon_, "status");
  disk_->stalled = false;
  must(put.get());
}

TEST_F(OneStalledCall, ToDeleteWhatWasCleared) {
  must(put_state(client_, dense(), make_prompt(4000)));
  stall("/blocks/", true);
  auto clear = std::async(std::launch::async, [&] { return daemon_.admin("clear --namespace first"); });
  EXPECT_TRUE(a_call_waits());
  EXPECT_EQ(must(client_.probe(dense(), prompt_)).tokens, 0);
  expect_others_to_be_served();
  disk_->stalled = false;
  EXPECT_TRUE(is_ok(clear.get()));
}

TEST_F(OneStalledCall, ToMakeRoomForALargePut) {
  for (uint32_t seed = 1; daemon_.stat("evicted_files") == 0; ++seed) {
    must(put_state(client_, dense(), make_prompt(1000, seed)));
  }
  stall("/blocks/", true);
  const Prompt large = make_prompt(12000, 1000);
  Put put = must(client_.begin_put(dense(), large,
                                   std::vector<TensorOffer>{{"key.0"}, {"key.1"}, {"value.0"}, {"value.1"}}));
  EXPECT_TRUE(a_call_waits());
  order(daemon_, "status");
  disk_->stalled = false;
  must(put.write(sources_of(make_state(dense(), large))));
  must(put.commit());
  EXPECT_TRUE(restores(client_, dense(), large, 12000));
}

TEST_F(OneStalledCall, OfTheScrubberOrTheLoaderLetsLeasesExpire) {
  must(put_state(client_, dense(), make_prompt(16, 2)));
  const std::string file = std::filesystem::path(daemon_.block_files().at(0)).filename();
  must(put_state(client_, dense(), prompt_));
  const auto expect_expiry = [&] {
    EXPECT_TRUE(a_call_waits());
    const Hit hit = must(client_.lookup(dense(), prompt_, {.lease = 50ms}));
    EXPECT_EQ(hit.tokens(), 100);
    EXPECT_TRUE(eventually([&] { return daemon_.stat("leases") == 0; }));
    expect_others_to_be_served();
    disk_->stalled = false;
  };
  stall(file);
  order(daemon_, "set scrub_interval 100ms");
  expect_expiry();

  // A start lists each directory, to find files that are missing or left over. It does that in the
  // background unless all beside the block files is small.
  daemon_.stop();
  write_file(daemon_.data_dir() + "/large", std::string(2 << 20, 'x'));
  stall("/blocks/");
  disk_->stalls_only_listings = true;
  daemon_.start();
  expect_expiry();
}

}  // namespace
}  // namespace statecache::test
