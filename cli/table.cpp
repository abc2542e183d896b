#include "cli/table.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <numeric>

namespace statecache::cli {
namespace {

constexpr size_t kGap = 2;
constexpr size_t kMinNameColumns = 4;
constexpr size_t kShortIdDigits = 12;

// The columns of the character that starts with this byte. From U+3000 on most are wide, and to count a
// narrow one as wide can't make a line too long.
size_t columns_of(char first_byte) {
  const auto byte = static_cast<unsigned char>(first_byte);
  if (byte >= 0xe3) {
    return 2;
  }
  return (byte & 0xc0) == 0x80 ? 0 : 1;
}

size_t columns_of(std::string_view text) {
  return std::accumulate(text.begin(), text.end(), size_t{0},
                         [](size_t sum, char byte) { return sum + columns_of(byte); });
}

}  // namespace

Table::Table(std::vector<Column> columns) : columns_(std::move(columns)), rows_(1) {
  for (const Column& column : columns_) {
    rows_.front().emplace_back(column.title);
  }
}

std::vector<std::string> Table::lines(size_t max_columns) const {
  std::vector<size_t> widths(columns_.size());
  for (const auto& row : rows_) {
    for (size_t i = 0; i < widths.size(); ++i) {
      widths[i] = std::max(widths[i], std::min(columns_of(row.at(i)), max_columns));
    }
  }
  while (std::accumulate(widths.begin(), widths.end(), kGap * (widths.size() - 1)) > max_columns) {
    size_t* widest = nullptr;
    for (size_t i = 0; i < widths.size(); ++i) {
      if (columns_[i].kind == Column::Kind::Name &&
          widths[i] > (widest == nullptr ? kMinNameColumns : *widest)) {
        widest = &widths[i];
      }
    }
    if (widest == nullptr) {
      break;
    }
    --*widest;
  }
  std::vector<std::string> all;
  for (const auto& row : rows_) {
    std::string line;
    for (size_t i = 0; i < widths.size(); ++i) {
      const std::string cell = cut(row[i], widths[i]);
      const std::string padding(widths[i] - columns_of(cell), ' ');
      line += columns_[i].kind == Column::Kind::Number ? padding + cell : cell + padding;
      line.append(kGap, ' ');
    }
    all.push_back(cut(line.erase(line.find_last_not_of(' ') + 1), max_columns));
  }
  return all;
}

std::string Table::text() const {
  std::string all;
  for (const std::string& line : lines()) {
    all += line + "\n";
  }
  return all;
}

std::string cut(std::string_view text, size_t max_columns) {
  if (columns_of(text) <= max_columns) {
    return std::string(text);
  }
  size_t end = 0;
  for (size_t used = 0; used + columns_of(text[end]) < max_columns; ++end) {
    used += columns_of(text[end]);
  }
  return max_columns == 0 ? "" : std::string(text.substr(0, end)) + "~";
}

std::string wrap(std::string_view text) {
  std::string lines;
  while (!text.empty()) {
    size_t end = text.size() <= kPageColumns ? text.size() : text.rfind(' ', kPageColumns);
    end = std::min(end == std::string_view::npos ? text.find(' ') : end, text.size());
    lines.append(text.substr(0, end)).append("\n");
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return lines;
}

std::string bar(uint64_t part, uint64_t whole, size_t cells) {
  const double share = whole == 0 ? 0 : std::min(1.0, static_cast<double>(part) / static_cast<double>(whole));
  const auto filled = static_cast<size_t>(share * static_cast<double>(cells));
  return "[" + std::string(filled, '#') + std::string(cells - filled, '.') + "]";
}

std::string short_id(std::string_view id) {
  return std::string(id.substr(0, kShortIdDigits));
}

std::string short_count(double count) {
  if (count < 9999.5) {
    return fmt::format("{:.0f}", count);
  }
  std::string_view units = "kMGTPE";
  for (count /= 1000; count >= 999.95 && units.size() > 1; count /= 1000) {
    units.remove_prefix(1);
  }
  return fmt::format("{:.1f}{}", count, units.front());
}

std::string short_duration(uint64_t seconds) {
  const uint64_t minutes = seconds / 60;
  const uint64_t hours = minutes / 60;
  if (hours >= 24) {
    return fmt::format("{}d{}h", hours / 24, hours % 24);
  }
  if (hours > 0) {
    return fmt::format("{}h{}m", hours, minutes % 60);
  }
  return minutes > 0 ? fmt::format("{}m", minutes) : fmt::format("{}s", seconds);
}

std::string time_of(double seconds) {
  if (std::abs(seconds) < 120) {
    return fmt::format("{:.{}f} s", seconds, std::abs(seconds) < 10 ? 2 : 0);
  }
  return std::abs(seconds) < 7200 ? fmt::format("{:.1f} min", seconds / 60)
                                  : fmt::format("{:.1f} h", seconds / 3600);
}

std::string short_age(const std::string& time) {
  std::tm parts{};
  if (::strptime(time.c_str(), "%Y-%m-%dT%H:%M:%SZ", &parts) == nullptr) {
    return "-";
  }
  return short_duration(
      static_cast<uint64_t>(std::max<std::time_t>(0, std::time(nullptr) - ::timegm(&parts))));
}

std::string percent(uint64_t part, uint64_t whole) {
  return whole == 0 ? "-"
                    : fmt::format("{:.1f}%", 100 * static_cast<double>(part) / static_cast<double>(whole));
}

}  // namespace statecache::cli
