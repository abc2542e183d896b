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
  // The bucket has it, or without one the directory. So no daemon will share that state again.
  bool reached = false;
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

struct PeerStats {
  std::string url;           // of the directory, without its password
  std::string fleet;         // a short hash of the secret, by which operators can compare daemons
  std::string address;       // that is announced; empty for none
  std::string failure;       // of the directory; empty while it works
  std::string pull_failure;  // the latest, for a while
  bool is_announcing = false;
  uint64_t pending_clears = 0;
  uint64_t lookups = 0;
  uint64_t late_lookups = 0;
  uint64_t pulls = 0;
  uint64_t failed_pulls = 0;
  uint64_t pulled_bytes = 0;
  uint64_t served_hits = 0;
  uint64_t served_bytes = 0;
  uint64_t busy_answers = 0;
  uint64_t directory_commands = 0;
  uint64_t directory_sent_bytes = 0;
  uint64_t directory_received_bytes = 0;
};

}  // namespace statecache::remote
