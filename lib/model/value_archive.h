// The value types through cereal. Loading validates, and throws cereal::Exception, which util::decode
// turns into an error.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "model/axes.h"
#include "model/limits.h"
#include "model/words.h"
#include "statecache/cache_type.h"
#include "statecache/capture_shape.h"
#include "statecache/dimension.h"
#include "statecache/precision.h"
#include "util/archive.h"

// cereal would otherwise load any number into these enums.
CEREAL_SPECIALIZE_FOR_ALL_ARCHIVES(statecache::KvStorage, cereal::specialization::non_member_load_save)
CEREAL_SPECIALIZE_FOR_ALL_ARCHIVES(statecache::CapturePhase, cereal::specialization::non_member_load_save)

namespace statecache {
namespace model {

template <class T, class E>
T value_or_throw(Result<T, E> result) {
  if (!result) {
    throw cereal::Exception(result.error().message);
  }
  return *std::move(result);
}

template <class Enum, class Archive>
Enum load_enum(Archive& archive, std::string_view what, Words valid) {
  uint8_t number = 0;
  archive(number);
  if (number >= valid.size()) {
    throw cereal::Exception(fmt::format("unknown {} number {}", what, number));
  }
  return static_cast<Enum>(number);
}

}  // namespace model

template <class Archive>
void save(Archive& archive, const CacheQuantType& type) {
  archive(type.to_u8());
}

template <class Archive>
void load(Archive& archive, CacheQuantType& type) {
  type = model::load_enum<CacheQuantType::Value>(archive, "cache type", model::kCacheTypeWords);
}

template <class Archive>
void save(Archive& archive, const KvStorage& storage) {
  archive(static_cast<uint8_t>(storage));
}

template <class Archive>
void load(Archive& archive, KvStorage& storage) {
  storage = model::load_enum<KvStorage>(archive, "KV storage", model::kKvStorageWords);
}

template <class Archive>
void save(Archive& archive, const StateTensorDimension& dimension) {
  archive(static_cast<uint8_t>(dimension.kind()));
  if (model::has_number(dimension.kind())) {
    archive(static_cast<int32_t>(dimension.n()));
  }
}

template <class Archive>
void load(Archive& archive, StateTensorDimension& dimension) {
  const auto kind = model::load_enum<StateTensorDimension::Kind>(archive, "axis", model::kDimensionWords);
  int32_t n = 1;
  if (model::has_number(kind)) {
    archive(n);
  }
  dimension = model::value_or_throw(model::make_dimension(kind, n));
}

template <class Archive>
void save(Archive& archive, const NumberFormat& format) {
  archive(to_string(format));
}

template <class Archive>
void load(Archive& archive, NumberFormat& format) {
  std::string name;
  archive(name);
  format = model::value_or_throw(NumberFormat::parse(name));
}

template <class Archive>
void serialize(Archive& archive, LinearFormats& formats) {
  archive(formats.weight, formats.activation);
}

template <class Archive>
void serialize(Archive& archive, PrecisionRule& rule) {
  archive(rule.match, rule.formats);
}

template <class Archive>
void save(Archive& archive, const ServePrecision& precision) {
  const auto& policy = precision.policy();
  archive(policy.has_value());
  if (policy) {
    const std::vector<std::string> caps(policy->caps.begin(), policy->caps.end());
    archive(static_cast<uint8_t>(policy->tier), caps, policy->engine);
  }
}

template <class Archive>
void load(Archive& archive, ServePrecision& precision) {
  bool has_policy = false;
  archive(has_policy);
  if (!has_policy) {
    precision = {};
    return;
  }
  PrecisionPolicy policy;
  policy.tier = model::load_enum<PrecisionTier>(archive, "tier", model::kTierWords);
  std::vector<std::string> caps;
  archive(caps, policy.engine);
  policy.caps.insert(caps.begin(), caps.end());
  if (policy.caps.size() != caps.size()) {
    throw cereal::Exception("caps: duplicate capability");
  }
  precision = model::value_or_throw(ServePrecision::from_policy(std::move(policy)));
}

template <class Archive>
void save(Archive& archive, const CapturePhase& phase) {
  archive(static_cast<uint8_t>(phase));
}

template <class Archive>
void load(Archive& archive, CapturePhase& phase) {
  phase = model::load_enum<CapturePhase>(archive, "phase", model::kPhaseWords);
}

template <class Archive>
void save(Archive& archive, const ObservationAxis& axis) {
  archive(static_cast<uint8_t>(axis.kind()));
  if (axis.kind() == ObservationAxis::Kind::Known) {
    archive(axis.n());
  }
}

template <class Archive>
void load(Archive& archive, ObservationAxis& axis) {
  const auto kind = model::load_enum<ObservationAxis::Kind>(archive, "axis", model::kObservationAxisWords);
  uint64_t n = 0;
  if (kind == ObservationAxis::Kind::Known) {
    archive(n);
  }
  axis = model::make_observation_axis(kind, n);
}

template <class Archive>
void save(Archive& archive, const ObservationPoint& point) {
  archive(point.name, point.axes);
}

template <class Archive>
void load(Archive& archive, ObservationPoint& point) {
  archive(point.name, point.axes);
  if (point.axes && point.axes->size() > model::kMaxObservationRank) {
    throw cereal::Exception(
        fmt::format("{} axes; the limit is {}", point.axes->size(), model::kMaxObservationRank));
  }
}

template <class Archive>
void save(Archive& archive, const CaptureRequestShape& request) {
  archive(request.batch, request.prompt_tokens, request.max_predictions);
}

template <class Archive>
void load(Archive& archive, CaptureRequestShape& request) {
  archive(request.batch, request.prompt_tokens, request.max_predictions);
  if (const auto valid = request.validate(); !valid) {
    throw cereal::Exception(valid.error().message);
  }
}

}  // namespace statecache
