// What `statecache report` says, in the words that its text and its page share. Plain values, and all their
// text is printable.
#pragma once

#include <array>

#include "cli/answer.h"
#include "cli/table.h"

namespace statecache::cli {

// A part of the prompts' tokens.
struct Share {
  std::string_view name;
  uint64_t tokens = 0;
};

struct Cause {
  std::string name;
  uint64_t tokens = 0;
  std::string_view meaning;
  std::string_view advice;
};

// Of the totals, a period or a client: restored, in the engine's own cache, lost, and new.
std::array<Share, 4> shares_of(const Answer& totals);

class Savings {
 public:
  // The daemon's answers to `report` and to `list`.
  Savings(Answer report, Answer hottest) : report_(std::move(report)), hottest_(std::move(hottest)) {}

  Answer totals() const { return report_["totals"]; }
  Answer disk() const { return report_["disk"]; }
  std::vector<Answer> periods() const { return report_["periods"].items(); }
  std::string name_of(const Answer& period) const;
  std::string time_span() const;

  // Each is one or more sentences, or empty.
  std::string time_saved() const;
  std::string drop() const;
  std::string disk_use() const;
  std::string larger_disk() const;

  std::vector<Cause> causes() const;  // the greatest first
  Table hottest_prefixes() const;
  Table clients() const;

 private:
  std::string model_of(const Answer& manifest) const;

  Answer report_;
  Answer hottest_;
};

// One HTML page that needs no other file, and has no script.
std::string page_of(const Savings& savings);

}  // namespace statecache::cli
