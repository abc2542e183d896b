// Tells whether an object builds on an evicted writer's state, which its own footers don't show. It reads the
// start of the blocks before the object, each once. For one fetch or upload. Thread-safe.
#pragma once

#include "remote/bucket/bundle_reader.h"
#include "remote/bucket/evicted_objects.h"

namespace statecache::remote {

class Ancestry {
 public:
  // It borrows both.
  Ancestry(SharedObjects& shared, const View& view) : shared_(shared), view_(view) {}

  // It sends no request for an object that is newer than every eviction of a writer. An older one counts as
  // built on evicted state unless every block before it is there, isn't void, and is no newer.
  Result<bool> builds_on_evicted(const std::string& name, const ObjectHead& head);

 private:
  static constexpr size_t kMaxDepth = 65536;  // blocks that one call reads; what lies above counts as absent

  struct Link {
    std::string parent;      // empty for none
    int64_t evicted_in = 0;  // what builds on the object, and is older, is void
  };

  Link link_of(const std::string& name, const ObjectHead& head) const;
  // Nothing if it is absent. A keyed block may lie in bundles too, and then any void copy counts.
  Result<std::optional<Link>> read_link(const std::string& name);

  SharedObjects& shared_;
  const View& view_;
  BundleReader bundles_{shared_, view_.folder};
  Claims turns_;  // threads trace one at a time, so that no block is read twice
  // By name. Those above a traced object are counted in its evicted_in.
  util::Guarded<std::unordered_map<std::string, int64_t>> traced_;
};

}  // namespace statecache::remote
