#include "store/loader.h"

#include "store/block_file.h"
#include "store/rebuild.h"
#include "util/fail.h"
#include "util/log.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// The block files on the disk, and which of them the index knows.
class FileList {
 public:
  Status read(const DataDir& dir) {
    SC_TRY(dir.list_blocks([&](uint64_t file_id) { ids_.push_back(file_id); }));
    std::ranges::sort(ids_);
    known_.resize(ids_.size());
    return {};
  }

  uint64_t last_id() const { return ids_.empty() ? 0 : ids_.back(); }

  // Returns whether the file exists.
  bool claim(uint64_t file_id) {
    const auto found = std::ranges::lower_bound(ids_, file_id);
    if (found == ids_.end() || *found != file_id) {
      return false;
    }
    known_[found - ids_.begin()] = true;
    return true;
  }

  void remove_unknown(const DataDir& dir) const {
    size_t removed = 0;
    for (size_t i = 0; i < ids_.size(); ++i) {
      removed += !known_[i] && remove_file(dir.block_path(ids_[i])) ? 1 : 0;
    }
    if (removed > 0) {
      log::info("deleted {} block files of unfinished puts and removed entries", removed);
    }
  }

 private:
  std::vector<uint64_t> ids_;
  std::vector<bool> known_;
};

bool has_windows_on_older_nodes(const JournalRecord& put) {
  std::set<Digest> own_nodes;  // which come first
  for (const EntryRef& entry : put.entries) {
    if (entry.kind == EntryKind::Rows) {
      own_nodes.insert(entry.node);
    } else if (entry.kind == EntryKind::Window && !own_nodes.contains(entry.node)) {
      return true;
    }
  }
  return false;
}

}  // namespace

Status Loader::open() {
  SC_ASSIGN(const uint64_t witness, syncer_.read_witness());
  {
    const TreeLock lock(core_);
    syncer_.start_at(witness);
  }
  const Status opened = core_.index.database().open();
  if (!opened && opened.error().code == ErrorCode::Damaged) {
    return rebuild_all(opened.error().message);
  }
  // On a full disk it may be open for reading only.
  const auto watermark = core_.index.watermark();
  if (!watermark) {
    return rebuild_all((opened ? watermark.error() : opened.error()).message);
  }
  if (!*watermark || **watermark < witness) {
    return rebuild_all(*watermark ? "the index has lost synced writes"
                                  : "the index is missing or incomplete");
  }
  if (!opened) {
    note_write_failure(core_, opened.error());
  }
  {
    const TreeLock lock(core_);
    syncer_.start_at(**watermark);
    core_.tree.set_loader([this](const Digest& node) {
      if (is_loaded(node)) {
        return;
      }
      if (const auto group = core_.index.group(node); group && !group->empty()) {
        loaded_early_.insert(node);
        load_group(*group);
      }
    });
  }
  Status checked = check_unsynced_puts(**watermark);
  if (!checked && checked.error().code == ErrorCode::Damaged) {
    return rebuild_all(checked.error().message);
  }
  return checked;
}

Status Loader::check_unsynced_puts(uint64_t watermark) {
  SC_ASSIGN(std::vector<JournalRecord> puts, core_.index.journal_after(watermark));
  // Later puts may count on a dropped one's window rows without building on its blocks.
  std::set<ModelNamespace> unsound;
  for (JournalRecord& put : puts) {
    std::vector<FileInfo> files;
    std::optional<ModelNamespace> scope;
    {
      const TreeLock lock(core_);
      for (const EntryRef& ref : put.entries) {
        if (const Entry* entry = core_.tree.find(ref)) {
          files.push_back(entry->file);
          scope = entry->scope->key;
        }
      }
    }
    Status whole = scope && unsound.contains(*scope)
                       ? Error{ErrorCode::Damaged, "it followed one that was lost"}
                       : Status();
    uint64_t bytes = 0;
    for (size_t i = 0; whole && i < files.size(); ++i) {
      whole = verify_block_file(core_.dir, files[i]);
      bytes += files[i].bytes;
    }
    if (!whole && !is_damage(whole.error())) {
      return whole;
    }
    const TreeLock lock(core_);
    if (!whole) {
      log::warning("dropped a put that hadn't reached the disk: {}", whole.error().message);
      remove_put(core_.tree, put, StopReason::Diverged);
      if (has_windows_on_older_nodes(put)) {
        unsound.insert(*scope);
      }
    }
    syncer_.add(std::move(put), bytes);
  }
  return {};
}

bool Loader::is_loaded(const Digest& node) const {
  return (scanned_to_ && node <= *scanned_to_) || loaded_early_.contains(node);
}

void Loader::load_group(const EntryGroup& group) {
  const int64_t now_us = core_.now_us();
  const Entry* node = nullptr;
  for (EntryRecord record : group) {
    const Contents& contents = record.contents;
    const bool is_node = contents.kind == EntryKind::Rows;
    // Generations must keep rising, even if the file that counts them was lost.
    core_.clears.generation = std::max(core_.clears.generation, contents.generation);
    core_.last_file_id = std::max(core_.last_file_id, record.file.id);
    if (core_.clears.voids(contents.scope, contents.generation) ||
        (!is_node && (node == nullptr || node->file.id != record.owner_file_id))) {
      core_.index.stage_removal(record.ref());
      continue;
    }
    record.usage.last_used_us = std::min(record.usage.last_used_us, now_us);
    const Entry& entry = core_.tree.load(record);
    node = is_node ? &entry : node;
  }
}

Status Loader::finish() {
  if (complete_) {
    return {};
  }
  if (must_rebuild_) {
    return rebuild_all("an earlier rebuild failed");
  }
  Status loaded = load_all();
  if (!loaded && loaded.error().code == ErrorCode::Damaged) {
    return rebuild_all(loaded.error().message);
  }
  return loaded;
}

Status Loader::load_all() {
  FileList files;
  SC_TRY(files.read(core_.dir));
  uint64_t missing = 0;
  for (GroupPages pages(core_.index);;) {
    SC_TRY(core_.check_running());
    SC_ASSIGN(const auto groups, pages.next());
    if (groups.empty()) {
      break;
    }
    const TreeLock lock(core_);
    for (const EntryGroup& group : groups) {
      const Digest& node = group.front().node;
      if (!is_loaded(node)) {
        load_group(group);
      }
      scanned_to_ = std::max(scanned_to_, std::optional(node));
      for (const EntryRecord& record : group) {
        if (Entry* entry = core_.tree.find(record.ref()); entry != nullptr && !files.claim(record.file.id)) {
          core_.tree.remove(*entry, StopReason::Damaged);
          ++core_.counters.damaged_files;
          ++missing;
        }
      }
    }
  }
  if (missing > 0) {
    log::warning("dropped {} entries whose block files are missing", missing);
  }
  files.remove_unknown(core_.dir);
  const TreeLock lock(core_);
  core_.last_file_id = std::max(core_.last_file_id, files.last_id());
  core_.tree.set_loader({});
  loaded_early_.clear();
  complete_ = true;
  return {};
}

Status Loader::rebuild_all(std::string_view why) {
  {
    const TreeLock lock(core_);
    core_.tree.set_loader({});
  }
  must_rebuild_ = true;
  SC_TRY(rebuild_index(core_, syncer_, why, true));
  complete_ = true;
  return {};
}

}  // namespace statecache::store
