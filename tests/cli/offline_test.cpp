// The real CLI without a daemon: usage, sizes, manifests and bad input.
#include <gmock/gmock.h>
#include <sys/stat.h>

#include "cli/command.h"
#include "cli/harness.h"
#include "support/must.h"

namespace statecache::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr std::string_view kTensors = R"(
    {"name": "key", "role": "key", "dtype": "f16", "shape": ["batch", 2, "prefix_tokens", 32]},
    {"name": "near", "role": "rows", "dtype": "f32", "window": 5, "shape": ["prefix_tokens", 2]},
    {"name": "pooled", "role": "rows", "dtype": "f32", "shape": [{"prefix_tokens_div": 4}, 2]},
    {"name": "pending", "role": "state", "dtype": "f32", "shape": [{"prefix_tokens_rem": 4}, 100]},
    {"name": "late", "role": "state", "dtype": "u8", "presence": {"prefix_at_least": 100}, "shape": [2]},
    {"name": "step", "role": "state", "dtype": "i32", "shape": ["scalar"]})";

class Offline : public CliFixture {
 protected:
  Words ask(const std::string& command) const {
    return {command,      "--manifest", manifest_path_,          "--tokens",
            tokens_path_, "--connect",  dir_.path("absent.sock")};
  }
  ProcessResult put(const Tensors& tensors) const {
    return cli(ask("put") + Words{"--input", write("in.safetensors", to_safetensors(tensors))});
  }

  // A good input for the ten tokens, with that tensor left out or else replaced.
  Tensors without(std::string_view name) const {
    Tensors tensors = make_state(must(Manifest::parse(manifest_text(kTensors))), make_prompt(10));
    std::erase_if(tensors, [&](const Tensor& tensor) { return tensor.name == name; });
    return tensors;
  }
  Tensors with(const std::string& name, DType dtype, const Shape& shape) const {
    size_t bytes = size_of(dtype);
    for (const uint64_t extent : shape) {
      bytes *= extent;
    }
    Tensors tensors = without(name);
    tensors.push_back({name, dtype, shape, std::vector<std::byte>(bytes)});
    return tensors;
  }

  std::string manifest_path_ = write("manifest.json", manifest_text(kTensors));
  std::string tokens_path_ = write("tokens.txt", "1 2 3 4 5 6 7 8 9 10");
};

TEST_F(Offline, EveryCommandAndFlagIsInTheHelpAndTheManual) {
  const std::string manual = read_file(STATECACHE_SOURCE_DIR "/docs/cli.md");
  for (const cli::Command& command : cli::commands()) {
    const std::string name(command.name);
    const size_t space = name.find(' ');
    const Words words =
        space == std::string::npos ? Words{name} : Words{name.substr(0, space), name.substr(space + 1)};
    const ProcessResult help = cli(words + Words{"--help"});
    EXPECT_EQ(help.status, 0);
    EXPECT_THAT(help.out, HasSubstr("Usage: statecache " + name));
    EXPECT_NE(manual.find("statecache " + name), std::string::npos) << name;
    for (const auto& parameters : {command.parameters, cli::global_flags()}) {
      for (const cli::Parameter& parameter : parameters) {
        EXPECT_THAT(help.out, HasSubstr(std::string(parameter.name)));
        EXPECT_NE(manual.find(parameter.name), std::string::npos) << parameter.name;
      }
    }
  }
  EXPECT_THAT(cli({"--version"}).out, ::testing::MatchesRegex("statecache [0-9]+\\.[0-9]+\\.[0-9]+\n"));
}

