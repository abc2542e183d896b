// Records lookups as a trace for `statecache simulate`. Thread-safe, and no caller waits for the disk.
#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "statecache/manifest.h"
#include "statecache/prompt.h"
#include "util/unique_fd.h"

namespace statecache::daemon {

class TraceRecorder {
 public:
  // It appends to the file.
  static Result<std::unique_ptr<TraceRecorder>> open(const std::string& path);
  TraceRecorder(util::UniqueFd file, uint64_t file_bytes, const Digest& secret);

  // The prompt is valid.
  void record(std::string_view namespace_name, const Digest& manifest, const Prompt& prompt);

 private:
  void write_lines(const std::stop_token& stop);

  const util::UniqueFd file_;
  const Digest secret_;  // never stored, so that nobody can test a guess of a prompt against the trace
  const std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  std::mutex mutex_;
  std::condition_variable_any has_lines_;
  std::string lines_;
  uint64_t room_bytes_;
  std::jthread thread_;  // last, so that it stops first
};

}  // namespace statecache::daemon
