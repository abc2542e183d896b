#include "manifest/geometry.h"

#include <random>

#include "manifest/limits.h"
#include "model/support.h"

namespace statecache::test {
namespace {

using model::Range;

constexpr uint64_t kHuge = uint64_t{1} << 62;

std::string rem_axis(uint64_t n) {
  return fmt::format(R"({{"prefix_tokens_rem": {}}})", n);
}

std::string div_axis(uint64_t n) {
  return fmt::format(R"({{"prefix_tokens_div": {}}})", n);
}

// One tensor of rows, and a few of state with any axes.
Manifest random_manifest(std::mt19937& random) {
  const auto up_to = [&](uint32_t most) { return random() % most + 1; };
  std::string tensors = up_to(2) == 1
                            ? tensor_json("rows", "rows", "f16", div_axis(up_to(40)) + ", 3")
                            : tensor_json("rows", "key", "f16", R"("prefix_tokens")", R"(, "window": 9)");
  for (uint64_t count = up_to(4); count > 0; --count) {
    std::string axes = std::to_string(up_to(50));
    for (uint64_t rank = up_to(3); rank > 0; --rank) {
      const uint64_t choice = up_to(6);
      axes += "," + (choice == 1 ? div_axis(up_to(30)) : choice == 2 ? R"("batch")" : rem_axis(up_to(13)));
    }
    std::string fields = up_to(2) == 1 ? R"(, "store": "q4_0")" : "";
    if (up_to(3) == 1) {
      fields += fmt::format(R"(, "presence": {{"prefix_at_least": {}}})", up_to(120));
    }
    tensors += "," + tensor_json(fmt::format("s{}.{{layer}}", count), "state", "f32", axes,
                                 fields + R"(, "layers": 2)");
  }
  return manifest_of(tensors, R"("batch": 2,)");
}

// Adds up what a read would return.
PayloadSize size_by_rows(const Manifest& manifest, uint64_t tokens) {
  PayloadSize size;
  for (uint32_t i = 0; i < manifest.tensors().size(); ++i) {
    const TensorSpec& tensor = manifest.tensors()[i];
    const uint64_t rows = model::rows_of_hit(manifest, i, tokens).size();
    const uint64_t values = must(model::row_values(manifest, i, tokens));
    size.raw_bytes += rows * values * size_of(tensor.dtype);
    size.stored_bytes += rows * model::row_bytes(tensor.dtype, tensor.storage.type, values);
  }
  return size;
}

TEST(Geometry, APooledRowComesWithItsLastToken) {
  const Manifest manifest =
      manifest_of(tensor_json("p", "rows", "f16", R"("batch", 5, )" + div_axis(3)), R"("batch": 2,)");
  const TensorSpec& tensor = manifest.tensors()[0];
  EXPECT_EQ(model::token_axis(tensor), 2U);
  EXPECT_TRUE(model::rows_of(tensor, {0, 2}).empty());
  EXPECT_EQ(model::rows_of(tensor, {2, 3}), (Range{0, 1}));
  EXPECT_EQ(model::rows_of(tensor, {0, 256}), (Range{0, 85}));
  EXPECT_EQ(model::rows_of(tensor, {256, 512}), (Range{85, 170}));
  EXPECT_EQ(manifest.shape(0, 2), (Shape{2, 5, 0}));
  EXPECT_EQ(must(model::row_values(manifest, 0, 2)), 10U);
}

TEST(Geometry, AWindowKeepsAllButOneOfItsRows) {
  const Manifest manifest =
      manifest_of(tensor_json("k", "key", "f16", R"(2, "prefix_tokens", 4)", R"(, "window": 8)"));
  EXPECT_EQ(model::rows_of_hit(manifest, 0, 5), (Range{0, 5}));
  EXPECT_EQ(model::rows_of_hit(manifest, 0, 20), (Range{13, 20}));
  EXPECT_EQ(manifest.shape(0, 20), (Shape{2, 7, 4}));
  EXPECT_EQ(must(manifest.size(5)).raw_bytes, 5U * 16);
  EXPECT_EQ(must(manifest.size(kHuge)).raw_bytes, 7U * 16);
}

TEST(Geometry, StateIsOneRowOnceItIsDueAndNotEmpty) {
  const Manifest manifest = manifest_of(
      tensor_json("s", "state", "f32", rem_axis(4) + ", 10", R"(, "presence": {"prefix_at_least": 6})"));
  EXPECT_TRUE(model::rows_of_hit(manifest, 0, 5).empty());
  EXPECT_EQ(model::rows_of_hit(manifest, 0, 6), (Range{0, 1}));
  EXPECT_TRUE(model::rows_of_hit(manifest, 0, 8).empty());
  EXPECT_EQ(must(model::row_values(manifest, 0, 7)), 30U);
  EXPECT_EQ(must(model::row_values(manifest, 0, 8)), 0U);
  EXPECT_EQ(must(manifest.size(5)).raw_bytes, 0U);
  EXPECT_EQ(must(manifest.size(6)).raw_bytes, 80U);
}

TEST(Size, PadsOnlyTheGroupedTypes) {
  const std::vector<std::pair<std::string, uint64_t>> bytes_of_40_values = {
      {"exact", 320}, {"f32", 160}, {"f16", 80},  {"bf16", 80}, {"q8_0", 68},
      {"q5_1", 48},   {"q5_0", 44}, {"q4_1", 40}, {"q4_0", 36}, {"iq4_nl", 36}};
  for (const auto& [type, bytes] : bytes_of_40_values) {
    const auto size_as = [store = R"(, "store": ")" + type + '"'](const char* role) {
      return must(manifest_of(tensor_json("t", role, "f64", R"("batch", "prefix_tokens", 20)", store),
                              R"("batch": 2,)")
                      .size(4));
    };
    EXPECT_EQ(size_as("rows"), (PayloadSize{4 * 320, 4 * bytes})) << type;
    if (type == "q8_0") {
      EXPECT_EQ(size_as("state").stored_bytes, 5U * 34) << "a state tensor is one row";
    }
  }
}

TEST(Size, OverflowIsAnError) {
  const Manifest bytes = manifest_of(tensor_json("k", "key", "u8", R"("prefix_tokens")"));
  EXPECT_EQ(must(bytes.size(UINT64_MAX)).raw_bytes, UINT64_MAX);
  EXPECT_THAT(message_of(bytes.peak_size({1, UINT64_MAX, 2})), HasSubstr("overflows"));
  EXPECT_EQ(must(model::row_values(bytes, 0, model::kMaxTensorBytes)), 1U);
  EXPECT_THAT(message_of(model::row_values(bytes, 0, model::kMaxTensorBytes + 1)),
              HasSubstr("tensor 'k' overflows"));

  const Manifest layers =
      manifest_of(tensor_json("k{layer}", "key", "u8", R"("prefix_tokens")", R"(, "layers": 4)"));
  EXPECT_THAT(message_of(layers.size(kHuge)), HasSubstr("overflows 64 bits"));
  const Manifest padded =
      manifest_of(tensor_json("k", "key", "f16", R"("prefix_tokens")", R"(, "store": "q8_0")"));
  EXPECT_THAT(message_of(padded.size(kHuge)), HasSubstr("the largest tensor is 'k'"));
  const Manifest cube =
      manifest_of(tensor_json("s", "state", "u8", R"("prefix_tokens", "prefix_tokens", "prefix_tokens")"));
  EXPECT_THAT(message_of(cube.peak_size({1, 1, kHuge})), HasSubstr("overflows 64 bits"));
}

TEST(PeakSize, NeedsAValidRequestOfTheManifestsBatch) {
  const Manifest manifest =
      manifest_of(tensor_json("k", "key", "u8", R"("batch", "prefix_tokens")"), R"("batch": 2,)");
  EXPECT_EQ(must(manifest.peak_size({2, 10, 5})).raw_bytes, 28U);
  EXPECT_EQ(message_of(manifest.peak_size({1, 10, 5})),
            "the request has batch 1, but the manifest has batch 2");
  EXPECT_THAT(message_of(manifest.peak_size({2, 10, 0})), HasSubstr("max_predictions must be positive"));
}

TEST(PeakSize, ARemAxisPeaksBeforeTheEnd) {
  const Manifest manifest = manifest_of(tensor_json("k", "key", "u8", R"("prefix_tokens")") + "," +
                                        tensor_json("s", "state", "u8", rem_axis(128) + ", 100"));
  EXPECT_EQ(must(manifest.peak_size({1, 100, 31})).raw_bytes, 127U + 12700);
  EXPECT_EQ(must(manifest.peak_size({1, 1, kHuge})).raw_bytes, kHuge - 1 + 12700);
}

TEST(PeakSize, CopesWithLongPeriods) {
  const Manifest manifest = manifest_of(tensor_json("a", "state", "u8", rem_axis(2147483647)) + "," +
                                        tensor_json("b", "state", "u8", rem_axis(2147483629)));
  EXPECT_EQ(must(manifest.peak_size({1, 1, kHuge})).raw_bytes, uint64_t{2147483646} + 2147483628);
  EXPECT_EQ(must(manifest.peak_size({1, 1, uint64_t{1} << 40})).raw_bytes, uint64_t{2} * 2147483628);
  EXPECT_THAT(message_of(manifest.peak_size({1, 1, kHuge / 64})), HasSubstr("ask for fewer predictions"));
}

TEST(PeakSize, EqualsTheGreatestSizeOfAnyLength) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const Manifest manifest = random_manifest(random);
    const CaptureRequestShape request{2, random() % 100 + 1, random() % 150 + 1};
    PayloadSize peak;
    for (uint64_t step = 0; step < request.max_predictions; ++step) {
      const PayloadSize size = size_by_rows(manifest, request.prompt_tokens + step);
      ASSERT_EQ(must(manifest.size(request.prompt_tokens + step)), size);
      peak = {std::max(peak.raw_bytes, size.raw_bytes), std::max(peak.stored_bytes, size.stored_bytes)};
    }
    ASSERT_EQ(must(manifest.peak_size(request)), peak) << request << " " << manifest.to_json();
  }
}

