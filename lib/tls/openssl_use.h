// Keeps OpenSSL harmless to the process that hosts it.
#pragma once

#include <string>

#include "statecache/error.h"

namespace statecache::protocol {

// Stands around every use of libssl, on the stack; scopes may nest. fork() and exit() wait for those of
// other threads, so a child finds none of OpenSSL's locks held, and its clean-up frees nothing that is in
// use. Never wait inside one. The thread's error queue is emptied at both ends.
class OpenSslUse {
 public:
  OpenSslUse();
  OpenSslUse(const OpenSslUse&) = delete;
  OpenSslUse& operator=(const OpenSslUse&) = delete;
  ~OpenSslUse();

  // Fails if OpenSSL must not be called, as in a static object's destructor after its clean-up.
  Status check() const;
  // OpenSSL's words for the first error in the queue.
  std::string reason() const;

 private:
  bool is_usable_ = false;
};

}  // namespace statecache::protocol
