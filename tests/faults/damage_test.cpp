// Every file of a store is damaged in every way, with the daemon stopped and under an open lease.
#include <set>

#include "faults/ledger.h"

namespace statecache::test {
namespace {

namespace fs = std::filesystem;

enum class Harm { Flip, Truncate, Delete, Swap };

// Such as "blocks", "index/sst", "index/MANIFEST" or "pins".
std::string kind_of(const fs::path& relative) {
  const std::string top = *relative.begin();
  const std::string name = relative.filename();
  if (top != "index") {
    return top;
  }
  return "index/" + (relative.has_extension() ? relative.extension().string().substr(1)
                                              : name.substr(0, name.find('-')));
}

class Damage : public ::testing::TestWithParam<bool> {
 protected:
  Damage() {
    Daemon daemon({.arguments = {"--capacity", "1G"}});
    const Client client = daemon.client();
    must(put_state(client, dense(), cleared_));
    order(daemon, "clear --all");
    // Each start turns the index's log into a table.
    for (const auto& [manifest, prompt] : stored_) {
      daemon.stop();
      daemon.start();
      must(put_state(client, manifest, prompt));
    }
    must(put_state(client, dense(), make_prompt(5, 8)));
    order(daemon, "evict " + id_of(client, dense(), make_prompt(5, 8)));
    order(daemon, "pin " + id_of(client, hybrid(), stored_[0].second));
    daemon.stop();
    fs::copy(daemon.data_dir(), prepared_.path(), fs::copy_options::recursive);
  }

  // In place, so that whoever has the file open sees it.
  void harm(const std::string& path, Harm how, const std::vector<std::string>& all, const std::string& root) {
    std::string content = read_file(path);
    if (how == Harm::Delete) {
      fs::remove(path);
    } else if (how == Harm::Truncate) {
      fs::resize_file(path, random_() % std::max<size_t>(content.size(), 1));
    } else if (how == Harm::Flip && !content.empty()) {
      content[random_() % content.size()] ^= static_cast<char>(1 << (random_() % 8));
      write_file(path, content);
    } else if (how == Harm::Swap) {
      // With the file that is most like it.
      const auto unlikeness = [&](const std::string& other) {
        return std::tuple(other == path,
                          kind_of(fs::relative(other, root)) != kind_of(fs::relative(path, root)),
                          contains(other, "/blocks/"), fs::file_size(other) != content.size());
      };
      const std::string other = *std::ranges::min_element(all, {}, unlikeness);
      write_file(path, read_file(other));
      write_file(other, content);
    }
  }

  // Returns false once there is no file of that number.
  bool run_case(size_t file, Harm how) {
    Daemon daemon({.tcp = true, .started = false});
    const FaultyDisk without_real_syncs(daemon);
    const std::string root = daemon.data_dir();
    fs::copy(prepared_.path(), root, fs::copy_options::recursive);
    std::vector<Hit> leases;
    if (GetParam()) {
      daemon.start();
      for (const auto& [manifest, prompt] : stored_) {
        const Client client(
            Daemon::client_options(random_() % 2 == 0 ? daemon.socket() : daemon.tcp_address()));
        leases.push_back(must(client.lookup(manifest, prompt)));
      }
    }
    // Paused, so that the index's files hold still while one is chosen.
    if (GetParam()) {
      daemon.pause();
    }
    const std::vector<std::string> files = files_under(root);
    if (file >= files.size()) {
      return false;
    }
    const std::string kind = kind_of(fs::relative(files[file], root));
    SCOPED_TRACE(fmt::format("harm {} to {}", static_cast<int>(how), files[file]));
    kinds_.insert(kind);
    harm(files[file], how, files, root);
    if (GetParam()) {
      daemon.resume();
    }
    for (size_t i = 0; i < leases.size(); ++i) {
      const Tensors expected = make_state(stored_[i].first, stored_[i].second);
      const auto actual = read_like(leases[i], expected);
      EXPECT_TRUE(actual ? *actual == expected
                         : kind == "blocks" && actual.error().code == ErrorCode::Damaged)
          << (actual ? "wrong bytes" : actual.error().message);
    }
    if (GetParam()) {
      EXPECT_EQ(daemon.stop().status, 0);
    }
    if (!daemon.try_start()) {
      EXPECT_TRUE(kind == "FORMAT" && contains(daemon.process().errors(), "newer"))
          << daemon.process().errors();
      return true;
    }
    expect_healing(daemon, kind != "blocks" && kind != "manifests");
    return true;
  }

