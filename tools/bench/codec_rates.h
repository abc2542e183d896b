// The speed of each codec on one core.
#pragma once

#include <vector>

#include "statecache/cache_type.h"

namespace statecache::bench {

// Both rates count f16 bytes.
struct CodecRate {
  CacheQuantType type;
  double encode_bytes_per_s;
  double decode_bytes_per_s;
};

// One entry for each of the nine types, widest first: Gaussian f16 values in rows of 1,024, 1 MiB a call
// (so from the processor's caches), the median of five timings. Takes about 2 s on the calling thread.
// Throws std::runtime_error if a codec doesn't give the values back.
std::vector<CodecRate> measure_codec_rates();

}  // namespace statecache::bench
