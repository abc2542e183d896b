#include "statecache/precision.h"

#include <algorithm>
#include <charconv>
#include <ostream>

#include "manifest/enum_names.h"
#include "manifest/hash.h"
#include "manifest/limits.h"
#include "util/fail.h"
#include "util/text.h"

namespace statecache {
namespace {

constexpr auto kElementWords = model::words("bf16", "f16", "f32", "i32", "fp8", "nvfp4", "mxfp4");
constexpr auto kScalingWords = model::words("", "tensor", "token", "channel", "g", "block");

// Takes the prefix off the text, if it is there.
bool take(std::string_view& text, std::string_view prefix) {
  const bool found = text.starts_with(prefix);
  text.remove_prefix(found ? prefix.size() : 0);
  return found;
}

bool take_positive(std::string_view& text, uint32_t& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  text.remove_prefix(static_cast<size_t>(end - text.data()));
  return error == std::errc() && number > 0;
}

// Only the latest star is ever retried, so the time is at most the product of the lengths.
bool glob_matches(std::string_view glob, std::string_view name) {
  size_t glob_at = 0;
  size_t name_at = 0;
  size_t after_star = 0;  // 0: no star yet
  size_t star_run_end = 0;
  while (name_at < name.size()) {
    if (glob_at < glob.size() && glob[glob_at] == '*') {
      after_star = ++glob_at;
      star_run_end = name_at;
    } else if (glob_at < glob.size() && glob[glob_at] == name[name_at]) {
      ++glob_at;
      ++name_at;
    } else if (after_star > 0) {
      glob_at = after_star;
      name_at = ++star_run_end;
    } else {
      return false;
    }
  }
  return glob.find_first_not_of('*', glob_at) == std::string_view::npos;
}

}  // namespace

Result<NumberFormat> NumberFormat::parse(std::string_view name) {
  const std::string lower = util::to_lower(name);
  std::string_view rest = lower;
  NumberFormat format;
  bool valid = false;
  for (size_t i = 0; i < kElementWords.size() && !valid; ++i) {
    valid = take(rest, kElementWords[i]);
    format.element_ = static_cast<Element>(i);
  }
  if (valid && format.element_ >= Element::Fp8) {
    const bool has_slash = take(rest, "/");
    for (size_t i = 1; has_slash && i < kScalingWords.size() && format.scaling_ == Scaling::None; ++i) {
      format.scaling_ = take(rest, kScalingWords[i]) ? static_cast<Scaling>(i) : Scaling::None;
    }
    if (format.scaling_ == Scaling::Group) {
      valid = take_positive(rest, format.columns_);
    } else if (format.element_ != Element::Fp8 || format.scaling_ == Scaling::None) {
      valid = false;
    } else if (format.scaling_ == Scaling::Block) {
      valid = take_positive(rest, format.rows_) && take(rest, "x") && take_positive(rest, format.columns_);
    }
  }
  if (!valid || !rest.empty()) {
    static constexpr auto kForms =
        model::words("bf16", "f16", "f32", "i32", "fp8/tensor", "fp8/token", "fp8/channel", "fp8/gN",
                     "fp8/blockRxC", "nvfp4/gN", "mxfp4/gN");
    return model::unknown_word("format", name, kForms);
  }
  return format;
}

Result<ServePrecision> ServePrecision::from_policy(PrecisionPolicy policy) {
  if (static_cast<size_t>(policy.tier) >= model::kTierWords.size()) {
    return util::invalid("tier: unknown number {}", static_cast<int>(policy.tier));
  }
  if (policy.caps.size() > model::kMaxPrecisionCaps) {
    return util::invalid("caps: {} entries; the limit is {}", policy.caps.size(), model::kMaxPrecisionCaps);
  }
  if (policy.engine.size() > model::kMaxPrecisionRules) {
    return util::invalid("engine: {} entries; the limit is {}", policy.engine.size(),
                         model::kMaxPrecisionRules);
  }
  for (const std::string& cap : policy.caps) {
    if (const Status status = model::validate_name(cap); !status) {
      return util::invalid("caps: {}", status.error().message);
    }
  }
  std::set<std::string_view> globs;
  for (size_t i = 0; i < policy.engine.size(); ++i) {
    const std::string& glob = policy.engine[i].match;
    if (const Status status = model::validate_name(glob); !status) {
      return util::invalid("engine[{}].match: {}", i, status.error().message);
    }
    if (!globs.insert(glob).second) {
      return util::invalid("engine[{}].match: duplicate glob {}; only the first could ever match", i,
                           util::quote(glob));
    }
  }
  ServePrecision precision;
  precision.policy_ = std::move(policy);
  return precision;
}

std::optional<LinearFormats> ServePrecision::formats_for(std::string_view module) const {
  if (policy_) {
    for (const PrecisionRule& rule : policy_->engine) {
      if (glob_matches(rule.match, module)) {
        return rule.formats;
      }
    }
  }
  return std::nullopt;
}

std::string to_string(const NumberFormat& format) {
  const std::string_view element = model::word_for(format.element(), kElementWords);
  switch (format.scaling()) {
    case NumberFormat::Scaling::None:
      return std::string(element);
    case NumberFormat::Scaling::Group:
      return fmt::format("{}/g{}", element, format.columns());
    case NumberFormat::Scaling::Block:
      return fmt::format("{}/block{}x{}", element, format.rows(), format.columns());
    default:
      return fmt::format("{}/{}", element, model::word_for(format.scaling(), kScalingWords));
  }
}

std::string to_string(const LinearFormats& formats) {
  return fmt::format("weight {}, activation {}", to_string(formats.weight), to_string(formats.activation));
}

std::string_view to_string(PrecisionTier tier) {
  return model::word_for(tier, model::kTierWords);
}

std::string to_string(const ServePrecision& precision) {
  const auto& policy = precision.policy();
  if (!policy) {
    return "declared";
  }
  std::string text = fmt::format("policy(tier {}", to_string(policy->tier));
  for (const std::string& cap : policy->caps) {
    text += fmt::format("; cap {}", cap);
  }
  for (const PrecisionRule& rule : policy->engine) {
    text += fmt::format("; {}: {}", rule.match, to_string(rule.formats));
  }
  return text + ")";
}

std::ostream& operator<<(std::ostream& stream, const NumberFormat& format) {
  return stream << to_string(format);
}

std::ostream& operator<<(std::ostream& stream, const LinearFormats& formats) {
  return stream << to_string(formats);
}

std::ostream& operator<<(std::ostream& stream, const ServePrecision& precision) {
  return stream << to_string(precision);
}

}  // namespace statecache

size_t std::hash<statecache::NumberFormat>::operator()(
    const statecache::NumberFormat& format) const noexcept {
  return statecache::model::hash_of(format.element(), format.scaling(), format.rows(), format.columns());
}

size_t std::hash<statecache::LinearFormats>::operator()(
    const statecache::LinearFormats& formats) const noexcept {
  return statecache::model::hash_of(formats.weight, formats.activation);
}

size_t std::hash<statecache::ServePrecision>::operator()(
    const statecache::ServePrecision& precision) const noexcept {
  using statecache::model::hash_of;
  const auto& policy = precision.policy();
  if (!policy) {
    return 0;
  }
  size_t result = hash_of(policy->tier);
  for (const std::string& cap : policy->caps) {
    result = hash_of(result, cap);
  }
  for (const statecache::PrecisionRule& rule : policy->engine) {
    result = hash_of(result, rule.match, rule.formats);
  }
  return result;
}
