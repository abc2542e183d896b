// Moves state between a claimed slot and the daemon. Thread-safe. A fault of the daemon is only a miss.
#pragma once

#include <atomic>

#include "llama/pool.h"
#include "statecache/capture.h"

namespace statecache::proxy {

struct Prepared {
  uint64_t restored_tokens = 0;
  uint64_t stored_tokens = 0;  // how much of the prompt the daemon has
  bool has_daemon = false;
};

class SlotCache {
 public:
  explicit SlotCache(const ClientOptions& options)
      : client_(options), queue_(client_), lookup_timeout_(options.lookup_timeout) {}

  // Leaves the slot fit for the prompt, with as much of it as can be had. It fails only if the server does.
  Result<Prepared> prepare(Pool::Claim& claim, const Prompt& prompt, int caller_fd);

  // After the server has answered, with the number of tokens that it generated if that is known.
  void finish(Pool::Claim& claim, const Prompt& prompt, const Prepared& prepared,
              std::optional<uint64_t> generated);

  const CaptureQueue& queue() const { return queue_; }
  Json counts() const;

 private:
  std::optional<Hit> look_up(const Manifest& manifest, const Prompt& prompt);
  Status restore(Pool::Claim& claim, const Hit& hit, const Prompt& prompt);
  Status save(Pool::Claim& claim, const Prompt& prompt, bool has_daemon);
  void report(std::string_view action, const Error& error);

  Client client_;
  CaptureQueue queue_;
  std::chrono::milliseconds lookup_timeout_;
  std::atomic<std::chrono::steady_clock::time_point> resting_until_;
  std::atomic<std::chrono::steady_clock::time_point> quiet_until_;
  std::atomic<uint64_t> saves_ = 0;
  std::atomic<uint64_t> skipped_saves_ = 0;
  std::atomic<uint64_t> failed_saves_ = 0;
  std::atomic<uint64_t> restores_ = 0;
  std::atomic<uint64_t> restored_tokens_ = 0;
};

}  // namespace statecache::proxy
