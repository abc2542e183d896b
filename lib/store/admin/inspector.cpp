#include "store/admin/inspector.h"

#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

Result<std::string> check_digits(std::string_view what, std::string_view text) {
  std::string digits = util::to_lower(text);
  if (digits.size() < kMinIdDigits || digits.size() > 2 * sizeof(Digest) ||
      digits.find_first_not_of("0123456789abcdef") != std::string::npos) {
    return util::invalid("the {} id is {}, expected {} to {} hex digits", what, util::quote(text),
                         kMinIdDigits, 2 * sizeof(Digest));
  }
  return digits;
}

Result<Digest> only_one(std::string_view what, const std::string& digits, const std::set<Digest>& found) {
  if (found.empty()) {
    return util::invalid("no {} has an id that starts with {}", what, digits);
  }
  if (found.size() > 1) {
    return util::invalid("the {} id {} is ambiguous: it starts both {} and {}", what, digits,
                         to_hex(*found.begin()), to_hex(*found.rbegin()));
  }
  return *found.begin();
}

// For the committer's thread.
std::optional<PrefixInfo> describe(Catalog& catalog, const NodeRef& node, const ListRequest& request) {
  const Extent& extent = *node.extent;
  if (!request.filter.matches(extent.model->scope)) {
    return std::nullopt;
  }
  const Range tokens = node.tokens();
  PrefixInfo info{.id = node.key(), .tokens = tokens.end, .pins = catalog.pins().records_of(node.key())};
  for (const Extent& attachment : extent.tree.attachments) {
    if (attachment.kind == ExtentKind::Checkpoint && tokens.contains(attachment.tokens)) {
      info.checkpoints.push_back(attachment.tokens.end);
    }
  }
  const auto goes_on = [&] {
    return !extent.is_batch() && (tokens.end < extent.tokens.end ||
                                  std::ranges::any_of(extent.tree.branches, [&](const Extent& branch) {
                                    return branch.tokens.begin == tokens.end;
                                  }));
  };
  if (info.pins.empty() && (request.pinned_only || (info.checkpoints.empty() && goes_on()))) {
    return std::nullopt;
  }
  std::ranges::sort(info.checkpoints);
  info.scope = extent.model->scope;
  info.writer = extent.writer;
  info.last_used_us = extent.tree.usage.last_used_us;
  info.uses = extent.tree.usage.uses;
  return info;
}

}  // namespace

std::vector<ModelInfo> Inspector::models() {
  std::vector<ModelInfo> all;
  for (const auto& [scope, totals] : map_.models()) {
    const auto manifest = manifests_.find(scope.manifest);
    all.push_back({scope, manifest ? *manifest : std::nullopt, totals});
  }
  return all;
}

Result<ListPage> Inspector::list(const ListRequest& request) {
  SC_TRY(loader_.wait_until_loaded());
  ListPage page;
  for (size_t shard = request.after ? request.after->front() : 0; shard < ExtentMap::kShards && !page.next;
       ++shard) {
    const std::vector<Digest> keys = map_.sorted_keys_in(shard);
    auto key = request.after ? std::ranges::upper_bound(keys, *request.after) : keys.begin();
    while (key != keys.end() && !page.next) {
      committer_.call([&](Catalog& catalog) {
        for (size_t nodes = 0; nodes < kNodesPerStep && key != keys.end() && !page.next; ++nodes) {
          const NodeRef node = map_.find(*key++);
          auto info = node ? describe(catalog, node, request) : std::nullopt;
          if (info && page.prefixes.size() == request.limit) {
            page.next = page.prefixes.back().id;
          } else if (info) {
            page.prefixes.push_back(*std::move(info));
          }
        }
      });
    }
  }
  return page;
}

Result<Digest> Inspector::find_manifest(std::string_view digits) {
  SC_ASSIGN(const std::string start, check_digits("manifest", digits));
  // A whole id needs no search, so clearing what isn't stored, or is still in flight, succeeds.
  if (const auto whole = parse_digest(start)) {
    return *whole;
  }
  std::set<Digest> found;
  for (const auto& [scope, totals] : map_.models()) {
    if (to_hex(scope.manifest).starts_with(start)) {
      found.insert(scope.manifest);
    }
  }
  return only_one("manifest", start, found);
}

Result<Digest> Inspector::find_prefix(std::string_view digits) {
  SC_ASSIGN(const std::string start, check_digits("prefix", digits));
  SC_TRY(loader_.wait_until_loaded());
  const Digest lowest = *parse_digest(start + std::string(2 * sizeof(Digest) - start.size(), '0'));
  const std::vector<Digest> keys = map_.sorted_keys_in(lowest.front());
  std::set<Digest> found;
  for (auto key = std::ranges::lower_bound(keys, lowest);
       key != keys.end() && found.size() < 2 && to_hex(*key).starts_with(start); ++key) {
    found.insert(*key);
  }
  return only_one("stored prefix", start, found);
}

}  // namespace statecache::store
