// Keeps the fuzz targets working without clang.
#include <gtest/gtest.h>

#include "fuzz/targets.h"

namespace statecache::test {
namespace {

TEST(Parsers, TakeTheirSeedsAndSurviveEachCutAndChangedByte) {
  for (const FuzzTarget& target : fuzz_targets()) {
    size_t refused = 0;
    for (std::string seed : target.seeds()) {
      EXPECT_TRUE(target.parse(util::as_bytes(seed))) << target.name << ": " << seed;
      for (size_t i = 0; i < seed.size(); ++i) {
        refused += target.parse(util::as_bytes(seed).first(i)) ? 0 : 1;
        const char kept = std::exchange(seed[i], '\xff');
        refused += target.parse(util::as_bytes(seed)) ? 0 : 1;
        seed[i] = kept;
      }
    }
    EXPECT_GT(refused, 0) << target.name;
  }
}

}  // namespace
}  // namespace statecache::test
