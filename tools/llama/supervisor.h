// Keeps one replica in service: starts its server if it is ours, examines it, and watches it.
#pragma once

#include <set>
#include <stop_token>

#include "llama/child.h"
#include "llama/pool.h"

namespace statecache::proxy {

class Supervisor {
 public:
  Supervisor(Pool& pool, size_t replica, const CacheSettings& settings)
      : pool_(pool), replica_(replica), server_(pool.server(replica)), settings_(settings) {}

  // Until it is stopped. It fails only if a server that it started has never come up.
  Status run(const std::stop_token& stop);

 private:
  using Clock = std::chrono::steady_clock;

  Status keep_running();
  void watch();
  void admit();
  bool has_loaded(const std::vector<FileDigest>& files);
  void withdraw(const std::string& cause);

  Pool& pool_;
  size_t replica_;
  const Server& server_;
  const CacheSettings& settings_;

  std::unique_ptr<Child> child_;
  int64_t started_ns_ = 0;
  Clock::time_point next_start_;
  std::chrono::seconds restart_delay_{0};
  std::set<std::string> earlier_files_;  // the stamps of those that were there before the latest start

  bool was_ever_up_ = false;
  bool is_up_ = false;
  std::string last_report_;
  Clock::time_point next_examination_;  // of a replica that runs uncached
};

}  // namespace statecache::proxy