TEST(LengthWithoutCheckpoint, EqualsAScanOfEveryLength) {
  std::mt19937 random(2);
  for (int round = 0; round < 300; ++round) {
    const Manifest manifest = random_manifest(random);
    uint64_t expected = 0;
    for (uint64_t tokens = 0; tokens < 200; ++tokens) {
      bool needs_checkpoint = false;
      for (uint32_t i = 0; i < manifest.tensors().size(); ++i) {
        needs_checkpoint |=
            manifest.tensors()[i].role == Role::State && !model::rows_of_hit(manifest, i, tokens).empty();
      }
      expected = needs_checkpoint ? expected : tokens;
      ASSERT_EQ(model::last_length_without_checkpoint(manifest, tokens), expected)
          << tokens << " " << manifest.to_json();
    }
  }
}

TEST(LengthWithoutCheckpoint, CopesWithHugeLengths) {
  const auto last = [](const std::string& tensors) {
    return model::last_length_without_checkpoint(manifest_of(tensors), kHuge);
  };
  EXPECT_EQ(last(tensor_json("k", "key", "u8", R"("prefix_tokens")")), kHuge);
  EXPECT_EQ(last(tensor_json("s", "state", "u8", "1", R"(, "presence": "optional")")), 0U);
  EXPECT_EQ(last(tensor_json("a", "state", "u8", rem_axis(2147483647)) + "," +
                 tensor_json("b", "state", "u8", rem_axis(2147483629))),
            uint64_t{2147483647} * 2147483629);
}

