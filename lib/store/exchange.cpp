#include "store/exchange.h"

#include <fcntl.h>

#include "store/matcher.h"
#include "store/parts.h"
#include "util/try.h"

namespace statecache::store {
namespace {

Outline::Part part_of(const Entry& entry) {
  return {entry.ref(), entry.file, entry.usage.last_used_us};
}

}  // namespace

uint64_t segment_bytes_of(const Footer& footer) {
  uint64_t bytes = 0;
  for (const model::Segment& segment : footer.segments) {
    bytes += segment.bytes;
  }
  return bytes;
}

Result<std::optional<Outline>> Exchange::outline(const PrefixRef& prefix) {
  Core& core = parts_.core;
  TreeLock lock(core);
  SC_TRY(lock.wait_until_settled());
  const auto path = path_to(core.tree.find(prefix.node), prefix.tokens);
  const Entry* tail = path ? path->tail() : nullptr;
  const auto manifest = tail == nullptr ? std::nullopt : core.manifests.find(tail->scope->key.manifest);
  if (!manifest) {
    return std::nullopt;
  }
  Outline outline{.scope = tail->scope->key,
                  .manifest = *manifest,
                  .is_hit = longest_hit(*manifest, *path, prefix.tokens) == prefix.tokens,
                  .last_node = part_of(*tail)};
  for (const auto& [entry, tokens] : shares_of(*manifest, *path, prefix.tokens)) {
    outline.rest.push_back(part_of(*entry));
    if (!prefix.is_keyed && entry->kind == EntryKind::Rows && tokens.end % manifest->block_tokens() == 0) {
      outline.blocks.push_back({entry->end_key, std::exchange(outline.rest, {})});
    }
  }
  return std::optional(std::move(outline));
}

Result<Footer> Exchange::verify(const Outline::Part& part) {
  auto file = BlockFile::open_verified(parts_.core.dir, part.file);
  if (!file) {
    if (is_damage(file.error())) {
      drop_damaged(parts_.core, part.entry, file.error());
    }
    return file.error();
  }
  return std::move(file->footer);
}

Result<File> Exchange::open(const FileInfo& file) const {
  return File::open(parts_.core.dir.block_path(file.id), O_RDONLY);
}

bool Exchange::has(const EntryRef& entry) {
  const TreeLock lock(parts_.core);
  return parts_.core.tree.find(entry) != nullptr;
}

std::chrono::milliseconds Exchange::time_to_live() {
  const TreeLock lock(parts_.core);
  return parts_.core.settings.time_to_live;
}

std::optional<Manifest> Exchange::find_manifest(const Digest& id) const {
  return parts_.core.manifests.find(id);
}

std::vector<std::string> Exchange::absent_blocks(const ModelNamespace& scope,
                                                 std::span<const std::string> keys) {
  const auto manifest = find_manifest(scope.manifest);
  std::vector<std::string> absent;
  for (const std::string& key : keys) {
    const Digest node = manifest ? node_of_block(scope, *manifest, key) : Digest{};
    const TreeLock lock(parts_.core);
    if (!manifest || parts_.core.tree.find(node) == nullptr) {
      absent.push_back(key);
    }
  }
  return absent;
}

Result<uint64_t> Exchange::generation() {
  TreeLock lock(parts_.core);
  SC_TRY(lock.wait_until_settled());
  return parts_.core.clears.generation;
}

std::unique_ptr<Import> Exchange::begin_import(const ModelNamespace& scope, const Manifest& manifest,
                                               const KeyedPrompt& prompt, KeyKind kind, uint64_t generation) {
  return std::unique_ptr<Import>(new Import(parts_, scope, manifest, prompt, kind, generation));
}

std::string Exchange::path_of(std::string_view name) const {
  return parts_.core.dir.path_of(name);
}

}  // namespace statecache::store
