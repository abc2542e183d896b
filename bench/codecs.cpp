// Each codec on one core, beside ggml's. A pass covers half a million values, so they come from the
// processor's caches. Rates count the bytes of the values as the engine has them.
#include <fmt/core.h>

#include <cstdlib>
#include <optional>
#include <random>
#include <stdexcept>

#include "bench/codec_ggml.h"
#include "bench/codec_rates.h"
#include "bench/measurements.h"
#include "codec/codec.h"
#include "codec/rows.h"

namespace statecache::bench {
namespace {

using Bytes = std::vector<std::byte>;
using Type = CacheQuantType;

constexpr codec::Rows kRows = {.count = 512, .values = 1024};
constexpr size_t kValues = kRows.count * kRows.values;
constexpr Type kTypes[] = {Type::Q8_0, Type::Q5_1, Type::Q5_0, Type::Q4_1, Type::Q4_0, Type::Iq4Nl};
constexpr DType kDTypes[] = {DType::F16, DType::BF16, DType::F32};

enum class Direction { Encode, Decode };

// Gaussian values, with a few channels of each head much larger than the rest, as real keys have.
std::vector<float> realistic_values() {
  std::mt19937 random(1);
  std::normal_distribution<float> gaussian;
  std::vector<float> values(kValues);
  for (size_t i = 0; i < kValues; ++i) {
    values[i] = gaussian(random) * (i % 128 % 52 == 8 ? 12.0F : 1.0F);
  }
  return values;
}

// One type and dtype: what the scalar reference makes of the values, and room for a side's own output.
class Case {
 public:
  Case(Direction direction, Type type, DType dtype, const std::vector<float>& floats)
      : direction_(direction),
        type_(type),
        dtype_(dtype),
        values_(kValues * size_of(dtype)),
        encoded_(type.row_bytes(kValues)),
        decoded_(values_.size()) {
    const codec::Codec reference(codec::reference_kernels());
    reference.convert(DType::F32, floats.data(), kValues, dtype, values_.data());
    held_ = reference.encode(type, dtype, values_.data(), kRows, encoded_.data());
    reference.decode(type, encoded_.data(), kRows, dtype, decoded_.data());
    output_.resize(expected().size());
  }

  Pass ours() {
    return {values_.size(), [this] {
              if (direction_ == Direction::Encode) {
                held_ &= codec::encode(type_, dtype_, values_.data(), kRows, output_.data());
              } else {
                codec::decode(type_, encoded_.data(), kRows, dtype_, output_.data());
              }
            }};
  }

  // Only for f16.
  Pass fastest_of(GgmlCodec& ggml) {
    std::vector<Pass> passes;
    for (const size_t row_values : {size_t{256}, size_t{1024}, GgmlCodec::kLongestRow}) {
      passes.push_back(through(ggml, {.reference = false, .row_values = row_values}));
      if (direction_ == Direction::Encode) {
        passes.push_back(through(ggml, {.reference = true, .row_values = row_values}));
      }
    }
    return passes[find_fastest(passes)];
  }

  // Throws if more than that share of the pass's output differs from the reference's.
  void verify(const Pass& pass, std::string_view side, double tolerance) {
    std::ranges::fill(output_, std::byte{0});
    pass.run();
    double differing = 0;
    for (size_t i = 0; i < output_.size(); ++i) {
      differing += output_[i] == expected()[i] ? 0 : 1;
    }
    if (!held_ || differing > tolerance * static_cast<double>(output_.size())) {
      throw std::runtime_error(fmt::format("{} gave {} bytes that differ from the reference's for {} and {}",
                                           side, differing, to_string(type_), to_string(dtype_)));
    }
  }

 private:
  const Bytes& expected() const { return direction_ == Direction::Encode ? encoded_ : decoded_; }

  static std::span<uint16_t> as_halves(Bytes& bytes) {
    return {reinterpret_cast<uint16_t*>(bytes.data()), kValues};
  }

  Pass through(GgmlCodec& ggml, GgmlCodec::Route route) {
    return {values_.size(), [this, &ggml, route] {
              if (direction_ == Direction::Encode) {
                ggml.encode(route, as_halves(values_), output_.data());
              } else {
                ggml.decode(route, encoded_.data(), as_halves(output_));
              }
            }};
  }

  Direction direction_;
  Type type_;
  DType dtype_;
  Bytes values_;
  Bytes encoded_;
  Bytes decoded_;
  Bytes output_;
  bool held_ = false;
};

void print_rate(std::string_view label, const PassRate& rate) {
  fmt::print("  {:<26}{:>7.2f}{:>17}{:>11.3f}", label, rate.median,
             fmt::format("{:.2f} to {:.2f}", rate.slowest, rate.fastest), rate.cpu_s_per_gib);
}

void measure(Report& report, Direction direction, Type type, const std::vector<float>& floats,
             const std::string& ggml_directory) {
  // Built for the processor, ggml fuses multiplies with adds and rounds q8_0's halves to even.
  constexpr double kGgmlTolerance = 0.01;
  const bool encodes = direction == Direction::Encode;
  const std::string ratio = fmt::format("{}_{}", encodes ? "encode" : "decode", to_string(type));
  if (!report.wants(ratio)) {
    return;
  }
  std::vector<Case> cases;
  for (const DType dtype : kDTypes) {
    cases.emplace_back(direction, type, dtype, floats);
  }
  std::vector<Pass> passes;
  for (Case& each : cases) {
    passes.push_back(each.ours());
    each.verify(passes.back(), "statecache", 0);
  }
  std::optional<GgmlCodec> ggml;
  if (!ggml_directory.empty()) {
    passes.push_back(cases.front().fastest_of(ggml.emplace(ggml_directory, type)));
    cases.front().verify(passes.back(), "ggml", kGgmlTolerance);
  }

  const std::vector<PassRate> rates = time_in_turn(passes);
  const std::string task = fmt::format("{} {}", to_string(type), encodes ? "from" : "to");
  if (ggml) {
    print_rate(task + " f16, ggml", rates.back());
    fmt::print("\n");
  }
  for (size_t i = 0; i < cases.size(); ++i) {
    print_rate(fmt::format("{} {}", task, to_string(kDTypes[i])), rates[i]);
    if (ggml && i == 0) {
      report.add_ratio(ratio, rates.front().median / rates.back().median);
    } else {
      fmt::print("\n");
    }
  }
}

}  // namespace

void measure_codecs(Report& report) {
  const char* variable = std::getenv("STATECACHE_BENCH_GGML");
  const std::string ggml_directory = variable == nullptr ? "" : variable;
  const std::vector<float> floats = realistic_values();
  fmt::print("{:<28}{:>7}{:>17}{:>11}  ratio\n",
             fmt::format("Codecs, one core, {}", codec::supported_kernels().back().name), "GB/s", "spread",
             "CPU s/GiB");
  for (const Direction direction : {Direction::Encode, Direction::Decode}) {
    for (const Type type : kTypes) {
      measure(report, direction, type, floats, ggml_directory);
    }
  }
  if (ggml_directory.empty()) {
    fmt::print("  ggml is missing (STATECACHE_BENCH_GGML isn't set), so the codecs' ratios are left out.\n");
  }
}

}  // namespace statecache::bench
