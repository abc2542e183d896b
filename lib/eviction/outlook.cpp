#include "eviction/outlook.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

namespace statecache::eviction {
namespace {

constexpr size_t kAges = Outlook::kAges;
// What is assumed before any evidence, and how many blocks of evidence each assumption counts as.
constexpr double kFirstHazard = 0.1;
constexpr double kFirstHazardWeight = 60;
constexpr double kPoolRateWeight = 30;    // a cohort is reused as often as the pool
constexpr double kPoolShapeWeight = 300;  // and as soon

using ByAge = std::array<double, kAges>;

// The ages 0, 1, 2, 3, 4, 6, 8, 12 and so on start a bucket.
uint64_t first_age(size_t bucket) {
  return bucket < 2 ? bucket : uint64_t{2 + bucket % 2} << (bucket / 2 - 1);
}

struct Place {
  size_t bucket = 0;
  double fraction = 0;  // of the way through it
};

Place place_of(uint64_t age) {
  age = std::min(age, first_age(kAges - 1) - 1);
  const size_t octave = std::bit_width(age);
  const size_t bucket = age < 2 ? age : 2 * (octave - 1) + (age >> (octave - 2) & 1);
  const uint64_t first = first_age(bucket);
  return {bucket, static_cast<double>(age - first) / static_cast<double>(first_age(bucket + 1) - first)};
}

struct Evidence {
  ByAge reuses{};
  ByAge at_risk{};  // the blocks that reached each age unused
};

std::vector<Evidence> gather(std::span<const Watch> watches, uint64_t now) {
  std::vector<Evidence> cohorts(kCohorts);
  std::vector<ByAge> last_buckets(kCohorts);
  for (const Watch& watch : watches) {
    const Place end = place_of((watch.ended == 0 ? now : watch.ended) - watch.began);
    const double weight = watch.blocks;
    Evidence& cohort = cohorts.at(watch.cohort);
    cohort.reuses[end.bucket] += watch.reused ? weight : 0;
    cohort.at_risk[end.bucket] += watch.reused ? weight : weight * end.fraction;
    last_buckets[watch.cohort][end.bucket] += weight;
  }
  for (size_t cohort = 0; cohort < kCohorts; ++cohort) {
    double outlived = 0;
    for (size_t age = kAges; age-- > 0;) {
      cohorts[cohort].at_risk[age] += outlived;
      outlived += last_buckets[cohort][age];
    }
  }
  return cohorts;
}

// For each age, the chance that a block which reaches it is used before the next.
ByAge pooled_hazard(std::span<const Evidence> cohorts) {
  ByAge hazard{};
  for (size_t age = 0; age < kAges; ++age) {
    double reuses = kFirstHazard * kFirstHazardWeight;
    double at_risk = kFirstHazardWeight;
    for (const Evidence& cohort : cohorts) {
      reuses += cohort.reuses[age];
      at_risk += cohort.at_risk[age];
    }
    hazard[age] = reuses / at_risk;
  }
  return hazard;
}

// Thin evidence leans on the pool's hazard, scaled by how the cohort compares with the pool over all ages.
ByAge own_hazard(const Evidence& cohort, const ByAge& pooled) {
  double reuses = kPoolRateWeight;
  double expected = kPoolRateWeight;
  for (size_t age = 0; age < kAges; ++age) {
    reuses += cohort.reuses[age];
    expected += cohort.at_risk[age] * pooled[age];
  }
  ByAge hazard{};
  for (size_t age = 0; age < kAges; ++age) {
    const double prior = std::min(pooled[age] * reuses / expected, 0.9);
    hazard[age] = (cohort.reuses[age] + kPoolShapeWeight * prior) / (cohort.at_risk[age] + kPoolShapeWeight);
  }
  return hazard;
}

}  // namespace

Outlook::Outlook(std::span<const Watch> watches, uint64_t now) {
  const std::vector<Evidence> cohorts = gather(watches, now);
  const ByAge pooled = pooled_hazard(cohorts);
  for (size_t cohort = 0; cohort < kCohorts; ++cohort) {
    const ByAge hazard = own_hazard(cohorts[cohort], pooled);
    for (size_t from = 0; from < kAges; ++from) {
      double unused = 1;
      double ticks = 0;
      double best = 0;
      for (size_t age = from; age < kAges; ++age) {
        ticks += unused * (1 - hazard[age] / 2) * static_cast<double>(first_age(age + 1) - first_age(age));
        unused *= 1 - hazard[age];
        best = std::max(best, (1 - unused) / ticks);
      }
      worth_[cohort][from] = static_cast<float>(best);
    }
  }
}

float Outlook::worth(Cohort cohort, uint64_t age) const {
  const auto [bucket, fraction] = place_of(age);
  const auto& by_age = worth_[cohort % kCohorts];
  return std::lerp(by_age[bucket], by_age[bucket + 1], static_cast<float>(fraction));
}

}  // namespace statecache::eviction
