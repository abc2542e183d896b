// The check itself is the daemon's, so that the CLI needn't link the store.
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "cli/command.h"
#include "util/fail.h"

namespace statecache::cli {
namespace {

constexpr const char* kDaemon = "statecached";

Result<Report> run_fsck(const Arguments& arguments) {
  std::vector<std::string> words = {kDaemon, "--fsck", arguments.has("--repair") ? "repair" : "check"};
  for (const char* flag : {"--data-dir", "--config"}) {
    if (arguments.has(flag)) {
      words.insert(words.end(), {flag, arguments.text(flag)});
    }
  }
  if (arguments.has("--json")) {
    words.emplace_back("--json");
  }
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) {
    pointers[i] = words[i].data();
  }
  std::error_code error;
  std::filesystem::path beside = std::filesystem::read_symlink("/proc/self/exe", error);
  if (!error) {
    ::execv(beside.replace_filename(kDaemon).c_str(), pointers.data());
  }
  ::execvp(kDaemon, pointers.data());
  return util::os_error(ErrorCode::Io, "can't run statecached, from beside this program or from PATH", errno);
}

}  // namespace

Command fsck_command() {
  return {"fsck",
          "Check or repair a store that no daemon is using",
          {{"--data-dir", "DIR", "The store's directory; by default the daemon's data_dir"},
           {"--config", "FILE", "The daemon's config file"},
           {"--repair", "", "Repair the faults that are found"}},
          run_fsck};
}

}  // namespace statecache::cli
