#include "remote/clears/clear_rules.h"

#include <algorithm>

#include "remote/names.h"

namespace statecache::remote {
namespace {

using Rule = ClearRules::Rule;

bool outdoes(const Rule& rule, const Rule& other) {
  return rule.generation >= other.generation && rule.filter.includes(other.filter);
}

template <class Matches>
int64_t latest_match(const std::vector<Rule>& rules, const Matches& matches) {
  int64_t generation = 0;
  for (const Rule& rule : rules) {
    generation = rule.generation > generation && matches(rule.filter) ? rule.generation : generation;
  }
  return generation;
}

}  // namespace

bool ClearRules::covers(const Rule& rule) const {
  return std::ranges::any_of(rules, [&](const Rule& own) { return outdoes(own, rule); });
}

bool ClearRules::covers(const ClearRules& others) const {
  // Nearly every poll compares equal lists, and the search below takes time that grows with their product.
  if (rules == others.rules && evictions == others.evictions) {
    return true;
  }
  return std::ranges::all_of(others.rules, [&](const Rule& rule) { return covers(rule); }) &&
         lacking(others.evictions).empty();
}

void ClearRules::merge(const Rule& rule) {
  if (covers(rule)) {
    return;
  }
  std::erase_if(rules, [&](const Rule& own) { return outdoes(rule, own); });
  rules.push_back(rule);
  if (rules.size() > kMaxClearRules) {
    rules = {next({}, 0)};
  }
  merge(std::exchange(evictions, {}));
}

void ClearRules::merge(const Evictions& others) {
  evictions.merge(lacking(others));
}

void ClearRules::merge(const ClearRules& others) {
  for (const Rule& rule : others.rules) {
    merge(rule);
  }
  merge(others.evictions);
}

Evictions ClearRules::lacking(const Evictions& others) const {
  Evictions found;
  for (const auto& [writer, generation] : others.writers) {
    if (evictions.latest_of_writer(writer) < generation && !covers(Rule{{}, generation})) {
      found.writers.emplace(writer, generation);
    }
  }
  for (const auto& [mark, generation] : others.salts) {
    if (evictions.latest_of_salt(mark) < generation && !covers(Rule{{}, generation})) {
      found.salts.emplace(mark, generation);
    }
  }
  for (const auto& [cut, generation] : others.cuts) {
    const auto own = evictions.cuts.find(cut);
    if ((own == evictions.cuts.end() || own->second < generation) && generation_of(cut.scope) < generation) {
      found.cuts.emplace(cut, generation);
    }
  }
  return found;
}

int64_t ClearRules::latest() const {
  return std::max(evictions.latest(), latest_match(rules, [](const store::ModelFilter&) { return true; }));
}

Rule ClearRules::next(const store::ModelFilter& filter, int64_t now_us) const {
  const int64_t last = latest();
  return {filter, std::max(now_us, last + (last < INT64_MAX ? 1 : 0))};
}

int64_t ClearRules::generation_of(const store::ModelNamespace& scope) const {
  return latest_match(rules, [&](const store::ModelFilter& filter) { return filter.matches(scope); });
}

int64_t ClearRules::generation_of(std::string_view namespace_folder, const Digest& manifest) const {
  return latest_match(rules, [&](const store::ModelFilter& filter) {
    return (!filter.manifest || filter.manifest == manifest) &&
           (!filter.namespace_name || folder_of_namespace(*filter.namespace_name) == namespace_folder);
  });
}

}  // namespace statecache::remote
