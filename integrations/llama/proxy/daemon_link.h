// The proxy's calls to the daemon. Thread-safe. Puts run on a thread of its own, which also finds out when a
// daemon that stalled is back, so that no request has to.
#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "llama/proxy/counters.h"
#include "llama/proxy/ram_cache.h"

namespace statecache::proxy {

class DaemonLink {
 public:
  // Each replica gets a client name of its own.
  DaemonLink(const ClientOptions& options, size_t replicas, Counters& counters);

  bool is_up() const { return is_up_; }
  // Gives the thread something to ask the daemon about.
  void watch(const std::shared_ptr<const Examined>& cache);

  // Nothing on a fault, which it reports.
  std::optional<Hit> look_up(size_t replica, const Examined& cache, const Query& query, uint64_t request);
  Status read(const Hit& hit, const Examined& cache, const Query& query, SlotFile& file) const;
  SpareFile& spare_file() { return spare_file_; }

  // It never waits.
  void send_outcome(size_t replica, const Examined& cache, const Outcome& outcome) const;

  // Queues a put at each of those lengths. The file's tokens must be the content's.
  void put(size_t replica, std::shared_ptr<const Examined> cache, SavedSlot saved,
           std::vector<uint64_t> lengths);
  uint64_t queued_puts();
  void drain(Clock::time_point deadline);

  // Logs a fault, unless one was logged a moment ago.
  void report(std::string_view action, const Error& error);

 private:
  struct Upload {
    size_t replica = 0;
    std::shared_ptr<const Examined> cache;
    SavedSlot saved;
    std::vector<uint64_t> lengths;
  };

  void run(const std::stop_token& stop);
  Status upload(const Upload& upload);
  void note_fault(const Error& error);

  Counters& counters_;
  SpareFile spare_file_;
  std::vector<Client> clients_;
  std::chrono::milliseconds lookup_timeout_;
  std::atomic<bool> is_up_ = true;
  std::atomic<bool> is_stalled_ = false;
  std::atomic<Clock::time_point> quiet_until_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Upload> uploads_;  // the first is running
  uint64_t queued_bytes_ = 0;
  std::shared_ptr<const Examined> watched_;
  std::jthread thread_;
};

}  // namespace statecache::proxy
