// Whether the store would take a request's state. A plain value.
#pragma once

#include <cstdint>
#include <string>

#include "statecache/manifest.h"

namespace statecache {

// It describes this moment and reserves nothing, so a later put can still be refused.
struct Admission {
  bool admitted = false;
  PayloadSize size;             // the request's peak
  uint64_t fitting_tokens = 0;  // a length that would be taken: the request's own if it is admitted
  std::string reason;           // why it isn't; empty if it is

  bool operator==(const Admission&) const = default;
};

}  // namespace statecache
