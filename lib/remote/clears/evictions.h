// What operators have evicted from a fleet, each with the generation in which they did. A plain value.
//
// An object is labelled with the last generation that its uploader had applied. If an eviction matches it and
// is later, the object is void. A daemon applies an eviction by removing its own copy, so what it uploads
// from then on is new. No clocks are compared.
#pragma once

#include <boost/range/iterator_range_core.hpp>
#include <cereal/types/map.hpp>

#include "store/admin/remover.h"
#include "store/index/records.h"

namespace statecache::remote {

constexpr size_t kMaxEvictions = 8192;   // every poll reads them all
constexpr size_t kMaxSaltMarks = 65536;  // apart from those, since each is small

struct Evictions {
  std::map<std::string, int64_t> writers;
  std::map<store::Cut, int64_t> cuts;
  std::map<uint64_t, int64_t> salts;  // by the marks of store::Remover

  bool operator==(const Evictions&) const = default;
  size_t size() const { return writers.size() + cuts.size() + salts.size(); }
  bool empty() const { return size() == 0; }
  // Keeps the later generation of each.
  void merge(const Evictions& others);
  bool spans_scopes() const { return !writers.empty() || !salts.empty(); }
  bool may_affect(const store::ModelNamespace& scope) const {
    return spans_scopes() || !cuts_in(scope).empty();
  }
  boost::iterator_range<std::map<store::Cut, int64_t>::const_iterator> cuts_in(
      const store::ModelNamespace& scope) const;

  // Each gives the generation of the latest eviction that matches, or 0.
  int64_t latest() const;
  int64_t latest_of_writer(const std::string& writer) const;
  int64_t latest_of_writers() const;
  int64_t latest_of_salt(uint64_t mark) const;
  // By what the files themselves show, which leaves out the blocks before theirs.
  int64_t latest_of_files(std::span<const store::BlockFooter> footers) const;
  // Of those that void what builds on an object. The object may have replaced an evicted writer's, so while a
  // writer is evicted, nothing older that builds on it is trusted.
  int64_t latest_for_children(int64_t generation, std::span<const store::BlockFooter> footers) const;
  // Of those within the prompt's first tokens.
  int64_t latest_of_prefix(const store::ModelNamespace& scope, const store::KeyedPrompt& prompt,
                           uint64_t tokens) const;

  // The salts go at the end of the record that has this.
  template <class Archive>
  void serialize(Archive& archive) {
    archive(writers, cuts);
  }
};

}  // namespace statecache::remote
