#include "statecache/capture_shape.h"

#include <ostream>

#include "manifest/enum_names.h"
#include "manifest/hash.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache {
namespace {

using Fault = CaptureError::Kind;
using Checked = Result<void, CaptureError>;
using Extents = std::vector<std::optional<uint64_t>>;

Checked check_prediction(const CaptureRequestShape& request, CapturePhase phase, uint64_t prediction) {
  SC_TRY(request.validate());
  if (prediction >= request.max_predictions) {
    return CaptureError{Fault::InvalidPrediction,
                        fmt::format("prediction {} is out of range: the request has predictions 0 to {}",
                                    prediction, request.max_predictions - 1)};
  }
  const CapturePhase expected = prediction == 0 ? CapturePhase::Prefill : CapturePhase::Decode;
  if (phase != expected) {
    return CaptureError{Fault::InvalidPrediction,
                        fmt::format("prediction {} belongs to {}, not {}", prediction, to_string(expected),
                                    to_string(phase))};
  }
  return {};
}

CaptureError overflow_at(const ObservationPoint& point, size_t axis) {
  return {Fault::Overflow,
          fmt::format("{}: the size overflows 64 bits at axis {}", util::quote(point.name), axis), axis};
}

// Zeros are skipped, since an empty tensor's strides must fit too.
bool grow_product(uint64_t& product, uint64_t extent) {
  return extent == 0 || !__builtin_mul_overflow(product, extent, &product);
}

// One entry for each of the point's axes; nothing for an unknown one.
Result<Extents, CaptureError> extents_of(const CaptureRequestShape& request, const ObservationPoint& point,
                                         CapturePhase phase, uint64_t prediction) {
  SC_TRY(check_prediction(request, phase, prediction));
  const uint64_t sequence = phase == CapturePhase::Prefill ? request.prompt_tokens : 1;
  Extents extents(point.axes ? point.axes->size() : 0);
  uint64_t product = 1;
  for (size_t i = 0; i < extents.size(); ++i) {
    const ObservationAxis& axis = (*point.axes)[i];
    uint64_t extent = 0;
    bool overflows = false;
    switch (axis.kind()) {
      case ObservationAxis::Kind::Known:
        extent = axis.n();
        break;
      case ObservationAxis::Kind::Batch:
        extent = request.batch;
        break;
      case ObservationAxis::Kind::Sequence:
        extent = sequence;
        break;
      case ObservationAxis::Kind::TokenRows:
        overflows = __builtin_mul_overflow(request.batch, sequence, &extent);
        break;
      case ObservationAxis::Kind::Context:
        overflows = __builtin_add_overflow(request.prompt_tokens, prediction, &extent);
        break;
      case ObservationAxis::Kind::Unknown:
        continue;
    }
    if (overflows || !grow_product(product, extent)) {
      return overflow_at(point, i);
    }
    extents[i] = extent;
  }
  return extents;
}

}  // namespace

Result<void, CaptureError> CaptureRequestShape::validate() const {
  for (const auto& [name, value] : {std::pair{"batch", batch}, std::pair{"prompt_tokens", prompt_tokens},
                                    std::pair{"max_predictions", max_predictions}}) {
    if (value == 0) {
      return CaptureError{Fault::InvalidRequest, fmt::format("a request's {} must be positive", name)};
    }
  }
  return {};
}

Result<std::optional<Shape>, CaptureError> CaptureRequestShape::resolve(const ObservationPoint& point,
                                                                        CapturePhase phase,
                                                                        uint64_t prediction) const {
  SC_ASSIGN(const Extents extents, extents_of(*this, point, phase, prediction));
  if (!point.axes) {
    return std::nullopt;
  }
  Shape shape;
  for (const auto& extent : extents) {
    if (!extent) {
      return std::nullopt;
    }
    shape.push_back(*extent);
  }
  return shape;
}

Result<void, CaptureError> CaptureRequestShape::validate_actual(const ObservationPoint& point,
                                                                CapturePhase phase, uint64_t prediction,
                                                                const Shape& actual) const {
  SC_ASSIGN(const Extents extents, extents_of(*this, point, phase, prediction));
  if (point.axes && actual.size() != extents.size()) {
    return CaptureError{
        Fault::RankMismatch,
        fmt::format("{} has rank {}, expected {}", util::quote(point.name), actual.size(), extents.size())};
  }
  for (size_t i = 0; i < extents.size(); ++i) {
    if (extents[i] && *extents[i] != actual[i]) {
      return CaptureError{Fault::ExtentMismatch,
                          fmt::format("{}: axis {} ({}) is {}, expected {}", util::quote(point.name), i,
                                      to_string((*point.axes)[i]), actual[i], *extents[i]),
                          i};
    }
  }
  uint64_t product = 1;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!grow_product(product, actual[i])) {
      return overflow_at(point, i);
    }
  }
  return {};
}

std::string_view to_string(CapturePhase phase) {
  return model::word_for(phase, model::kPhaseWords);
}

std::string to_string(const ObservationAxis& axis) {
  if (axis.kind() == ObservationAxis::Kind::Known) {
    return fmt::format("known({})", axis.n());
  }
  return std::string(model::word_for(axis.kind(), model::kObservationAxisWords));
}

std::string to_string(const ObservationPoint& point) {
  if (!point.axes) {
    return util::printable(point.name);
  }
  std::string axes;
  for (const ObservationAxis& axis : *point.axes) {
    axes += fmt::format("{}{}", axes.empty() ? "" : ", ", to_string(axis));
  }
  return fmt::format("{}[{}]", util::printable(point.name), axes);
}

std::string to_string(const CaptureRequestShape& request) {
  return fmt::format("batch {}, prompt_tokens {}, max_predictions {}", request.batch, request.prompt_tokens,
                     request.max_predictions);
}

std::ostream& operator<<(std::ostream& stream, CapturePhase phase) {
  return stream << to_string(phase);
}

std::ostream& operator<<(std::ostream& stream, const ObservationAxis& axis) {
  return stream << to_string(axis);
}

std::ostream& operator<<(std::ostream& stream, const ObservationPoint& point) {
  return stream << to_string(point);
}

std::ostream& operator<<(std::ostream& stream, const CaptureError& error) {
  return stream << error.message;
}

std::ostream& operator<<(std::ostream& stream, const CaptureRequestShape& request) {
  return stream << to_string(request);
}

}  // namespace statecache

size_t std::hash<statecache::ObservationAxis>::operator()(
    const statecache::ObservationAxis& axis) const noexcept {
  return statecache::model::hash_of(axis.kind(), axis.n());
}

size_t std::hash<statecache::ObservationPoint>::operator()(
    const statecache::ObservationPoint& point) const noexcept {
  size_t result = statecache::model::hash_of(point.name, point.axes.has_value());
  if (point.axes) {
    for (const statecache::ObservationAxis& axis : *point.axes) {
      result = statecache::model::hash_of(result, axis);
    }
  }
  return result;
}

size_t std::hash<statecache::CaptureRequestShape>::operator()(
    const statecache::CaptureRequestShape& request) const noexcept {
  return statecache::model::hash_of(request.batch, request.prompt_tokens, request.max_predictions);
}
