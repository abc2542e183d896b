#include "util/checksum.h"

#include <xxhash.h>

namespace statecache::util {

#if defined(__x86_64__)
uint64_t checksum_avx2(const void* data, size_t size, uint64_t seed);
uint64_t checksum_avx512(const void* data, size_t size, uint64_t seed);
#endif

uint64_t checksum(Bytes bytes, uint64_t seed) {
#if defined(__x86_64__)
  // The library's plain entry point uses SSE2, and not every distribution builds its dispatching one.
  if (__builtin_cpu_supports("avx512f")) {
    return checksum_avx512(bytes.data(), bytes.size(), seed);
  }
  if (__builtin_cpu_supports("avx2")) {
    return checksum_avx2(bytes.data(), bytes.size(), seed);
  }
#endif
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace statecache::util
