// What the CLI adds to the admin commands: prompts in place of ids, tables, progress and `top`.
#include <csignal>
#include <filesystem>

#include "admin/fixture.h"

namespace statecache::test {
namespace {

using Operator = AdminFixture;

constexpr std::string_view kLeaveScreen = "\x1b[?25h\x1b[?1049l";

TEST_F(Operator, APromptStandsForItsId) {
  EXPECT_EQ(cli_json(Words{"pin"} + naming(prompt_), 1).at("reason"), "unknown_manifest");
  cli_json(Words{"unpin"} + naming(prompt_), 1);
  store(prompt_);
  EXPECT_EQ(cli_json(Words{"lookup"} + naming(prompt_)).at("prefix_id"), id_of(prompt_));
  EXPECT_TRUE(holds(cli(Words{"lookup"} + naming(prompt_)).out, id_of(prompt_)));

  const Prompt other = branch(prompt_, 100, 150);
  EXPECT_EQ(cli_json(Words{"pin"} + naming(other)).at("tokens"), 100);
  EXPECT_EQ(cli_json(Words{"unpin"} + naming(other)).at("removed_pins"), 1);
  EXPECT_EQ(cli_json(Words{"evict"} + naming(other), 1).at("matched_tokens"), 100);
  cli_json(Words{"evict", "--salt", "x"} + naming(prompt_), 1);
  cli_json(Words{"evict", id_of(prompt_)} + naming(prompt_), 2);
  cli_json({"evict", "--writer", "engine", "--namespace", "b"}, 2);
  EXPECT_EQ(stored_tokens(prompt_), 200U);
  cli_json(Words{"evict"} + naming(prompt_));
  EXPECT_EQ(stored_tokens(prompt_), 0U);
}

TEST_F(Operator, AManifestFileStandsForItsId) {
  store(prompt_);
  must(put_state(client_, small_manifest("second"), prompt_));
  const std::string path = write("manifest.json", manifest_.to_json());
  EXPECT_EQ(cli_json({"list", "--manifest", path}).at("prefixes").size(), 1U);
  EXPECT_TRUE(refused(cli({"clear", "--manifest", dir_.path("absent.json")}), 2, "absent.json"));
  process_.environment.emplace_back("STATECACHE_NAMESPACE=default");
  EXPECT_TRUE(refused(cli({"clear"}), 2, "say what to clear"));
  cli_json({"clear", "--manifest", path});
  EXPECT_EQ(stored_tokens(prompt_), 0U);
  EXPECT_EQ(daemon_.stat("tokens"), 200U);
}

TEST_F(Operator, TheClientNameIsTheWriter) {
  const std::string input = write("in.safetensors", to_safetensors(make_state(manifest_, prompt_)));
  cli_json(Words{"put", "--input", input, "--client-name", "replica \"7\""} + naming(prompt_));
  EXPECT_EQ(cli_json({"list"}).at("prefixes").at(0).at("writer"), "replica \"7\"");
  EXPECT_EQ(cli_json({"evict", "--writer", "replica \"7\""}).at("removed_files"), 1);
}

TEST_F(Operator, AdmitTellsWhatWouldFit) {
  const Words admit = {"admit", "--manifest", write("manifest.json", manifest_.to_json()), "--prompt-tokens"};
  EXPECT_EQ(cli_json(admit + Words{"100", "--max-predictions", "11"}).at("raw_bytes"), 110 * 128);
  const Json refusal = cli_json(admit + Words{"8000000"}, 3);
  EXPECT_EQ(refusal.at("admitted"), false);
  cli_json(admit + Words{refusal.at("fitting_tokens").dump()});
}

TEST_F(Operator, ARelativeSnapshotIsMadeInTheCurrentDirectory) {
  store(prompt_);
  const Words line =
      Words{"/bin/sh", "-c", R"(cd "$0" && exec "$@")", dir_.path()} + command_line({"snapshot", "copy"});
  EXPECT_EQ(run_program(line, process_).status, 0);
  EXPECT_EQ(files_under(dir_.path("copy/blocks")).size(), 1U);
}

TEST_F(Operator, FsckFindsTheDaemonBesideItselfOrOnThePath) {
  std::filesystem::copy_file(program_path("statecache"), dir_.path("statecache"));
  const Words line = {dir_.path("statecache"), "fsck", "--repair", "--data-dir", "a b", "--json"};
  const auto run = [&] { return run_program(line, {.environment = {"PATH=" + dir_.path("bin")}}); };
  std::filesystem::create_directory(dir_.path("bin"));
  EXPECT_EQ(run().status, 3);
  for (const std::string name : {"bin/statecached", "statecached"}) {
    const std::string path = write(name, "#!/bin/sh\nprintf '%s,' " + name + " \"$@\"\nexit 1\n");
    std::filesystem::permissions(path, std::filesystem::perms::owner_all);
    const ProcessResult result = run();
    EXPECT_EQ(result.out, name + ",--fsck,repair,--data-dir,a b,--json,");
    EXPECT_EQ(result.status, 1);
  }
}

TEST_F(Operator, TablesFit80ColumnsAndHoldOnlyText) {
  manifest_ = small_manifest("\\u001b[31m" + std::string(200, 'w'));
  must(put_state(client_named(std::string(60, 'c'), std::string(60, 'n')), manifest_, prompt_));
  const std::pair<Words, std::string> cases[] = {
      {{"manifests"}, to_hex(manifest_.id()).substr(0, 12)},
      {{"list"}, "ccc~"},
      {{"clients"}, "nnn~"},
      {{"config"}, "256 MiB"},
      {{"stats"}, "token_hit_rate"},
      {{"verify"}, "checked 1 file "},
      {{"top", "--interval", "100ms"}, "\\x1b[31m"},
  };
  for (const auto& [words, part] : cases) {
    const ProcessResult result = cli(words);
    EXPECT_TRUE(holds(result.out, part));
    EXPECT_TRUE(fits(result.out, 80));
    EXPECT_EQ(result.err, "");
  }
}

TEST_F(Operator, ProgressShowsOnATerminalAndNotInAPipe) {
  daemon_.pause();
  Process piped(command_line({"verify"}), process_);
  OnTerminal terminal(command_line({"verify"}), process_);
  terminal.read_until("\rverify, 1s");
  daemon_.resume();
  terminal.read_until("\r\x1b[Kchecked 0 files");
  const ProcessResult result = piped.wait();
  EXPECT_EQ(result.out, "checked 0 files (0 B): no file is damaged\n");
  EXPECT_EQ(result.err, "");
}

TEST_F(Operator, TopReportsRates) {
  store(prompt_);
  Process top(command_line({"top", "--json", "--interval", "500ms"}), process_);
  ASSERT_TRUE(eventually([&] {
    must(client_.lookup(manifest_, prompt_));
    return !top.is_running();
  }));
  const Json frame = Json::parse(top.wait().out);
  const double lookups = frame.at("per_second").at("lookups");
  EXPECT_GT(lookups, 0);
  EXPECT_NEAR(frame.at("per_second").at("hit_tokens"), 200 * lookups, 1);
  EXPECT_EQ(frame.at("manifests").at(0).at("tokens"), 200);
}

TEST_F(Operator, TopFollowsAResizeAndARestartUntilQ) {
  store(prompt_);
  OnTerminal top(command_line({"top", "--interval", "100ms"}), process_);
  EXPECT_TRUE(holds(top.read_until("q quits"), to_hex(manifest_.id()).substr(0, 12)));
  EXPECT_FALSE(top.echoes());
  daemon_.kill();
  top.read_until("NOT ANSWERING");
  daemon_.start();
  top.read_until("serving");
  top.resize(6, 2);
  top.read_until("\x1b[H\x1b[Kstate~\r");
  top.type("q");
  top.read_until(kLeaveScreen);
  EXPECT_EQ(top.process().wait().status, 0);
  EXPECT_TRUE(top.echoes());
}

TEST_F(Operator, AnAddressOfAnotherDaemonStopsAnAdminCommand) {
  store(prompt_);
  const Daemon other({.tcp = true});
  for (const std::string& address : {other.socket(), other.tcp_address()}) {
    EXPECT_TRUE(holds(cli_json({"clear", "--all", "--connect", address}, 2).dump(), "--admin-socket"));
  }
  EXPECT_EQ(stored_tokens(prompt_), 200U);

  process_.environment = {"STATECACHE_ADMIN_SOCKET=" + other.admin_socket()};
  for (const std::string& address : {other.socket(), "tcp://" + other.tcp_address()}) {
    cli_json({"status", "--connect", address});
  }
  cli_json({"clear", "--all", "--connect", other.socket(), "--admin-socket", daemon_.admin_socket()});
  EXPECT_EQ(stored_tokens(prompt_), 0U);
}

TEST_F(Operator, TopRestoresTheTerminalOnASignal) {
  OnTerminal top(command_line({"top"}), process_);
  top.read_until("q quits");
  top.process().signal(SIGTERM);
  top.read_until(kLeaveScreen);
  EXPECT_EQ(top.process().wait().status, 128 + SIGTERM);
  EXPECT_TRUE(top.echoes());
}

}  // namespace
}  // namespace statecache::test
