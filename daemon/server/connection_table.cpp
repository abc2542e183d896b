#include "daemon/server/connection_table.h"

#include <sys/socket.h>

#include <algorithm>

namespace statecache::daemon {

std::shared_ptr<ConnectionTable::ConnectionSlot> ConnectionTable::admit(int fd, size_t limit,
                                                                        Time yields_at) {
  const std::lock_guard lock(mutex_);
  while (slots_.size() >= limit) {
    const auto idlest =
        std::ranges::min_element(slots_, {}, [](const auto& slot) { return slot->yields_at.load(); });
    if ((*idlest)->yields_at.load() > std::chrono::steady_clock::now()) {
      return nullptr;
    }
    ::shutdown((*idlest)->fd, SHUT_RDWR);
    slots_.erase(idlest);
  }
  const auto slot = std::make_shared<ConnectionSlot>();
  slot->fd = fd;
  slot->yields_at = yields_at;
  return slots_.emplace_back(slot);
}

void ConnectionTable::leave(const std::shared_ptr<ConnectionSlot>& slot) {
  const std::lock_guard lock(mutex_);
  slots_.remove(slot);
}

}  // namespace statecache::daemon
