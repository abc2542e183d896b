// Compiled with -mavx512f, so it includes nothing whose inline code other files could share.
#define XXH_INLINE_ALL
#include <xxhash.h>

namespace statecache::util {

uint64_t checksum_avx512(const void* data, size_t size, uint64_t seed) {
  return XXH3_64bits_withSeed(data, size, seed);
}

}  // namespace statecache::util
