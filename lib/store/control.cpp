#include "store/control.h"

#include "store/parts.h"
#include "store/remover.h"
#include "store/snapshot.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

Status settle(Core& core) {
  return TreeLock(core).wait_until_settled();
}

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

PinInfo info_of(const PinRecord& record) {
  return {record.node, record.tokens, record.expires_us};
}

std::optional<PrefixInfo> describe(const Entry& node, const Pins& pins, const ListRequest& request) {
  if (!request.filter.matches(node.scope->key)) {
    return std::nullopt;
  }
  PrefixInfo info{.id = node.node,
                  .scope = node.scope->key,
                  .tokens = node.tokens.end,
                  .writer = *node.writer,
                  .last_used_us = node.usage.last_used_us,
                  .uses = node.usage.uses};
  for (const Entry& attachment : node.attachments) {
    if (attachment.kind == EntryKind::Checkpoint) {
      info.checkpoints.push_back(attachment.tokens.end);
    }
  }
  std::ranges::sort(info.checkpoints);
  std::ranges::transform(pins.records_of(node.node), std::back_inserter(info.pins), info_of);
  const bool goes_on = std::ranges::any_of(
      node.branches, [&](const Entry& branch) { return branch.tokens.begin == node.tokens.end; });
  if (info.pins.empty() && (request.pinned_only || (goes_on && info.checkpoints.empty()))) {
    return std::nullopt;
  }
  return info;
}

}  // namespace

std::vector<ModelInfo> Control::scopes() {
  Core& core = parts_.core;
  const TreeLock lock(core);
  std::vector<ModelInfo> all;
  for (const auto& [key, scope] : core.tree.scopes()) {
    if (scope.totals.files() > 0) {
      all.push_back({key, core.manifests.find(key.manifest), scope.totals});
    }
  }
  return all;
}

Result<ListPage> Control::list(const ListRequest& request) {
  Core& core = parts_.core;
  SC_TRY(settle(core));
  ListPage page;
  for (GroupPages pages(core.index, request.after);;) {
    SC_TRY(core.check_running());
    SC_ASSIGN(const auto groups, pages.next());
    if (groups.empty()) {
      return page;
    }
    const TreeLock lock(core);
    for (const EntryGroup& group : groups) {
      const Entry* node = core.tree.find(group.front().node);
      auto info = node == nullptr ? std::nullopt : describe(*node, parts_.pins, request);
      if (info && page.prefixes.size() == request.limit) {
        page.next = page.prefixes.back().id;
        return page;
      }
      if (info) {
        page.prefixes.push_back(*std::move(info));
      }
    }
  }
}

Result<Digest> Control::find_manifest(std::string_view digits) {
  SC_ASSIGN(const std::string start, check_digits("manifest", digits));
  // A whole id needs no search, so clearing what isn't stored, or is still in flight, succeeds.
  if (const auto whole = parse_digest(start)) {
    return *whole;
  }
  SC_TRY(settle(parts_.core));
  std::set<Digest> found;
  for (const ModelInfo& scope : scopes()) {
    if (to_hex(scope.key.manifest).starts_with(start)) {
      found.insert(scope.key.manifest);
    }
  }
  return only_one("manifest", start, found);
}

Result<Digest> Control::find_prefix(std::string_view digits) {
  SC_ASSIGN(const std::string start, check_digits("prefix", digits));
  SC_TRY(settle(parts_.core));
  const Digest lowest = *parse_digest(start + std::string(2 * sizeof(Digest) - start.size(), '0'));
  std::set<Digest> found;
  {
    const TreeLock lock(parts_.core);
    if (parts_.core.tree.find(lowest) != nullptr) {
      found.insert(lowest);
    }
  }
  SC_ASSIGN(const auto groups, parts_.core.index.groups_after(lowest, 2));
  for (const EntryGroup& group : groups) {
    if (to_hex(group.front().node).starts_with(start)) {
      found.insert(group.front().node);
    }
  }
  return only_one("stored prefix", start, found);
}

Result<PinInfo> Control::pin(const Digest& prefix, uint64_t max_tokens,
                             std::optional<std::chrono::milliseconds> life) {
  SC_TRY(settle(parts_.core));
  SC_TRY(parts_.syncer.sync(false));  // a pin promises that the prefix stays
  SC_ASSIGN(const PinRecord record, parts_.pins.add(prefix, max_tokens, life));
  return info_of(record);
}

Result<size_t> Control::unpin(const Digest& prefix) {
  SC_TRY(settle(parts_.core));
  return parts_.pins.remove(prefix);
}

Result<Removed> Control::evict(const Digest& prefix) {
  return Remover(parts_).evict(prefix);
}

Result<Removed> Control::evict_writer(const std::string& writer) {
  return evict_matching(
      [&](const ModelNamespace&, const std::string& name, int64_t) { return name == writer; });
}

Result<std::vector<NodeSpan>> Control::eviction_path(const Digest& prefix) {
  return Remover(parts_).eviction_path(prefix);
}

Result<Removed> Control::evict_from(const Cut& cut, int64_t stored_before_us) {
  return Remover(parts_).evict_from(cut, stored_before_us);
}

Result<Removed> Control::evict_matching(const FileFilter& filter) {
  return Remover(parts_).evict_matching(filter);
}

Result<Removed> Control::clear(const ModelFilter& filter) {
  return Remover(parts_).clear(filter);
}

Result<Verified> Control::verify(const Progress& progress) {
  Core& core = parts_.core;
  uint64_t total = 0;
  {
    TreeLock lock(core);
    SC_TRY(lock.wait_until_settled());
    total = core.tree.totals().disk_bytes;
  }
  FileCheck check(core);
  while (true) {
    SC_TRY(core.check_running());
    SC_ASSIGN(const bool more, check.next());
    if (!more) {
      return check.verified();
    }
    progress(check.verified().bytes, std::max(total, check.verified().bytes));
  }
}

Status Control::flush() {
  return parts_.upkeep.flush();
}

Result<Totals> Control::snapshot(const std::string& directory, const Progress& progress) {
  return write_snapshot(parts_, directory, progress);
}

Status Control::configure(const Settings& settings) {
  Core& core = parts_.core;
  {
    const TreeLock lock(core);
    const uint64_t allowed = max_pinned_bytes(settings);
    if (core.tree.pinned_bytes() > allowed && allowed < max_pinned_bytes(core.settings)) {
      return util::fail(ErrorCode::Refused,
                        "pins hold {}, and these settings allow them {}; unpin some first",
                        util::format_bytes(core.tree.pinned_bytes()), util::format_bytes(allowed));
    }
    core.settings = settings;
    core.tree.separate(settings.namespaces);
  }
  core.changed.notify_all();
  parts_.upkeep.enforce_capacity();
  return {};
}

void Control::interrupt() {
  {
    const TreeLock lock(parts_.core);
    parts_.core.stopping = true;
  }
  parts_.core.changed.notify_all();
}

}  // namespace statecache::store
