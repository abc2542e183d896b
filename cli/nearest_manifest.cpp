#include "cli/nearest_manifest.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "cli/admin.h"
#include "cli/manifests.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

constexpr size_t kMaxCompared = 64;

}  // namespace

std::vector<DifferenceGroup> group_differences(const std::vector<ManifestDifference>& differences) {
  std::vector<DifferenceGroup> groups;
  std::map<std::string, size_t> positions;
  for (const ManifestDifference& difference : differences) {
    std::string pattern = difference.field;
    if (pattern.starts_with("tensors[")) {
      std::erase_if(pattern, [](char c) { return c >= '0' && c <= '9'; });
    }
    const auto [position, is_new] = positions.try_emplace(pattern, groups.size());
    if (is_new) {
      groups.push_back({difference});
    }
    ++groups[position->second].count;
  }
  return groups;
}

Result<Neighbours> find_neighbours(const Arguments& arguments, const Manifest& manifest,
                                   const std::string& namespace_name) {
  SC_ASSIGN(const Answer listed, ask(arguments, "manifests"));
  Neighbours found;
  std::vector<Answer> candidates;
  for (const Answer& stored : listed["manifests"].items()) {
    if (stored["id"].text() != to_hex(manifest.id())) {
      candidates.push_back(stored);
    } else if (stored["namespace"].text() != namespace_name) {
      found.other_namespaces.push_back(stored["namespace"].text());
    }
  }
  const std::string weights = util::printable(manifest.identity().weights);
  std::stable_partition(candidates.begin(), candidates.end(),
                        [&](const Answer& each) { return each["weights"].text() == weights; });
  candidates.resize(std::min(candidates.size(), kMaxCompared));

  std::tuple<size_t, bool, bool, size_t> least;
  for (const Answer& candidate : candidates) {
    const Result<Manifest> other = stored_manifest(arguments, candidate["id"].text());
    if (!other && other.error().code != ErrorCode::InvalidArgument) {
      return other.error();
    }
    // It may have been evicted since it was listed.
    if (!other) {
      continue;
    }
    NearManifest near = {*other, candidate["namespace"].text(), diff(manifest, *other)};
    const std::tuple distance = {group_differences(near.differences).size(),
                                 near.namespace_name != namespace_name,
                                 candidate["weights"].text() != weights, near.differences.size()};
    if (!found.nearest || distance < least) {
      least = distance;
      found.nearest = std::move(near);
    }
  }
  return found;
}

}  // namespace statecache::cli
