#include "store/recovery/index_rebuilder.h"

#include <fcntl.h>

#include "store/recovery/index_loader.h"
#include "store/write/row_copier.h"
#include "util/try.h"

namespace statecache::store {

IndexRebuilder::IndexRebuilder(const DataDir& dir, const ExtentMap& map, ManifestRegistry& manifests,
                               FooterCache& footers, FileIds& ids, Committer& committer, DiskHealth& health,
                               SharedCounters& counters, const std::atomic<bool>& is_stopping)
    : dir_(dir),
      map_(map),
      manifests_(manifests),
      extents_(dir, map, footers, nullptr, std::bind_front(&Committer::drop_damaged, &committer),
               StoredExtents::Unusable::Dropped),
      ids_(ids),
      committer_(committer),
      health_(health),
      counters_(counters),
      is_stopping_(is_stopping) {}

Status IndexRebuilder::rebuild(std::string_view why, uint64_t adopt_below) {
  SC_ASSIGN(FileListing listing, FileListing::of(dir_));
  std::vector<ListedFile>& files = listing.files;
  const bool is_empty = files.empty();
  if (!is_empty) {
    log::warning("rebuilding the index from {} block files: {}", files.size(), why);
    ids_.skip_to(files.back().id);
  }
  SC_TRY(committer_.reset_index(dir_.index_path()));

  std::vector<uint64_t> known_ids;
  NodesByEndKey nodes;
  for (size_t shard = 0; shard < ExtentMap::kShards; ++shard) {
    SC_TRY(check_running(is_stopping_));
    const std::vector<ExtentPtr> extents = map_.extents_in(shard);
    for (const ExtentPtr& extent : extents) {
      known_ids.push_back(extent->file.id);
      if (extent->kind == ExtentKind::Rows) {
        nodes[short_key(extent->end_key)] = extent->nodes.back().key;
      }
    }
    if (!extents.empty()) {
      committer_.call([&](Catalog& catalog) { catalog.tree().save_shard(shard); });
    }
  }
  std::ranges::sort(known_ids);
  std::erase_if(files, [&](const ListedFile& file) {
    return file.id >= adopt_below || std::ranges::binary_search(known_ids, file.id);
  });
  SC_TRY(adopt_all(std::move(files), nodes));

  // The journal went with the old index, so nothing may be left unsynced.
  Status synced;
  for (const std::unique_ptr<Volume>& volume : dir_.volumes().first(is_empty ? 0 : dir_.volumes().size())) {
    std::future<Status> job = volume->start([&disk = *volume] { return disk.sync_file_system(); });
    if (const Status own = volume->await(job); !own) {
      volume->note_failed_write(own.error());
      synced = volume.get() == &dir_.home() ? own : synced;
    }
  }
  const auto end_rebuild = [](Catalog& catalog) {
    catalog.end_rebuild();
    return Status();
  };
  const Status saved = committer_.commit(end_rebuild, Committer::Sync::Yes);
  if (!synced || !saved) {
    health_.note_failure((synced ? saved : synced).error());
  }
  if (!is_empty) {
    counters_.add(&Counters::index_rebuilds);
    log::info("rebuilt the index with {} block files", committer_.summary().totals.files());
  }
  return {};
}

Status IndexRebuilder::adopt_all(std::vector<ListedFile> files, NodesByEndKey& nodes) {
  // Rows come before those that follow them, and before any attachment.
  std::vector<std::tuple<bool, uint64_t, ListedFile>> order;
  for (const ListedFile& listed : std::exchange(files, {})) {
    SC_ASSIGN(const auto file, open(listed));
    if (file) {
      const BlockMetadata& first = file->footer->blocks.front().metadata;
      order.emplace_back(first.kind != ExtentKind::Rows, first.tokens.begin, listed);
    }
  }
  std::ranges::sort(order);
  std::vector<Overhang> overhangs;
  for (const auto& [is_attachment, begin, listed] : order) {
    SC_ASSIGN(const auto file, open(listed));
    // A file's id is the time of its put, which is all that is left of its recency.
    const int64_t used_us = std::min(microseconds_of(listed.id), util::now_us());
    SC_ASSIGN(const bool is_adopted, file ? adopt(*file, used_us, nodes, overhangs) : false);
    if (!is_adopted) {
      (void)remove_listed(dir_, listed);
    }
  }
  // Last, so that no copy takes the place of a stored file. Copies on a disk come before those in memory.
  std::stable_partition(overhangs.begin(), overhangs.end(),
                        [](const Overhang& each) { return is_memory(each.file.volume); });
  while (!overhangs.empty()) {
    SC_TRY(check_running(is_stopping_));
    const Overhang window = std::move(overhangs.back());
    overhangs.pop_back();
    SC_TRY(share_head(window, nodes, overhangs));
  }
  return {};
}

// Nothing for a file that is unfinished or damaged, which is deleted.
Result<std::optional<FinishedFile>> IndexRebuilder::open(const ListedFile& listed) const {
  SC_TRY(check_running(is_stopping_));
  const Volume& volume = dir_.volume(listed.volume);
  auto file = BlockFile::open_unindexed(volume, listed.id);
  if (file) {
    return FinishedFile{file->info, std::make_shared<const Footer>(std::move(file->footer)), listed.volume};
  }
  if (!volume.is_usable()) {
    return std::nullopt;
  }
  if (!is_damage(file.error())) {
    return file.error();
  }
  log::warning("deleting a block file that is unfinished or damaged: {}", file.error().message);
  (void)remove_listed(dir_, listed);
  return std::nullopt;
}

Status IndexRebuilder::place(const FinishedFile& file, std::span<const Block> blocks,
                             const NodesByEndKey& nodes, Placement& placement) const {
  const BlockFooter& first = file.footer->blocks.front();
  if (file.footer->chaining != Chaining::Prefix) {
    std::vector<Digest> keys;
    for (const Block& block : blocks) {
      keys.push_back(block.key_at(1));
    }
    return placement.add_keyed_blocks(file, keys);
  }
  // Where the extents before it are lost, the walk starts at the file's own first token instead.
  Path path;
  SC_TRY(placement.walk(blocks, path));
  const bool follows_path = !path.empty() && path.reach() >= first.metadata.tokens.begin;
  const uint64_t end = blocks.back().range().end;
  if (first.metadata.kind != ExtentKind::Rows) {
    if (path.reach() == end) {
      placement.add_attachment(file, path);
    }
    return {};
  }
  const uint64_t begin = follows_path ? path.reach() : first.metadata.tokens.begin;
  if (begin == end) {
    return {};
  }
  // The parent only orders eviction, and a lookup corrects it. Where it is lost, the prefix's key stands in.
  Digest parent = follows_path ? path.last_key() : blocks.front().key_at(begin);
  if (begin == 0) {
    SC_ASSIGN(parent, placement.parent_if_stored(first.keyed_parent));
  } else if (const auto found = nodes.find(short_key(parent)); !follows_path && found != nodes.end()) {
    parent = found->second;
  }
  return placement.add_rows(file, blocks, begin, parent, path);
}

Result<bool> IndexRebuilder::adopt(const FinishedFile& file, int64_t used_us, NodesByEndKey& nodes,
                                   std::vector<Overhang>& overhangs) {
  std::vector<Block> blocks;
  for (const BlockFooter& footer : file.footer->blocks) {
    if (blocks.emplace_back(footer.block()).key_at(footer.metadata.tokens.end) != footer.metadata.end_key) {
      return false;
    }
  }
  Placement placement(extents_, used_us);
  SC_TRY(place(file, blocks, nodes, placement));
  const BlockMetadata& metadata = file.footer->blocks.back().metadata;
  SC_ASSIGN(const std::vector<ExtentPtr> added,
            committer_.call([&](Catalog& catalog) -> Result<std::vector<ExtentPtr>> {
              if (catalog.clears().voids(metadata.scope, metadata.generation, metadata.terms.salt_tag) ||
                  !catalog.can_apply(placement)) {
                return std::vector<ExtentPtr>();
              }
              return catalog.apply(metadata.scope, placement);
            }));
  for (const ExtentPtr& extent : added) {
    for (const Node& node : extent->nodes) {
      nodes[short_key(file.footer->blocks[node.block].metadata.end_key)] = node.key;
    }
  }
  if (!added.empty() && metadata.kind == ExtentKind::Window &&
      metadata.tokens.begin < placement.groups().front().rows->tokens.begin) {
    overhangs.push_back({file, used_us});
  }
  return !added.empty();
}

// A prompt sees only the window files of the extents on its path. The files don't say which of two racing
// puts owned their common rows, so a window file may now start before its extent, in rows where other prompts
// branch off and count on it. Those rows get a file of their own.
Status IndexRebuilder::share_head(const Overhang& window, NodesByEndKey& nodes,
                                  std::vector<Overhang>& overhangs) {
  const BlockFooter& source = window.file.footer->blocks.front();
  const Block block = source.block();
  Path path;
  SC_TRY(walk(extents_, {&block, 1}, path));
  if (path.reach() < source.metadata.tokens.end || !dir_.volume(window.file.volume).takes_files()) {
    return {};
  }
  path.steps.pop_back();
  const Range head{source.metadata.tokens.begin, path.reach()};
  if (has_window_rows(path, source.metadata.window, head)) {
    return {};
  }
  const ListedFile listed{ids_.take(1), window.file.volume};
  const auto copy = copy_head(window.file, head.end, listed.id);
  if (!copy) {
    log::warning("can't copy the window rows that prompts share: {}", copy.error().message);
  }
  SC_ASSIGN(const bool is_adopted, copy ? adopt(*copy, window.used_us, nodes, overhangs) : false);
  if (!is_adopted) {
    (void)remove_listed(dir_, listed);
  }
  return {};
}

Result<FinishedFile> IndexRebuilder::copy_head(const FinishedFile& window, uint64_t end,
                                               uint64_t copy_id) const {
  const BlockFooter& source = window.footer->blocks.front();
  SC_ASSIGN(const auto manifest, manifests_.find(source.metadata.scope.manifest));
  if (!manifest) {
    return util::fail(ErrorCode::Damaged, "their manifest is lost");
  }
  const Volume& volume = dir_.volume(window.volume);
  SC_ASSIGN(const VolumeFile original, VolumeFile::open(volume, window.info.id));
  SC_ASSIGN(const CopiedBlock head, head_of(*manifest, original, source, end));
  Footer footer{.file_id = copy_id, .blocks = {head.footer}};

  SC_ASSIGN(const VolumeFile file, VolumeFile::open_for_writing(volume, copy_id, O_CREAT | O_EXCL));
  SC_TRY(file.write_at(0, head.segments));
  SC_ASSIGN(const FileInfo info, finish_block_file(file, head.segments.size(), footer));
  return FinishedFile{info, std::make_shared<const Footer>(std::move(footer)), window.volume};
}

}  // namespace statecache::store
