#include "remote/bucket/label.h"

#include <fmt/core.h>

#include <charconv>

#include "util/clock.h"

namespace statecache::remote {
namespace {

constexpr size_t kFieldDigits = 16;

std::optional<int64_t> field_of(std::string_view metadata, size_t index) {
  const std::string_view digits =
      metadata.substr(std::min(metadata.size(), index * (kFieldDigits + 1)), kFieldDigits);
  int64_t value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value, 16);
  return error == std::errc() && end == digits.end() && value >= 0 ? std::optional(value) : std::nullopt;
}

}  // namespace

Label Label::make(int64_t generation, int64_t used_us, std::chrono::milliseconds time_to_live) {
  const int64_t life_us = time_to_live / std::chrono::microseconds(1);
  return {generation, used_us, life_us == 0 || used_us > kNever - life_us ? kNever : used_us + life_us};
}

Label Label::of(const s3::Version& version, std::chrono::milliseconds time_to_live) {
  // The age is in whole seconds.
  const int64_t uploaded_us = util::now_us() - (version.age_s + 1) * kMicrosecondsPerSecond;
  Label label = make(field_of(version.metadata, 0).value_or(0),
                     field_of(version.metadata, 1).value_or(std::max<int64_t>(uploaded_us, 0)), time_to_live);
  label.expires_us = std::min(label.expires_us, field_of(version.metadata, 2).value_or(kNever));
  label.is_replaceable = field_of(version.metadata, 3) == 1;
  return label;
}

Label Label::of(const s3::Object& object, std::chrono::milliseconds time_to_live) {
  return make(0, (object.modified_s + 1) * kMicrosecondsPerSecond, time_to_live);
}

std::string Label::metadata() const {
  return fmt::format("{:016x}-{:016x}-{:016x}{}", generation, used_us, expires_us,
                     is_replaceable ? "-1" : "");
}

bool Label::has_expired() const {
  return expires_us <= util::now_us();
}

}  // namespace statecache::remote
