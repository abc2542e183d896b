#include "codec_rates.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <random>
#include <stdexcept>

#include "codec/codec.h"

namespace statecache::bench {
namespace {

using Clock = std::chrono::steady_clock;
using Halves = std::vector<uint16_t>;

constexpr codec::Rows kRows = {.count = 512, .values = 1024};
constexpr size_t kValues = kRows.count * kRows.values;
constexpr size_t kTimings = 5;
constexpr std::chrono::milliseconds kTimingLength{20};
// The coarsest type, q4_0, is near 0.086.
constexpr double kLargestRelativeError = 0.1;

Halves gaussian_halves() {
  std::mt19937 random(1);
  std::normal_distribution<float> gaussian;
  std::vector<float> values(kValues);
  std::ranges::generate(values, [&] { return gaussian(random); });
  Halves halves(kValues);
  codec::convert(DType::F32, values.data(), kValues, DType::F16, halves.data());
  return halves;
}

std::vector<float> widen(const Halves& halves) {
  std::vector<float> values(halves.size());
  codec::convert(DType::F16, halves.data(), halves.size(), DType::F32, values.data());
  return values;
}

double relative_rms_error(const std::vector<float>& expected, const std::vector<float>& actual) {
  double error = 0;
  double signal = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    signal += expected[i] * expected[i];
  }
  return std::sqrt(error / signal);
}

template <typename Pass>
double median_bytes_per_s(Pass pass) {
  pass();  // warms the caches
  std::array<double, kTimings> rates{};
  for (double& rate : rates) {
    const Clock::time_point start = Clock::now();
    std::chrono::duration<double> elapsed{};
    size_t bytes = 0;
    while (elapsed < kTimingLength) {
      pass();
      bytes += kValues * size_of(DType::F16);
      elapsed = Clock::now() - start;
    }
    rate = static_cast<double>(bytes) / elapsed.count();
  }
  std::ranges::sort(rates);
  return rates[kTimings / 2];
}

CodecRate measure(CacheQuantType type, const Halves& input) {
  std::vector<std::byte> encoded(kRows.count * type.row_bytes(kRows.values));
  Halves output(kValues);
  bool held = true;
  const double encode_rate = median_bytes_per_s(
      [&] { held &= codec::encode(type, DType::F16, input.data(), kRows, encoded.data()); });
  const double decode_rate =
      median_bytes_per_s([&] { codec::decode(type, encoded.data(), kRows, DType::F16, output.data()); });
  const bool close = relative_rms_error(widen(input), widen(output)) < kLargestRelativeError;
  if (!held || !close) {
    throw std::runtime_error("a codec didn't give back the values that it was timed on");
  }
  return {type, encode_rate, decode_rate};
}

}  // namespace

std::vector<CodecRate> measure_codec_rates() {
  const Halves input = gaussian_halves();
  std::vector<CodecRate> rates;
  for (uint8_t number = 0; number < CacheQuantType::kCount; ++number) {
    rates.push_back(measure(static_cast<CacheQuantType::Value>(number), input));
  }
  return rates;
}

}  // namespace statecache::bench
