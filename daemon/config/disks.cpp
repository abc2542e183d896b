#include "daemon/config/disks.h"

#include <sys/statvfs.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <filesystem>

#include "store/disk/data_dir.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/text_file.h"
#include "util/try.h"
#include "util/units.h"

namespace statecache::daemon {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxCapacityBytes = uint64_t{1} << 56;  // so that sums of them don't overflow

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> items;
  for (size_t begin = 0, end = 0; begin <= text.size(); begin = end + 1) {
    end = std::min(text.find_first_of(separators, begin), text.size());
    items.push_back(text.substr(begin, end - begin));
  }
  return items;
}

// A directory that is yet to be made lies on the file system of what is above it. One that fails is left to
// the store, which goes on without it.
uint64_t bytes_of(const Capacity& capacity, const std::string& directory) {
  if (capacity.percent == 0) {
    return std::min(capacity.bytes, kMaxCapacityBytes);
  }
  struct statvfs status {};
  fs::path path = store::plain_path(directory);
  while (::statvfs(path.c_str(), &status) != 0 && errno == ENOENT && path.has_relative_path()) {
    path = path.parent_path();
  }
  const auto total = static_cast<double>(status.f_blocks) * static_cast<double>(status.f_frsize);
  return std::max(static_cast<uint64_t>(total * capacity.percent / 100), store::kMinCapacityBytes);
}

}  // namespace

Status parse_data_dirs(std::string_view text, Config& config) {
  std::vector<std::string> disks;
  for (const std::string_view item : split(text, "\n")) {
    if (item.empty() || item.find('\0') != std::string_view::npos) {
      return util::invalid("expected a path");
    }
    const auto has = [&](std::string_view part) { return item.find(part) != std::string_view::npos; };
    if (std::error_code error;
        (has(",/") || has(", /") || has(":/") || item.starts_with('[')) && !fs::exists(item, error)) {
      return util::invalid(
          "expected one path; for several, repeat --data-dir, or write a list in the config file");
    }
    const fs::path path = store::plain_path(std::string(item));
    for (const std::string& earlier : disks) {
      const fs::path other = store::plain_path(earlier);
      if (const auto [mine, theirs] = std::ranges::mismatch(path, other);
          mine == path.end() || theirs == other.end()) {
        return util::invalid("{} and {} are the same directory, or one lies within the other",
                             util::quote(earlier), util::quote(item));
      }
    }
    if (disks.size() == store::kMaxDisks) {
      return util::invalid("expected at most {} directories", store::kMaxDisks);
    }
    disks.emplace_back(item);
  }
  config.directories.disks = std::move(disks);
  return {};
}

Result<Capacity> parse_capacity(std::string_view text) {
  Capacity capacity;
  if (text = util::trim(text); text.ends_with('%')) {
    text = util::trim(text.substr(0, text.size() - 1));
    const auto parsed = std::from_chars(text.begin(), text.end(), capacity.percent, std::chars_format::fixed);
    if (parsed.ptr != text.end() || !(capacity.percent >= 0.01 && capacity.percent <= 100)) {
      return util::invalid("expected a percentage from 0.01% to 100%");
    }
    return capacity;
  }
  SC_ASSIGN(capacity.bytes, util::parse_size(text));
  if (capacity.bytes < store::kMinCapacityBytes) {
    return util::invalid("expected at least {}", util::exact_size(store::kMinCapacityBytes));
  }
  return capacity;
}

Status parse_capacities(std::string_view text, Config& config) {
  std::vector<Capacity> capacities;
  // A comma between digits is part of a number, as in "1,5G", which the size's own error explains.
  const auto is_digit_at = [&](size_t at) { return at < text.size() && text[at] >= '0' && text[at] <= '9'; };
  const size_t comma = text.find(',');
  const bool has_comma_in_number = is_digit_at(comma - 1) && is_digit_at(comma + 1);
  for (const std::string_view item : split(text, has_comma_in_number ? "\n" : "\n,")) {
    SC_ASSIGN(capacities.emplace_back(), parse_capacity(item));
  }
  config.capacities = std::move(capacities);
  return {};
}

std::string to_string(const Capacity& capacity) {
  return capacity.percent > 0 ? fmt::format("{}%", capacity.percent) : util::exact_size(capacity.bytes);
}

Status resolve_capacities(Config& config) {
  const std::vector<std::string>& disks = config.directories.disks;
  if (config.capacities.size() != 1 && config.capacities.size() != disks.size()) {
    return util::invalid("capacity has {} values and data_dir has {}; give one for all, or one for each",
                         config.capacities.size(), disks.size());
  }
  store::Settings& store = config.store;
  store.disk_bytes.clear();
  store.capacity_bytes = 0;
  for (size_t disk = 0; disk < disks.size(); ++disk) {
    store.disk_bytes.push_back(bytes_of(config.capacities[disk % config.capacities.size()], disks[disk]));
    store.capacity_bytes += store.disk_bytes.back();
  }
  store.memory_bytes = bytes_of(config.memory_capacity, config.directories.memory);
  return {};
}

}  // namespace statecache::daemon
