#include "eviction/reuse_estimate.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

namespace statecache::eviction {
namespace {

constexpr size_t kAges = ReuseEstimate::kAges;
// What is assumed before any evidence, and how many blocks of evidence each assumption counts as.
constexpr double kFirstHazard = 0.1;
constexpr double kFirstHazardWeight = 60;
constexpr double kPoolRateWeight = 30;    // a access class is reused as often as the pool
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

std::vector<Evidence> gather(std::span<const ReuseSample> samples, uint64_t now) {
  std::vector<Evidence> classes(kAccessClasses);
  std::vector<ByAge> last_buckets(kAccessClasses);
  for (const ReuseSample& sample : samples) {
    const Place end = place_of((sample.ended == 0 ? now : sample.ended) - sample.began);
    const double weight = sample.blocks;
    Evidence& access_class = classes.at(sample.access_class);
    access_class.reuses[end.bucket] += sample.reused ? weight : 0;
    access_class.at_risk[end.bucket] += sample.reused ? weight : weight * end.fraction;
    last_buckets[sample.access_class][end.bucket] += weight;
  }
  for (size_t access_class = 0; access_class < kAccessClasses; ++access_class) {
    double outlived = 0;
    for (size_t age = kAges; age-- > 0;) {
      classes[access_class].at_risk[age] += outlived;
      outlived += last_buckets[access_class][age];
    }
  }
  return classes;
}

// For each age, the chance that a block which reaches it is used before the next.
ByAge pooled_hazard(std::span<const Evidence> classes) {
  ByAge hazard{};
  for (size_t age = 0; age < kAges; ++age) {
    double reuses = kFirstHazard * kFirstHazardWeight;
    double at_risk = kFirstHazardWeight;
    for (const Evidence& access_class : classes) {
      reuses += access_class.reuses[age];
      at_risk += access_class.at_risk[age];
    }
    hazard[age] = reuses / at_risk;
  }
  return hazard;
}

// Thin evidence leans on the pool's hazard, scaled by how the access class compares with the pool over all
// ages.
ByAge own_hazard(const Evidence& access_class, const ByAge& pooled) {
  double reuses = kPoolRateWeight;
  double expected = kPoolRateWeight;
  for (size_t age = 0; age < kAges; ++age) {
    reuses += access_class.reuses[age];
    expected += access_class.at_risk[age] * pooled[age];
  }
  ByAge hazard{};
  for (size_t age = 0; age < kAges; ++age) {
    const double prior = std::min(pooled[age] * reuses / expected, 0.9);
    hazard[age] = (access_class.reuses[age] + kPoolShapeWeight * prior) /
                  (access_class.at_risk[age] + kPoolShapeWeight);
  }
  return hazard;
}

}  // namespace

ReuseEstimate::ReuseEstimate(std::span<const ReuseSample> samples, uint64_t now) {
  const std::vector<Evidence> classes = gather(samples, now);
  const ByAge pooled = pooled_hazard(classes);
  for (size_t access_class = 0; access_class < kAccessClasses; ++access_class) {
    const ByAge hazard = own_hazard(classes[access_class], pooled);
    for (size_t from = 0; from < kAges; ++from) {
      double unused = 1;
      double ticks = 0;
      double best = 0;
      for (size_t age = from; age < kAges; ++age) {
        ticks += unused * (1 - hazard[age] / 2) * static_cast<double>(first_age(age + 1) - first_age(age));
        unused *= 1 - hazard[age];
        best = std::max(best, (1 - unused) / ticks);
      }
      worth_[access_class][from] = static_cast<float>(best);
    }
  }
}

float ReuseEstimate::worth(AccessClass access_class, uint64_t age) const {
  const auto [bucket, fraction] = place_of(age);
  const auto& by_age = worth_[access_class % kAccessClasses];
  return std::lerp(by_age[bucket], by_age[bucket + 1], static_cast<float>(fraction));
}

}  // namespace statecache::eviction
