#include "remote/bucket/ancestry.h"

#include <set>

#include "remote/envelope.h"
#include "util/try.h"

namespace statecache::remote {

Ancestry::Link Ancestry::link_of(const std::string& name, const ObjectHead& head) const {
  Link link{.evicted_in = view_.evictions->latest_for_children(head.generation, head.footers)};
  const store::BlockFooter& last = head.footers.back();
  const auto place = Place::parse(name);
  if (place && place->is_end) {
    const bool is_in_first_block = last.block_begin == 0 && last.parent_key == place->key;
    link.parent = is_in_first_block ? "" : view_.folder.block(place->key);
  } else if (last.keyed_parent != Digest{}) {
    link.parent = view_.folder.keyed_block(last.keyed_parent);
  } else if (last.block_begin > 0) {
    link.parent = view_.folder.block(last.parent_key);
  }
  return link;
}

Result<std::optional<Ancestry::Link>> Ancestry::read_link(const std::string& name) {
  std::optional<Link> link;
  const auto add_copy = [&](const std::optional<ObjectHead>& head) {
    if (head) {
      Link copy = link_of(name, *head);
      if (!link || link->evicted_in < copy.evicted_in) {
        link = std::move(copy);
      }
    }
  };
  SC_ASSIGN(const auto own, read_head(shared_, name));
  add_copy(own);
  const auto place = Place::parse(name);
  if (!place || place->tags.empty()) {
    return link;
  }
  for (const std::string& bundle : bundles_.names_of(place->key)) {
    std::string object;
    const auto version = bundles_.get(bundle, place->key, [&](uint64_t, util::Bytes bytes) {
      object = util::as_text(bytes);
      return Status();
    });
    if (!version && !is_unreadable(version.error())) {
      return version.error();
    }
    add_copy(version && *version ? parse_head(name, object, **version) : std::nullopt);
  }
  return link;
}

Result<bool> Ancestry::builds_on_evicted(const std::string& name, const ObjectHead& head) {
  const int64_t latest = view_.evictions->latest_of_writers();
  if (head.generation >= latest || head.footers.empty()) {
    return false;
  }
  const auto turn = turns_.claim({});
  const Link own = link_of(name, head);
  std::vector<std::pair<std::string, int64_t>> untraced;
  std::set<std::string> visited;  // keyed blocks may name each other as parents
  int64_t evicted_in = 0;
  for (std::string next = own.parent; !next.empty() && visited.insert(next).second;) {
    const auto known = traced_.with([&](const auto& traced) {
      const auto found = traced.find(next);
      return found == traced.end() ? std::nullopt : std::optional(found->second);
    });
    if (known) {
      evicted_in = *known;
      break;
    }
    std::optional<Link> parent;
    if (untraced.size() < kMaxDepth) {
      SC_ASSIGN(parent, read_link(next));
    }
    Link link = parent.value_or(Link{.evicted_in = latest});
    untraced.emplace_back(std::exchange(next, std::move(link.parent)), link.evicted_in);
  }
  traced_.with([&](auto& traced) {
    for (auto object = untraced.rbegin(); object != untraced.rend(); ++object) {
      traced[object->first] = evicted_in = std::max(evicted_in, object->second);
    }
    traced[name] = std::max(evicted_in, own.evicted_in);
  });
  return head.generation < evicted_in;
}

}  // namespace statecache::remote
