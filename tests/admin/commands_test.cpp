// Every admin command, raw on the socket and through the CLI.
#include <atomic>
#include <filesystem>
#include <set>
#include <thread>

#include "admin/fixture.h"

namespace statecache::test {
namespace {

class Commands : public AdminFixture, public ::testing::WithParamInterface<bool> {
 protected:
  // `status` is what the CLI must exit with.
  Json run(const Words& words, int status = 0) const {
    std::string line;
    for (const std::string& word : words) {
      line += "'" + word + "' ";
    }
    Json answer = GetParam() ? cli_json(words, status) : raw(line);
    EXPECT_EQ(answer.at("ok"), status == 0) << answer;
    EXPECT_EQ(answer.value("code", "") == "invalid_argument", status == 2) << answer;
    return answer;
  }
  std::string error(const Words& words, int status = 2) const { return run(words, status).at("error"); }
};

INSTANTIATE_TEST_SUITE_P(Both, Commands, ::testing::Bool(),
                         [](const auto& test) { return test.param ? "Cli" : "Raw"; });

TEST_P(Commands, Help) {
  const std::string listed = run({"help"}).at("commands").dump();
  const Json commands = raw("help").at("commands");
  EXPECT_GE(commands.size(), 19U);
  for (const Json& command : commands) {
    EXPECT_TRUE(holds(listed, "\"name\":" + command.at("name").dump()));
  }
  EXPECT_EQ(run({"help", "pin"}).at("commands").size(), 1U);
  EXPECT_TRUE(holds(error({"help", "verfy"}), "did you mean 'verify'"));
}

TEST_P(Commands, StatusStatsAndManifests) {
  store(prompt_);
  must(put_state(client_named("other", "b"), small_manifest("second"), make_prompt(10)));
  must(client_.lookup(manifest_, branch(prompt_, 100, 400)));
  const Json status = run({"status"});
  EXPECT_EQ(status.at("state"), "serving");
  EXPECT_EQ(status.at("pid"), daemon_.process().pid());
  const Json stats = run({"stats"});
  EXPECT_EQ(stats.at("stored_bytes"), 210 * 128);
  EXPECT_EQ(stats.at("token_hit_rate"), 0.25);

  const std::string id = to_hex(manifest_.id());
  const Json all = run({"manifests"}).at("manifests");
  ASSERT_EQ(all.size(), 2U);
  EXPECT_EQ(all[0].at("id"), id);
  EXPECT_EQ(all[0].at("tokens"), 200);
  EXPECT_EQ(run({"manifests", "--namespace", "b"}).at("manifests"), Json::array({all[1]}));
  EXPECT_EQ(must(Manifest::parse(run({"manifests", id.substr(0, 4)}).at("manifest").dump())), manifest_);
  EXPECT_TRUE(holds(error({"manifests", std::string(64, '0')}), "nothing is stored"));
}

TEST_P(Commands, ListPagesThroughEveryPrefixOnce) {
  std::set<std::string> expected;
  for (uint32_t seed = 1; seed <= 7; ++seed) {
    store(make_prompt(100, seed));
    expected.insert(id_of(make_prompt(100, seed)));
  }
  Words listed;
  Json page = run({"list", "--limit", "3"});
  for (int pages = 1; pages <= 3; ++pages) {
    for (const Json& prefix : page.at("prefixes")) {
      listed.push_back(prefix.at("id"));
    }
    ASSERT_EQ(page.at("next").is_null(), pages == 3);
    if (pages < 3) {
      page = run({"list", "--limit", "3", "--after", page.at("next").get<std::string>().substr(0, 12)});
    }
  }
  EXPECT_EQ(listed, Words(expected.begin(), expected.end()));
  EXPECT_TRUE(run({"list", "--namespace", "b"}).at("prefixes").empty());
  EXPECT_TRUE(run({"list", "--manifest", to_hex(small_manifest("second").id())}).at("prefixes").empty());
  EXPECT_TRUE(holds(error({"list", "--limit", "0"}), "from 1 to 10000"));
}

TEST_P(Commands, PinUnpinAndEvict) {
  store(prompt_);
  const std::string id = id_of(prompt_).substr(0, 6);
  const Json pin = run({"pin", id, "--for", "7d"});
  EXPECT_EQ(pin.at("tokens"), 200);
  EXPECT_TRUE(pin.at("expires").is_string());
  EXPECT_EQ(run({"list", "--pinned"}).at("prefixes").at(0).at("id"), id_of(prompt_));
  EXPECT_TRUE(holds(error({"evict", id}, 3), "pinned"));
  EXPECT_EQ(run({"unpin", id}).at("pinned_bytes"), 0);
  EXPECT_TRUE(holds(error({"unpin", id}), "isn't pinned"));
  EXPECT_TRUE(holds(error({"pin", id, "--for", "soon"}), "--for is 'soon'"));

  store(branch(prompt_, 128, 150));
  EXPECT_EQ(run({"evict", id}).at("removed_files"), 1);
  EXPECT_EQ(stored_tokens(prompt_), 128U);
  error({"evict"});
}

TEST_P(Commands, AnAmbiguousIdRemovesNothing) {
  // The first two manifests whose ids share four digits.
  std::map<std::string, std::string> seen;
  std::string start;
  for (int index = 0; start.empty(); ++index) {
    manifest_ = small_manifest(std::to_string(index));
    if (const auto [first, is_new] = seen.emplace(to_hex(manifest_.id()).substr(0, 4), std::to_string(index));
        !is_new) {
      start = first->first;
      must(put_state(client_, small_manifest(first->second), prompt_));
    }
  }
  store(prompt_);
  EXPECT_TRUE(holds(error({"clear", "--manifest", start}), "ambiguous"));
  EXPECT_TRUE(holds(error({"clear", "--manifest", start.substr(0, 3)}), "4 to 64 hex digits"));
  EXPECT_TRUE(holds(error({"evict", "00000000"}), "no stored prefix"));
  EXPECT_EQ(daemon_.stat("tokens"), 400U);
  run({"clear", "--manifest", to_hex(manifest_.id()).substr(0, 12)});
  EXPECT_EQ(stored_tokens(prompt_), 0U);
  EXPECT_EQ(daemon_.stat("tokens"), 200U);
}

TEST_P(Commands, ClientsShowsAFaultyWriterAndEvictRemovesItsState) {
  store(make_prompt(100, 5));
  Tensors state = make_state(manifest_, prompt_);
  std::fill_n(state[0].bytes.begin(), 4, std::byte{0xff});  // a NaN
  must(client_named("bad one").put(manifest_, prompt_, sources_of(state)));
  store(make_prompt(300));  // builds on it

  const Json clients = run({"clients"}).at("clients");
  ASSERT_EQ(clients.size(), 2U);
  for (const Json& client : clients) {
    EXPECT_EQ(client.at("non_finite_puts"), client.at("name") == "bad one" ? 1 : 0);
  }
  EXPECT_TRUE(run({"clients", "--namespace", "b"}).at("clients").empty());
  EXPECT_EQ(daemon_.stat("non_finite_puts"), 1U);
  run({"evict", "--writer", "bad one"});
  EXPECT_EQ(stored_tokens(make_prompt(300)), 0U);
  EXPECT_EQ(stored_tokens(make_prompt(100, 5)), 100U);
}

TEST_P(Commands, ClearIsFinal) {
  const Client other = client_named("other", "b");
  store(prompt_);
  must(put_state(other, manifest_, prompt_));
  run({"pin", id_of(prompt_)});
  error({"clear"});
  error({"clear", "--all", "--namespace", "b"});
  error({"clear", "--namespace", ""});
  EXPECT_EQ(daemon_.stat("tokens"), 400U);

  const Prompt late = make_prompt(100, 9);
  Put put = must(client_.begin_put(manifest_, late, std::vector<TensorOffer>{{"key"}}));
  must(put.write(sources_of(make_state(manifest_, late))));
  run({"clear", "--namespace", "default"});
  EXPECT_FALSE(put.commit());
  daemon_.kill();
  daemon_.start();
  EXPECT_EQ(stored_tokens(prompt_), 0U);
  EXPECT_EQ(stored_tokens(late), 0U);
  EXPECT_EQ(must(other.probe(manifest_, prompt_)).tokens, 200U);

  EXPECT_EQ(run({"clear", "--all"}).at("removed_files"), 1);
  daemon_.kill();
  daemon_.start();
  EXPECT_EQ(must(other.probe(manifest_, prompt_)).tokens, 0U);
  store(prompt_);
  EXPECT_EQ(stored_tokens(prompt_), 200U);
}

TEST_P(Commands, FlushAndVerify) {
  run({"set", "sync_interval", "1m"});
  store(prompt_);
  run({"flush"});
  EXPECT_EQ(daemon_.stat("unsynced_bytes"), 0U);
  const Json clean = run({"verify"});
  EXPECT_EQ(clean.at("checked_files"), 1);
  EXPECT_EQ(clean.at("damaged_files"), 0);
  run({"clear", "--all"});
  ASSERT_TRUE(eventually([&] { return daemon_.block_files().empty(); }));
  store(make_prompt(64));
  damage_a_block();
  EXPECT_EQ(run({"verify"}).at("damaged_files"), 1);
  EXPECT_EQ(stored_tokens(prompt_), 0U);
}

TEST_P(Commands, ASnapshotCanBeServed) {
  store(prompt_);
  const std::string copy = dir_.path("a copy");
  EXPECT_EQ(run({"snapshot", copy}).at("tokens"), 200);
  EXPECT_TRUE(holds(error({"snapshot", copy}), "isn't an empty directory"));
  daemon_.stop();
  std::filesystem::remove_all(daemon_.data_dir());
  std::filesystem::rename(copy, daemon_.data_dir());
  daemon_.start();
  const Tensors state = make_state(manifest_, prompt_);
  EXPECT_EQ(must(read_like(must(client_.lookup(manifest_, prompt_)), state)), state);
}

TEST_P(Commands, ConfigSetAndReload) {
  EXPECT_EQ(run({"config"}).at("settings").at("capacity"), "256 MiB");
  EXPECT_EQ(run({"set", "capacity", "100", "MiB"}).at("value"), "100 MiB");
  EXPECT_EQ(daemon_.stat("capacity_bytes"), 100U << 20);
  EXPECT_EQ(run({"set", "log_level=debug"}).at("value"), "debug");
  EXPECT_TRUE(holds(error({"set", "capcity", "1G"}), "did you mean 'capacity'"));
  EXPECT_TRUE(holds(error({"set", "capacity"}), "missing"));
  write_file(config_path_, "capacity = \"lots\"\n");
  EXPECT_TRUE(holds(error({"reload"}), "lots"));
  EXPECT_EQ(daemon_.stat("capacity_bytes"), 100U << 20);
  write_file(config_path_, "capacity = \"300M\"\n");
  EXPECT_TRUE(holds(run({"reload"}).at("changed").dump(), "capacity"));
  EXPECT_EQ(daemon_.stat("capacity_bytes"), 300U << 20);
}

TEST_P(Commands, DrainResumeAndShutdown) {
  store(prompt_);
  run({"drain"});
  EXPECT_EQ(run({"status"}).at("state"), "draining");
  EXPECT_TRUE(fails(put_state(client_, manifest_, make_prompt(300)), ErrorCode::Refused));
  const Tensors state = make_state(manifest_, prompt_);
  EXPECT_EQ(must(read_like(must(client_.lookup(manifest_, prompt_)), state)), state);
  run({"resume"});
  store(make_prompt(300));
  run({"shutdown"});
  if (GetParam()) {
    EXPECT_FALSE(daemon_.process().is_running());
  }
  EXPECT_EQ(daemon_.process().wait().status, 0);
}

using Socket = AdminFixture;

TEST_F(Socket, ABadLineGetsOneErrorLineAndTheConnectionGoesOn) {
  AdminConnection connection(daemon_.admin_socket());
  const std::pair<std::string, std::string_view> cases[] = {
      {"statz", "did you mean"},
      {std::string(100'000, 'a'), "longer than the limit"},
      {"stats \xff\xfe", "isn't UTF-8"},
      {std::string("stats\0", 6), "control character"},
      {"pin 'abcd", "inside quotes"},
      {"stats now", "unexpected argument"},
      {"list --limt 1", "did you mean '--limit'"},
      {"list --limit 1 --limit 2", "given twice"},
      {"snapshot here", "absolute path"},
  };
  for (const auto& [line, problem] : cases) {
    connection.send(line + "\nstatus\n");
    const Json answer = connection.receive();
    EXPECT_EQ(answer.at("ok"), false);
    EXPECT_TRUE(holds(answer.at("error"), problem));
    EXPECT_EQ(connection.receive().at("state"), "serving");
  }
}

TEST_F(Socket, TakesLinesAsPeopleSaveThem) {
  AdminConnection connection(daemon_.admin_socket());
  connection.send("\xef\xbb\xbfSTATUS\r\n\r\n  \n List  --Limit=5");
  connection.finish();
  EXPECT_TRUE(connection.receive().contains("state"));
  EXPECT_TRUE(connection.receive().contains("prefixes"));
}

TEST_F(Socket, AnswersWhileTheDataPathIsSaturated) {
  raw("set capacity 64M");
  raw("set max_connections 8");
  manifest_ = small_manifest("wide", R"(, {"name": "wide", "role": "rows", "dtype": "f32", "store": "iq4_nl",
                                           "shape": ["batch", "prefix_tokens", 2048]})");
  const Tensors state = make_state(manifest_, prompt_);
  std::atomic<uint32_t> seed = 0;
  std::vector<std::jthread> writers;
  for (int index = 0; index < 12; ++index) {
    writers.emplace_back([&, client = client_named("writer")](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        if (!client.put(manifest_, make_prompt(200, ++seed), sources_of(state))) {
          std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
      }
    });
  }
  ASSERT_TRUE(
      eventually([&] { return daemon_.stat("refused_connections") > 0 && daemon_.stat("puts") > 0; }));
  for (const char* command : {"status", "stats", "clients", "manifests", "list", "verify", "flush"}) {
    EXPECT_EQ(raw(command).at("ok"), true) << command;
    cli_json({command});
  }
  for (std::jthread& writer : writers) {
    writer.request_stop();
  }
}

TEST_F(Socket, SilentConnectionsDoNotLockAnOperatorOut) {
  std::vector<AdminConnection> silent;
  for (int index = 0; index < 100; ++index) {
    silent.emplace_back(daemon_.admin_socket());
  }
  cli_json({"status"});
}

}  // namespace
}  // namespace statecache::test
