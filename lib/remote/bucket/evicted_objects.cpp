#include "remote/bucket/evicted_objects.h"

#include "remote/bucket/bundle_reader.h"
#include "remote/bucket/sweep.h"
#include "remote/envelope.h"
#include "remote/parallel.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

constexpr uint64_t kUsualHeadBytes = 32 << 10;

struct Listed {
  s3::Object object;
  Place place;
};

using Heads = std::vector<std::pair<Listed, ObjectHead>>;

// A bundle gives one for each of its blocks, with that block's node for its key.
Result<Heads> read_heads(SharedObjects& shared, Listed listed) {
  Heads heads;
  if (!listed.place.is_bundle) {
    SC_ASSIGN(auto head, read_head(shared, listed.object.key));
    if (head) {
      heads.emplace_back(std::move(listed), *std::move(head));
    }
    return heads;
  }
  const auto bundle = read_bundle(shared.bucket(), listed.object.key);
  if (!bundle) {
    return is_unreadable(bundle.error()) ? Result<Heads>(heads) : bundle.error();
  }
  const Folder folder(listed.place);
  for (const BundledBlock& block : bundle->blocks) {
    if (auto head = parse_head(folder.keyed_block(block.node), block.object, bundle->version)) {
      listed.place.key = block.node;
      heads.emplace_back(listed, *std::move(head));
    }
  }
  return heads;
}

// Calls `visit` in the order of their names for the objects with state that `wants` picks, while it gives
// true.
Status visit_heads(SharedObjects& shared, const std::string& prefix,
                   const std::function<bool(const Listed&)>& wants,
                   const std::function<Result<bool>(const Listed&, const ObjectHead&)>& visit) {
  s3::Page page;
  do {
    SC_ASSIGN(page, shared.bucket().list(prefix, s3::kMaxPageObjects, page.next));
    std::vector<Listed> wanted;
    for (const s3::Object& object : page.objects) {
      if (const auto place = Place::parse(object.key);
          place && !place->is_manifest && wants({object, *place})) {
        wanted.push_back({object, *place});
      }
    }
    std::vector<Heads> heads(wanted.size());
    SC_TRY(in_parallel(wanted.size(), kSweepWidth, [&](size_t i) -> Status {
      SC_ASSIGN(heads[i], read_heads(shared, wanted[i]));
      return {};
    }));
    for (const Heads& of_object : heads) {
      for (const auto& [listed, head] : of_object) {
        SC_ASSIGN(const bool goes_on, visit(listed, head));
        if (!goes_on) {
          return {};
        }
      }
    }
  } while (!page.next.empty());
  return {};
}

// Gives false if it is gone, or a later put has replaced it.
Result<bool> remove_if_of_generation(SharedObjects& shared, const std::string& name, int64_t generation) {
  const auto claim = shared.claim(name);
  SC_ASSIGN(const auto version, shared.bucket().head(name));
  if (!version || Label::of(*version, {}).generation != generation) {
    return false;
  }
  shared.forget(name);
  SC_TRY(shared.bucket().remove(name));
  return true;
}

// One folder's objects, and which of them each builds on.
class Lineage {
 public:
  size_t size() const { return objects_.size(); }

  // What is older than `evicted_in`, and is this object or builds on it, is void.
  void add(const Listed& listed, const ObjectHead& head, int64_t evicted_in) {
    const store::BlockFooter& last = head.footers.back();
    const Digest& parent = listed.place.is_end             ? listed.place.key
                           : last.keyed_parent != Digest{} ? last.keyed_parent
                                                           : last.parent_key;
    children_.emplace(parent, objects_.size());
    objects_.push_back({listed.object.key, listed.object.bytes,
                        listed.place.is_end ? Digest{} : listed.place.key, head.generation, evicted_in});
  }

