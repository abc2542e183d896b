// Runs fetches on a few threads, and notices when their source is too slow to wait for. Thread-safe.
#pragma once

#include <atomic>
#include <list>
#include <optional>
#include <thread>
#include <vector>

#include <span>
#include "remote/wait.h"
#include "statecache/error.h"
#include "statecache/prompt.h"

namespace statecache::remote {

constexpr size_t kFetchThreads = 16;
constexpr size_t kMaxFetches = 256;             // waiting or running
constexpr uint64_t kMaxFetchBytes = 128 << 20;  // of the prompts and keys that those hold
constexpr uint32_t kLateSearchesToStopWaiting = 3;

// The memory that a waiting fetch holds.
uint64_t fetch_bytes_of(const Prompt& prompt);
uint64_t fetch_bytes_of(std::span<const std::string> keys);

class FetchQueue {
 public:
  using Clock = std::chrono::steady_clock;
  using Work = std::function<Status(const std::function<void()>& searched)>;

  FetchQueue();
  // Waits for those that are running.
  ~FetchQueue();

  // One that hasn't started within `time` is dropped, and a search that takes longer is late. Gives null if
  // there is no room, or if searches have been late. `then` follows the work, also if that was dropped.
  std::shared_ptr<Wait> start(Work work, uint64_t bytes, Clock::duration time,
                              std::function<void()> then = nullptr);
  size_t size() const;

 private:
  struct Fetch {
    Work work;
    std::function<void()> then;
    std::shared_ptr<Wait> wait;
    uint64_t bytes = 0;
    Clock::time_point deadline;
    bool is_judged = false;  // its search has counted as late or as timely
  };

  // Waits for one. Nothing once it is stopping.
  std::optional<std::list<Fetch>::iterator> take();
  void run(std::list<Fetch>::iterator fetch);
  void judge(Fetch& fetch) SC_REQUIRES(mutex_);

  std::atomic<bool> has_met_newer_ = false;
  mutable util::Mutex mutex_;
  util::CondVar changed_;
  std::list<Fetch> waiting_ SC_GUARDED_BY(mutex_);
  std::list<Fetch> running_ SC_GUARDED_BY(mutex_);
  uint64_t bytes_ SC_GUARDED_BY(mutex_) = 0;
  uint32_t late_searches_ SC_GUARDED_BY(mutex_) = 0;  // in a row
  bool stopping_ SC_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace statecache::remote
