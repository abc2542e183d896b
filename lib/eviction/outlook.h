// What a stored block is expected to earn, by its cohort and age. A plain value.
#pragma once

#include <array>
#include <span>

#include "eviction/standing.h"

namespace statecache::eviction {

// One sampled block, from a use until its next.
struct Watch {
  uint64_t began = 0;
  uint64_t ended = 0;   // 0 while it is open
  uint32_t blocks = 0;  // that it stands for
  Cohort cohort = 0;
  bool reused = false;  // otherwise it ended because the block was forgotten

  template <class Archive>
  void serialize(Archive& archive) {
    archive(began, ended, blocks, cohort, reused);
  }
};

class Outlook {
 public:
  // Without evidence, the oldest block is worth least.
  Outlook(std::span<const Watch> watches, uint64_t now);

  // Hits for each tick that the block stays, if it stays for the best length of time: its Gittins index.
  float worth(Cohort cohort, uint64_t age) const;

  static constexpr size_t kAges = 64;  // half an octave each

 private:
  std::array<std::array<float, kAges>, kCohorts> worth_{};
};

}  // namespace statecache::eviction
