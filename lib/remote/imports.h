// What a fetch from the bucket and a pull from a peer share: how they begin to add to the store.
#pragma once

#include "remote/clears/clear_log.h"
#include "store/transfer/importer.h"

namespace statecache::remote {

// One manifest in one namespace, as it stood when a fetch or a pull began.
struct ImportScope {
  uint64_t local_generation = 0;
  View view;
  Manifest manifest;
};

// Gives nothing if the fleet doesn't have the manifest.
using FetchManifest = std::function<Result<std::optional<Manifest>>(const View& view)>;

// Nothing if neither the store nor `fetch` has the manifest.
Result<std::optional<ImportScope>> find_import_scope(store::Importer& store, const ClearLog& clears,
                                                     const store::ModelNamespace& scope,
                                                     const FetchManifest& fetch);

// The lookup couldn't check its prompt against a manifest that the store lacked.
Status check_prompt(const ImportScope& scope, const Prompt& prompt);

// An import, with the keys that it borrows. It must not be moved.
struct ImportTarget {
  // It borrows the prompt.
  ImportTarget(store::Importer& store, const ImportScope& scope, const Prompt& prompt);
  ImportTarget(store::Importer& store, const ImportScope& scope, const std::string& block_key);

  Prompt block_prompt;  // stands for a keyed block
  const store::KeyedPrompt keyed;
  const std::unique_ptr<store::Import> import;
};

}  // namespace statecache::remote