  Status remove_void(SharedObjects& shared, Swept& swept) {
    std::vector<size_t> open;
    for (size_t i = 0; i < objects_.size(); ++i) {
      if (objects_[i].evicted_in > 0) {
        open.push_back(i);
      }
    }
    for (size_t next = 0; next < open.size(); ++next) {
      const Object& parent = objects_[open[next]];
      for (auto [child, end] = children_.equal_range(parent.key); child != end; ++child) {
        if (Object& object = objects_[child->second]; object.evicted_in < parent.evicted_in) {
          object.evicted_in = parent.evicted_in;
          open.push_back(child->second);
        }
      }
    }
    // Those that were found through others go first, so that after a failure the next try finds the rest.
    std::vector<const Object*> doomed;
    for (auto i = open.rbegin(); i != open.rend(); ++i) {
      if (Object& object = objects_[*i]; object.generation < std::exchange(object.evicted_in, 0)) {
        doomed.push_back(&object);
      }
    }
    util::Mutex mutex;  // guards `swept`
    return in_parallel(doomed.size(), kSweepWidth, [&](size_t i) -> Status {
      SC_ASSIGN(const bool is_removed,
                remove_if_of_generation(shared, doomed[i]->name, doomed[i]->generation));
      const util::MutexLock lock(mutex);
      swept.removed_objects += is_removed ? 1 : 0;
      swept.removed_bytes += is_removed ? doomed[i]->bytes : 0;
      return {};
    });
  }

 private:
  struct Object {
    std::string name;
    uint64_t bytes = 0;
    Digest key{};  // zeros for an end, on which nothing builds
    int64_t generation = 0;
    int64_t evicted_in = 0;
  };

  std::vector<Object> objects_;
  std::multimap<Digest, size_t> children_;
};

Status remove_void(SharedObjects& shared, const Evictions& evictions, const std::string& prefix,
                   const std::function<bool(const Listed&)>& wants, Swept& swept) {
  Lineage lineage;
  std::string folder;
  Status traced;
  const auto visit = [&](const Listed& listed, const ObjectHead& head) -> Result<bool> {
    if (listed.place.folder != folder || lineage.size() == kMaxTracedObjects) {
      if (listed.place.folder == folder) {
        traced = util::fail(ErrorCode::NoSpace,
                            "{} has more than {} objects, so some that build on evicted ones may be left; "
                            "`clear --manifest` deletes them all",
                            folder, kMaxTracedObjects);
      }
      SC_TRY(std::exchange(lineage, {}).remove_void(shared, swept));
      folder = listed.place.folder;
    }
    lineage.add(listed, head, evictions.latest_for_children(head.generation, head.footers));
    return true;
  };
  SC_TRY(visit_heads(shared, prefix, wants, visit));
  SC_TRY(lineage.remove_void(shared, swept));
  return traced;
}

// What the names of the objects that may be void start with, each with the latest eviction there.
std::map<std::string, int64_t> prefixes_of(const Evictions& evictions) {
  if (evictions.spans_scopes()) {
    return {{std::string(kDataFolder), evictions.latest()}};
  }
  std::map<std::string, int64_t> prefixes;
  for (const auto& [cut, generation] : evictions.cuts) {
    int64_t& latest = prefixes[common_prefix({cut.scope.namespace_name, cut.scope.manifest})];
    latest = std::max(latest, generation);
  }
  return prefixes;
}

bool every_object(const Listed&) {
  return true;
}

}  // namespace

Result<std::optional<ObjectHead>> read_head(SharedObjects& shared, const std::string& name) {
  SC_ASSIGN(auto start, shared.bucket().get_start(name, kUsualHeadBytes));
  const auto bytes = envelope_bytes(start ? start->content : "");
  if (bytes && *bytes > kUsualHeadBytes) {
    SC_ASSIGN(start, shared.bucket().get_start(name, *bytes));
  }
  return start ? parse_head(name, start->content, start->version) : std::nullopt;
}

std::optional<ObjectHead> parse_head(const std::string& name, std::string_view start,
                                     const s3::Version& version) {
  const auto bytes = envelope_bytes(start);
  const auto record = bytes ? unseal(name, start.substr(0, *bytes), kPackedVersion) : bytes.error();
  auto footers = record ? store::decode_blocks(util::as_bytes(*record)) : record.error();
  const auto is_sound = [](const store::BlockFooter& footer) {
    return store::check_footer(footer, store::segment_bytes_of(footer)).has_value();
  };
  if (!footers || footers->empty() || !std::ranges::all_of(*footers, is_sound)) {
    return std::nullopt;
  }
  return ObjectHead{Label::of(version, {}).generation, *std::move(footers)};
}

