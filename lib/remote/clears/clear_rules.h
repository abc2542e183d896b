// A fleet's clears and evictions. Any two copies merge, so that a lost one can be restored from the others. A
// plain value.
#pragma once

#include "remote/clears/evictions.h"
#include "store/index/clears.h"

namespace statecache::remote {

constexpr size_t kMaxClearRules = 4096;

struct ClearRules {
  struct Rule {
    store::ModelFilter filter;
    int64_t generation = 0;  // microseconds since 1970, but above every earlier rule's

    bool operator==(const Rule& other) const {
      return generation == other.generation && filter.includes(other.filter) && other.filter.includes(filter);
    }
    template <class Archive>
    void serialize(Archive& archive) {
      archive(filter, generation);
    }
  };

  std::vector<Rule> rules;
  Evictions evictions;  // none that a clear covers

  // Whether one of these clears at least as much, and no earlier.
  bool covers(const Rule& rule) const;
  bool covers(const ClearRules& others) const;
  // Past kMaxClearRules, they all become one that clears everything.
  void merge(const Rule& rule);
  void merge(const Evictions& others);
  void merge(const ClearRules& others);
  // Those of `others` that nothing here covers.
  Evictions lacking(const Evictions& others) const;
  int64_t latest() const;
  Rule next(const store::ModelFilter& filter, int64_t now_us) const;

  // 0 if it was never cleared.
  int64_t generation_of(const store::ModelNamespace& scope) const;
  int64_t generation_of(std::string_view namespace_folder, const Digest& manifest) const;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(rules);
  }
  // These follow in a record of kEvictionsVersion.
  bool has_evictions() const { return !evictions.empty(); }
  template <class Archive>
  void serialize_evictions(Archive& archive) {
    archive(evictions, util::Trailing{evictions.salts});
  }
};

}  // namespace statecache::remote
