// Commands that the daemon answers on its admin socket.
#pragma once

#include <string>
#include <string_view>

#include "cli/command.h"

namespace statecache::cli {

// Sends the line. The report has the answer as it came, and its fields laid out for people. An answer
// that isn't "ok" is an error.
Result<Report> ask_daemon(std::string_view line, const Arguments& arguments);

// The second half of that.
Result<Report> report_of_answer(std::string_view answer);

}  // namespace statecache::cli
