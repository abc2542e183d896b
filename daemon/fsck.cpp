#include "daemon/fsck.h"

#include <fmt/core.h>
#include <grp.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "daemon/admin/commands.h"
#include "store/fsck.h"
#include "util/fail.h"
#include "util/log.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::daemon {
namespace {

void print_for_people(const std::string& data_dir, const store::Findings& found, bool repair) {
  for (const std::string& fault : found.faults) {
    fmt::print("{}\n", fault);
  }
  if (found.fault_count > found.faults.size()) {
    fmt::print("and {} more\n", found.fault_count - found.faults.size());
  }
  fmt::print("checked {} block files ({}) in {}\n", found.blocks.files,
             util::format_bytes(found.blocks.bytes), util::printable(data_dir));
  if (found.leftover_files > 0) {
    fmt::print("{} files of unfinished puts {}\n", found.leftover_files,
               repair ? "were deleted" : "will go at the next start");
  }
  if (found.fault_count == 0) {
    fmt::print("the store is clean\n");
  } else {
    fmt::print("{} {} fault{}{}\n", repair ? "repaired" : "found", found.fault_count,
               found.fault_count == 1 ? "" : "s",
               repair ? "; what was damaged is gone" : "; `statecache fsck --repair` drops what is damaged");
  }
}

// Files that root created would keep the store's own daemon from starting.
Status become_owner(const std::string& data_dir) {
  struct stat status {};
  if (::geteuid() != 0 || ::stat(data_dir.c_str(), &status) != 0 || status.st_uid == 0) {
    return {};
  }
  if (::setgroups(0, nullptr) != 0 || ::setgid(status.st_gid) != 0 || ::setuid(status.st_uid) != 0) {
    return util::os_error(ErrorCode::Refused, "can't become the store's owner", errno);
  }
  return {};
}

Result<store::Findings> examine(const Config& config, bool repair) {
  SC_TRY(repair ? become_owner(config.directories.disks.front()) : Status());
  return (repair ? store::repair_store : store::check_store)(config.directories,
                                                             config.store.memory_bytes > 0);
}

}  // namespace

int run_fsck(const Config& config, bool repair, bool as_json) {
  ::umask(0077);
  log::set_level(log::Level::Error);  // the report says it all
  const auto found = examine(config, repair);
  if (!found) {
    fmt::print(as_json ? stdout : stderr, "{}",
               as_json ? admin::error_answer(found.error())
                       : fmt::format("statecached: {}\n", found.error().message));
    return found.error().code == ErrorCode::InvalidArgument ? 2 : 3;
  }
  if (as_json) {
    const nlohmann::ordered_json fields = {{"ok", true},
                                           {"clean", found->fault_count == 0},
                                           {"repaired", repair && found->fault_count > 0},
                                           {"checked_files", found->blocks.files},
                                           {"checked_bytes", found->blocks.bytes},
                                           {"damaged_files", found->blocks.damaged_files},
                                           {"leftover_files", found->leftover_files},
                                           {"fault_count", found->fault_count},
                                           {"faults", found->faults}};
    fmt::print("{}\n", fields.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace));
  } else {
    print_for_people(fmt::to_string(fmt::join(config.directories.disks, ", ")), *found, repair);
  }
  return found->fault_count == 0 || repair ? 0 : 1;
}

}  // namespace statecache::daemon