TEST(Prompts, AreCheckedAgainstTheBatchAndTheLimits) {
  Prompt prompt({1, 2, 3});
  EXPECT_TRUE(model::validate_prompt(prompt, 3));
  prompt.tokens.push_back({4, 5, 6});
  EXPECT_TRUE(model::validate_prompt(prompt, 2));
  EXPECT_THAT(message_of(model::validate_prompt(prompt, 3)), HasSubstr("2 token lists"));
  EXPECT_THAT(message_of(model::validate_prompt(Prompt(), 1)), HasSubstr("0 token lists"));
  prompt.salt.assign(model::kMaxSaltBytes + 1, 's');
  EXPECT_THAT(message_of(model::validate_prompt(prompt, 2)), HasSubstr("the salt has 1025 bytes"));
  prompt.tokens[1].pop_back();
  EXPECT_THAT(message_of(model::validate_prompt(prompt, 2)), HasSubstr("list 1 has 2 tokens"));
  const Prompt longest(std::vector<uint32_t>(model::kMaxPromptTokens / 1023));
  EXPECT_TRUE(model::validate_prompt(longest, 1023));
  EXPECT_THAT(message_of(model::validate_prompt(longest, 1024)), HasSubstr("the limit is 8388608"));
}

TEST(Prompts, MarksAreCheckedAndNeverCut) {
  Prompt prompt(std::vector<uint32_t>(10));
  const auto check = [&](std::vector<MediaMark> marks) {
    prompt.marks = std::move(marks);
    return message_of(model::validate_prompt(prompt, 1));
  };
  EXPECT_THAT(check({{2, 0, "d"}}), HasSubstr("length 0"));
  EXPECT_THAT(check({{8, 3, "d"}}), HasSubstr("runs past"));
  EXPECT_THAT(check({{2, UINT64_MAX, "d"}}), HasSubstr("runs past"));
  EXPECT_THAT(check({{2, 3, "d"}, {4, 1, "d"}}), HasSubstr("without overlap"));
  EXPECT_THAT(check({{2, 3, ""}}), HasSubstr("digest of 0 bytes"));
  EXPECT_THAT(check({{2, 3, std::string(257, 'd')}}), HasSubstr("digest of 257 bytes"));
  ASSERT_EQ(check({{2, 3, "d"}, {5, 2, "e"}, {8, 2, "f"}}), "no error");
  const std::vector<uint64_t> expected = {0, 1, 2, 2, 2, 5, 5, 7, 8, 8, 10};
  for (uint64_t tokens = 0; tokens <= 10; ++tokens) {
    EXPECT_EQ(model::outside_marks(prompt, tokens), expected[tokens]) << tokens;
  }
}

}  // namespace
}  // namespace statecache::test
