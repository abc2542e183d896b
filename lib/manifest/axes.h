// Builds axes from a kind and a number, for the readers of JSON and of archives.
#pragma once

#include <cstdint>

#include "statecache/capture_shape.h"
#include "statecache/dimension.h"

namespace statecache::model {

constexpr bool has_number(StateTensorDimension::Kind kind) {
  using Kind = StateTensorDimension::Kind;
  return kind == Kind::PrefixTokensDiv || kind == Kind::PrefixTokensRem || kind == Kind::Fixed;
}

// Whether an append-only tensor can grow along it.
constexpr bool is_token_axis(StateTensorDimension::Kind kind) {
  using Kind = StateTensorDimension::Kind;
  return kind == Kind::PrefixTokens || kind == Kind::PrefixTokensDiv;
}

// The kinds without a number ignore n.
inline Result<StateTensorDimension, CachePolicyError> make_dimension(StateTensorDimension::Kind kind,
                                                                     int32_t n) {
  using Kind = StateTensorDimension::Kind;
  switch (kind) {
    case Kind::Batch:
      return StateTensorDimension::batch();
    case Kind::PrefixTokens:
      return StateTensorDimension::prefix_tokens();
    case Kind::PrefixTokensDiv:
      return StateTensorDimension::prefix_tokens_div(n);
    case Kind::PrefixTokensRem:
      return StateTensorDimension::prefix_tokens_rem(n);
    case Kind::Fixed:
      return StateTensorDimension::fixed(n);
    case Kind::Scalar:
      break;
  }
  return StateTensorDimension::scalar();
}

// The kinds without a number ignore n.
inline ObservationAxis make_observation_axis(ObservationAxis::Kind kind, uint64_t n) {
  using Kind = ObservationAxis::Kind;
  switch (kind) {
    case Kind::Known:
      return ObservationAxis::known(n);
    case Kind::Batch:
      return ObservationAxis::batch();
    case Kind::Sequence:
      return ObservationAxis::sequence();
    case Kind::TokenRows:
      return ObservationAxis::token_rows();
    case Kind::Context:
      return ObservationAxis::context();
    case Kind::Unknown:
      break;
  }
  return ObservationAxis::unknown();
}

}  // namespace statecache::model
