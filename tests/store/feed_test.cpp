// The change feed, through the real daemon.
#include <gmock/gmock.h>

#include <random>
#include <thread>

#include "store/support.h"

namespace statecache::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

// What a reader knows. It fails the test if a block comes before its parent.
class Mirror {
 public:
  Mirror(const Client& client, std::vector<Manifest> manifests, std::string salt = "")
      : feed_(client.watch(manifests, std::move(salt))) {}

  void read() {
    for (Change& change : must(feed_.read())) {
      if (change.kind == ChangeKind::Reset) {
        blocks.clear();
        ++resets;
      } else if (change.kind == ChangeKind::Removed) {
        blocks.erase(change.id);
      } else {
        EXPECT_TRUE(change.parent == Digest{} || blocks.contains(change.parent));
        blocks[change.id] = std::move(change);
      }
    }
  }
  Mirror& catch_up() {
    do {
      read();
    } while (!feed_.is_current());
    return *this;
  }

  std::vector<uint32_t> tokens_to(const Change& last) const {
    std::vector<uint32_t> tokens(last.end_token);
    uint64_t end = last.end_token;
    for (const Change* block = &last; end > 0; block = end > 0 ? &blocks.at(block->parent) : block) {
      EXPECT_EQ(block->token_ids.size(), block->end_token - block->begin_token);
      EXPECT_TRUE(block->begin_token < end && end <= block->end_token);
      std::copy_n(block->token_ids.begin(), end - block->begin_token, &tokens.at(block->begin_token));
      end = block->begin_token;
    }
    return tokens;
  }
  // How far the prompt follows any that it knows.
  uint64_t match(const Prompt& prompt) const {
    uint64_t longest = 0;
    for (const auto& [id, block] : blocks) {
      const std::vector<uint32_t> tokens = tokens_to(block);
      longest =
          std::max<uint64_t>(longest, std::ranges::mismatch(tokens, prompt.tokens[0]).in1 - tokens.begin());
    }
    return longest;
  }

  std::map<Digest, Change> blocks;
  int resets = 0;

 private:
  Feed feed_;
};

