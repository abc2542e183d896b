#include "remote/names.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "util/sha256.h"

namespace statecache::remote {
namespace {

constexpr size_t kTimeDigits = 12;
constexpr size_t kTagDigits = 10;

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t end = text.find(separator); end != std::string_view::npos; end = text.find(separator)) {
    parts.push_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  parts.push_back(text);
  return parts;
}

template <class Number>
bool parse_number(std::string_view digits, Number& number, int base) {
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number, base);
  return error == std::errc() && end == digits.end();
}

}  // namespace

uint64_t step_length(uint64_t begin, uint32_t block_tokens, size_t step) {
  return begin + step * ((block_tokens + kSteps - 1) / kSteps);
}

std::string steps_of(const store::Block& block, uint32_t block_tokens, uint64_t length) {
  std::string steps;
  for (size_t step = 1; step <= kSteps; ++step) {
    if (const uint64_t at = step_length(block.range().begin, block_tokens, step);
        at <= std::min(length, block.range().end)) {
      steps += to_hex(block.key_at(at)).substr(0, kStepDigits);
    }
  }
  return steps;
}

std::string End::name() const {
  return fmt::format("{}-{}-{}", steps, tokens, to_hex(key));
}

std::optional<End> End::parse(std::string_view name) {
  const std::vector<std::string_view> parts = split(name, '-');
  const auto key = store::parse_digest(parts.back());
  End end{.steps = std::string(parts.front())};
  if (parts.size() != 3 || !key || !parse_number(parts[1], end.tokens, 10)) {
    return std::nullopt;
  }
  end.key = *key;
  return end.name() == name ? std::optional(end) : std::nullopt;
}

uint64_t tag_of(const Digest& node) {
  uint64_t tag = 0;
  for (size_t i = 0; i < kTagDigits / 2; ++i) {
    tag = tag << 8U | static_cast<uint8_t>(node[i]);
  }
  return tag;
}

std::string BundleName::text() const {
  constexpr uint64_t kLatestMs = (uint64_t{1} << (4 * kTimeDigits)) - 1;
  std::string text = fmt::format("{:0{}x}-", std::min(time_ms, kLatestMs), kTimeDigits);
  for (const uint64_t tag : tags) {
    text += fmt::format("{:0{}x}", tag, kTagDigits);
  }
  return text;
}

std::optional<BundleName> BundleName::parse(std::string_view text) {
  BundleName name;
  bool is_valid = parse_number(text.substr(0, kTimeDigits), name.time_ms, 16);
  for (size_t at = kTimeDigits + 1; is_valid && at < text.size() && name.tags.size() < kMaxBundleBlocks;
       at += kTagDigits) {
    is_valid = parse_number(text.substr(at, kTagDigits), name.tags.emplace_back(), 16);
  }
  return is_valid && !name.tags.empty() && name.text() == text ? std::optional(name) : std::nullopt;
}

std::string folder_of_namespace(std::string_view name) {
  const bool is_plain = !name.empty() && name.size() <= 64 && std::ranges::all_of(name, [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '-' || c == '_';
  });
  return is_plain ? std::string(name) : "x." + to_hex(util::Sha256().raw(util::as_bytes(name)).finish());
}

std::string common_prefix(const store::ModelFilter& filter) {
  std::string prefix(kDataFolder);
  if (filter.namespace_name) {
    prefix += folder_of_namespace(*filter.namespace_name) + "/";
    prefix += filter.manifest ? to_hex(*filter.manifest) + "/" : "";
  }
  return prefix;
}

Folder::Folder(const store::ModelNamespace& scope, int64_t generation)
    : path_(fmt::format("{}{}/{}/{:016x}/", kDataFolder, folder_of_namespace(scope.namespace_name),
                        to_hex(scope.manifest), generation)) {}

Folder::Folder(const Place& place) : path_(place.folder) {}

std::optional<Place> Place::parse(std::string_view name) {
  const std::vector<std::string_view> parts = split(name, '/');
  if (parts.size() < 5 || !name.starts_with(kDataFolder)) {
    return std::nullopt;
  }
  Place place{.folder = std::string(name.substr(0, parts[4].begin() - name.begin())),
              .namespace_folder = std::string(parts[1]),
              .is_manifest = parts.size() == 5 && parts[4] == "manifest"};
  const auto manifest = store::parse_digest(parts[2]);
  const auto key = parts.size() > 5 ? store::parse_digest(parts[5]) : std::nullopt;
  const bool is_block = key && parts.size() == 6 && (parts[4] == "b" || parts[4] == "k");
  place.is_end = key && parts.size() == 7 && parts[4] == "c" && End::parse(parts[6]);
  if (auto bundle = parts.size() == 6 && parts[4] == "kb" ? BundleName::parse(parts[5]) : std::nullopt) {
    place.is_bundle = true;
    place.tags = std::move(bundle->tags);
  } else if (is_block && parts[4] == "k") {
    place.tags = {tag_of(*key)};
  }
  if (!manifest || !parse_number(parts[3], place.generation, 16) ||
      !(place.is_manifest || is_block || place.is_end || place.is_bundle)) {
    return std::nullopt;
  }
  place.manifest = *manifest;
  place.key = key.value_or(Digest{});
  return place;
}

}  // namespace statecache::remote
