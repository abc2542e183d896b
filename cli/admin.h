// Asks the daemon on its admin socket, unless the address for engines names another daemon. Safe to call from
// any thread.
#pragma once

#include <chrono>
#include <initializer_list>
#include <string>
#include <string_view>

#include "cli/answer.h"
#include "cli/command.h"

namespace statecache::cli {

// How long an answer may take, unless --timeout says otherwise.
constexpr std::chrono::seconds kQuickWait{30};
constexpr std::chrono::minutes kIndexWait{10};  // a daemon that has just started loads its index first
constexpr std::chrono::hours kDiskWait{24};     // the work grows with the store

Result<Answer> ask(const Arguments& arguments, std::string_view line,
                   std::chrono::milliseconds wait = kQuickWait);
// Whatever --timeout says.
Result<Answer> ask_within(const Arguments& arguments, std::string_view line, std::chrono::milliseconds wait);

// Each gives words to append to a line.
std::string admin_word(std::string_view word);
std::string admin_flags(const Arguments& arguments, std::initializer_list<std::string_view> names);

// The text for people, and for --json the answer as it came.
Report report_of(const Answer& answer, std::string text);

}  // namespace statecache::cli