Manifest noted(uint64_t note_bytes = 8) {
  return manifest_of(fmt::format(R"(
      {{"name": "rows", "role": "rows", "dtype": "f16", "shape": ["prefix_tokens", 32]}},
      {{"name": "statecache.note", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", {}]}})",
                                 note_bytes));
}

// Blocks named by number, each the parent of the next. Gives their note.
std::string put_chain(const Client& client, const Manifest& manifest, size_t first, size_t count,
                      uint64_t tokens) {
  const Tensors state = make_state(manifest, make_prompt(tokens, first));
  const auto sources = sources_of(state);
  std::vector<KeyedBlock> blocks;
  for (size_t number = first; number < first + count; ++number) {
    blocks.push_back(
        {std::to_string(number), number == 0 ? "" : std::to_string(number - 1), tokens, sources});
  }
  must(client.put_blocks(manifest, blocks));
  const std::vector<std::byte>& note = std::ranges::find(state, kNoteTensor, &Tensor::name)->bytes;
  return {reinterpret_cast<const char*>(note.data()), note.size()};
}

ON_EACH_TRANSPORT(Feeds);

TEST_P(Feeds, GiveASnapshotAndThenEachChange) {
  const Prompt first = make_prompt(40);
  const Prompt second = branch(first, 21, 70);
  must(put_state(client_, dense(), first));
  Mirror mirror(client_, {hybrid(), dense()});
  EXPECT_EQ(mirror.catch_up().match(second), 21);
  EXPECT_EQ(mirror.blocks.begin()->second.part, 1);

  must(put_state(client_, dense(), second));
  EXPECT_EQ(mirror.catch_up().match(second), 70);
  EXPECT_EQ(mirror.match(first), 40);
  EXPECT_EQ(mirror.resets, 1);

  order(daemon_, "evict " + id_of(client_, dense(), second));
  EXPECT_EQ(mirror.catch_up().match(second), 21);
  order(daemon_, "clear --all");
  EXPECT_THAT(mirror.catch_up().blocks, IsEmpty());
  must(put_state(client_, dense(), first));
  EXPECT_EQ(mirror.catch_up().match(first), 40);
}

TEST(Feed, StartsAgainAfterARestartAndFailsWhileTheDaemonIsDown) {
  Daemon daemon;
  const Client client = daemon.client();
  must(put_state(client, dense(), make_prompt(40)));
  Mirror mirror(client, {dense()});
  mirror.catch_up();
  daemon.kill();
  EXPECT_THROW(mirror.read(), std::runtime_error);
  daemon.start();
  EXPECT_EQ(mirror.catch_up().match(make_prompt(40)), 40);
  EXPECT_EQ(mirror.resets, 2);
}

TEST(Feed, ShowsTheTokensOfItsOwnSaltAndNamespaceAlone) {
  const Daemon daemon;
  const Client client = daemon.client();
  Prompt salted = make_prompt(100);
  salted.salt = "secret";
  Mirror early(client, {dense()});
  early.catch_up();
  for (const uint64_t tokens : {20, 100}) {
    Prompt head = make_prompt(tokens);
    head.salt = salted.salt;
    must(put_state(client, dense(), head));
  }
  Mirror late(client, {dense()});
  for (Mirror* mirror : {&early, &late}) {
    EXPECT_EQ(mirror->catch_up().blocks.size(), 8);
    for (const auto& [id, block] : mirror->blocks) {
      EXPECT_THAT(block.token_ids, IsEmpty());
    }
  }
  EXPECT_EQ(Mirror(client, {dense()}, "secret").catch_up().match(salted), 100);

  ClientOptions other = Daemon::client_options(daemon.socket());
  other.namespace_name = "other";
  EXPECT_THAT(Mirror(Client(other), {dense()}, "secret").catch_up().blocks, IsEmpty());
}

TEST(Feed, GivesAPagedPromptsMarksOnlyWhereItHasMedia) {
  const Daemon daemon;
  const Client client = daemon.client();
  const Manifest paged = must(Manifest::parse(fmt::format(
      R"({{"version": 1, "identity": {{"weights": "w", "extra": {{"statecache.page_tokens": "8"}}}},
          "block_tokens": 16, "tensors": [{}]}})",
      kDenseTensors)));
  Prompt prompt = make_prompt(48);
  prompt.marks = {{26, 3, "an image"}};
  must(put_state(client, paged, prompt));
  std::vector<uint64_t> marked;
  Mirror mirror(client, {paged});
  for (const auto& [id, block] : mirror.catch_up().blocks) {
    std::ranges::transform(block.marks, std::back_inserter(marked), &MediaMark::position);
  }
  EXPECT_THAT(marked, ElementsAre(24));
}

TEST(Feed, GivesKeyedBlocksWithTheirParentsAndNotes) {
  const Daemon daemon;
  const Client client = daemon.client();
  const std::string early = put_chain(client, noted(), 0, 3, 16);
  Mirror mirror(client, {noted()});
  mirror.catch_up();
  const std::string late = put_chain(client, noted(), 3, 1, 5);
  const auto& blocks = mirror.catch_up().blocks;
  const std::vector<std::string> keys = {"3"};
  std::vector<std::string> notes;
  for (Digest id = must(client.get_blocks(noted(), keys))[0].match().prefix_id; id != Digest{};) {
    EXPECT_THAT(blocks.at(id).token_ids, IsEmpty());
    notes.push_back(blocks.at(id).note);
    id = blocks.at(id).parent;
  }
  EXPECT_THAT(notes, ElementsAre(late, early, early, early));

  const Manifest wordy = noted(kMaxNoteBytes / 16 + 1);
  put_chain(client, wordy, 0, 1, 16);
  EXPECT_EQ(Mirror(client, {wordy}).catch_up().blocks.begin()->second.note, "");
}

TEST(Feed, NeverGivesADamagedNote) {
  const Daemon daemon;
  const Client client = daemon.client();
  const std::string note = put_chain(client, noted(), 0, 1, 16);
  const std::string file = daemon.block_files().front();
  flip_bit(file, read_file(file).find(note));
  EXPECT_THAT(Mirror(client, {noted()}).catch_up().blocks, IsEmpty());
  EXPECT_EQ(daemon.stat("damaged_files"), 1);
}

