#include "remote/fetch.h"

#include <deque>
#include <map>

#include "remote/parallel.h"
#include "remote/search.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

constexpr int kMaxAgreementRounds = 8;
constexpr int kMaxPlans = 2;  // the second is for an earlier end, if an object was of no use

struct Source {
  uint64_t local_generation = 0;
  View view;
  Manifest manifest;
};

// Nothing if neither the store nor the bucket knows the manifest.
Result<std::optional<Source>> find_source(Context& context, Downloads& downloads,
                                          const store::ModelNamespace& scope) {
  SC_TRY(context.clears.sync_if_out_of_date());
  // In this order, so that a clear voids whatever still comes from its old folder.
  SC_ASSIGN(const uint64_t generation, context.store.generation());
  SC_ASSIGN(const View view, context.clears.view_of(scope));
  std::optional<Manifest> manifest = context.store.find_manifest(scope.manifest);
  if (!manifest) {
    SC_ASSIGN(manifest, downloads.manifest(view.folder, scope.manifest));
  }
  return manifest ? std::optional(Source{generation, view, *std::move(manifest)}) : std::nullopt;
}

// An import, and the prompt that it borrows.
struct BlockImport {
  BlockImport(store::Exchange& store, const store::ModelNamespace& scope, const Source& source,
              const std::string& key)
      : prompt(store::prompt_of_block(key, 1)),
        keyed(scope, source.manifest, prompt, store::KeyKind::Block),
        import(store.begin_import(scope, source.manifest, keyed, store::KeyKind::Block,
                                  source.local_generation)) {}

  Prompt prompt;
  store::KeyedPrompt keyed;
  std::unique_ptr<store::Import> import;
};

// One manifest's share of a lookup.
class Part {
 public:
  Part(Context& context, const store::ModelNamespace& scope, Source source,
       const store::LookupRequest& request)
      : context_(context),
        source_(std::move(source)),
        prompt_(scope, source_.manifest, request.prompt),
        align_(request.align),
        import_(context.store.begin_import(scope, source_.manifest, prompt_, store::KeyKind::Prefix,
                                           source_.local_generation)) {}

  // Plans the longest hit of at most that many tokens.
  Status plan(uint64_t max_tokens) {
    const store::Holding local = import_->holding(max_tokens, align_);
    SC_ASSIGN(plan_, search(context_, {source_.view, source_.manifest, prompt_, max_tokens, align_, local,
                                       max_blocks()}));
    plan_.tokens = std::max(plan_.tokens, local.hit_tokens);
    max_tokens_ = max_tokens;
    return {};
  }
  uint64_t planned_tokens() const { return plan_.tokens; }

  // Each under the length that it reaches.
  void add_objects(std::multimap<uint64_t, Wanted>& objects) {
    for (uint64_t count = plan_.blocks.begin + 1; count <= plan_.blocks.end; ++count) {
      const uint64_t tokens = count * source_.manifest.block_tokens();
      objects.emplace(
          std::min(tokens, plan_.tokens),
          Wanted{source_.view.folder.block(key_of_blocks(prompt_, count)), &source_.view, &ancestry_,
                 &prompt_, import_.get(), [this, tokens] { return import_->row_tokens() >= tokens; },
                 [this, count] { note_void_block(count); }});
    }
    if (!plan_.end.empty()) {
      objects.emplace(plan_.tokens, Wanted{plan_.end, &source_.view, &ancestry_, &prompt_, import_.get(),
                                           [this] { return has_arrived(); }});
    }
  }

  bool has_arrived() { return import_->holding(max_tokens_, align_).hit_tokens >= plan_.tokens; }
  // The most that could be had without the first object that didn't arrive.
  uint64_t tokens_before_gap() {
    const uint64_t block_tokens = source_.manifest.block_tokens();
    return std::min(plan_.tokens, (import_->row_tokens() / block_tokens + 1) * block_tokens) - 1;
  }

 private:
  void note_void_block(uint64_t count) {
    const std::lock_guard lock(mutex_);
    max_blocks_ = std::min(max_blocks_, count - 1);
  }
  uint64_t max_blocks() {
    const std::lock_guard lock(mutex_);
    return max_blocks_;
  }

  Context& context_;
  const Source source_;
  Ancestry ancestry_{context_, source_.view};
  const store::KeyedPrompt prompt_;
  const uint32_t align_;
  const std::unique_ptr<store::Import> import_;
  Plan plan_;
  uint64_t max_tokens_ = 0;
  std::mutex mutex_;  // guards max_blocks_, which downloads lower from their threads
  uint64_t max_blocks_ = UINT64_MAX;
};

using Parts = std::vector<std::unique_ptr<Part>>;

// None if a manifest is unknown, since a hit needs them all.
Result<Parts> find_parts(Context& context, Downloads& downloads, const std::string& namespace_name,
                         const store::LookupRequest& request) {
  Parts parts(request.manifests.size());
  const auto find_part = [&](size_t i) -> Status {
    const store::ModelNamespace scope{namespace_name, request.manifests[i]};
    SC_ASSIGN(std::optional<Source> source, find_source(context, downloads, scope));
    if (!source) {
      return {};
    }
    SC_TRY(model::validate_prompt(request.prompt, source->manifest.batch()));
    if (request.prompt.length() / source->manifest.block_tokens() > store::kMaxPutFiles) {
      return util::invalid("the prompt has more blocks than a put can store");
    }
    parts[i] = std::make_unique<Part>(context, scope, *std::move(source), request);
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

Status fetch_prefix(Context& context, Downloads& downloads, const std::string& namespace_name,
                    const store::LookupRequest& request, const std::function<void()>& searched) {
  SC_ASSIGN(const Parts parts, find_parts(context, downloads, namespace_name, request));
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
    SC_TRY(downloads.run(objects, 1));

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

Status fetch_blocks(Context& context, Downloads& downloads, const store::ModelNamespace& scope,
                    std::span<const std::string> keys, const std::function<void()>& searched) {
  SC_ASSIGN(const std::optional<Source> source, find_source(context, downloads, scope));
  if (!source) {
    searched();
    return {};
  }
  Ancestry ancestry(context, source->view);
  std::deque<BlockImport> imports;
  std::vector<Wanted> objects;
  std::set<std::string_view> distinct;
  for (const std::string& key : keys) {
    if (distinct.insert(key).second) {
      store::Import* import = imports.emplace_back(context.store, scope, *source, key).import.get();
      objects.push_back({source->view.folder.keyed_block(store::node_of_block(scope, source->manifest, key)),
                         &source->view, &ancestry, &imports.back().keyed, import,
                         [import] { return import->row_tokens() > 0; }});
    }
  }
  // It shows whether the bucket answers in time, which a long download doesn't.
  SC_TRY(context.bucket.head(objects.front().name));
  searched();
  return downloads.run(objects, kTransferWidth);
}

}  // namespace statecache::remote
