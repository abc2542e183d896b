#include "cli/arguments.h"

#include <charconv>
#include <cmath>
#include <limits>

#include "util/fail.h"
#include "util/text.h"

namespace statecache::cli {
namespace {

constexpr double kMaxDurationMs = 24 * 3'600'000;

// 0 for a word that is no unit.
double unit_ms(std::string_view unit) {
  if (unit == "ms") {
    return 1;
  }
  if (unit.empty() || unit == "s") {
    return 1'000;
  }
  if (unit == "m" || unit == "min") {
    return 60'000;
  }
  return unit == "h" ? 3'600'000 : 0;
}

}  // namespace

std::string Arguments::text(std::string_view name) const {
  const auto found = values_.find(name);
  return found == values_.end() ? "" : found->second;
}

Result<uint64_t> Arguments::number(std::string_view name, uint64_t fallback, uint64_t minimum) const {
  if (!has(name)) {
    return fallback;
  }
  const std::string value = text(name);
  const char* end = value.data() + value.size();
  uint64_t result = 0;
  const auto parsed = std::from_chars(value.data(), end, result);
  if (parsed.ec != std::errc() || parsed.ptr != end || result < minimum) {
    return util::invalid("{} is {}; expected a whole number from {} to {}", name, util::quote(value), minimum,
                         std::numeric_limits<uint64_t>::max());
  }
  return result;
}

Result<std::optional<std::chrono::milliseconds>> Arguments::duration(std::string_view name) const {
  if (!has(name)) {
    return std::nullopt;
  }
  const std::string value = util::to_lower(text(name));
  const char* end = value.data() + value.size();
  double count = 0;
  std::string_view unit(std::from_chars(value.data(), end, count).ptr, end);
  if (unit.starts_with(' ')) {
    unit.remove_prefix(1);
  }
  const double ms = count * unit_ms(unit);
  if (std::isnan(ms) || ms < 1 || ms > kMaxDurationMs) {
    return util::invalid("{} is {}; expected a duration from 1ms to 24h, such as 500ms, 30s or 2m", name,
                         util::quote(text(name)));
  }
  return std::chrono::milliseconds(std::llround(ms));
}

}  // namespace statecache::cli
