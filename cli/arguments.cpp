#include "cli/arguments.h"

#include <limits>

#include "util/fail.h"
#include "util/text.h"
#include "util/units.h"

namespace statecache::cli {

std::string Arguments::text(std::string_view name) const {
  const auto found = values_.find(name);
  return found == values_.end() ? "" : found->second;
}

Result<uint64_t> Arguments::number(std::string_view name, uint64_t fallback, uint64_t minimum) const {
  if (!has(name)) {
    return fallback;
  }
  auto count = util::parse_quantity(text(name), minimum, std::numeric_limits<uint64_t>::max());
  return count ? count : util::invalid("{} is {}; {}", name, util::quote(text(name)), count.error().message);
}

Result<std::optional<std::chrono::milliseconds>> Arguments::duration(std::string_view name) const {
  if (!has(name)) {
    return std::nullopt;
  }
  const auto parsed = util::parse_duration(text(name));
  if (!parsed || parsed->count() == 0 || *parsed > std::chrono::hours(24)) {
    return util::invalid("{} is {}; {}", name, util::quote(text(name)),
                         parsed ? "expected a duration from 1ms to 24h" : parsed.error().message);
  }
  return *parsed;
}

}  // namespace statecache::cli
