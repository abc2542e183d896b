// The CLI's parsers and files, called directly.
#include <gmock/gmock.h>

#include <filesystem>
#include <random>

#include "cli/admin.h"
#include "cli/files.h"
#include "cli/harness.h"
#include "cli/safetensors.h"
#include "cli/tokens.h"
#include "manifest/limits.h"
#include "support/assertions.h"

namespace statecache::test {
namespace {

using namespace std::string_literals;
using Sequences = std::vector<std::vector<uint32_t>>;
using ::testing::ElementsAre;
namespace safetensors = cli::safetensors;

constexpr auto kInvalid = ErrorCode::InvalidArgument;

Result<Sequences> tokens_of(const std::string& text) {
  return cli::parse_tokens(util::as_bytes(text));
}

Result<std::vector<safetensors::Tensor>> tensors_of(const std::string& file) {
  return safetensors::parse(util::as_bytes(file), file.size());
}

TEST(Tokens, EverySpellingGivesTheSameList) {
  for (const std::string& text :
       {"[1, 0, 4294967295]"s, "1 0 4294967295"s, "1,0,4294967295"s, "1, 0,\n4294967295,\n"s,
        "1;0;4294967295;\r\n"s, "1,0,4294967295,,\n,,,,\n"s, "[[1, 0, 4294967295]]"s,
        "\xEF\xBB\xBF\r\n\r\n1\r\n0\r\n\t4294967295\r\n"s,
        "\xEF\xBB\xBF\r\n [\r\n1,\r\n0,4294967295]\r\n"s}) {
    EXPECT_EQ(must(tokens_of(text)), (Sequences{{1, 0, 4294967295}})) << text;
  }
  EXPECT_EQ(must(tokens_of("\xFF\xFE[\0"
                           "7\0]\0"s)),
            (Sequences{{7}}));
  EXPECT_EQ(must(tokens_of("[[1, 2], [3, 4]]")), (Sequences{{1, 2}, {3, 4}}));
}

TEST(Tokens, ErrorsNameThePlace) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"1 2\n3 x4", "line 2: token 3 is 'x4'"},
      {"1 -2", "token 1 is '-2'"},
      {"1 2.0", "token 1 is '2.0'"},
      {"4294967296", "from 0 to 4294967295"},
      {"1,,2", "token 1 is missing"},
      {"1;;2", "token 1 is missing"},
      {",,", "no tokens"},
      {"[1, 2,]", "trailing comma"},
      {"[1, // first\n2]", "JSON has no comments"},
      {"1 \x1b[2J", "'\\x1b[2J'"},
      {"[1, -2]", "token 1 is '-2'"},
      {"[1, 2.5]", "token 1 is '2.5'"},
      {"[4294967296]", "token 0 is '4294967296'"},
      {"[1, [2]]", "token 1 is '[2]'"},
      {R"([[1], ["2"]])", "sequence 1: token 0"},
      {"[[1], 2]", "sequence 1 is '2'"},
      {"[[1, 2], [3]]", "sequence 1 has length 1; expected 2"},
      {"[1, 2", "line 1"},
      {"[1]\n[2]", "line 2"},
      {R"({"ids": [1]})", "expected token ids under"},
      {" \n", "no tokens"},
      {"[]", "no tokens"},
      {"[[]]", "no tokens"},
      {std::string(100000, '['), "limit"},
      {"[" + std::string(model::kMaxPromptTokens, ',') + "]", "limit of 8388608 tokens"},
  };
  for (const auto& [text, expected] : cases) {
    EXPECT_TRUE(fails(tokens_of(text), kInvalid, expected)) << text.substr(0, 40);
  }
}

TEST(Safetensors, ReadsMetadataEmptyTensorsScalarsAndFp8) {
  const std::string header = R"({"__metadata__": {"format": "pt"},
      "packed": {"dtype": "F8_E4M3", "shape": [2, 3], "data_offsets": [4, 10]},
      "step": {"dtype": "I32", "shape": [], "data_offsets": [0, 4]},
      "void": {"dtype": "BF16", "shape": [1, 0, 8], "data_offsets": [4, 4]}}   )";
  const uint64_t start = 8 + header.size();
  EXPECT_THAT(must(tensors_of(safetensors_file(header, "0123456789"))),
              ElementsAre(safetensors::Tensor{"step", DType::I32, {}, start, 4},
                          safetensors::Tensor{"void", DType::BF16, {1, 0, 8}, start + 4, 0},
                          safetensors::Tensor{"packed", DType::U8, {2, 3}, start + 4, 6}));
}

TEST(Safetensors, RefusesInconsistentHeaders) {
  const std::string first = R"({"a": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]}, )";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("b": {"dtype": "U8", "shape": [4], "data_offsets": [2, 6]}})",
       "'b' starts at data offset 2; expected 4"},
      {R"("b": {"dtype": "U8", "shape": [3], "data_offsets": [5, 8]}})",
       "'b' starts at data offset 5; expected 4"},
      {R"("b": {"dtype": "U8", "shape": [3], "data_offsets": [4, 7]}})", "its last tensor ends at"},
      {R"("b": {"dtype": "U8", "shape": [5], "data_offsets": [4, 9]}})", "cut off"},
      {R"("b": {"dtype": "F32", "shape": [4], "data_offsets": [4, 8]}})", "expected a span of 16 bytes"},
      {R"("b": {"dtype": "U8", "shape": [4], "data_offsets": [8, 4]}})", "'data_offsets' is [8, 4]"},
      {R"("b": {"dtype": "U8", "shape": [4], "data_offsets": [4]}})", "'data_offsets' is [4]"},
      {R"("b": {"dtype": "U8", "shape": [4294967296, 4294967296], "data_offsets": [4, 4]}})", "overflows"},
      {R"("b": {"dtype": "U8", "shape": [-4], "data_offsets": [4, 8]}})", "tensor 'b': 'shape'"},
      {R"("b": {"dtype": "BOOL", "shape": [4], "data_offsets": [4, 8]}})", "dtype 'BOOL'"},
      {R"("b": 7})", "tensor 'b': 'dtype'"},
      {R"("a": {"dtype": "U8", "shape": [4], "data_offsets": [4, 8]}})", "header is invalid"},
  };
  for (const auto& [rest, expected] : cases) {
    EXPECT_TRUE(fails(tensors_of(safetensors_file(first + rest, "01234567")), kInvalid, expected)) << rest;
  }
  EXPECT_TRUE(fails(tensors_of(safetensors_file("[]", "")), kInvalid, "expected a JSON object"));
  EXPECT_TRUE(fails(tensors_of("PK\x03\x04 and so on"), kInvalid, "isn't safetensors"));
}