  void expect_healing(Daemon& daemon, bool costs_nothing) {
    const Client client = daemon.client();
    EXPECT_EQ(must(client.probe(dense(), cleared_)).matched_tokens, 0) << "cleared state came back";
    for (const auto& each : stored_) {
      const auto is_whole = [&] {
        const auto match = read_checked(client, each.first, each.second);
        if (match && match->tokens == each.second.length()) {
          return true;
        }
        (void)(costs_nothing || put_state(client, each.first, each.second));
        return false;
      };
      EXPECT_TRUE(eventually(is_whole)) << daemon.process().errors();
    }
  }

  const Prompt cleared_ = make_prompt(20, 9);
  const std::vector<std::pair<Manifest, Prompt>> stored_ = {
      {hybrid(), make_prompt(32, 1)}, {hybrid(), make_prompt(32, 2)}, {dense(), make_prompt(16, 3)}};
  TempDir prepared_;
  std::mt19937_64 random_{fault_seed()};
  std::set<std::string> kinds_;
};

TEST_P(Damage, GivesNoWrongByteAndHeals) {
  int cases = 0;
  for (int round = 0; round < (is_long_run() ? 4 : 1); ++round) {
    for (const Harm how : {Harm::Flip, Harm::Truncate, Harm::Delete, Harm::Swap}) {
      for (size_t file = 0; !HasFailure() && run_case(file, how); ++file) {
        ++cases;
      }
    }
  }
  fmt::print("{} cases, on {} kinds of file\n", cases, kinds_.size());
  for (const char* kind : {"blocks", "manifests", "clears", "pins", "history", "synced", "FORMAT",
                           "index/sst", "index/log", "index/MANIFEST", "index/CURRENT"}) {
    EXPECT_TRUE(HasFailure() || kinds_.contains(kind)) << kind;
  }
}

INSTANTIATE_TEST_SUITE_P(, Damage, ::testing::Bool(),
                         [](const auto& test) { return test.param ? "UnderALease" : "Stopped"; });

TEST(CorruptIndex, IsRebuiltWhileServing) {
  Daemon daemon;
  const Client client = daemon.client();
  for (uint32_t seed = 1; seed <= 100; ++seed) {
    must(put_state(client, dense(), make_prompt(48, seed)));
  }
  daemon.stop();
  daemon.start();  // which turns the index's log into a table
  daemon.stop();
  // Among the extents' records, which are read after the daemon has begun to serve.
  for (const std::string& path : files_under(daemon.data_dir() + "/index")) {
    if (path.ends_with(".sst")) {
      flip_bit(path, fs::file_size(path) / 4);
    }
  }
  daemon.start();
  for (uint32_t seed = 1; seed <= 100; ++seed) {
    for (const uint64_t shared : {10, 26, 42}) {
      const Prompt prompt = branch(make_prompt(48, seed), shared, 48, 1000);
      EXPECT_TRUE(eventually([&] { return must(read_checked(client, dense(), prompt)).tokens == shared; }));
    }
  }
  EXPECT_TRUE(eventually([&] { return daemon.stat("index_rebuilds") == 1; }));
  must(put_state(client, dense(), make_prompt(48, 101)));
  daemon.kill();
  daemon.start();
  EXPECT_EQ(daemon.stat("index_rebuilds"), 0);
  EXPECT_EQ(daemon.stat("blocks"), 303);
}

}  // namespace
}  // namespace statecache::test
