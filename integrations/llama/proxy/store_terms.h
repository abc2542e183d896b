// Whether, and for how long, a request's state may be stored. A plain value.
#pragma once

#include <chrono>

#include "llama/proxy/json.h"
#include "statecache/error.h"

namespace statecache::proxy {

struct StoreTerms {
  // From the member "statecache" of a request's body, which may be null.
  static Result<StoreTerms> parse(const Json& options);

  bool may_store = true;                      // in the daemon or the RAM cache
  std::chrono::milliseconds time_to_live{0};  // as in PutOptions, and so is the next
  std::string user_salt;
};

}  // namespace statecache::proxy
