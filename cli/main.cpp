#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <exception>
#include <new>

#include "cli/command_line.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

Result<Report> run(std::span<const std::string> words) {
  try {
    SC_ASSIGN(const Invocation invocation, parse_command_line(words));
    if (invocation.command == nullptr) {
      return Report{.text = invocation.text, .json = succeeded().text("text", invocation.text).dump()};
    }
    return invocation.command->run(invocation.arguments);
  } catch (const std::bad_alloc&) {
    return Error{ErrorCode::Internal, "out of memory"};
  } catch (const std::exception& error) {
    return Error{ErrorCode::Internal, error.what()};
  }
}

bool print(std::FILE* stream, std::string_view text) {
  return std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0;
}

ExitStatus run_and_print(std::span<const std::string> words) {
  // Decided apart from the parser, since a line that doesn't parse gets its error as JSON too.
  const bool as_json = std::find(words.begin(), words.end(), "--json") != words.end();
  const Result<Report> result = run(words);
  const Report report = result ? *result : report_of(result.error());
  if (!result && !as_json) {
    print(stderr, report.text);
  } else if (!print(stdout, as_json ? report.json + "\n" : report.text)) {
    print(stderr, report_of(util::os_error(ErrorCode::Io, "can't write to standard output", errno)).text);
    return ExitStatus::Failed;
  }
  return report.status;
}

}  // namespace
}  // namespace statecache::cli

int main(int argc, char** argv) {
  // An output that passes the file size limit is then an error like a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  const std::vector<std::string> words(argv + std::min(argc, 1), argv + argc);
  return static_cast<int>(statecache::cli::run_and_print(words));
}
