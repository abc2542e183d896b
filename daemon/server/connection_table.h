// Keeps the data connections within their limit. Thread-safe.
#pragma once

#include <atomic>
#include <chrono>
#include <list>
#include <memory>
#include <mutex>

namespace statecache::daemon {

class ConnectionTable {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // A connection's place, which it keeps up to date, and gives up before it closes its socket.
  struct ConnectionSlot {
    int fd = -1;
    // From this time on, a newcomer to a full table may displace the connection.
    std::atomic<Time> yields_at = Time::max();
  };

  // Null if the table is full of connections that are at work. Otherwise the one that has been idle longest
  // may be shut down to make room; its client connects again when it needs to.
  std::shared_ptr<ConnectionSlot> admit(int fd, size_t limit, Time yields_at);
  void leave(const std::shared_ptr<ConnectionSlot>& slot);

 private:
  std::mutex mutex_;
  std::list<std::shared_ptr<ConnectionSlot>> slots_;
};

}  // namespace statecache::daemon
