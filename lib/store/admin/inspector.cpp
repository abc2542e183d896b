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

// The functions below are for the committer's thread.

PrefixInfo describe(Catalog& catalog, const NodeRef& node, uint64_t tokens) {
  const Extent& extent = *node.extent;
  PrefixInfo info{.id = node.key(),
                  .scope = extent.model->scope,
                  .tokens = tokens,
                  .pins = catalog.pins().records_of(node.key()),
                  .writer = extent.writer,
                  .last_used_us = extent.tree.usage.last_used_us};
  std::erase_if(info.pins,
                [&](const PinRecord& pin) { return tokens < node.tokens().end && pin.tokens < tokens; });
  for (const Extent& attachment : extent.tree.attachments) {
    if (attachment.kind == ExtentKind::Checkpoint && node.tokens().contains(attachment.tokens) &&
        attachment.tokens.end <= tokens) {
      info.checkpoints.push_back(attachment.tokens.end);
    }
  }
  std::ranges::sort(info.checkpoints);
  // A file counts every request that used any of it. Past a fork, only what goes on from there tells more.
  bool has_earlier_fork = false;
  uint64_t went_on = 1;
  for (const Extent& branch : extent.tree.branches) {
    if (branch.tokens.begin >= tokens) {
      went_on += branch.tree.usage.uses;
    } else {
      has_earlier_fork |= branch.tokens.begin > 0;
    }
  }
  info.uses = has_earlier_fork ? went_on : extent.tree.usage.uses;
  return info;
}

std::optional<PrefixInfo> describe_end(Catalog& catalog, const NodeRef& node) {
  const Extent& extent = *node.extent;
  const Range tokens = node.tokens();
  const auto is_checkpoint = [&](const Extent& each) {
    return each.kind == ExtentKind::Checkpoint && tokens.contains(each.tokens);
  };
  const auto goes_on = [&](const Extent& branch) { return branch.tokens.begin == tokens.end; };
  const bool is_end = extent.is_batch() || (tokens.end == extent.tokens.end &&
                                            std::ranges::none_of(extent.tree.branches, goes_on));
  if (!is_end && std::ranges::none_of(extent.tree.attachments, is_checkpoint) &&
      catalog.pins().records_of(node.key()).empty()) {
    return std::nullopt;
  }
  return describe(catalog, node, tokens.end);
}

// The shared prefixes that end in the node.
std::vector<PrefixInfo> describe_forks(Catalog& catalog, const NodeRef& node) {
  // Questions after one system prompt often begin with the same word, which makes no prefix of its own.
  constexpr uint64_t kMinForkDistance = 16;
  const Extent& extent = *node.extent;
  const Range tokens = node.tokens();
  std::map<uint64_t, uint64_t> branches;
  for (const Extent& branch : extent.tree.branches) {
    if (branch.tree.parent_key == node.key()) {
      ++branches[branch.tokens.begin == 0 ? tokens.end : branch.tokens.begin];
    }
  }
  std::vector<PrefixInfo> forks;
  for (const auto& [position, count] : branches) {
    const bool goes_on =
        extent.is_batch() ? extent.chaining != Chaining::LooseBlocks && node.index + 1 < extent.nodes.size()
                          : position < extent.tokens.end;
    if (!forks.empty() && position < forks.back().tokens + kMinForkDistance) {
      forks.back().branches += count;
    } else if (count + (goes_on ? 1 : 0) > 1) {
      forks.push_back(describe(catalog, node, position));
      forks.back().branches = count + (goes_on ? 1 : 0);
    }
  }
  return forks;
}

}  // namespace

std::vector<ModelInfo> Inspector::models() {
  std::vector<ModelInfo> all;
  for (const auto& [scope, totals] : map_.models()) {
    all.push_back({scope, manifests_.find_readable(scope.manifest), totals});
  }
  return all;
}

