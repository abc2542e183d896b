#include "store/rebuild.h"

#include <unordered_map>

#include "store/block_file.h"
#include "store/placement.h"
#include "util/fail.h"
#include "util/log.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// Writes what the tree has. A node's tokens come from its file.
Status restage(Core& core, const std::vector<EntryRef>& entries) {
  for (const EntryRef& ref : entries) {
    SC_TRY(core.check_running());
    const auto file = BlockFile::open_unindexed(core.dir, ref.file_id);
    if (!file && !is_damage(file.error())) {
      return file.error();
    }
    if (!file) {
      drop_damaged(core, ref, file.error());
      continue;
    }
    const TreeLock lock(core);
    if (Entry* entry = core.tree.find(ref);
        entry != nullptr && entry->file.footer_checksum == file->info.footer_checksum) {
      core.tree.restage(*entry, file->footer.block().run(entry->tokens));
    } else if (entry != nullptr) {
      core.tree.remove(*entry, StopReason::Damaged);
    }
  }
  return {};
}

class Adoption {
 public:
  explicit Adoption(Core& core) : core_(core) {}

  Status run(std::vector<uint64_t> file_ids) {
    {
      const TreeLock lock(core_);
      core_.tree.for_each([&](const Entry& entry) { note(entry); });
    }
    // Nodes come before those that follow them, and before any attachment.
    std::vector<std::tuple<bool, uint64_t, uint64_t>> order;
    for (const uint64_t file_id : file_ids) {
      SC_ASSIGN(const auto file, open(file_id));
      if (file) {
        const Contents& contents = file->footer.contents;
        order.emplace_back(contents.kind != EntryKind::Rows, contents.tokens.begin, file_id);
      }
    }
    file_ids = {};
    std::ranges::sort(order);
    for (const auto& [is_attachment, begin, file_id] : order) {
      SC_ASSIGN(const auto file, open(file_id));
      if (file && !adopt(*file)) {
        (void)remove_file(core_.dir.block_path(file_id));
      }
    }
    return {};
  }

 private:
  // Nothing for a file that is unfinished or damaged, which is deleted.
  Result<std::optional<BlockFile>> open(uint64_t file_id) const {
    SC_TRY(core_.check_running());
    auto file = BlockFile::open_unindexed(core_.dir, file_id);
    if (file) {
      return std::optional(*std::move(file));
    }
    if (!is_damage(file.error())) {
      return file.error();
    }
    log::warning("deleting a block file that is unfinished or damaged: {}", file.error().message);
    (void)remove_file(core_.dir.block_path(file_id));
    return std::nullopt;
  }

  void note(const Entry& entry) {
    if (entry.kind == EntryKind::Rows) {
      node_ending_at_[short_key(entry.end_key)] = entry.node;
    }
  }

  bool adopt(const BlockFile& file) {
    const Contents& contents = file.footer.contents;
    const Block block = file.footer.block();
    const TreeLock lock(core_);
    core_.clears.generation = std::max(core_.clears.generation, contents.generation);
    if (core_.clears.voids(contents.scope, contents.generation) ||
        block.key_at(contents.tokens.end) != contents.end_key) {
      return false;
    }
    // A file's id is the time of its put, which is all that is left of its recency.
    const int64_t written_us = std::min(static_cast<int64_t>(file.info.id / 1000), core_.now_us());
    const EntryRecord record{.contents = contents, .file = file.info, .usage = {written_us, 1}};
    Path path;
    const bool is_covered = core_.tree.extend(path, block);
    if (contents.kind != EntryKind::Rows) {
      return is_covered && place_attachment(core_.tree, record, path) != nullptr;
    }
    const uint64_t begin = std::max(path.reach(), contents.tokens.begin);
    if (is_covered || core_.tree.find(block.key_at(begin + 1)) != nullptr) {
      return false;
    }
    // Where the parent is lost, the prefix's key names the hole. The parent only orders eviction: a lookup
    // goes by keys, and corrects it.
    Digest parent = block.key_at(begin);
    if (begin == 0) {
      parent = core_.tree.keyed_parent(block.key_at(1), file.footer.keyed_parent);
    } else if (path.tail() != nullptr && path.reach() == begin) {
      parent = path.tail()->node;
    } else if (const auto found = node_ending_at_.find(short_key(parent)); found != node_ending_at_.end()) {
      parent = found->second;
    }
    note(place_node(core_.tree, record, block, begin, parent));
    return true;
  }

  Core& core_;
  std::unordered_map<uint64_t, Digest> node_ending_at_;
};

}  // namespace

Status rebuild_index(Core& core, Syncer& syncer, std::string_view why, bool adopt) {
  const auto paused = syncer.begin_rebuild();
  std::vector<uint64_t> file_ids;
  SC_TRY(core.dir.list_blocks([&](uint64_t file_id) { file_ids.push_back(file_id); }));
  const bool is_empty = file_ids.empty();
  if (!is_empty) {
    log::warning("rebuilding the index from {} block files: {}", file_ids.size(), why);
  }
  SC_TRY(core.index.reset());
  std::vector<EntryRef> entries;
  {
    const TreeLock lock(core);
    core.tree.for_each([&](const Entry& entry) { entries.push_back(entry.ref()); });
    core.last_file_id = std::max(core.last_file_id, is_empty ? 0 : std::ranges::max(file_ids));
  }
  SC_TRY(restage(core, entries));
  if (adopt) {
    std::ranges::sort(entries, {}, &EntryRef::file_id);
    std::erase_if(file_ids, [&](uint64_t id) {
      return std::ranges::binary_search(entries, id, {}, &EntryRef::file_id);
    });
    SC_TRY(Adoption(core).run(std::move(file_ids)));
  }
  // The journal went with the old index, so nothing may be left unsynced.
  Status saved = is_empty ? Status() : core.dir.sync_file_system();
  uint64_t files = 0;
  {
    const TreeLock lock(core);
    syncer.end_rebuild();
    core.counters.index_rebuilds += is_empty ? 0 : 1;
    files = core.tree.totals().files();
  }
  saved = saved ? core.index.flush(true) : saved;
  if (!saved) {
    note_write_failure(core, saved.error());
  }
  if (!is_empty) {
    log::info("rebuilt the index with {} block files", files);
  }
  return {};
}

}  // namespace statecache::store