TEST_F(Offline, BadUsageIsExplainedInBothForms) {
  const Words lookup = ask("lookup");
  const std::vector<std::pair<Words, std::string>> cases = {
      {{}, "expected a command: put, lookup, get"},
      {{"lokup", "--manifest", "m"}, "unknown command 'lokup'; did you mean 'lookup'?"},
      {{"manifest"}, "expected a command: check, diff"},
      {{"manifest", "chek", "m"}, "did you mean 'check'?"},
      {{"manifest", "diff", manifest_path_}, "right is required"},
      {{"manifest", "check", manifest_path_, "more"}, "unexpected argument 'more'"},
      {{"size", "--manfest", "m"}, "unknown flag '--manfest'; did you mean '--manifest'?"},
      {{"size", "--manifest", "m"}, "--prompt-tokens is required"},
      {{"size", "--manifest", "m", "--prompt-tokens", "0"},
       "--prompt-tokens is '0'; expected a whole number from 1"},
      {lookup + Words{"--max-tokens", "-1"}, "--max-tokens is '-1'"},
      {lookup + Words{"--max-tokens", "1e3"}, "--max-tokens is '1e3'"},
      {lookup + Words{"--max-tokens", "18446744073709551616"}, "--max-tokens is"},
      {lookup + Words{"--timeout", "soon"}, "--timeout is 'soon'"},
      {lookup + Words{"--timeout", "nan"}, "--timeout is 'nan'"},
      {lookup + Words{"--timeout", "0"}, "from 1ms to 24h"},
      {lookup + Words{"--namespace", ""}, "--namespace is empty"},
      {lookup + Words{"--salt", "a", "--salt", "b"}, "--salt"},
      {lookup + Words{"--salt", std::string(2000, 's')}, "salt"},
      {{"\x1b[2J"}, "'\\x1b[2J'"},
  };
  for (const auto& [words, expected] : cases) {
    EXPECT_TRUE(refused(cli(words), 2, expected));
    const Json json = cli_json(words, 2);
    EXPECT_THAT(json.at("error").get<std::string>(), HasSubstr(expected));
    EXPECT_EQ(json.at("code"), "invalid_argument");
  }
}

TEST_F(Offline, AnAbsentDaemonIsStatus3) {
  EXPECT_TRUE(refused(cli(ask("lookup")), 3, "absent.sock"));
  EXPECT_EQ(cli_json(ask("get") + Words{"--output", dir_.path("out")}, 3).at("code"), "unavailable");
  EXPECT_THAT(files_under(dir_.path()), ::testing::ElementsAre(manifest_path_, tokens_path_));
  EXPECT_TRUE(refused(cli({"status", "--admin-socket", dir_.path("absent.sock")}), 3, "absent.sock"));
}

TEST_F(Offline, SizeGivesThePeakBeforeAndAfterQuantization) {
  const std::string path =
      write("q8.json", manifest_text(kTensors, R"("storage": {"cache_type_k": "q8_0"},)"));
  const Words size = {"size", "--manifest", path, "--prompt-tokens", "10"};
  const Json prefill = cli_json(size);
  EXPECT_EQ(prefill.at("raw_bytes"), 10 * 128 + 4 * 8 + 2 * 8 + 2 * 400 + 4);
  EXPECT_EQ(prefill.at("stored_bytes"), 10 * 68 + 4 * 8 + 2 * 8 + 2 * 400 + 4);
  // Of the lengths 10 to 13, the peak is at 11, where three rows are pending.
  EXPECT_EQ(cli_json(size + Words{"--max-predictions=4"}).at("raw_bytes"),
            11 * 128 + 4 * 8 + 2 * 8 + 3 * 400 + 4);
  EXPECT_THAT(cli(size).out, HasSubstr("raw     2.1 KiB (2132 bytes)"));
  EXPECT_TRUE(
      refused(cli({"size", "--manifest", path, "--prompt-tokens", "18446744073709551615"}), 2, "overflow"));
}

TEST_F(Offline, ManifestCheckGivesTheIdHoweverTheFileWasSaved) {
  const std::string text = manifest_text(kTensors);
  const std::string id = to_hex(must(Manifest::parse(text)).id());
  std::string utf16 = "\xFF\xFE";
  for (const char letter : text) {
    utf16 += {letter, '\0'};
  }
  for (const std::string& content : {text, "\xEF\xBB\xBF" + text + "\r\n", utf16}) {
    EXPECT_EQ(cli_json({"manifest", "check", write("m.json", content)}).at("id"), id);
  }
  EXPECT_THAT(cli({"manifest", "check", manifest_path_}).out, HasSubstr(id));
  EXPECT_EQ(Json::parse(cli({"--json", "manifest", "check", manifest_path_}).out).at("id"), id);
}

TEST_F(Offline, ABadManifestIsStatus2AndNamesTheFile) {
  const auto check = [&](const std::string& path) { return cli({"manifest", "check", path}); };
  const ProcessResult typo = check(write("typo.json", manifest_text(kTensors, R"("bach": 1,)")));
  EXPECT_TRUE(refused(typo, 2, "typo.json: "));
  EXPECT_THAT(typo.err, HasSubstr("'batch'"));
  EXPECT_TRUE(refused(check(write("newer.json", R"({"version": 2})")), 2, "version"));
  EXPECT_TRUE(refused(check(dir_.path("none.json")), 2, "none.json': No such file"));
  EXPECT_TRUE(refused(check(dir_.path()), 2, "Is a directory"));
  EXPECT_TRUE(refused(check(write("huge.json", std::string(9 << 20, ' '))), 2, "larger than the limit"));
}

