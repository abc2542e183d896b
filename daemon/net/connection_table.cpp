#include "daemon/net/connection_table.h"

#include <sys/socket.h>

#include <algorithm>

namespace statecache::daemon {

std::shared_ptr<ConnectionTable::Seat> ConnectionTable::admit(int fd, size_t limit, Time yields_at) {
  const std::lock_guard lock(mutex_);
  while (seats_.size() >= limit) {
    const auto idlest =
        std::ranges::min_element(seats_, {}, [](const auto& seat) { return seat->yields_at.load(); });
    if ((*idlest)->yields_at.load() > std::chrono::steady_clock::now()) {
      return nullptr;
    }
    ::shutdown((*idlest)->fd, SHUT_RDWR);
    seats_.erase(idlest);
  }
  const auto seat = std::make_shared<Seat>();
  seat->fd = fd;
  seat->yields_at = yields_at;
  return seats_.emplace_back(seat);
}

void ConnectionTable::leave(const std::shared_ptr<Seat>& seat) {
  const std::lock_guard lock(mutex_);
  seats_.remove(seat);
}

}  // namespace statecache::daemon
