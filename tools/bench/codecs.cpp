// Each codec on one core.
#include <fmt/core.h>

#include "bench/codec_rates.h"
#include "bench/measurements.h"

namespace statecache::bench {

void measure_codecs(Report& /*report*/) {
  fmt::print("{:<28}{:>7}{:>8}\n", "Codecs, GB/s of f16", "encode", "decode");
  for (const CodecRate& rate : measure_codec_rates()) {
    fmt::print("  {:<26}{:>7.2f}{:>8.2f}\n", to_string(rate.type), rate.encode_bytes_per_s / 1e9,
               rate.decode_bytes_per_s / 1e9);
  }
}

}  // namespace statecache::bench