Status Inspector::visit_nodes(const ListRequest& request, const std::optional<Digest>& after,
                              const std::function<bool(Catalog&, const NodeRef&)>& visit) {
  SC_TRY(loader_.wait_until_loaded());
  bool goes_on = true;
  for (size_t shard = after ? after->front() : 0; shard < ExtentMap::kShards && goes_on; ++shard) {
    const std::vector<Digest> keys = map_.sorted_keys_in(shard);
    auto key = after ? std::ranges::upper_bound(keys, *after) : keys.begin();
    while (key != keys.end() && goes_on) {
      committer_.call([&](Catalog& catalog) {
        for (size_t nodes = 0; nodes < kNodesPerStep && key != keys.end() && goes_on; ++nodes) {
          const NodeRef node = map_.find(*key++);
          goes_on = !node || !request.filter.matches(node.extent->model->scope) ||
                    (request.pinned_only && catalog.pins().records_of(node.key()).empty()) ||
                    visit(catalog, node);
        }
      });
    }
  }
  return {};
}

Result<ListPage> Inspector::list(const ListRequest& request) {
  ListPage page;
  SC_TRY(visit_nodes(request, request.after, [&](Catalog& catalog, const NodeRef& node) {
    auto info = describe_end(catalog, node);
    if (info && page.prefixes.size() == request.limit) {
      page.next = page.prefixes.back().id;
    } else if (info) {
      page.prefixes.push_back(*std::move(info));
    }
    return !page.next;
  }));
  return page;
}

Result<std::vector<PrefixInfo>> Inspector::rank(const ListRequest& request, Ranking ranking) {
  const auto is_ahead = [ranking](const PrefixInfo& left, const PrefixInfo& right) {
    const auto key_of = [&](const PrefixInfo& each) {
      return std::tuple(ranking == Ranking::ByUses ? each.uses : each.reused_tokens(), each.tokens, each.id);
    };
    return key_of(left) > key_of(right);
  };
  std::vector<PrefixInfo> best;  // a heap, with the least at its front
  SC_TRY(visit_nodes(request, std::nullopt, [&](Catalog& catalog, const NodeRef& node) {
    std::vector<PrefixInfo> found = describe_forks(catalog, node);
    if (auto end = describe_end(catalog, node); end && (found.empty() || found.back().tokens < end->tokens)) {
      found.push_back(*std::move(end));
    }
    for (PrefixInfo& info : found) {
      best.push_back(std::move(info));
      std::ranges::push_heap(best, is_ahead);
      if (best.size() > request.limit) {
        std::ranges::pop_heap(best, is_ahead);
        best.pop_back();
      }
    }
    return true;
  }));
  std::ranges::sort(best, is_ahead);
  return best;
}

Result<Digest> Inspector::find_manifest(std::string_view name) {
  std::set<Digest> labelled;
  std::set<std::string> labels;
  for (const ModelInfo& model : models()) {
    if (model.manifest && !model.manifest->label().empty()) {
      labels.insert(model.manifest->label());
      if (model.manifest->label() == name) {
        labelled.insert(model.key.manifest);
      }
    }
  }
  const auto digits = check_digits("manifest", name);
  // Clients choose the labels, so one must not stand in for a whole id.
  if (!labelled.empty() && !parse_digest(name)) {
    if (labelled.size() > 1) {
      return util::invalid("{} manifests have the label {}, such as {} and {}; give an id", labelled.size(),
                           util::quote(name), to_hex(*labelled.begin()).substr(0, 12),
                           to_hex(*labelled.rbegin()).substr(0, 12));
    }
    return *labelled.begin();
  }
  if (!digits) {
    const std::vector<std::string_view> known(labels.begin(), labels.end());
    return util::invalid("no manifest has the label {}, and it isn't an id of {} to {} hex digits{}",
                         util::quote(name), kMinIdDigits, 2 * sizeof(Digest), util::suggestion(name, known));
  }
  const std::string& start = *digits;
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
