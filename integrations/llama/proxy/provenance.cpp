#include "llama/proxy/provenance.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>
#include <utility>

#include "util/fail.h"
#include "util/text.h"

namespace statecache::proxy {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxLinks = 40;
constexpr int64_t kSecondNs = 1'000'000'000;
// Files' times and processes' come from clocks that lag by up to this much.
constexpr int64_t kTickNs = 10'000'000;

// A path's file, and each link on the way to it: one can be pointed at a file that is older than the server.
struct Route {
  std::string stamp;
  int64_t changed_ns = 0;
  int links = 0;

  explicit Route(const fs::path& path) { follow(path); }

 private:
  void follow(const fs::path& path) {
    fs::path walked;
    for (const fs::path& part : path) {
      walked /= part;
      struct stat status {};
      if (::lstat(walked.c_str(), &status) != 0 || S_ISDIR(status.st_mode)) {
        continue;
      }
      const int64_t ns = status.st_ctim.tv_sec * kSecondNs + status.st_ctim.tv_nsec;
      stamp += fmt::format("{}-{}-{};", status.st_dev, status.st_ino, ns);
      changed_ns = std::max(changed_ns, ns);
      if (std::error_code ignored; S_ISLNK(status.st_mode) && ++links <= kMaxLinks) {
        follow(walked.parent_path() / fs::read_symlink(walked, ignored));
      }
    }
  }
};

int64_t now_ns(clockid_t clock) {
  timespec now{};
  ::clock_gettime(clock, &now);
  return now.tv_sec * kSecondNs + now.tv_nsec;
}

std::vector<std::string> words_of(const std::string& line) {
  std::istringstream stream(line);
  return {std::istream_iterator<std::string>(stream), {}};
}

// As /proc/PID/fd names them.
std::vector<fs::path> sockets_listening_on(unsigned long port) {
  constexpr size_t kAddress = 1;
  constexpr size_t kState = 3;
  constexpr size_t kInode = 9;
  std::vector<fs::path> sockets;
  for (const char* name : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    std::ifstream table(name);
    for (std::string line; std::getline(table, line);) {
      const std::vector<std::string> row = words_of(line);
      if (row.size() > kInode && row[kState] == "0A" &&
          row[kAddress].ends_with(fmt::format(":{:04X}", port))) {
        sockets.emplace_back(fmt::format("socket:[{}]", row[kInode]));
      }
    }
  }
  return sockets;
}

// Processes come and go meanwhile, which a range-for would throw on.
std::vector<fs::path> entries_of(const fs::path& directory) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error), end; !error && entry != end; entry.increment(error)) {
    entries.push_back(entry->path());
  }
  return entries;
}

std::optional<int64_t> process_started_ns(const fs::path& process) {
  constexpr size_t kStartTime = 19;  // counted from the end of the process's name
  std::string line;
  std::getline(std::ifstream(process / "stat"), line);
  const std::vector<std::string> fields = words_of(line.substr(line.rfind(')') + 1));
  if (fields.size() <= kStartTime) {
    return std::nullopt;
  }
  const int64_t ticks = std::strtoll(fields[kStartTime].c_str(), nullptr, 10);
  return now_ns(CLOCK_REALTIME) - now_ns(CLOCK_BOOTTIME) + ticks * (kSecondNs / ::sysconf(_SC_CLK_TCK));
}

}  // namespace

std::optional<int64_t> listener_started_ns(const std::string& address) {
  const auto sockets =
      sockets_listening_on(std::strtoul(address.c_str() + address.rfind(':') + 1, nullptr, 10));
  const auto is_listening = [&](const fs::path& descriptor) {
    std::error_code ignored;
    return std::ranges::count(sockets, fs::read_symlink(descriptor, ignored)) > 0;
  };
  for (const fs::path& process : entries_of("/proc")) {
    if (std::ranges::any_of(entries_of(process / "fd"), is_listening)) {
      return process_started_ns(process);
    }
  }
  return std::nullopt;
}

void Provenance::note_start(const std::vector<std::string>& paths) {
  started_ns_ = now_ns(CLOCK_REALTIME) - kTickNs;
  loaded_digests_.clear();
  stamps_at_start_.clear();
  for (const auto& list : {paths, std::exchange(seen_paths_, {})}) {
    for (const std::string& path : list) {
      stamps_at_start_[path] = Route(path).stamp;
    }
  }
}

void Provenance::note_upstream(std::optional<int64_t> started_ns) {
  started_ns_ = started_ns ? std::optional(*started_ns + kTickNs) : std::nullopt;
  loaded_digests_.clear();
}

bool Provenance::was_loaded(const model_files::FileDigest& file) const {
  if (const auto loaded = loaded_digests_.find(file.path); loaded != loaded_digests_.end()) {
    return loaded->second == file.sha256;
  }
  const Route route(file.path);
  // Having seen it before the start settles it, whatever its file system's clock says.
  if (const auto before = stamps_at_start_.find(file.path); before != stamps_at_start_.end()) {
    return before->second == route.stamp;
  }
  return !started_ns_ || route.changed_ns < *started_ns_;
}

Status Provenance::check(const std::vector<model_files::FileDigest>& files) {
  seen_paths_.clear();
  std::ranges::transform(files, std::back_inserter(seen_paths_), &model_files::FileDigest::path);
  for (const model_files::FileDigest& file : files) {
    if (!was_loaded(file)) {
      return util::fail(ErrorCode::Busy, "{} changed after the server started", util::quote(file.path));
    }
    loaded_digests_[file.path] = file.sha256;
  }
  return {};
}

}  // namespace statecache::proxy
