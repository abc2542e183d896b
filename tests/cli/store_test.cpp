// The real CLI with the real daemon.
#include <gmock/gmock.h>

#include <csignal>
#include <deque>
#include <filesystem>
#include <sstream>

#include "cli/harness.h"
#include "support/daemon.h"
#include "support/must.h"

namespace statecache::test {
namespace {

using ::testing::HasSubstr;

constexpr std::string_view kDense = R"(
    {"name": "key.{layer}", "layers": 2, "role": "key", "dtype": "f16", "shape": ["batch", 2, "prefix_tokens", 32]},
    {"name": "value.{layer}", "layers": 2, "role": "value", "dtype": "f32", "shape": ["batch", "prefix_tokens", 32]})";

constexpr std::string_view kEveryRole = R"(
    {"name": "packed", "role": "key", "dtype": "u8", "shape": ["batch", "prefix_tokens", 3]},
    {"name": "near", "role": "value", "dtype": "bf16", "window": 9, "shape": ["batch", "prefix_tokens", 3]},
    {"name": "pooled", "role": "rows", "dtype": "f64", "shape": ["batch", {"prefix_tokens_div": 4}, 2]},
    {"name": "pending", "role": "state", "dtype": "f32", "shape": ["batch", {"prefix_tokens_rem": 4}, 5]},
    {"name": "late", "role": "state", "dtype": "u32", "presence": {"prefix_at_least": 100}, "shape": [2]},
    {"name": "spare", "role": "state", "dtype": "i64", "presence": "optional", "shape": [2]},
    {"name": "step", "role": "state", "dtype": "i32", "shape": ["scalar"]})";

Tensors except(Tensors tensors, const Words& names) {
  std::erase_if(
      tensors, [&](const Tensor& tensor) { return std::count(names.begin(), names.end(), tensor.name) > 0; });
  return tensors;
}

class WithDaemon : public CliFixture {
 protected:
  WithDaemon() {
    process_.environment = {"STATECACHE_ADDRESS=" + daemon_.socket(),
                            "STATECACHE_ADMIN_SOCKET=" + daemon_.admin_socket()};
  }

  void use_manifest(std::string_view tensors, const std::string& fields = "") {
    manifest_ = must(Manifest::parse(manifest_text(tensors, R"("block_tokens": 64,)" + fields)));
  }

  // Each line gets files of its own, so that lines can run side by side.
  std::string new_file(std::string_view content) { return write("file" + std::to_string(++files_), content); }
  Words ask(const std::string& command, const Prompt& prompt) {
    return {command, "--manifest", new_file(manifest_.to_json()), "--tokens",
            new_file(Json(prompt.tokens).dump())};
  }
  Words put(const Prompt& prompt, const Tensors& tensors) {
    return ask("put", prompt) + Words{"--input", new_file(to_safetensors(tensors))};
  }
  Words put(const Prompt& prompt) { return put(prompt, make_state(manifest_, prompt)); }
  Words get(const Prompt& prompt) { return ask("get", prompt) + Words{"--output", output_}; }

  Tensors got() const { return from_safetensors(read_file(output_)); }
  Tensors state(const Prompt& prompt, uint64_t tokens) const {
    return by_name(make_state(manifest_, prompt, tokens));
  }

  Daemon daemon_{{.tcp = true}};
  Manifest manifest_ = must(Manifest::parse(manifest_text(kDense, R"("block_tokens": 64,)")));
  Prompt prompt_ = make_prompt(200);
  std::string output_ = dir_.path("out.safetensors");
  int files_ = 0;
};

TEST_F(WithDaemon, LookupAndExplainFindTheOnlyManifestAndNameTheDifferingToken) {
  cli_json(put(prompt_));
  const std::string tokens = new_file(Json(branch(prompt_, 9, 50).tokens).dump());
  EXPECT_THAT(cli({"lookup", "--tokens", tokens}).out,
              HasSubstr("the prompt differs from every stored one at token 9\n"));
  EXPECT_EQ(cli_json({"explain", "--tokens", tokens}).at("diverged_at"), 9);
}

