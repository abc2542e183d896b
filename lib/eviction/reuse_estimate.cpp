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
constexpr double kPoolRateWeight = 30;    // a kind of use is followed by another as often as the pool
constexpr double kPoolShapeWeight = 300;  // and as soon

constexpr double kMaxHazard = 0.95;
// A request gives a sample for each of its classes, so their counts vary more than independent ones would.
constexpr double kNoiseOverPoisson = 2;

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
  double samples = 0;
  double blocks = 0;

  void add(const Evidence& other) {
    for (size_t age = 0; age < kAges; ++age) {
      reuses[age] += other.reuses[age];
      at_risk[age] += other.at_risk[age];
    }
    samples += other.samples;
    blocks += other.blocks;
  }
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
    access_class.samples += 1;
    access_class.blocks += weight;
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
ByAge pooled_hazard(const Evidence& all) {
  ByAge hazard{};
  for (size_t age = 0; age < kAges; ++age) {
    hazard[age] =
        (all.reuses[age] + kFirstHazard * kFirstHazardWeight) / (all.at_risk[age] + kFirstHazardWeight);
  }
  return hazard;
}

// With few samples, a kind gets the pool's hazard, scaled by how it compares with the pool over all ages.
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

// By pace, a factor on the hazard at each age. A pace means much the same for every kind of use, so they all
// count towards it. Empty if the paces differ no more than chance would have them.
std::vector<ByAge> pace_factors(std::span<const Evidence> classes, std::span<const Evidence> kinds,
                                std::span<const ByAge> hazards) {
  std::vector<ByAge> seen(kPaces);
  std::vector<ByAge> expected(kPaces);
  for (size_t access_class = kKindsOfUse; access_class < kAccessClasses; ++access_class) {
    const size_t kind = access_class % kKindsOfUse;
    const size_t pace = access_class / kKindsOfUse;
    // The blocks of one sample share their fate, so the evidence is counted in samples.
    const double scale = (kinds[kind].samples + 1) / (kinds[kind].blocks + 1);
    for (size_t age = 0; age < kAges; ++age) {
      seen[pace][age] += classes[access_class].reuses[age] * scale;
      expected[pace][age] += classes[access_class].at_risk[age] * hazards[kind][age] * scale;
    }
  }
  // Empirical Bayes: the factors' variance is what their spread has beyond the noise of counting.
  double excess = 0;
  double squares = 0;
  for (size_t pace = 1; pace < kPaces; ++pace) {
    for (size_t age = 0; age < kAges; ++age) {
      excess += std::pow(seen[pace][age] - expected[pace][age], 2) - kNoiseOverPoisson * expected[pace][age];
      squares += std::pow(expected[pace][age], 2);
    }
  }
  if (excess <= 0 || squares <= 0) {
    return {};
  }
  const double prior = squares / excess;
  for (size_t pace = 0; pace < kPaces; ++pace) {
    for (size_t age = 0; age < kAges; ++age) {
      seen[pace][age] = (seen[pace][age] + prior) / (expected[pace][age] + prior);
    }
  }
  return seen;
}

std::array<float, kAges> gittins_indices(const ByAge& hazard) {
  std::array<float, kAges> indices{};
  for (size_t from = 0; from < kAges; ++from) {
    double unused = 1;
    double ticks = 0;
    double best = 0;
    for (size_t age = from; age < kAges; ++age) {
      ticks += unused * (1 - hazard[age] / 2) * static_cast<double>(first_age(age + 1) - first_age(age));
      unused *= 1 - hazard[age];
      best = std::max(best, (1 - unused) / ticks);
    }
    indices[from] = static_cast<float>(best);
  }
  return indices;
}

std::array<float, kAges> chances_of_reuse(const ByAge& hazard, const Evidence& all) {
  std::array<float, kAges> chances{};
  double unused = 1;
  for (size_t age = kAges; age-- > 0;) {
    unused *= all.at_risk[age] > 0 ? 1 - hazard[age] : 1;
    chances[age] = static_cast<float>(1 - unused);
  }
  return chances;
}

float at_age(const std::array<float, kAges>& by_age, uint64_t age) {
  const auto [bucket, fraction] = place_of(age);
  return std::lerp(by_age[bucket], by_age[bucket + 1], static_cast<float>(fraction));
}

}  // namespace

ReuseEstimate::ReuseEstimate(std::span<const ReuseSample> samples, uint64_t now) {
  const std::vector<Evidence> classes = gather(samples, now);
  std::vector<Evidence> kinds(kKindsOfUse);
  Evidence all;
  for (size_t access_class = 0; access_class < kAccessClasses; ++access_class) {
    kinds[access_class % kKindsOfUse].add(classes[access_class]);
    all.add(classes[access_class]);
  }
  const ByAge pooled = pooled_hazard(all);
  std::vector<ByAge> hazards(kKindsOfUse);
  std::ranges::transform(kinds, hazards.begin(),
                         [&](const Evidence& kind) { return own_hazard(kind, pooled); });
  const std::vector<ByAge> factors = pace_factors(classes, kinds, hazards);
  does_pace_matter_ = !factors.empty();

  for (size_t access_class = 0; access_class < kAccessClasses; ++access_class) {
    const size_t kind = access_class % kKindsOfUse;
    const size_t pace = access_class / kKindsOfUse;
    if (pace > 0 && (factors.empty() || classes[access_class].samples == 0)) {
      worth_[access_class] = worth_[kind];
      chance_[access_class] = chance_[kind];
      continue;
    }
    ByAge hazard = hazards[kind];
    for (size_t age = 0; pace > 0 && age < kAges; ++age) {
      hazard[age] = std::min(hazard[age] * factors[pace][age], kMaxHazard);
    }
    worth_[access_class] = gittins_indices(hazard);
    chance_[access_class] = chances_of_reuse(hazard, all);
  }
}

float ReuseEstimate::worth(AccessClass access_class, uint64_t age) const {
  return at_age(worth_[access_class], age);
}

float ReuseEstimate::chance(AccessClass access_class, uint64_t age) const {
  return at_age(chance_[access_class], age);
}

}  // namespace statecache::eviction
