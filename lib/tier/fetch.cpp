#include "tier/fetch.h"

#include <deque>

#include "tier/search.h"
#include "util/try.h"

namespace statecache::tier {
namespace {

struct Source {
  uint64_t local_generation = 0;
  Folder folder;
  Manifest manifest;
};

// Nothing if neither the store nor the bucket knows the manifest.
Result<std::optional<Source>> find_source(Context& context, Downloads& downloads,
                                          const store::ScopeKey& scope) {
  SC_TRY(context.clears.sync_if_out_of_date());
  // In this order, so that a clear voids whatever still comes from its old folder.
  SC_ASSIGN(const uint64_t generation, context.store.generation());
  SC_ASSIGN(const Folder folder, context.clears.folder_of(scope));
  std::optional<Manifest> manifest = context.store.find_manifest(scope.manifest);
  if (!manifest) {
    SC_ASSIGN(manifest, downloads.manifest(folder, scope.manifest));
  }
  return manifest ? std::optional(Source{generation, folder, *std::move(manifest)}) : std::nullopt;
}

// An import, and the prompt that it borrows.
struct BlockImport {
  BlockImport(store::Exchange& store, const store::ScopeKey& scope, const Source& source,
              const std::string& key)
      : prompt(store::prompt_of_block(key, 1)),
        keyed(scope, source.manifest, prompt, store::KeyKind::Block),
        import(store.begin_import(scope, source.manifest, keyed, store::KeyKind::Block,
                                  source.local_generation)) {}

  Prompt prompt;
  store::KeyedPrompt keyed;
  std::unique_ptr<store::Import> import;
};

}  // namespace

Status fetch_prefix(Context& context, Downloads& downloads, const store::ScopeKey& scope,
                    const store::LookupRequest& request, const std::function<void()>& searched) {
  SC_ASSIGN(const std::optional<Source> source, find_source(context, downloads, scope));
  if (!source) {
    searched();
    return {};
  }
  const Manifest& manifest = source->manifest;
  SC_TRY(model::validate_prompt(request.prompt, manifest.batch()));
  if (request.prompt.length() / manifest.block_tokens() > store::kMaxPutFiles) {
    return util::invalid("the prompt has more blocks than a put can store");
  }
  const store::KeyedPrompt prompt(scope, manifest, request.prompt);
  const auto import =
      context.store.begin_import(scope, manifest, prompt, store::KeyKind::Prefix, source->local_generation);
  const uint64_t max_tokens = std::min(request.max_tokens, prompt.length());
  const auto holding = [&] { return import->holding(max_tokens, request.align); };
  SC_ASSIGN(const Plan plan,
            search(context, {source->folder, manifest, prompt, max_tokens, request.align, holding()}));
  searched();

  std::vector<Wanted> objects;
  for (uint64_t count = plan.blocks.begin + 1; count <= plan.blocks.end; ++count) {
    objects.push_back({source->folder.block(key_of_blocks(prompt, count)), import.get(),
                       [&, count] { return import->row_tokens() >= count * manifest.block_tokens(); }});
  }
  if (!plan.end.empty()) {
    objects.push_back({plan.end, import.get(), [&] { return holding().hit_tokens >= plan.tokens; }});
  }
  return downloads.run(objects, 1);
}

Status fetch_blocks(Context& context, Downloads& downloads, const store::ScopeKey& scope,
                    std::span<const std::string> keys, const std::function<void()>& searched) {
  SC_ASSIGN(const std::optional<Source> source, find_source(context, downloads, scope));
  if (!source) {
    searched();
    return {};
  }
  std::deque<BlockImport> imports;
  std::vector<Wanted> objects;
  std::set<std::string_view> distinct;
  for (const std::string& key : keys) {
    if (distinct.insert(key).second) {
      store::Import* import = imports.emplace_back(context.store, scope, *source, key).import.get();
      objects.push_back({source->folder.keyed_block(store::node_of_block(scope, source->manifest, key)),
                         import, [import] { return import->row_tokens() > 0; }});
    }
  }
  // It shows whether the bucket answers in time, which a long download doesn't.
  SC_TRY(context.bucket.head(objects.front().name));
  searched();
  return downloads.run(objects, kTransferWidth);
}

}  // namespace statecache::tier
