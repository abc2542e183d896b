// Who calls the daemon, and how long calls take. Thread-safe.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace statecache::daemon {

// The connections with one name in one namespace.
struct ClientRecord {
  std::string name;
  std::string namespace_name;
  uint64_t connections = 0;
  uint64_t lookups = 0;
  uint64_t hits = 0;
  uint64_t lookup_tokens = 0;
  uint64_t hit_tokens = 0;
  uint64_t prompt_tokens = 0;
  uint64_t restored_tokens = 0;
  uint64_t read_bytes = 0;
  uint64_t puts = 0;
  uint64_t put_bytes = 0;
  uint64_t non_finite_puts = 0;
  uint64_t errors = 0;
  int64_t last_seen_us = 0;
};

class Clients {
 public:
  // Beyond this many, the one that has been gone longest is forgotten.
  static constexpr size_t kMaxDeparted = 1024;

  // The record lasts until the matching leave(). Change it through update() alone.
  ClientRecord& join(const std::string& namespace_name, const std::string& name);
  void leave(ClientRecord& client);
  void update(ClientRecord& client, const std::function<void(ClientRecord&)>& change);

  std::vector<ClientRecord> all() const;

 private:
  mutable std::mutex mutex_;
  std::map<std::pair<std::string, std::string>, ClientRecord> records_;
  size_t departed_ = 0;
};

enum class Call { Lookup, Read, Put };
constexpr std::array<std::string_view, 3> kCallNames = {"lookup", "read", "put"};

class Latency {
 public:
  static constexpr std::array kBoundsSeconds = {0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025,
                                                0.05,   0.1,     0.25,   0.5,   1.0,    2.5,   10.0};

  struct Summary {
    uint64_t count = 0;
    double sum_seconds = 0;
    std::array<uint64_t, kBoundsSeconds.size()> at_most{};  // the calls within each bound
    double p50_seconds = 0;                                 // of the latest calls
    double p99_seconds = 0;
  };

  void add(std::chrono::steady_clock::time_point started);
  Summary summary() const;

 private:
  mutable std::mutex mutex_;
  Summary totals_;
  std::array<double, 512> latest_seconds_{};
};

}  // namespace statecache::daemon