TEST(Safetensors, ACutOrChangedFileNeverPointsOutsideItself) {
  const std::string file = to_safetensors({{"a", DType::F32, {2, 3}, std::vector<std::byte>(24)},
                                           {"b", DType::U8, {5}, std::vector<std::byte>(5)}});
  for (size_t length = 0; length < file.size(); ++length) {
    EXPECT_TRUE(fails(tensors_of(file.substr(0, length)), kInvalid, "cut off")) << length;
  }
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string changed = file;
    changed[random() % file.size()] = static_cast<char>(round % 2 == 0 ? random() : '0' + random() % 10);
    if (const auto tensors = tensors_of(changed)) {
      ++accepted;
      for (const safetensors::Tensor& tensor : *tensors) {
        ASSERT_LE(tensor.offset + tensor.bytes, file.size());
      }
    }
  }
  EXPECT_GT(accepted, 0);
}

TEST(Safetensors, LaysOutAlignedTensorsThatParseAgain) {
  std::vector<safetensors::Tensor> tensors = {
      {"bytes", DType::U8, {3}}, {"half \"é\"", DType::F16, {3}}, {"wide", DType::F64, {1}}};
  const std::string start = must(safetensors::lay_out(tensors, {{"tokens", "3"}}));
  EXPECT_EQ(must(tensors_of(start + std::string(17, 'x'))), tensors);
  for (const safetensors::Tensor& tensor : tensors) {
    EXPECT_EQ(tensor.offset % size_of(tensor.dtype), 0U);
  }
  tensors[0].name = "__metadata__";
  EXPECT_TRUE(fails(safetensors::lay_out(tensors, {}), kInvalid, "__metadata__"));
}

TEST(Files, AnInputThatShrinksIsAnError) {
  const TempDir dir;
  write_file(dir.path("in"), std::string(10000, 'x'));
  const cli::InputFile file = must(cli::InputFile::open(dir.path("in")));
  must(file.check_unchanged());
  std::filesystem::resize_file(dir.path("in"), 100);
  std::vector<std::byte> buffer(file.size());
  EXPECT_TRUE(fails(file.read(0, buffer), kInvalid, "cut off at byte 100"));
  EXPECT_TRUE(fails(file.check_unchanged(), kInvalid, "changed"));
}

TEST(Files, AnOutputAppearsWholeOrNotAtAll) {
  const TempDir dir;
  const std::string path = dir.path("out");
  const auto owner_only = std::filesystem::perms::owner_read | std::filesystem::perms::owner_write;
  write_file(path, "old");
  std::filesystem::permissions(path, owner_only);
  std::filesystem::create_symlink("out", dir.path("link"));
  for (const bool commit : {false, true}) {
    {
      cli::OutputFile output(dir.path("link"));
      must(output.open());
      must(output.append(util::as_bytes("new")));
      EXPECT_EQ(read_file(path), "old");
      if (commit) {
        must(output.commit());
      }
    }
    EXPECT_EQ(read_file(path), commit ? "new" : "old");
    EXPECT_EQ(std::distance(std::filesystem::directory_iterator(dir.path()), {}), 2);
  }
  EXPECT_TRUE(std::filesystem::is_symlink(dir.path("link")));
  EXPECT_EQ(std::filesystem::status(path).permissions(), owner_only);
}

TEST(AdminAnswer, IsLaidOutForPeople) {
  const std::string answer =
      R"({"ok":true,"state":"serving\u001b","stored_bytes":1572864,"few_bytes":12,"tcp":null,)"
      R"("misses":{"diverged":3},"ports":[1,2],"clients":[{"name":"a"}]})";
  const cli::Answer parsed = must(cli::Answer::parse(answer));
  const cli::Report report = cli::report_of(parsed, parsed.as_fields());
  EXPECT_EQ(report.json, answer);
  EXPECT_EQ(report.text,
            "state         serving\\x1b\n"
            "stored_bytes  1.5 MiB (1572864)\n"
            "few_bytes     12 B\n"
            "tcp           none\n"
            "misses:\n"
            "  diverged  3\n"
            "ports         1, 2\n"
            "clients:\n"
            "  0:\n"
            "    name  a\n");
}

TEST(AdminAnswer, ThatIsNotOkIsAnError) {
  EXPECT_TRUE(
      fails(cli::Answer::parse(R"({"ok":false,"error":"draining"})"), ErrorCode::Refused, "draining"));
  for (const std::string& answer :
       {"hello"s, "[]"s, "{}"s,
        R"({"ok":true,"a":)" + std::string(9999, '[') + std::string(9999, ']') + "}"}) {
    EXPECT_TRUE(fails(cli::Answer::parse(answer), ErrorCode::Protocol));
  }
}

}  // namespace
}  // namespace statecache::test
