#pragma once

#include "remote/context.h"

namespace statecache::remote {

// Writes those objects of a stored prefix that the bucket lacks. Unless it fails with Unavailable or Busy, no
// later try would do better. Thread-safe.
Status upload_prefix(Context& context, const store::PrefixRef& prefix);

}  // namespace statecache::remote
