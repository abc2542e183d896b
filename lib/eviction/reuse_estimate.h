// What a stored block is expected to earn, by its access class and age. A plain value.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "eviction/rank.h"

namespace statecache::eviction {

// One sampled block, from a use until its next.
struct ReuseSample {
  uint64_t began = 0;
  uint64_t ended = 0;   // 0 while it is open
  uint32_t blocks = 0;  // that it stands for
  AccessClass access_class = 0;
  bool reused = false;  // otherwise it ended because the block was forgotten

  template <class Archive>
  void serialize(Archive& archive) {
    archive(began, ended, blocks, access_class, reused);
  }
};

class ReuseEstimate {
 public:
  // Without evidence, the oldest block is worth least.
  ReuseEstimate(std::span<const ReuseSample> samples, uint64_t now);

  // Hits for each tick that the block stays, if it stays for the best length of time: its Gittins index.
  float worth(AccessClass access_class, uint64_t age) const;

  // That it is used again at all, within the ages that have been seen.
  float chance(AccessClass access_class, uint64_t age) const;
  // Whether conversations of different paces have differed by more than chance would explain.
  bool does_pace_matter() const { return does_pace_matter_; }

  static constexpr size_t kAges = 64;  // half an octave each

 private:
  using Table = std::vector<std::array<float, kAges>>;  // by class

  Table worth_{kAccessClasses};
  Table chance_{kAccessClasses};
  bool does_pace_matter_ = false;
};

}  // namespace statecache::eviction
