// Carries out clients' hints. It owns no state. Thread-safe.
#pragma once

#include "store/read/lookups.h"
#include "store/read/read_ahead.h"
#include "store/write/committer.h"

namespace statecache::store {

class Hints {
 public:
  // It borrows them all.
  Hints(const SharedSettings& settings, Lookups& lookups, ReadAhead& read_ahead, Committer& committer)
      : settings_(settings), lookups_(lookups), read_ahead_(read_ahead), committer_(committer) {}

  // The first two give the tokens of the hits that they applied to.
  Result<uint64_t> prefetch(const Caller& caller, const HintSubject& subject);
  Result<uint64_t> retain(const Caller& caller, const HintSubject& subject, const std::string& name,
                          std::chrono::milliseconds duration);
  Status release(const Caller& caller, const std::string& name);

 private:
  Result<std::vector<LeasePtr>> find(const Caller& caller, const HintSubject& subject);

  const SharedSettings& settings_;
  Lookups& lookups_;
  ReadAhead& read_ahead_;
  Committer& committer_;
};

}  // namespace statecache::store
