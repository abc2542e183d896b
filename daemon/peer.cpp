#include "daemon/peer.h"

#include <sys/socket.h>

#include <cerrno>

namespace statecache::daemon {
namespace {

std::vector<gid_t> supplementary_groups(int socket) {
  socklen_t bytes = 0;
  if (::getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, nullptr, &bytes) == 0 || errno != ERANGE) {
    return {};
  }
  std::vector<gid_t> groups(bytes / sizeof(gid_t));
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups.data(), &bytes) == 0 ? groups
                                                                                     : std::vector<gid_t>();
}

}  // namespace

Peer peer_of(int socket, bool is_local) {
  Peer peer{.is_local = is_local};
  ucred credentials{};
  socklen_t bytes = sizeof credentials;
  if (is_local && ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &bytes) == 0) {
    peer.user = credentials.uid;
    peer.groups = supplementary_groups(socket);
    peer.groups.push_back(credentials.gid);
  }
  return peer;
}

}  // namespace statecache::daemon