TEST_F(WithDaemon, GetsExactlyTheSharedPrefixAfterAKill) {
  EXPECT_EQ(cli_json(put(prompt_) + Words{"--sync"}).at("tokens"), 200);
  daemon_.kill();
  daemon_.start();

  const Prompt other = branch(prompt_, 150, 180);
  const Json found = cli_json(ask("lookup", other));
  EXPECT_EQ(found.at("tokens"), 150);
  EXPECT_EQ(found.at("matched_tokens"), 150);
  EXPECT_EQ(found.at("reason"), "diverged");
  EXPECT_THAT(cli(ask("lookup", other)).out,
              HasSubstr("hit: 150 of 180 tokens\nmatched 150 tokens; diverged"));
  EXPECT_EQ(cli_json(get(other)).at("tokens"), 150);
  EXPECT_EQ(got(), state(other, 150));

  EXPECT_EQ(cli_json(get(other) + Words{"--max-tokens", "070"}).at("tokens"), 70);
  EXPECT_EQ(got(), state(other, 70));
  EXPECT_EQ(cli_json(ask("lookup", other) + Words{"--max-tokens", "0"}, 1).at("tokens"), 0);
}

TEST_F(WithDaemon, APutSendsOnlyWhatIsMissing) {
  const uint64_t row_bytes = must(manifest_.size(1)).raw_bytes;
  EXPECT_EQ(cli_json(put(prompt_)).at("sent_bytes"), 200 * row_bytes);
  EXPECT_EQ(cli_json(put(prompt_)).at("sent_bytes"), 0);
  const Json longer = cli_json(put(make_prompt(230)));
  EXPECT_EQ(longer.at("reused_tokens"), 200);
  EXPECT_EQ(longer.at("sent_bytes"), 30 * row_bytes);
  EXPECT_EQ(cli_json({"stats"}).at("stored_bytes"), 230 * row_bytes);
  EXPECT_THAT(cli({"stats"}).out, ::testing::ContainsRegex("stored_bytes +115.0 KiB"));
}

TEST_F(WithDaemon, AMissLeavesTheOutputAlone) {
  EXPECT_EQ(cli_json(get(prompt_), 1).at("reason"), "unknown_manifest");
  EXPECT_FALSE(std::filesystem::exists(output_));
  cli_json(put(prompt_));
  write_file(output_, "precious");
  EXPECT_EQ(cli_json(get(branch(prompt_, 0, 50)), 1).at("tokens"), 0);
  EXPECT_EQ(read_file(output_), "precious");
}

TEST_F(WithDaemon, EveryRoleComesBackAndEmptyTensorsComeEmpty) {
  use_manifest(kEveryRole);
  for (const uint64_t tokens : {3, 70, 128, 131}) {
    const Prompt prompt = make_prompt(tokens);
    const Tensors expected = except(state(prompt, tokens), tokens == 70 ? Words{"spare"} : Words{});
    const Words empty = tokens == 3 ? Words{"pooled"} : tokens == 128 ? Words{"pending"} : Words{};
    EXPECT_EQ(cli_json(put(prompt, except(expected, empty))).at("tokens"), tokens);
    EXPECT_EQ(cli_json(get(prompt_)).at("tokens"), tokens);
    EXPECT_EQ(got(), expected) << tokens;
    EXPECT_EQ(cli_json(ask("put", prompt) + Words{"--input", output_}).at("sent_bytes"), 0);
  }
}

TEST_F(WithDaemon, RowsWithoutStateAreStoredButGiveNoHit) {
  use_manifest(kEveryRole);
  cli_json(put(prompt_, except(state(prompt_, 200), {"pending", "late", "spare", "step"})));
  const Json found = cli_json(ask("lookup", prompt_), 1);
  EXPECT_EQ(found.at("matched_tokens"), 200);
  EXPECT_EQ(found.at("reason"), "no_checkpoint");
}

TEST_F(WithDaemon, AWindowsExtraRowsServeShorterPrefixes) {
  use_manifest(
      R"({"name": "near", "role": "key", "dtype": "f16", "window": 9, "shape": ["prefix_tokens", 4]})");
  cli_json(put(prompt_, {make_rows(manifest_, prompt_, 200, "near", {170, 200})}));
  EXPECT_EQ(cli_json(get(prompt_) + Words{"--max-tokens", "178"}).at("tokens"), 178);
  EXPECT_EQ(got(), state(prompt_, 178));
  EXPECT_EQ(cli_json(get(prompt_) + Words{"--max-tokens", "177"}, 1).at("reason"), "incomplete_window");
}