TEST_F(Offline, ManifestDiffShowsWhatChangesTheId) {
  const std::string labelled = write("labelled.json", manifest_text(kTensors, R"("label": "other",)"));
  EXPECT_EQ(cli_json({"manifest", "diff", manifest_path_, labelled}).at("equal"), true);

  const Words diff = {"manifest", "diff", manifest_path_,
                      write("b2.json", manifest_text(kTensors, R"("batch": 2,)"))};
  EXPECT_EQ(cli_json(diff, 1).at("differences"),
            Json::parse(R"([{"field": "batch", "left": 1, "right": 2}])"));
  const ProcessResult result = cli(diff);
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.out, HasSubstr("batch\n  - 1\n  + 2\n"));
}

// Status 3 shows that the input passed its checks, and status 2 that no daemon was asked.
TEST_F(Offline, PutChecksItsInputBeforeItConnects) {
  EXPECT_EQ(put(without("nothing")).status, 3);
  EXPECT_EQ(put(with("near", DType::F32, {10, 2})).status, 3);
  EXPECT_EQ(put(with("step", DType::I32, {})).status, 3);

  const std::vector<std::pair<Tensors, std::string>> cases = {
      {with("key", DType::F32, {1, 2, 10, 32}), "'key' has dtype f32; expected f16"},
      {with("key", DType::F16, {1, 2, 9, 32}), "axis 2 is 9; expected 10 (the prompt's tokens)"},
      {with("key", DType::F16, {1, 2, 11, 32}), "axis 2 is 11; expected 10"},
      {with("key", DType::F16, {1, 2, 0, 32}), "axis 2 is 0; expected 10"},
      {with("key", DType::F16, {2, 1, 10, 32}), "axis 0 is 2; expected 1 (the manifest's batch)"},
      {with("key", DType::F16, {2, 10, 32}), "expected rank 4: [1, 2, 10, 32]"},
      {with("near", DType::F32, {3, 2}), "axis 0 is 3; expected the latest 4 to 10 rows"},
      {with("near", DType::F32, {11, 2}), "axis 0 is 11; expected the latest 4 to 10 rows"},
      {with("pooled", DType::F32, {3, 2}), "expected 2 (10 tokens div 4)"},
      {with("pending", DType::F32, {1, 100}), "expected 2 (10 tokens mod 4)"},
      {with("late", DType::U8, {2}), "'late' exists only from 100 tokens on"},
      {with("kye", DType::U8, {0}), "no tensor 'kye'; did you mean 'key'?"},
      {without("pooled"), "'pooled' is missing; expected f32 [2, 2]"},
      {without("step"), "'step' is missing; expected i32 [1], since the file must hold all"},
      {{}, "'key' is missing"},
  };
  for (const auto& [tensors, expected] : cases) {
    EXPECT_TRUE(refused(put(tensors), 2, expected));
  }
}

TEST_F(Offline, FilesThatCannotBeUsedAreStatus2) {
  const std::string whole = to_safetensors(without("nothing"));
  const std::string pipe = dir_.path("pipe");
  ASSERT_EQ(::mkfifo(pipe.c_str(), 0600), 0);
  const Words put = ask("put") + Words{"--input"};
  EXPECT_TRUE(refused(cli(put + Words{write("cut", whole.substr(0, whole.size() - 1))}), 2,
                      "cut: the file is cut off"));
  EXPECT_TRUE(refused(cli(put + Words{write("empty", "")}), 2, "only 0 bytes"));
  EXPECT_TRUE(refused(cli(put + Words{pipe}), 2, "expected a regular file"));

  const Words get = ask("get") + Words{"--output"};
  EXPECT_TRUE(refused(cli(get + Words{pipe}), 2, "expected a regular file"));
  EXPECT_TRUE(refused(cli(get + Words{dir_.path("none/out")}), 2, "No such file"));
  EXPECT_TRUE(refused(cli(get + Words{tokens_path_}), 2, "would overwrite the --tokens file"));

  write("tokens.txt", "[[1], [2]]");
  EXPECT_THAT(cli_json(ask("lookup"), 2).at("error").get<std::string>(),
              AllOf(HasSubstr("tokens.txt: "), HasSubstr("batch")));
}

}  // namespace
}  // namespace statecache::test
