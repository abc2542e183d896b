// What the tier tells an operator. Plain values.
#pragma once

#include <string>

#include "remote/s3/access_report.h"
#include "store/stats.h"

namespace statecache::remote {

struct Swept {
  uint64_t removed_objects = 0;
  uint64_t removed_bytes = 0;
  uint64_t objects = 0;  // that are left
  uint64_t bytes = 0;
};

// Of a clear or an eviction.
struct Cleared {
  store::Removed local;
  bool reached =
      false;  // the bucket has the clear or eviction, so no daemon will use or upload that state again
  Swept swept;
  std::string error;  // why it wasn't reached, or why objects are left
};

struct Stats {
  std::string url;
  std::string endpoint;
  std::string failure;  // empty while it works
  s3::AccessReport access;
  uint64_t queued_uploads = 0;
  uint64_t fetches = 0;
  uint64_t pending_clears = 0;
  uint64_t lookups = 0;
  uint64_t late_lookups = 0;
  uint64_t fetched_objects = 0;
  uint64_t uploaded_objects = 0;
  uint64_t damaged_objects = 0;
  uint64_t dropped_uploads = 0;
  uint64_t requests = 0;
  uint64_t failed_requests = 0;
  uint64_t skipped_requests = 0;
  uint64_t received_bytes = 0;
  uint64_t sent_bytes = 0;
};

}  // namespace statecache::remote