TEST(Feed, LeavesOutWhatHasLostItsParentUntilThatIsBack) {
  const Daemon daemon(file_per_block());
  const Client client = daemon.client();
  const Prompt prompt = make_prompt(64);
  must(put_state(client, dense(), prompt));
  Mirror mirror(client, {dense()});
  mirror.catch_up();
  flip_bit(files_by_age(daemon)[1], 100);
  order(daemon, "verify");
  EXPECT_EQ(mirror.catch_up().match(prompt), 16);
  must(put_state(client, dense(), make_prompt(32)));
  EXPECT_EQ(mirror.catch_up().match(prompt), 64);
}

TEST(Feed, AReaderThatFallsBehindGetsANewSnapshot) {
  const Daemon daemon({.arguments = {"--capacity", "64MiB"}});
  const Client client = daemon.client();
  Mirror mirror(client, {noted(1)});
  mirror.catch_up();
  // Each is added and most are evicted, so the backlog passes its limit.
  const Tensors state = make_state(noted(1), make_prompt(1));
  const auto sources = sources_of(state);
  for (size_t batch = 0; batch < 180; ++batch) {
    std::vector<KeyedBlock> blocks;
    while (blocks.size() < 1024) {
      blocks.push_back({fmt::format("{}-{}", batch, blocks.size()), "", 1, sources});
    }
    must(client.put_blocks(noted(1), blocks));
  }
  EXPECT_TRUE(eventually([&] { return mirror.catch_up().blocks.size() == daemon.stat("blocks"); }));
  EXPECT_EQ(mirror.resets, 2);
}

TEST(Feed, AgreesWithLookupsThroughPutsMergesAndEvictions) {
  const Daemon daemon({.arguments = {"--capacity", "3MiB", "--extent-size", "64KiB"}});
  const Client client = daemon.client();
  std::vector<Prompt> prompts;
  std::atomic<bool> is_done = false;
  std::jthread writer([&] {
    std::mt19937 random(20);
    for (uint32_t seed = 0; seed < 900; ++seed) {
      const Prompt base =
          seed % 25 == 0 ? make_prompt(20, seed) : prompts[seed - 1 - random() % (seed % 25 > 3 ? 2 : 1)];
      const uint64_t shared = base.length() - (random() % 8 == 0 ? random() % 10 : 0);
      prompts.push_back(branch(base, shared, shared + 1 + random() % 9, seed + 1000));
      (void)put_state(client, dense(), prompts.back());
      (void)client.lookup(dense(), prompts.back());
    }
    is_done = true;
  });
  // Each new one takes its snapshot while the store changes.
  std::vector<Mirror> mirrors;
  while (!is_done) {
    if (mirrors.size() < 12) {
      mirrors.emplace_back(client, std::vector{dense()});
    }
    std::ranges::for_each(mirrors, &Mirror::read);
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
  }
  writer.join();
  order(daemon, "set capacity 1GiB");  // or the index's growth could evict more
  EXPECT_GT(daemon.stat("merged_files"), 0);
  EXPECT_GT(daemon.stat("evicted_files"), 0);
  for (Mirror& mirror : mirrors) {
    EXPECT_TRUE(eventually([&] { return mirror.catch_up().blocks.size() == daemon.stat("blocks"); }));
    for (const auto& [id, block] : mirror.blocks) {
      ASSERT_EQ(must(client.probe(dense(), Prompt(mirror.tokens_to(block)))).tokens, block.end_token);
    }
  }
}

TEST(Feed, HasLimits) {
  const Daemon daemon;
  const Client client = daemon.client();
  const std::vector<Manifest> one = {dense()};
  EXPECT_EQ(client.watch({}).read().error().code, ErrorCode::InvalidArgument);
  EXPECT_EQ(client.watch(one, std::string(1025, 's')).read().error().code, ErrorCode::InvalidArgument);
  std::vector<Feed> feeds;
  while (feeds.size() < 256) {
    must(feeds.emplace_back(client.watch(one)).read());
  }
  EXPECT_EQ(client.watch(one).read().error().code, ErrorCode::Busy);
  feeds.pop_back();
  EXPECT_TRUE(eventually([&] { return client.watch(one).read().has_value(); }));
}

}  // namespace
}  // namespace statecache::test
