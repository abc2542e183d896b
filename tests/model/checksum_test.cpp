#include "util/checksum.h"

#include <gtest/gtest.h>
#include <xxhash.h>

#include <algorithm>
#include <random>
#include <vector>

namespace statecache::util {
namespace {

// A store is read on other processors than the one that wrote it.
TEST(Checksum, IsTheLibrarysWhateverKernelThisProcessorGets) {
  std::mt19937_64 random(1);
  std::vector<std::byte> bytes(70'000);
  std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
  for (size_t size = 0; size < bytes.size() - 64; size += 1 + size / 8) {
    const Bytes part = Bytes(bytes).subspan(random() % 64, size);
    const uint64_t seed = size % 2 == 0 ? 0 : random();
    EXPECT_EQ(checksum(part, seed), XXH3_64bits_withSeed(part.data(), part.size(), seed)) << size;
  }
}

}  // namespace
}  // namespace statecache::util
