// Lays text out for a terminal. All text must be printable already. Plain values.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace statecache::cli {

constexpr size_t kPageColumns = 80;

struct Column {
  enum class Kind : uint8_t {
    Text,
    Name,    // cut short where the table would be too wide
    Number,  // set flush right
  };
  std::string_view title;
  Kind kind = Kind::Text;
};

class Table {
 public:
  explicit Table(std::vector<Column> columns);

  void add(std::vector<std::string> cells) { rows_.push_back(std::move(cells)); }
  const std::vector<Column>& columns() const { return columns_; }
  const std::vector<std::vector<std::string>>& rows() const { return rows_; }  // the titles first
  bool is_empty() const { return rows_.size() == 1; }

  // The titles, then a line for each row.
  std::vector<std::string> lines(size_t max_columns = kPageColumns) const;
  std::string text() const;

 private:
  std::vector<Column> columns_;
  std::vector<std::vector<std::string>> rows_;
};

// Text that is too wide ends in "~".
std::string cut(std::string_view text, size_t max_columns);
// Whole lines of at most kPageColumns, broken at spaces.
std::string wrap(std::string_view text);
// Such as "[####......]".
std::string bar(uint64_t part, uint64_t whole, size_t cells);

std::string short_id(std::string_view id);
// Such as "950", "12.3k" and "4.1M".
std::string short_count(double count);
// Such as "45s", "12m" and "3h20m".
std::string short_duration(uint64_t seconds);
// The same for work, which may be short: "0.25 s", "12.5 min" and "310.0 h".
std::string time_of(double seconds);
// The time since one such as "2026-01-31T12:00:00Z".
std::string short_age(const std::string& time);
// Such as "87.5%"; "-" if the whole is 0.
std::string percent(uint64_t part, uint64_t whole);

}  // namespace statecache::cli
