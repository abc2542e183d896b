#include "remote/imports.h"

#include "store/requests.h"
#include "util/try.h"

namespace statecache::remote {

Result<std::optional<ImportScope>> find_import_scope(store::Importer& store, const ClearLog& clears,
                                                     const store::ModelNamespace& scope,
                                                     const FetchManifest& fetch) {
  // In this order, so that a clear voids whatever still comes from before it.
  const uint64_t generation = store.generation();
  SC_ASSIGN(const View view, clears.view_of(scope));
  std::optional<Manifest> manifest = store.find_manifest(scope.manifest);
  if (!manifest) {
    SC_ASSIGN(manifest, fetch(view));
  }
  return manifest ? std::optional(ImportScope{generation, view, *std::move(manifest)}) : std::nullopt;
}

Status check_prompt(const ImportScope& scope, const Prompt& prompt) {
  SC_TRY(model::validate_prompt(prompt, scope.manifest.batch()));
  if (prompt.length() / scope.manifest.block_tokens() > store::kMaxPutFiles) {
    return util::invalid("the prompt has more blocks than a put can store");
  }
  return {};
}

ImportTarget::ImportTarget(store::Importer& store, const ImportScope& scope, const Prompt& prompt)
    : keyed(scope.view.scope, scope.manifest, prompt),
      import(store.begin(scope.view.scope, scope.manifest, keyed, store::KeyKind::Prefix,
                         scope.local_generation)) {}

ImportTarget::ImportTarget(store::Importer& store, const ImportScope& scope, const std::string& block_key)
    : block_prompt(store::prompt_of_block(block_key, 1)),
      keyed(scope.view.scope, scope.manifest, block_prompt, store::KeyKind::Block),
      import(store.begin(scope.view.scope, scope.manifest, keyed, store::KeyKind::Block,
                         scope.local_generation)) {}

}  // namespace statecache::remote