TEST_F(WithDaemon, ABatchEndsWhereAnyOfItsSequencesParts) {
  use_manifest(kDense, R"("batch": 2,)");
  prompt_.tokens.push_back(make_prompt(200, 5).tokens[0]);
  cli_json(put(prompt_));
  ++prompt_.tokens[1][99];
  EXPECT_EQ(cli_json(get(prompt_)).at("tokens"), 99);
  EXPECT_EQ(got(), state(prompt_, 99));
}

TEST_F(WithDaemon, QuantizedStateTakesWhatSizeSaysAndComesBackClose) {
  use_manifest(kDense, R"("storage": {"cache_type_k": "q8_0", "cache_type_v": "q8_0"},)");
  const Json size = cli_json({"size", "--manifest", new_file(manifest_.to_json()), "--prompt-tokens", "200"});
  EXPECT_EQ(cli_json(put(prompt_)).at("stored_bytes"), size.at("stored_bytes"));
  EXPECT_EQ(cli_json(get(prompt_)).at("raw_bytes"), size.at("raw_bytes"));
  EXPECT_THAT(got().back().floats(),
              ::testing::Pointwise(::testing::FloatNear(8.0F / 127), state(prompt_, 200).back().floats()));
}

TEST_F(WithDaemon, SaltsAndNamespacesShareNothing) {
  cli_json(Words{"--namespace", "blue"} + put(prompt_) + Words{"--salt", "[a,b]"});
  const Words lookup = ask("lookup", prompt_);
  cli_json(lookup + Words{"--salt", "[a,b]"}, 1);
  process_.environment.emplace_back("STATECACHE_NAMESPACE=blue");
  cli_json(lookup + Words{"--salt=[a,b]"});
  cli_json(lookup + Words{"--salt", "a"}, 1);
  cli_json(lookup + Words{"--salt", ""}, 1);
  cli_json(lookup + Words{"--salt=", "--max-tokens", "9"}, 1);
  cli_json(lookup + Words{"--salt", "[a,b]", "--namespace", "green"}, 1);
}

TEST_F(WithDaemon, FlagsOverrideTheEnvironmentAndTcpWorks) {
  process_.environment = {"STATECACHE_ADDRESS=" + dir_.path("none"),
                          "STATECACHE_ADMIN_SOCKET=" + dir_.path("none")};
  cli_json(Words{"--connect", daemon_.tcp_address()} + put(prompt_));
  process_.input = Json(prompt_.tokens[0]).dump();
  cli_json({"get", "--manifest", new_file(manifest_.to_json()), "--tokens", "-", "--output", output_,
            "--connect", daemon_.tcp_address()});
  EXPECT_EQ(got(), state(prompt_, 200));
  cli_json({"status"}, 3);
  cli_json({"--admin-socket", daemon_.admin_socket(), "status"});
}

TEST_F(WithDaemon, BadInputStoresNothingEvenWhereThePrefixIsStored) {
  cli_json(put(prompt_));
  const uint64_t stored_bytes = daemon_.stat("stored_bytes");
  const Prompt longer = make_prompt(230);
  Tensors tensors = state(longer, 230);
  tensors.back() = make_rows(manifest_, longer, 230, tensors.back().name, {200, 230});
  EXPECT_TRUE(refused(cli(put(longer, tensors)), 2, "axis 1 is 30; expected 230"));
  EXPECT_EQ(daemon_.stat("stored_bytes"), stored_bytes);
  EXPECT_EQ(cli_json(get(longer)).at("tokens"), 200);
  EXPECT_EQ(got(), state(prompt_, 200));
}

TEST_F(WithDaemon, GetStopsBeforeADamagedBlock) {
  cli_json(put(make_prompt(128)));
  const Words sound = daemon_.block_files();
  cli_json(put(prompt_));
  for (const std::string& path : daemon_.block_files()) {
    if (std::count(sound.begin(), sound.end(), path) == 0) {
      std::string content = read_file(path);
      for (size_t at = content.size() / 4; at < content.size(); at += 64) {
        content[at] ^= 1;
      }
      std::filesystem::permissions(path, std::filesystem::perms::owner_write,
                                   std::filesystem::perm_options::add);
      write_file(path, content);
    }
  }
  EXPECT_EQ(cli_json(get(prompt_)).at("tokens"), 128);
  EXPECT_EQ(got(), state(prompt_, 128));
}

