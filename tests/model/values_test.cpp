#include <sstream>

#include "model/support.h"
#include "statecache/prompt.h"
#include "statecache/value_json.h"

namespace statecache::test {
namespace {

using Axis = ObservationAxis;
using Dimension = StateTensorDimension;
using Fault = CaptureError::Kind;
using enum CapturePhase;

LinearFormats formats(std::string_view weight, std::string_view activation = "bf16") {
  return {must(NumberFormat::parse(weight)), must(NumberFormat::parse(activation))};
}

ServePrecision with_rules(std::vector<PrecisionRule> rules) {
  return must(ServePrecision::from_policy({.engine = std::move(rules)}));
}

ObservationPoint point(std::vector<Axis> axes) {
  return {"scores", std::move(axes)};
}

template <class Value>
std::string printed(const Value& value) {
  std::ostringstream stream;
  stream << value;
  return stream.str();
}

// The values all differ.
template <class Value>
void expect_value_type(const std::vector<Value>& values) {
  for (size_t i = 0; i < values.size(); ++i) {
    const Value& value = values[i];
    const Value copy = must(from_json<Value>(to_json(value)));
    EXPECT_EQ(copy, value);
    EXPECT_EQ(std::hash<Value>()(copy), std::hash<Value>()(value));
    for (size_t j = 0; j < i; ++j) {
      EXPECT_NE(values[j] < value, value < values[j]);
      EXPECT_NE(std::hash<Value>()(values[j]), std::hash<Value>()(value));
      EXPECT_NE(printed(values[j]), printed(value));
    }
  }
}

TEST(Values, CompareHashPrintAndSerialize) {
  expect_value_type<Dimension>({Dimension::batch(), Dimension::prefix_tokens(), Dimension::scalar(),
                                must(Dimension::fixed(1)), must(Dimension::fixed(INT32_MAX)),
                                must(Dimension::prefix_tokens_div(4)),
                                must(Dimension::prefix_tokens_rem(4))});
  expect_value_type<CacheQuantType>({CacheQuantType::F32, CacheQuantType::Q5_1, CacheQuantType::Iq4Nl});
  expect_value_type<KvStorage>({KvStorage::Exact, KvStorage::F16});
  expect_value_type<LinearFormats>(
      {formats("f16"), formats("bf16", "f16"), formats("fp8/block1x2"), formats("fp8/block2x1")});
  expect_value_type<ServePrecision>({ServePrecision(), with_rules({}),
                                     with_rules({{"a*", formats("mxfp4/g32")}}),
                                     must(ServePrecision::from_policy({PrecisionTier::Nvfp4, {"a", "b"}}))});
  expect_value_type<CapturePhase>({Prefill, Decode});
  expect_value_type<ObservationPoint>(
      {{"scores"},
       point({}),
       point({Axis::known(0), Axis::known(UINT64_MAX)}),
       point({Axis::batch(), Axis::sequence(), Axis::token_rows(), Axis::context(), Axis::unknown()})});
  expect_value_type<CaptureRequestShape>({{1, 2, 3}, {3, 2, 1}, {1, UINT64_MAX, 1}});
}

TEST(Values, JsonIsSpelledAsInAManifest) {
  EXPECT_EQ(to_json(must(Dimension::prefix_tokens_div(4))), R"({"prefix_tokens_div":4})");
  EXPECT_EQ(to_json(CacheQuantType::Iq4Nl), R"("iq4_nl")");
  EXPECT_EQ(to_json(ServePrecision()), R"("declared")");
  EXPECT_EQ(to_json(point({Axis::known(8), Axis::context()})),
            R"({"axes":[{"known":8},"context"],"name":"scores"})");
  EXPECT_THAT(
      message_of(from_json<CaptureRequestShape>(R"({"batch": 1, "prompt_tokens": 0, "max_predictions": 1})")),
      HasSubstr("prompt_tokens: expected a positive integer"));
  EXPECT_THAT(message_of(from_json<ServePrecision>(R"("nvfp4")")), HasSubstr(R"({"policy")"));
}

TEST(Values, EnumsPrintTheirNames) {
  EXPECT_EQ(to_string(ErrorCode::InvalidArgument), "invalid_argument");
  EXPECT_EQ(to_string(ErrorCode::Internal), "internal");
  EXPECT_EQ(to_string(static_cast<ErrorCode>(200)), "unknown");
  EXPECT_EQ(to_string(StopReason::NoCheckpoint), "no_checkpoint");
  EXPECT_EQ(to_string(DType::U8), "u8");
  EXPECT_EQ(must(parse_dtype("BF16")), DType::BF16);
}

TEST(Dimensions, HaveTheirExtents) {
  EXPECT_EQ(Dimension::batch().extent(3, 10), 3U);
  EXPECT_EQ(Dimension::prefix_tokens().extent(3, 10), 10U);
  EXPECT_EQ(must(Dimension::prefix_tokens_div(4)).extent(3, 11), 2U);
  EXPECT_EQ(must(Dimension::prefix_tokens_div(4)).extent(3, 3), 0U);
  EXPECT_EQ(must(Dimension::prefix_tokens_rem(4)).extent(3, 11), 3U);
  EXPECT_EQ(must(Dimension::prefix_tokens_rem(4)).extent(3, 12), 0U);
  EXPECT_EQ(must(Dimension::fixed(7)).extent(3, 10), 7U);
  EXPECT_EQ(Dimension::scalar().extent(3, 10), 1U);
}

TEST(Dimensions, NeedAPositiveNumber) {
  for (const auto make : {Dimension::fixed, Dimension::prefix_tokens_div, Dimension::prefix_tokens_rem}) {
    for (const int32_t n : {0, -1, INT32_MIN}) {
      EXPECT_THAT(message_of(make(n)), HasSubstr(fmt::format("needs a positive number, not {}", n)));
    }
  }
}

TEST(CacheTypes, AreNumberedWidestFirstAndWrap) {
  const std::vector<std::string> names = {"f32",  "f16",  "bf16", "q8_0",  "q5_1",
                                          "q5_0", "q4_1", "q4_0", "iq4_nl"};
  const std::vector<std::string> variants = {"F32",  "F16",  "BF16", "Q8_0", "Q5_1",
                                             "Q5_0", "Q4_1", "Q4_0", "Iq4Nl"};
  for (uint8_t i = 0; i < 9; ++i) {
    const CacheQuantType type = must(CacheQuantType::from_u8(i));
    EXPECT_EQ(printed(type), names[i]);
    EXPECT_EQ(must(CacheQuantType::parse(names[i])), type);
    EXPECT_EQ(must(CacheQuantType::parse(variants[i])), type);
    EXPECT_EQ(type.next().to_u8(), (i + 1) % 9);
    EXPECT_EQ(type.next().prev(), type);
  }
  EXPECT_EQ(printed(CacheQuantType()), "f16");
  EXPECT_THAT(message_of(CacheQuantType::from_u8(9)), HasSubstr("unknown cache type number 9"));
  EXPECT_THAT(message_of(CacheQuantType::parse("q8")), HasSubstr("did you mean 'q8_0'?"));
  EXPECT_FALSE(CacheQuantType::parse(""));
}

TEST(Precision, ParsesEveryFormatAndNoOther) {
  for (const char* name : {"bf16", "f16", "f32", "i32", "fp8/tensor", "fp8/token", "fp8/channel", "fp8/g128",
                           "fp8/block128x64", "nvfp4/g16", "mxfp4/g32"}) {
    EXPECT_EQ(printed(must(NumberFormat::parse(name))), name);
  }
  const NumberFormat block = must(NumberFormat::parse("FP8/Block0128X64"));
  EXPECT_EQ(block.rows(), 128U);
  EXPECT_EQ(block.columns(), 64U);
  for (const char* name :
       {"", "f64", "fp8", "fp8/", "fp8g8", "fp8/g", "fp8/g0", "fp8/g-1", "fp8/g4294967296", "fp8/g8x",
        "fp8/block8", "fp8/block8x0", "fp8/tokens", "nvfp4", "nvfp4/token", "mxfp4/block1x1", "f16/g8"}) {
    EXPECT_THAT(message_of(NumberFormat::parse(name)), HasSubstr("unknown format")) << name;
  }
}

TEST(Precision, TheFirstMatchWins) {
  const PrecisionRule head{"lm_head", formats("f32")};
  const PrecisionRule all{"*", formats("nvfp4/g16")};
  EXPECT_EQ(with_rules({head, all}).formats_for("lm_head"), head.formats);
  EXPECT_EQ(with_rules({head, all}).formats_for("other"), all.formats);
  EXPECT_EQ(with_rules({all, head}).formats_for("lm_head"), all.formats);
  EXPECT_FALSE(with_rules({head}).formats_for("other"));
  EXPECT_FALSE(ServePrecision().formats_for("lm_head"));
}

TEST(Precision, GlobsMatchWholeNamesAndHaveOnlyStars) {
  const auto matches = [](const std::string& glob, const std::string& name) {
    return with_rules({{glob}}).formats_for(name).has_value();
  };
  EXPECT_TRUE(matches("model.*.proj", "model.layers.3.proj.proj"));
  EXPECT_TRUE(matches("a**b*", "ab"));
  EXPECT_TRUE(matches("*", ""));
  EXPECT_TRUE(matches("*b", "*ab"));
  EXPECT_TRUE(matches("a?[b]\\", "a?[b]\\"));
  EXPECT_FALSE(matches("a?", "ab"));
  EXPECT_FALSE(matches("a.b", "axb"));
  EXPECT_FALSE(matches("head", "lm_head"));
  EXPECT_FALSE(matches("lm", "lm_head"));
  EXPECT_FALSE(matches("LM_*", "lm_head"));
  EXPECT_FALSE(matches("ab*ba", "aba"));
  // A matcher that retried every star would never finish this.
  std::string stars;
  while (stars.size() < 200) {
    stars += "*a";
  }
  EXPECT_FALSE(matches(stars + "b", std::string(5000, 'a')));
}

TEST(Capture, ResolvesEachAxisInEachPhase) {
  const CaptureRequestShape request{2, 10, 4};
  const auto all =
      point({Axis::known(7), Axis::batch(), Axis::sequence(), Axis::token_rows(), Axis::context()});
  EXPECT_EQ(must(request.resolve(all, Prefill, 0)), (Shape{7, 2, 10, 20, 10}));
  EXPECT_EQ(must(request.resolve(all, Decode, 3)), (Shape{7, 2, 1, 2, 13}));
  EXPECT_EQ(must(request.resolve(point({}), Prefill, 0)), Shape{});
  EXPECT_FALSE(must(request.resolve(point({Axis::batch(), Axis::unknown()}), Prefill, 0)));
  EXPECT_FALSE(must(request.resolve({"no axes"}, Prefill, 0)));
}

TEST(Capture, RefusesAPredictionThatCannotBe) {
  const CaptureRequestShape request{2, 10, 4};
  for (const auto& [phase, prediction] : {std::pair{Prefill, 1U}, {Decode, 0U}, {Decode, 4U}}) {
    EXPECT_EQ(request.resolve({"x"}, phase, prediction).error().kind, Fault::InvalidPrediction);
    EXPECT_EQ(request.validate_actual({"x"}, phase, prediction, {}).error().kind, Fault::InvalidPrediction);
  }
  for (const CaptureRequestShape zero : {CaptureRequestShape{0, 1, 1}, {1, 0, 1}, {1, 1, 0}}) {
    EXPECT_EQ(zero.resolve({"x"}, Prefill, 0).error().kind, Fault::InvalidRequest);
  }
}

TEST(Capture, ChecksKnownAxesBesideUnknownOnes) {
  const CaptureRequestShape request{2, 10, 4};
  const auto partly = point({Axis::unknown(), Axis::context()});
  EXPECT_TRUE(request.validate_actual(partly, Decode, 1, {99, 11}));
  EXPECT_TRUE(request.validate_actual({"no axes"}, Decode, 1, {1, 2, 3}));
  EXPECT_EQ(request.validate_actual(partly, Decode, 1, {99, 10}).error(),
            (CaptureError{Fault::ExtentMismatch, "'scores': axis 1 (context) is 10, expected 11", 1}));
  EXPECT_EQ(request.validate_actual(partly, Decode, 1, {11}).error().kind, Fault::RankMismatch);
}

TEST(Capture, AZeroOrUnknownAxisHidesNoOverflow) {
  constexpr uint64_t kHalf = uint64_t{1} << 32;
  const CaptureRequestShape request{kHalf, kHalf, 2};
  for (const Axis first : {Axis::known(0), Axis::unknown()}) {
    EXPECT_EQ(request.resolve(point({first, Axis::batch(), Axis::sequence()}), Prefill, 0).error().kind,
              Fault::Overflow);
  }
  EXPECT_EQ(request.resolve(point({Axis::token_rows()}), Prefill, 0).error().kind, Fault::Overflow);
  EXPECT_EQ(must(request.resolve(point({Axis::token_rows()}), Decode, 1)), Shape{kHalf});
  EXPECT_EQ(request.validate_actual({"x"}, Prefill, 0, {0, kHalf, kHalf}).error().kind, Fault::Overflow);
  const CaptureRequestShape longest{1, UINT64_MAX, 2};
  EXPECT_EQ(longest.resolve(point({Axis::context()}), Decode, 1).error().kind, Fault::Overflow);
}

}  // namespace
}  // namespace statecache::test
