#pragma once

#include <cstdint>

#include "util/bytes.h"

namespace statecache::util {

// 64-bit XXH3, on the widest vector unit that the processor has. It detects damage; it never
// identifies anything.
uint64_t checksum(Bytes bytes, uint64_t seed = 0);

}  // namespace statecache::util
