// What has been cleared, so that no crash, rebuild or put in flight brings it back. A plain value.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "store/index/keys.h"
#include "util/trailing.h"

namespace statecache::store {

constexpr size_t kMaxClearRules = 16384;

// The scopes that match every field that is set.
struct ModelFilter {
  std::optional<std::string> namespace_name;
  std::optional<Digest> manifest;

  bool matches(const ModelNamespace& scope) const {
    return (!namespace_name || namespace_name == scope.namespace_name) &&
           (!manifest || manifest == scope.manifest);
  }
  bool includes(const ModelFilter& other) const {
    return (!namespace_name || namespace_name == other.namespace_name) &&
           (!manifest || manifest == other.manifest);
  }

  template <class Archive>
  void serialize(Archive& archive) {
    archive(namespace_name, manifest);
  }
};

// Each clear starts a generation, and voids what earlier ones wrote in its scopes.
struct Clears {
  struct Rule {
    ModelFilter filter;
    uint64_t generation = 0;

    template <class Archive>
    void serialize(Archive& archive) {
      archive(filter, generation);
    }
  };

  uint64_t generation = 0;
  std::vector<Rule> rules;             // by generation
  std::map<uint64_t, uint64_t> salts;  // the generation in which each mark of a salt was cleared

  void add(const ModelFilter& filter) {
    std::erase_if(rules, [&](const Rule& rule) { return filter.includes(rule.filter); });
    rules.push_back({filter, ++generation});
    // The oldest clear's files were deleted, and that was synced, thousands of clears ago.
    if (rules.size() > kMaxClearRules) {
      rules.erase(rules.begin());
    }
  }

  void add_salt(uint64_t mark) {
    salts[mark] = ++generation;
    if (salts.size() > kMaxClearRules) {
      salts.erase(std::ranges::min_element(salts, {}, [](const auto& each) { return each.second; }));
    }
  }

  bool voids(const ModelNamespace& scope, uint64_t written_in, uint64_t salt_tag = 0) const {
    const auto is_cleared = [&](uint64_t mark) {
      const auto found = salts.find(mark);
      return found != salts.end() && found->second > written_in;
    };
    if (salt_tag != 0 && (is_cleared(salt_tag) || is_cleared(salt_tag_in(scope.namespace_name, salt_tag)))) {
      return true;
    }
    const auto later = std::ranges::upper_bound(rules, written_in, {}, &Rule::generation);
    return std::any_of(later, rules.end(), [&](const Rule& rule) { return rule.filter.matches(scope); });
  }

  template <class Archive>
  void serialize(Archive& archive) {
    archive(generation, rules, util::Trailing{salts});
  }
};

}  // namespace statecache::store
