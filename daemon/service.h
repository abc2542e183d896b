// The running daemon's state, which its sockets share. Thread-safe.
#pragma once

#include <atomic>
#include <list>
#include <memory>

#include "daemon/config/config.h"
#include "daemon/metrics/activity.h"
#include "daemon/metrics/trace_recorder.h"
#include "daemon/usage/ledger.h"
#include "store/store.h"

namespace statecache::daemon {

// Where the daemon really listens, with the ports that the system chose. Empty for nowhere.
struct Addresses {
  std::string socket;
  std::string admin_socket;
  std::string listen;
  std::string metrics_listen;
  std::string exposed;  // the TCP address for engines that needs the most protection
};

// A long admin command that is running.
struct Job {
  std::string command;
  uint64_t done_bytes = 0;
  uint64_t total_bytes = 0;
};

struct Reloaded {
  std::vector<std::string> changed;
  std::vector<std::string> needs_restart;  // keys that differ, and keep their old values
};

class Service {
 public:
  Service(ConfigSources sources, Config config, std::unique_ptr<store::Store> store,
          std::unique_ptr<remote::Tier> tier, Addresses addresses);

  store::Store& store() { return *store_; }
  // Null without one.
  remote::Tier* tier() const { return tier_.get(); }
  // Nothing without a bucket, or without a directory.
  std::optional<remote::Stats> bucket_stats() const { return tier_ ? tier_->bucket_stats() : std::nullopt; }
  std::optional<remote::PeerStats> peer_stats() const { return tier_ ? tier_->peer_stats() : std::nullopt; }
  Clients& clients() { return clients_; }
  usage::Meter& meter() { return meter_; }
  usage::Ledger& ledger() { return ledger_; }
  Refusals& refusals() { return refusals_; }
  const Refusals& refusals() const { return refusals_; }
  Latency& latency(Call call) { return latencies_[static_cast<size_t>(call)]; }
  const Addresses& addresses() const { return addresses_; }
  const std::string& config_file() const { return sources_.file; }
  std::chrono::duration<double> uptime() const { return std::chrono::steady_clock::now() - started_; }

  std::shared_ptr<const Config> config() const;
  // Null unless a trace is being recorded.
  std::shared_ptr<TraceRecorder> trace() const;
  // Starts or stops the trace, as the config says.
  Status follow_trace_file(const Config& config);
  // Reads the sources again, which undoes set(). After a failure nothing has changed.
  Result<Reloaded> reload();
  Result<const Setting*> set(std::string_view key, std::string_view text);

  // Runs `work`, and lists it among the jobs meanwhile.
  void run_job(std::string_view command, const std::function<void(const store::Progress&)>& work);
  std::vector<Job> jobs() const;

  std::atomic<bool> draining = false;
  std::atomic<uint64_t> connections = 0;
  std::atomic<uint64_t> refused_connections = 0;
  std::atomic<uint64_t> puts_in_flight = 0;
  std::atomic<uint64_t> non_finite_puts = 0;
  std::atomic<uint64_t> failed_reloads = 0;

 private:
  Status adopt(Config config);
  Result<Reloaded> reload_sources();

  const ConfigSources sources_;
  const std::unique_ptr<store::Store> store_;
  const std::unique_ptr<remote::Tier> tier_;
  const Addresses addresses_;
  const std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  Clients clients_;
  usage::Meter meter_;
  usage::Ledger ledger_{meter_, *store_};
  Refusals refusals_;
  std::array<Latency, kCallNames.size()> latencies_;

  std::mutex change_mutex_;   // held through a reload or a set
  mutable std::mutex mutex_;  // guards those below
  std::shared_ptr<const Config> config_;
  std::shared_ptr<TraceRecorder> trace_;
  std::list<Job> jobs_;
};

}  // namespace statecache::daemon
