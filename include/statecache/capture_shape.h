// The geometry of a generation request, and the shapes of tensors observed during it. Plain values,
// safe to share between threads.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "statecache/dtype.h"
#include "statecache/error.h"

namespace statecache {

// Prediction 0 is the prefill; decode steps are 1 to max_predictions - 1.
enum class CapturePhase : uint8_t { Prefill, Decode };

class ObservationAxis {
 public:
  enum class Kind : uint8_t { Known, Batch, Sequence, TokenRows, Context, Unknown };

  ObservationAxis() = default;  // Unknown

  static ObservationAxis known(uint64_t n) { return {Kind::Known, n}; }
  static ObservationAxis batch() { return {Kind::Batch, 0}; }
  static ObservationAxis sequence() { return {Kind::Sequence, 0}; }     // prompt_tokens; 1 in decode
  static ObservationAxis token_rows() { return {Kind::TokenRows, 0}; }  // batch x sequence
  static ObservationAxis context() { return {Kind::Context, 0}; }       // prompt_tokens + prediction
  static ObservationAxis unknown() { return {}; }

  Kind kind() const { return kind_; }
  uint64_t n() const { return n_; }  // 0 unless Known

  auto operator<=>(const ObservationAxis&) const = default;

 private:
  ObservationAxis(Kind kind, uint64_t n) : kind_(kind), n_(n) {}

  Kind kind_ = Kind::Unknown;
  uint64_t n_ = 0;
};

struct ObservationPoint {
  std::string name;
  std::optional<std::vector<ObservationAxis>> axes;  // nothing: not even the rank is known

  auto operator<=>(const ObservationPoint&) const = default;
};

struct CaptureError {
  enum class Kind : uint8_t {
    InvalidRequest,     // a field of the request is 0
    InvalidPrediction,  // out of range, or at odds with the phase
    Overflow,           // an extent, or the product of the non-zero extents, passes 64 bits
    RankMismatch,
    ExtentMismatch,
  };

  Kind kind = Kind::InvalidRequest;
  std::string message;         // names the cause; safe to print on a terminal
  std::optional<size_t> axis;  // the index of the axis at fault, if there is one

  bool operator==(const CaptureError&) const = default;
};

// Manifest::peak_size sizes a request for admission.
struct CaptureRequestShape {
  uint64_t batch = 1;
  uint64_t prompt_tokens = 1;
  uint64_t max_predictions = 1;

  // All three must be positive. Every function that takes a request checks this first.
  Result<void, CaptureError> validate() const;

  // The point's shape at that prediction, or nothing if an axis is unknown.
  Result<std::optional<Shape>, CaptureError> resolve(const ObservationPoint& point, CapturePhase phase,
                                                     uint64_t prediction) const;

  // Checks the rank and every axis that can be resolved, even when another is unknown.
  Result<void, CaptureError> validate_actual(const ObservationPoint& point, CapturePhase phase,
                                             uint64_t prediction, const Shape& actual) const;

  auto operator<=>(const CaptureRequestShape&) const = default;
};

std::string_view to_string(CapturePhase phase);
std::string to_string(const ObservationAxis& axis);
std::string to_string(const ObservationPoint& point);
std::string to_string(const CaptureRequestShape& request);

std::ostream& operator<<(std::ostream& stream, CapturePhase phase);
std::ostream& operator<<(std::ostream& stream, const ObservationAxis& axis);
std::ostream& operator<<(std::ostream& stream, const ObservationPoint& point);
std::ostream& operator<<(std::ostream& stream, const CaptureError& error);
std::ostream& operator<<(std::ostream& stream, const CaptureRequestShape& request);

}  // namespace statecache

template <>
struct std::hash<statecache::ObservationAxis> {
  size_t operator()(const statecache::ObservationAxis& axis) const noexcept;
};

template <>
struct std::hash<statecache::ObservationPoint> {
  size_t operator()(const statecache::ObservationPoint& point) const noexcept;
};

template <>
struct std::hash<statecache::CaptureRequestShape> {
  size_t operator()(const statecache::CaptureRequestShape& request) const noexcept;
};