Result<size_t> count_unshared_nodes(SharedObjects& shared, std::span<const store::NodeSpan> path) {
  const store::ModelNamespace& scope = path.front().first.scope;
  std::map<Digest, size_t> by_end_key;
  std::map<uint64_t, size_t> by_first_token;
  for (size_t i = 0; i < path.size(); ++i) {
    by_end_key[path[i].last.key] = i;
    by_first_token[path[i].first.tokens] = i;
  }
  // The lowest node of the path that a file goes through, or the path's size.
  const auto node_of = [&](const store::BlockFooter& footer) {
    const auto parent = by_end_key.find(footer.parent_key);
    size_t lowest = parent == by_end_key.end() ? path.size() : parent->second;
    const store::Block block = footer.block();
    for (auto node = by_first_token.upper_bound(block.range().begin);
         node != by_first_token.end() && path[node->second].first.lies_in(block); ++node) {
      lowest = node->second;
    }
    return lowest;
  };
  const ClearRules rules = shared.clears().rules();
  const int64_t folder_generation = rules.generation_of(scope);
  const auto evicted = rules.evictions.cuts.find(path.front().last);
  const int64_t evicted_in = evicted == rules.evictions.cuts.end() ? INT64_MAX : evicted->second;
  size_t unshared = path.size();
  const auto visit = [&](const Listed&, const ObjectHead& head) -> Result<bool> {
    if (head.generation < rules.evictions.latest_of_files(head.footers)) {
      return true;
    }
    for (const store::BlockFooter& footer : head.footers) {
      const size_t node = node_of(footer);
      const bool is_own = node == 0
                              ? footer.parent_key == path.front().last.key && head.generation < evicted_in
                              : footer.metadata.kind != store::ExtentKind::Checkpoint &&
                                    by_end_key.contains(footer.metadata.end_key);
      // Only an object's last rows say which prompt it serves.
      const bool is_last_rows = footer.metadata.kind == store::ExtentKind::Rows &&
                                std::ranges::none_of(head.footers, [&](const store::BlockFooter& other) {
                                  return other.metadata.kind == store::ExtentKind::Rows && &other > &footer;
                                });
      if (!is_own && (is_last_rows || footer.metadata.kind == store::ExtentKind::Checkpoint)) {
        unshared = std::min(unshared, std::max<size_t>(node, 1));
      }
    }
    return unshared > 1;
  };
  const auto is_current = [&](const Listed& listed) { return listed.place.generation == folder_generation; };
  SC_TRY(visit_heads(shared, common_prefix({scope.namespace_name, scope.manifest}), is_current, visit));
  return unshared;
}

Status remove_evicted(SharedObjects& shared, const Evictions& sent, Swept& swept) {
  const Evictions evictions = shared.clears().rules().evictions;
  for (const auto& [prefix, unused] : prefixes_of(sent)) {
    Status removed = remove_void(shared, evictions, prefix, every_object, swept);
    SC_TRY(remove_old_versions(shared, prefix));
    if (!removed) {
      return removed;
    }
  }
  return {};
}

Status remove_all_evicted(SharedObjects& shared, Swept& swept) {
  const Evictions evictions = shared.clears().rules().evictions;
  for (const auto& [prefix, generation] : prefixes_of(evictions)) {
    // A generation is a time. A day is longer than any daemon goes on uploading without a poll.
    const int64_t last_upload_s = generation / 1'000'000 + kRenewalAgeS;
    const auto is_old = [&](const Listed& listed) { return listed.object.modified_s < last_upload_s; };
    SC_TRY(remove_void(shared, evictions, prefix, is_old, swept));
  }
  return {};
}

Status remove_own_upload(SharedObjects& shared, const std::string& name, int64_t generation) {
  SC_TRY(remove_if_of_generation(shared, name, generation));
  return shared.bucket().has_shown_versions() ? remove_old_versions(shared, name) : Status();
}

}  // namespace statecache::remote
