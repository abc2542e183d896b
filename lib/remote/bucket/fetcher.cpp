#include "remote/bucket/fetcher.h"

#include <deque>
#include <map>

#include "remote/bucket/search.h"
#include "remote/imports.h"
#include "remote/parallel.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

constexpr int kMaxAgreementRounds = 8;
constexpr int kMaxPlans = 2;  // the second is for an earlier end, if an object was of no use
// Small blocks wait for round trips rather than for bandwidth, so more of them are downloaded at a time.
constexpr uint64_t kSmallBlockBytes = 1 << 20;
constexpr size_t kSmallBlockWidth = 32;

// Nothing if neither the store nor the bucket knows the manifest.
Result<std::optional<ImportScope>> find_source(SharedObjects& shared, store::Importer& store,
                                               Downloads& downloads, const store::ModelNamespace& scope) {
  SC_TRY(shared.clear_sync().sync_if_out_of_date());
  return find_import_scope(store, shared.clears(), scope,
                           [&](const View& view) { return downloads.manifest(view.folder, scope.manifest); });
}

// One manifest's share of a lookup.
class Part {
 public:
  Part(SharedObjects& shared, store::Importer& store, ImportScope source, const store::LookupRequest& request)
      : shared_(shared),
        source_(std::move(source)),
        target_(store, source_, request.prompt),
        align_(request.align) {}

  // Plans the longest hit of at most that many tokens.
  Status plan(uint64_t max_tokens) {
    const store::LocalPrefix local = target_.import->local_prefix(max_tokens, align_);
    SC_ASSIGN(plan_, search(shared_, {source_.view, source_.manifest, target_.keyed, max_tokens, align_,
                                      local, max_blocks()}));
    plan_.tokens = std::max(plan_.tokens, local.hit_tokens);
    max_tokens_ = max_tokens;
    return {};
  }
  uint64_t planned_tokens() const { return plan_.tokens; }
  bool has_small_blocks() const {
    const auto size = source_.manifest.size(source_.manifest.block_tokens());
    return size && size->stored_bytes <= kSmallBlockBytes;
  }

  // Each under the length that it reaches.
  void add_objects(std::multimap<uint64_t, Wanted>& objects) {
    for (uint64_t count = plan_.blocks.begin + 1; count <= plan_.blocks.end; ++count) {
      const uint64_t tokens = count * source_.manifest.block_tokens();
      objects.emplace(std::min(tokens, plan_.tokens),
                      Wanted{source_.view.folder.block(key_of_blocks(target_.keyed, count)), &source_.view,
                             &ancestry_, &target_.keyed, target_.import.get(),
                             [this, tokens] { return target_.import->row_tokens() >= tokens; },
                             [this, count] { note_void_block(count); }});
    }
    if (!plan_.end.empty()) {
      objects.emplace(plan_.tokens, Wanted{plan_.end, &source_.view, &ancestry_, &target_.keyed,
                                           target_.import.get(), [this] { return has_arrived(); }});
    }
  }

  bool has_arrived() { return target_.import->local_prefix(max_tokens_, align_).hit_tokens >= plan_.tokens; }
  // The most that could be had without the first object that didn't arrive.
  uint64_t tokens_before_gap() {
    const uint64_t block_tokens = source_.manifest.block_tokens();
    return std::min(plan_.tokens, (target_.import->row_tokens() / block_tokens + 1) * block_tokens) - 1;
  }

 private:
  void note_void_block(uint64_t count) {
    const util::MutexLock lock(mutex_);
    max_blocks_ = std::min(max_blocks_, count - 1);
  }
  uint64_t max_blocks() {
    const util::MutexLock lock(mutex_);
    return max_blocks_;
  }

  SharedObjects& shared_;
  const ImportScope source_;
  Ancestry ancestry_{shared_, source_.view};
  const ImportTarget target_;
  const uint32_t align_;
  Plan plan_;
  uint64_t max_tokens_ = 0;
  util::Mutex mutex_;
  uint64_t max_blocks_ SC_GUARDED_BY(mutex_) = UINT64_MAX;  // downloads lower it from their threads
};

using Parts = std::vector<std::unique_ptr<Part>>;

// None if a manifest is unknown, since a hit needs them all.
Result<Parts> find_parts(SharedObjects& shared, store::Importer& store, Downloads& downloads,
                         const std::string& namespace_name, const store::LookupRequest& request) {
  Parts parts(request.manifests.size());
  const auto find_part = [&](size_t i) -> Status {
    const store::ModelNamespace scope{namespace_name, request.manifests[i]};
    SC_ASSIGN(std::optional<ImportScope> source, find_source(shared, store, downloads, scope));
    if (!source) {
      return {};
    }
    SC_TRY(check_prompt(*source, request.prompt));
    parts[i] = std::make_unique<Part>(shared, store, *std::move(source), request);
    return {};
  };
  SC_TRY(in_parallel(parts.size(), kTransferWidth, find_part));
  if (std::ranges::any_of(parts, std::logical_not())) {
    parts.clear();
  }
  return parts;
}

