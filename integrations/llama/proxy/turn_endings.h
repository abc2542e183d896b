// A chat template may open a reply with tokens that it leaves out of finished turns, such as "<think>". The
// next turn's prompt then parts before them. Thread-safe.
#pragma once

#include <map>
#include <mutex>

#include "llama/proxy/server.h"

namespace statecache::proxy {

class TurnEndings {
 public:
  // How many of the last tokens of that chat request's prompt the next turn's lacks. 0 if that can't be told.
  uint64_t dropped_tokens(const Server& server, const Json& chat_request);

 private:
  std::mutex mutex_;
  std::map<std::string, uint64_t> known_;  // by the request's options for the template
};

}  // namespace statecache::proxy
