// Keeps one replica in service: starts its server if it is ours, examines it, and watches it.
#pragma once

#include <stop_token>

#include "llama/proxy/child.h"
#include "llama/proxy/pool.h"
#include "llama/proxy/provenance.h"

namespace statecache::proxy {

class Supervisor {
 public:
  Supervisor(Pool& pool, size_t replica, const CacheSettings& settings)
      : pool_(pool), replica_(replica), server_(pool.server(replica)), settings_(settings) {}

  // Until it is stopped. It fails only if a server that it started has never come up.
  Status run(const std::stop_token& stop);

 private:
  Status keep_running();
  Status start();
  void watch();
  void admit();
  Result<Examined> examine_server();
  void restart(const std::string& cause);
  Status send_lora_scales(const Request& request) const;
  bool is_another_run() const;
  void note_run(const std::string& instance);
  void withdraw(const std::string& cause);
  void report(const std::string& trouble);  // unless it was the last one

  Pool& pool_;
  size_t replica_;
  const Server& server_;
  const CacheSettings& settings_;

  std::unique_ptr<Child> child_;
  Launch launch_;
  std::optional<Error> obstacle_;  // why the child has the user's flags alone, and runs uncached
  bool has_checked_options_ = false;
  Clock::time_point next_start_;
  std::chrono::seconds restart_delay_{0};
  Provenance provenance_;
  std::optional<std::string> instance_;  // as in ServerFacts; nothing while the server is down

  bool was_ever_up_ = false;
  bool is_up_ = false;
  std::string last_report_;
};

}  // namespace statecache::proxy
