#include "daemon/metrics/activity.h"

#include <algorithm>

#include "util/clock.h"

namespace statecache::daemon {

ClientRecord& Clients::join(const std::string& namespace_name, const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto [found, is_new] =
      records_.try_emplace({namespace_name, name}, ClientRecord{name, namespace_name});
  ClientRecord& client = found->second;
  departed_ -= client.connections++ == 0 && !is_new ? 1 : 0;
  client.last_seen_us = util::now_us();
  return client;
}

void Clients::leave(ClientRecord& client) {
  const std::lock_guard lock(mutex_);
  if (--client.connections == 0 && ++departed_ > kMaxDeparted) {
    records_.erase(std::ranges::min_element(records_, {}, [](const auto& item) {
      return std::pair(item.second.connections, item.second.last_seen_us);
    }));
    --departed_;
  }
}

void Clients::update(ClientRecord& client, const std::function<void(ClientRecord&)>& change) {
  const std::lock_guard lock(mutex_);
  change(client);
  client.last_seen_us = util::now_us();
}

std::vector<ClientRecord> Clients::all() const {
  const std::lock_guard lock(mutex_);
  std::vector<ClientRecord> clients;
  clients.reserve(records_.size());
  for (const auto& [key, client] : records_) {
    clients.push_back(client);
  }
  return clients;
}

void Latency::add(std::chrono::steady_clock::time_point started) {
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  const std::lock_guard lock(mutex_);
  latest_seconds_[totals_.count++ % latest_seconds_.size()] = seconds;
  totals_.sum_seconds += seconds;
  for (size_t i = 0; i < kBoundsSeconds.size(); ++i) {
    totals_.at_most[i] += seconds <= kBoundsSeconds[i] ? 1 : 0;
  }
}

Latency::Summary Latency::summary() const {
  std::unique_lock lock(mutex_);
  Summary summary = totals_;
  std::vector<double> latest(latest_seconds_.begin(),
                             latest_seconds_.begin() + std::min(totals_.count, latest_seconds_.size()));
  lock.unlock();
  if (!latest.empty()) {
    std::ranges::sort(latest);
    summary.p50_seconds = latest[latest.size() / 2];
    summary.p99_seconds = latest[latest.size() * 99 / 100];
  }
  return summary;
}

}  // namespace statecache::daemon
