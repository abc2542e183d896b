// One axis of a stored tensor. A plain value, safe to share between threads.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <string>

#include "statecache/error.h"

namespace statecache {

struct CachePolicyError {
  std::string message;

  bool operator==(const CachePolicyError&) const = default;
};

class StateTensorDimension {
 public:
  enum class Kind : uint8_t { Batch, PrefixTokens, PrefixTokensDiv, PrefixTokensRem, Fixed, Scalar };

  StateTensorDimension() = default;  // Scalar

  static StateTensorDimension batch() { return {Kind::Batch, 1}; }
  static StateTensorDimension prefix_tokens() { return {Kind::PrefixTokens, 1}; }
  static StateTensorDimension scalar() { return {Kind::Scalar, 1}; }
  // These three fail for n <= 0.
  static Result<StateTensorDimension, CachePolicyError> prefix_tokens_div(int32_t n);
  static Result<StateTensorDimension, CachePolicyError> prefix_tokens_rem(int32_t n);
  static Result<StateTensorDimension, CachePolicyError> fixed(int32_t n);

  Kind kind() const { return kind_; }
  uint32_t n() const { return n_; }  // 1 for the variants without a number

  // The extent at that batch size and prefix length. Div and Rem may give 0.
  uint64_t extent(uint32_t batch, uint64_t tokens) const;

  auto operator<=>(const StateTensorDimension&) const = default;

 private:
  StateTensorDimension(Kind kind, uint32_t n) : kind_(kind), n_(n) {}

  Kind kind_ = Kind::Scalar;
  uint32_t n_ = 1;
};

// Such as "batch" or "prefix_tokens_div(4)".
std::string to_string(StateTensorDimension dimension);
std::ostream& operator<<(std::ostream& stream, StateTensorDimension dimension);

}  // namespace statecache

template <>
struct std::hash<statecache::StateTensorDimension> {
  size_t operator()(statecache::StateTensorDimension dimension) const noexcept;
};
