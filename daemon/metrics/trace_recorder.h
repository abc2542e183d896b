// Records lookups and puts as a trace for `statecache simulate`. docs/eviction.md has the format.
// Thread-safe. A thread of its own hashes and writes, and what would have to wait for that is left out.
#pragma once

#include <unordered_set>

#include "store/requests.h"
#include "util/unique_fd.h"
#include "util/worker_thread.h"

namespace statecache::daemon {

class TraceRecorder {
 public:
  // It appends to the file.
  static Result<std::unique_ptr<TraceRecorder>> open(const std::string& path);
  TraceRecorder(util::UniqueFd file, uint64_t file_bytes, const Digest& secret);

  // The prompts are valid.
  void record_lookup(const std::string& namespace_name, const store::LookupRequest& request);
  void record_put(const std::string& namespace_name, const Manifest& manifest, Prompt prompt,
                  uint64_t reused_tokens, uint64_t stored_bytes);

 private:
  using MakeFields = std::function<std::string()>;

  // `make_fields` runs on the thread, and gives nothing for no line.
  void add_line(const Prompt& prompt, MakeFields make_fields);
  // For the thread. The model, the prompt's ids under that name, and the steps of its new blocks.
  std::string describe(std::string_view ids_name, const std::string& namespace_name, const Digest& manifest,
                       const Prompt& prompt);

  const util::UniqueFd file_;
  const Digest secret_;  // never stored, so that nobody can test a guess of a prompt against the trace
  const std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  std::atomic<uint64_t> waiting_tokens_ = 0;
  std::atomic<uint64_t> room_bytes_;
  // For the thread.
  std::unordered_set<uint64_t> described_blocks_;
  // Where a lookup has several manifests, the first stands for all. The others have 0.
  std::map<Digest, size_t> shards_;
  util::WorkerThread thread_;  // last, so that it ends first
};

}  // namespace statecache::daemon
