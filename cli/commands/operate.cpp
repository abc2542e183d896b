// The admin commands that act on the whole store or the daemon.
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <thread>

#include "cli/admin.h"
#include "cli/progress.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"
#include "util/units.h"

namespace statecache::cli {
namespace {

constexpr std::chrono::seconds kPollWait{1};
constexpr std::chrono::milliseconds kExitPollPeriod{20};
constexpr std::chrono::milliseconds kDrainPollPeriod{200};
constexpr std::chrono::seconds kDrainPatience{120};

// Shows the progress that `status` reports for the command meanwhile.
Result<Answer> run_job(const Arguments& arguments, const std::string& command,
                       const std::string& words = "") {
  const Progress progress(command, [&](Progress& shown) {
    const Result<Answer> status = ask_within(arguments, "status", kPollWait);
    for (const Answer& job : (status ? *status : Answer())["jobs"].items()) {
      if (job["command"].text() == command) {
        shown.done = job["done_bytes"].number();
        shown.total = job["total_bytes"].number();
      }
    }
  });
  return ask(arguments, command + words, kDiskWait);
}

Result<Report> run_verify(const Arguments& arguments) {
  SC_ASSIGN(const Answer answer, run_job(arguments, "verify"));
  const uint64_t damaged = answer["damaged_files"].number();
  return report_of(
      answer,
      fmt::format("checked {} ({}): {}\n", count_of(answer["checked_files"].number(), "file"),
                  util::format_bytes(answer["checked_bytes"].number()),
                  damaged == 0 ? "no file is damaged" : "dropped " + count_of(damaged, "damaged file")));
}

Result<Report> run_flush(const Arguments& arguments) {
  SC_ASSIGN(const Answer answer, run_job(arguments, "flush"));
  const uint64_t left = answer["memory_only_bytes"].number();
  return report_of(answer, left == 0
                               ? "everything is on the disk\n"
                               : fmt::format("everything is on the disk but {}, which is only in memory\n",
                                             util::format_bytes(left)));
}

Result<Report> run_snapshot(const Arguments& arguments) {
  // The daemon has a working directory of its own.
  const std::string directory = std::filesystem::absolute(arguments.text("directory"));
  SC_ASSIGN(const Answer answer, run_job(arguments, "snapshot", admin_word(directory)));
  return report_of(
      answer, fmt::format("copied {} ({}) to {}\n", count_of(answer["files"].number(), "file"),
                          util::format_bytes(answer["disk_bytes"].number()), answer["directory"].text()));
}

Result<Report> run_set(const Arguments& arguments) {
  std::string words;
  for (const std::string_view name : {"key", "value", "unit"}) {
    words += arguments.has(name) ? admin_word(arguments.text(name)) : "";
  }
  SC_ASSIGN(const Answer answer, run_job(arguments, "set", words));
  return report_of(answer, fmt::format("{} is {} until the next reload or restart\n", answer["key"].text(),
                                       answer["value"].text()));
}

Result<Report> run_reload(const Arguments& arguments) {
  SC_ASSIGN(const Answer answer, run_job(arguments, "reload"));
  std::string text;
  for (const Answer& key : answer["changed"].items()) {
    text += fmt::format("changed {}\n", key.text());
  }
  for (const Answer& key : answer["needs_restart"].items()) {
    text += fmt::format("{} changes only with a restart\n", key.text());
  }
  return report_of(answer, text.empty() ? "nothing changed\n" : text);
}

// The daemon has a working directory of its own.
std::string disk_flag(const Arguments& arguments) {
  return " --disk" + admin_word(std::filesystem::absolute(arguments.text("--disk")).string());
}

// The daemon goes on by itself if this is interrupted.
Result<Report> drain_disk(const Arguments& arguments) {
  SC_ASSIGN(const Answer answer, ask(arguments, "drain" + disk_flag(arguments)));
  const std::string path = answer["disk"].text();
  Progress progress("draining");
  uint64_t least_left = UINT64_MAX;
  auto deadline = std::chrono::steady_clock::now() + kDrainPatience;
  while (true) {
    SC_ASSIGN(const Answer status, ask(arguments, "status"));
    const std::vector<Answer> disks = status["disks"].items();
    const auto disk = std::ranges::find(disks, path, [](const Answer& each) { return each["path"].text(); });
    const std::string state = disk == disks.end() ? "gone" : (*disk)["state"].text();
    if (state != "draining" && state != "read_only") {
      return util::fail(ErrorCode::Refused, "{} can't be emptied just now: it is {}", path, state);
    }
    const uint64_t left = (*disk)["file_bytes"].number();
    if (left == 0 && (*disk)["has_index"].text() != "true" && status["state"].text() != "loading") {
      SC_TRY(ask(arguments, "flush", kDiskWait));
      return report_of(answer,
                       fmt::format("{} is empty; take it out of data_dir before the next start\n", path));
    }
    progress.total = std::max<uint64_t>(progress.total, left);
    progress.done = progress.total - left;
    if (left < least_left) {
      least_left = left;
      deadline = std::chrono::steady_clock::now() + kDrainPatience;
    } else if (std::chrono::steady_clock::now() >= deadline) {
      return util::fail(ErrorCode::DeadlineExceeded,
                        "{} still holds {}, and nothing has moved for {}; see the daemon's log", path,
                        util::format_bytes(left), util::exact_duration(kDrainPatience));
    }
    std::this_thread::sleep_for(kDrainPollPeriod);
  }
}

Result<Report> run_drain(const Arguments& arguments) {
  if (arguments.has("--disk")) {
    return drain_disk(arguments);
  }
  SC_ASSIGN(const Answer answer, ask(arguments, "drain"));
  return report_of(answer, fmt::format("draining: new puts are refused; {} in flight\n",
                                       count_of(answer["puts_in_flight"].number(), "put")));
}

Result<Report> run_resume(const Arguments& arguments) {
  if (arguments.has("--disk")) {
    SC_ASSIGN(const Answer answer, ask(arguments, "resume" + disk_flag(arguments)));
    return report_of(answer, fmt::format("{} accepts new files again\n", answer["disk"].text()));
  }
  SC_ASSIGN(const Answer answer, ask(arguments, "resume"));
  return report_of(answer, "the daemon accepts puts again\n");
}

// Whether a statecached with that pid can be seen from here, and still holds its files.
bool is_running(uint64_t pid) {
  std::string status;
  std::getline(std::ifstream(fmt::format("/proc/{}/status", pid)), status, '\0');
  const auto has = [&](std::string_view line) { return status.find(line) != std::string::npos; };
  return has("Name:\tstatecached\n") && !(has("State:\tZ") && has("Threads:\t1\n"));
}

Result<Report> run_shutdown(const Arguments& arguments) {
  SC_ASSIGN(const auto timeout, arguments.duration("--timeout"));
  const std::chrono::milliseconds wait = timeout.value_or(kIndexWait);
  const auto deadline = std::chrono::steady_clock::now() + wait;
  SC_ASSIGN(const Answer status, ask(arguments, "status"));
  const uint64_t pid = status["pid"].number();
  // The process is the better sign: it outlives its socket, and under socket activation a question would
  // start it again. But one in a container can't be seen.
  const bool is_visible = is_running(pid);
  const auto is_gone = [&] {
    if (is_visible) {
      return !is_running(pid);
    }
    const Result<Answer> now = ask_within(arguments, "status", kPollWait);
    return now ? (*now)["pid"].number() != pid ||
                     (*now)["uptime_seconds"].number() < status["uptime_seconds"].number()
               : now.error().code == ErrorCode::Unavailable;
  };
  SC_ASSIGN(const Answer answer, ask(arguments, "shutdown"));
  const Progress progress("stopping");
  while (!is_gone()) {
    if (std::chrono::steady_clock::now() >= deadline) {
      return util::fail(ErrorCode::DeadlineExceeded, "the daemon (pid {}) is still stopping after {}", pid,
                        util::exact_duration(wait));
    }
    std::this_thread::sleep_for(kExitPollPeriod);
  }
  return report_of(answer, "the daemon has stopped\n");
}

}  // namespace

Command verify_command() {
  return {"verify", "Verify every file's checksums, and drop the damaged files", {}, run_verify};
}

Command flush_command() {
  return {"flush", "Sync all state and last-use times to disk", {}, run_flush};
}

Command snapshot_command() {
  return {"snapshot",
          "Copy the store into a directory while the daemon keeps serving",
          {{"directory", "DIR", "A missing or empty directory", true}},
          run_snapshot};
}

Command set_command() {
  return {"set",
          "Change a setting until the next reload or restart",
          {{"key", "KEY", "The setting's name, such as capacity or log_level", true},
           {"value", "VALUE", "Such as 20G or debug"},
           {"unit", "UNIT", "The value's unit, if you write it as a separate word"}},
          run_set};
}

Command reload_command() {
  return {"reload", "Read the config file again", {}, run_reload};
}

Command drain_command() {
  return {"drain",
          "Refuse new puts and keep serving reads, or empty one disk",
          {{"--disk", "DIR", "Move this disk's files to the other disks, and wait until it is empty"}},
          run_drain};
}

Command resume_command() {
  return {"resume",
          "Accept puts again after a drain",
          {{"--disk", "DIR", "Stop draining this disk"}},
          run_resume};
}

Command shutdown_command() {
  return {"shutdown", "Stop the daemon, and wait until it exits", {}, run_shutdown};
}

}  // namespace statecache::cli
