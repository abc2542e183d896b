// The formats that an engine's linear layers ran in. They change the state, so they are part of a
// manifest's identity. Plain values, safe to share between threads.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "statecache/error.h"

namespace statecache {

// The format of a layer's weights or activations. The default is bf16.
class NumberFormat {
 public:
  enum class Element : uint8_t { BF16, F16, F32, I32, Fp8, Nvfp4, Mxfp4 };
  // Which values share a scale.
  enum class Scaling : uint8_t { None, Tensor, Token, Channel, Group, Block };

  // bf16, f16, f32, i32, fp8/{tensor,token,channel,gN,blockRxC}, nvfp4/gN or mxfp4/gN, in any letter case.
  static Result<NumberFormat> parse(std::string_view name);

  Element element() const { return element_; }
  Scaling scaling() const { return scaling_; }
  uint32_t rows() const { return rows_; }        // a block's R; else 0
  uint32_t columns() const { return columns_; }  // a block's C or a group's N; else 0

  auto operator<=>(const NumberFormat&) const = default;

 private:
  Element element_ = Element::BF16;
  Scaling scaling_ = Scaling::None;
  uint32_t rows_ = 0;
  uint32_t columns_ = 0;
};

struct LinearFormats {
  NumberFormat weight;
  NumberFormat activation;

  auto operator<=>(const LinearFormats&) const = default;
};

struct PrecisionRule {
  // Matches a module's whole name, case-sensitively. `*` is any run, dots included; all else is literal.
  std::string match;
  LinearFormats formats;

  auto operator<=>(const PrecisionRule&) const = default;
};

enum class PrecisionTier : uint8_t { Declared, Nvfp4 };

struct PrecisionPolicy {
  PrecisionTier tier = PrecisionTier::Declared;
  std::set<std::string> caps;         // names of kernel capabilities
  std::vector<PrecisionRule> engine;  // the first match wins

  auto operator<=>(const PrecisionPolicy&) const = default;
};

// The checkpoint's own formats, or a policy. A policy of tier Declared differs from the former.
class ServePrecision {
 public:
  ServePrecision() = default;  // "declared"
  // Fails for an empty or unprintable name, a repeated glob, or too many entries.
  static Result<ServePrecision> from_policy(PrecisionPolicy policy);

  const std::optional<PrecisionPolicy>& policy() const { return policy_; }  // nothing: "declared"

  // The formats of the first rule that matches the module, if any does.
  std::optional<LinearFormats> formats_for(std::string_view module) const;

  auto operator<=>(const ServePrecision&) const = default;

 private:
  std::optional<PrecisionPolicy> policy_;
};

std::string to_string(const NumberFormat& format);
std::string to_string(const LinearFormats& formats);
std::string_view to_string(PrecisionTier tier);
std::string to_string(const ServePrecision& precision);

std::ostream& operator<<(std::ostream& stream, const NumberFormat& format);
std::ostream& operator<<(std::ostream& stream, const LinearFormats& formats);
std::ostream& operator<<(std::ostream& stream, const ServePrecision& precision);

}  // namespace statecache

template <>
struct std::hash<statecache::NumberFormat> {
  size_t operator()(const statecache::NumberFormat& format) const noexcept;
};

template <>
struct std::hash<statecache::LinearFormats> {
  size_t operator()(const statecache::LinearFormats& formats) const noexcept;
};

template <>
struct std::hash<statecache::ServePrecision> {
  size_t operator()(const statecache::ServePrecision& precision) const noexcept;
};