// Gives whether the parts have plans for one length above 0. Those that go further search again.
Result<bool> agree(const Parts& parts, uint64_t max_tokens) {
  for (int round = 0; round < kMaxAgreementRounds && max_tokens > 0 && !parts.empty(); ++round) {
    SC_TRY(in_parallel(parts.size(), kTransferWidth, [&](size_t i) {
      return round > 0 && parts[i]->planned_tokens() == max_tokens ? Status() : parts[i]->plan(max_tokens);
    }));
    const auto [least, most] = std::ranges::minmax_element(parts, {}, &Part::planned_tokens);
    max_tokens = (*least)->planned_tokens();
    if (max_tokens == (*most)->planned_tokens()) {
      return max_tokens > 0;
    }
  }
  return false;
}

}  // namespace

Status Fetcher::download_prefix(const std::string& namespace_name, const store::LookupRequest& request,
                                const std::function<void()>& searched) {
  SC_ASSIGN(const Parts parts, find_parts(shared_, store_, downloads_, namespace_name, request));
  uint64_t max_tokens = std::min(request.max_tokens, request.prompt.length());
  for (int attempt = 0; attempt < kMaxPlans; ++attempt) {
    SC_ASSIGN(const bool has_plan, agree(parts, max_tokens));
    searched();
    if (!has_plan) {
      break;
    }
    // The parts grow in step, so that a lookup which can't wait gets a hit.
    std::multimap<uint64_t, Wanted> by_length;
    for (const auto& part : parts) {
      part->add_objects(by_length);
    }
    std::vector<Wanted> objects;
    for (auto& [tokens, wanted] : by_length) {
      objects.push_back(std::move(wanted));
    }
    const bool are_small = std::ranges::all_of(parts, &Part::has_small_blocks);
    SC_TRY(downloads_.run(objects, 1, are_small ? kSmallBlockWidth : kTransferWidth));

    const uint64_t asked_tokens = max_tokens;
    for (const auto& part : parts) {
      max_tokens = part->has_arrived() ? max_tokens : std::min(max_tokens, part->tokens_before_gap());
    }
    if (max_tokens == asked_tokens) {
      break;
    }
  }
  return {};
}

Status Fetcher::download_blocks(const store::ModelNamespace& scope, std::span<const std::string> keys,
                                const std::function<void()>& searched) {
  SC_ASSIGN(const std::optional<ImportScope> source, find_source(shared_, store_, downloads_, scope));
  if (!source) {
    searched();
    return {};
  }
  Ancestry ancestry(shared_, source->view);
  BundleReader bundles(shared_, source->view.folder);
  std::deque<ImportTarget> imports;
  std::vector<Wanted> objects;
  std::set<std::string_view> distinct;
  for (const std::string& key : keys) {
    if (distinct.insert(key).second) {
      store::Import* import = imports.emplace_back(store_, *source, key).import.get();
      const Digest node = store::node_of_block(scope, source->manifest, key);
      objects.push_back({.name = source->view.folder.keyed_block(node),
                         .view = &source->view,
                         .ancestry = &ancestry,
                         .prompt = &imports.back().keyed,
                         .import = import,
                         .is_stored = [import] { return import->row_tokens() > 0; },
                         .bundles = &bundles,
                         .node = node});
    }
  }
  // Either shows whether the bucket answers in time, which a long download doesn't.
  if (has_bundles(source->manifest)) {
    SC_TRY(shared_.bundles().refresh(source->view.folder, BundleIndex::Clock::now()));
  } else {
    SC_TRY(shared_.bucket().head(objects.front().name));
  }
  searched();
  return downloads_.run(objects, kTransferWidth);
}

std::shared_ptr<Wait> Fetcher::start(FetchQueue::Work work, uint64_t bytes,
                                     std::chrono::milliseconds timeout) {
  ++lookups_;
  auto wait = queue_.start(std::move(work), bytes, timeout);
  late_lookups_ += wait ? 0 : 1;
  return wait;
}

std::shared_ptr<Wait> Fetcher::fetch(const std::string& namespace_name,
                                     const std::shared_ptr<const store::LookupRequest>& request,
                                     std::chrono::milliseconds timeout) {
  const auto work = [this, namespace_name, request](const std::function<void()>& searched) {
    return download_prefix(namespace_name, *request, searched);
  };
  return start(work, fetch_bytes_of(request->prompt), timeout);
}

std::shared_ptr<Wait> Fetcher::fetch_blocks(const std::string& namespace_name,
                                            const store::BlockLookupRequest& request,
                                            std::chrono::milliseconds timeout) {
  const store::ModelNamespace scope{namespace_name, request.manifest};
  std::vector<std::string> keys = store_.absent_blocks(scope, request.keys);
  if (keys.empty()) {
    return nullptr;
  }
  const uint64_t bytes = fetch_bytes_of(keys);
  const auto work = [this, scope, keys = std::move(keys)](const std::function<void()>& searched) {
    return download_blocks(scope, keys, searched);
  };
  return start(work, bytes, timeout);
}

void Fetcher::report(Stats& stats) const {
  stats.fetches = queue_.size();
  stats.lookups = lookups_;
  stats.late_lookups = late_lookups_;
  stats.fetched_objects = downloads_.fetched_objects();
  stats.damaged_objects = downloads_.damaged_objects();
}

}  // namespace statecache::remote
