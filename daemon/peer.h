// Who is at the other end of a data connection, as far as the socket tells. A plain value.
#pragma once

#include <sys/types.h>

#include <optional>
#include <vector>

namespace statecache::daemon {

struct Peer {
  bool is_local = false;      // on the Unix socket
  std::optional<uid_t> user;  // only there, and from the kernel
  std::vector<gid_t> groups;  // the primary one and the supplementary ones
};

// Asks the kernel. What it won't tell is left out, and so grants nothing.
Peer peer_of(int socket, bool is_local);

}  // namespace statecache::daemon