TEST_F(WithDaemon, AStoppedDaemonCostsOnlyTheTimeout) {
  daemon_.pause();
  for (const Words& words : {put(prompt_), ask("lookup", prompt_), get(prompt_), Words{"status"}}) {
    EXPECT_EQ(cli_json(words + Words{"--timeout", "100ms"}, 3).at("code"), "deadline_exceeded");
  }
  daemon_.resume();
  cli_json(get(prompt_) + Words{"--timeout", "1m"}, 1);
}

TEST_F(WithDaemon, EightProcessesPutAndGetAtOnce) {
  constexpr uint32_t kProcesses = 8;
  std::vector<Prompt> prompts;
  std::vector<Words> puts;
  std::vector<Words> gets;
  for (uint32_t index = 0; index < kProcesses; ++index) {
    prompts.push_back(branch(prompt_, 100 + 10 * index, 1000, 10 + index));
    puts.push_back(put(prompts.back()));
    gets.push_back(ask("get", prompts.back()) + Words{"--output", output_ + std::to_string(index)});
  }
  for (const auto& lines : {puts, gets}) {
    std::deque<Process> running;
    for (const Words& words : lines) {
      running.emplace_back(command_line(words), process_);
    }
    for (Process& process : running) {
      const ProcessResult result = process.wait();
      EXPECT_EQ(result.status, 0) << result.err;
    }
  }
  for (uint32_t index = 0; index < kProcesses; ++index) {
    EXPECT_EQ(from_safetensors(read_file(output_ + std::to_string(index))), state(prompts[index], 1000));
  }
}

using FirstHit = CliFixture;

// Runs the README's own commands, against a daemon with no flags, and compares the output that it shows.
TEST_F(FirstHit, TheReadmeExampleWorksOnXdgDirectories) {
  for (const std::string name :
       {"XDG_RUNTIME_DIR", "XDG_DATA_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "HOME"}) {
    std::filesystem::create_directory(dir_.path(name));
    std::filesystem::permissions(dir_.path(name), std::filesystem::perms::owner_all);
    process_.environment.push_back(name + "=" + dir_.path(name));
  }
  Process daemon({program_path("statecached")}, process_);
  ASSERT_TRUE(eventually([&] { return !daemon.is_running() || cli({"status"}).status == 0; }));
  ASSERT_TRUE(daemon.is_running()) << daemon.errors();

  std::filesystem::create_directories(dir_.path("checkout/build/release/bin"));
  std::filesystem::create_symlink(program_path("statecache"),
                                  dir_.path("checkout/build/release/bin/statecache"));
  std::filesystem::copy(STATECACHE_SOURCE_DIR "/examples", dir_.path("checkout/examples"),
                        std::filesystem::copy_options::recursive);

  const std::string readme = read_file(STATECACHE_SOURCE_DIR "/README.md");
  const size_t begin = readme.find("export PATH=");
  ASSERT_NE(begin, std::string::npos);
  const std::string script = readme.substr(begin, readme.find("```", begin) - begin);
  std::istringstream lines(script);
  std::string shown;
  for (std::string line; std::getline(lines, line);) {
    shown += line.starts_with("# ") ? line.substr(2) + "\n" : "";
  }
  const ProcessResult result =
      run_program({"/bin/sh", "-ec", "cd \"$0\"\n" + script, dir_.path("checkout")}, process_);
  EXPECT_EQ(result.status, 0) << result.err;
  EXPECT_EQ(result.out, shown);

  const Tensors restored = from_safetensors(read_file(dir_.path("checkout/build/prefix.safetensors")));
  const Tensors original =
      from_safetensors(read_file(dir_.path("checkout/examples/first-hit/state.safetensors")));
  ASSERT_EQ(restored.size(), 4U);
  EXPECT_EQ(restored[0].shape, (Shape{1, 2, 9, 16}));
  EXPECT_TRUE(
      std::equal(restored[0].bytes.begin(), restored[0].bytes.begin() + 9 * 32, original[0].bytes.begin()));

  daemon.signal(SIGTERM);
  EXPECT_EQ(daemon.wait().status, 0);
}

}  // namespace
}  // namespace statecache::test
