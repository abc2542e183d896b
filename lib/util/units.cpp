#include "util/units.h"

#include <array>
#include <charconv>
#include <cmath>
#include <ctime>
#include <optional>
#include <vector>

#include "util/fail.h"
#include "util/text.h"

namespace statecache::util {
namespace {

struct Unit {
  std::string_view name;
  uint64_t factor = 0;
};

constexpr uint64_t kSecond = 1000;
constexpr uint64_t kMinute = 60 * kSecond;
constexpr uint64_t kHour = 60 * kMinute;
constexpr uint64_t kDay = 24 * kHour;
constexpr uint64_t kMaxDurationMs = 36525 * kDay;
constexpr uint64_t kMaxSize = uint64_t{1} << 60;

constexpr Unit kTimeUnits[] = {
    {"d", kDay},         {"h", kHour},         {"m", kMinute},      {"s", kSecond},    {"ms", 1},
    {"w", 7 * kDay},     {"week", 7 * kDay},   {"weeks", 7 * kDay}, {"day", kDay},     {"days", kDay},
    {"hr", kHour},       {"hour", kHour},      {"hours", kHour},    {"min", kMinute},  {"mins", kMinute},
    {"minute", kMinute}, {"minutes", kMinute}, {"sec", kSecond},    {"secs", kSecond}, {"second", kSecond},
    {"seconds", kSecond}};

struct Term {
  long double count = 0;
  std::string_view unit;
};

void skip_spaces(std::string_view& text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t")));
}

std::string_view take(std::string_view& text, std::string_view characters) {
  const std::string_view run = text.substr(0, text.find_first_not_of(characters));
  text.remove_prefix(run.size());
  skip_spaces(text);
  return run;
}

// A number and the letters after it, from lower-case text.
std::optional<Term> take_term(std::string_view& text) {
  skip_spaces(text);
  const std::string_view digits = take(text, "0123456789.");
  Term term{.unit = take(text, "abcdefghijklmnopqrstuvwxyz")};
  const auto parsed = std::from_chars(digits.begin(), digits.end(), term.count, std::chars_format::fixed);
  return parsed.ec == std::errc() && parsed.ptr == digits.end() ? std::optional(term) : std::nullopt;
}

uint64_t size_factor(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "bytes") {
    return 1;
  }
  const size_t power = std::string_view("kmgtp").find(unit.front());
  const std::string_view rest = unit.substr(1);
  if (power == std::string_view::npos || (!rest.empty() && rest != "i" && rest != "ib" && rest != "b")) {
    return 0;
  }
  uint64_t factor = 1;
  for (size_t i = 0; i <= power; ++i) {
    factor *= rest == "b" ? 1000 : 1024;
  }
  return factor;
}

}  // namespace

Result<uint64_t> parse_count(std::string_view text, uint64_t minimum, uint64_t maximum) {
  uint64_t count = 0;
  const auto parsed = std::from_chars(text.begin(), text.end(), count);
  if (parsed.ec != std::errc() || parsed.ptr != text.end() || count < minimum || count > maximum) {
    return invalid("expected a whole number from {} to {}", minimum, maximum);
  }
  return count;
}

Result<uint64_t> parse_quantity(std::string_view text, uint64_t minimum, uint64_t maximum) {
  const std::string lower = to_lower(text);
  std::string_view rest = lower;
  const auto term = take_term(rest);
  if (term && rest.empty() && (term->unit == "k" || term->unit == "m")) {
    const long double count = term->count * static_cast<long double>(size_factor(term->unit));
    return parse_count(fmt::format("{:.0f}", count), minimum, maximum);
  }
  return parse_count(text, minimum, maximum);
}

Result<uint64_t> parse_size(std::string_view text) {
  const std::string lower = to_lower(text);
  std::string_view rest = lower;
  const auto term = take_term(rest);
  const uint64_t factor = term && rest.empty() ? size_factor(term->unit) : 0;
  if (factor == 0) {
    constexpr std::array<std::string_view, 10> kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB",
                                                         "kB",  "MB",  "GB",  "TB",  "PB"};
    return invalid("expected a size such as 512M, 20 GiB or 1.5TB{}",
                   term && rest.empty() ? suggestion(term->unit, kUnits) : "");
  }
  if (term->count * factor > kMaxSize) {
    return invalid("expected a size up to {}", exact_size(kMaxSize));
  }
  return static_cast<uint64_t>(std::llround(term->count * factor));
}

std::string exact_size(uint64_t bytes) {
  for (const std::string_view unit : {"PiB", "PB", "TiB", "TB", "GiB", "GB", "MiB", "MB", "KiB", "kB"}) {
    if (const uint64_t factor = size_factor(to_lower(unit)); bytes > 0 && bytes % factor == 0) {
      return fmt::format("{} {}", bytes / factor, unit);
    }
  }
  return std::to_string(bytes);
}

Result<std::chrono::milliseconds> parse_duration(std::string_view text) {
  const std::string lower = to_lower(text);
  std::string_view rest = lower;
  long double total_ms = 0;
  for (bool is_first = true; is_first || !rest.empty(); is_first = false) {
    const auto term = take_term(rest);
    uint64_t factor = term && term->unit.empty() && is_first && rest.empty() ? kSecond : 0;
    std::vector<std::string_view> names;
    for (const Unit& unit : kTimeUnits) {
      factor = term && term->unit == unit.name ? unit.factor : factor;
      names.push_back(unit.name);
    }
    if (factor == 0) {
      return invalid("expected a duration such as 500ms, 30m, 1h30m or 7d{}",
                     term && term->unit.size() > 2 ? suggestion(term->unit, names) : "");
    }
    total_ms += term->count * factor;
  }
  // Rounding down to zero would turn a very short time into "never".
  if (total_ms > kMaxDurationMs || (total_ms > 0 && total_ms < 1)) {
    return invalid("expected a duration from 1ms to 100 years");
  }
  return std::chrono::milliseconds(std::llround(total_ms));
}

std::string exact_duration(std::chrono::milliseconds duration) {
  const auto count = static_cast<uint64_t>(duration.count());
  for (const Unit& unit : kTimeUnits) {
    if (count > 0 && count % unit.factor == 0) {
      return fmt::format("{}{}", count / unit.factor, unit.name);
    }
  }
  return "0";
}

std::string format_time(int64_t microseconds_since_1970) {
  const std::time_t seconds = microseconds_since_1970 / 1'000'000;
  std::tm parts{};
  std::array<char, 40> text{};
  ::gmtime_r(&seconds, &parts);
  return {text.data(), std::strftime(text.data(), text.size(), "%Y-%m-%dT%H:%M:%SZ", &parts)};
}

}  // namespace statecache::util
