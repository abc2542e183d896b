#include "store/recovery/recovery.h"

#include "store/disk/state_file.h"
#include "store/write/syncer.h"

namespace statecache::store {
namespace {

bool has_windows_on_older_extents(const JournalRecord& put) {
  std::set<Digest> own_nodes;  // which come before their attachments
  for (const ExtentId& id : put.extents) {
    if (id.kind == ExtentKind::Rows) {
      own_nodes.insert(id.node);
    } else if (id.kind == ExtentKind::Window && !own_nodes.contains(id.node)) {
      return true;
    }
  }
  return false;
}

}  // namespace

Status Recovery::open() {
  SC_ASSIGN(Clears clears, load_state<Clears>(dir_.path_of(kClearsFile)));
  // A disk that has just become the home may not have had the latest copy.
  for (const std::unique_ptr<Volume>& disk : dir_.volumes()) {
    if (disk.get() != &dir_.home() && disk->is_usable()) {
      if (auto copy = load_state<Clears>(disk->path_of(kClearsFile));
          copy && copy->generation > clears.generation) {
        clears = *std::move(copy);
        (void)save_state(dir_.path_of(kClearsFile), clears);  // the next start looks again
      }
    }
  }
  committer_.call([&](Catalog& catalog) { catalog.restore(std::move(clears)); });
  if (const Status opened = open_index(); !opened) {
    SC_TRY(opened.error().code == ErrorCode::Damaged ? rebuild(opened.error().message) : opened);
  }
  if (has_totals_) {
    first_new_file_id_ = ids_.take(1);
  }
  return {};
}

// Fails with Damaged if the index has to be rebuilt.
Status Recovery::open_index() {
  SC_ASSIGN(const uint64_t synced_sequence, read_synced_sequence(dir_));
  committer_.call([&](Catalog& catalog) { catalog.journal().start_at(synced_sequence); });
  Status opened = committer_.open_index();
  if (!opened && opened.error().code == ErrorCode::Damaged) {
    return opened;
  }
  // On a full disk it may be open for reading only.
  const auto watermark = index_.watermark();
  if (!watermark) {
    return Error{ErrorCode::Damaged, (opened ? watermark.error() : opened.error()).message};
  }
  if (!*watermark || **watermark < synced_sequence) {
    return Error{ErrorCode::Damaged,
                 *watermark ? "the index has lost synced writes" : "the index is missing or incomplete"};
  }
  if (!opened) {
    health_.note_failure(opened.error());
  }
  SC_ASSIGN(const auto marks, index_.high_water_marks());
  SC_ASSIGN(const auto models, index_.models());
  committer_.call([&](Catalog& catalog) {
    catalog.journal().start_at(**watermark);
    if (marks) {
      catalog.restore(*marks, models);
    }
  });
  has_totals_ = marks.has_value();
  ids_.skip_to(marks ? marks->file_id : 0);
  return check_unsynced_puts(**watermark);
}

Status Recovery::check_unsynced_puts(uint64_t watermark) {
  SC_ASSIGN(std::vector<JournalRecord> puts, index_.journal_after(watermark));
  // Later puts may count on a dropped one's window rows without building on its rows.
  std::set<ModelNamespace> unsound;
  for (JournalRecord& put : puts) {
    for (const ExtentId& id : put.extents) {
      SC_TRY(map_.find(id.node) ? Status() : loader_.load(id.node));
    }
    const std::vector<ExtentPtr> extents = committer_.call([&](Catalog& catalog) {
      std::vector<ExtentPtr> found;
      for (const ExtentId& id : put.extents) {
        if (Extent* extent = catalog.tree().find(id)) {
          found.emplace_back(extent);
        }
      }
      return found;
    });
    Status whole;
    if (!extents.empty() && unsound.contains(extents.front()->model->scope)) {
      whole = Error{ErrorCode::Damaged, "it followed one that was lost"};
    }
    uint64_t bytes = 0;
    for (size_t i = 0; whole && i < extents.size(); ++i) {
      whole = verify_block_file(dir_, *extents[i]);
      bytes += extents[i]->file.bytes;
    }
    if (!whole && !is_damage(whole.error())) {
      return whole;
    }
    if (!whole) {
      log::warning("dropped a put that hadn't reached the disk: {}", whole.error().message);
      if (has_windows_on_older_extents(put)) {
        unsound.insert(extents.front()->model->scope);
      }
    }
    committer_.call([&](Catalog& catalog) {
      if (!whole) {
        catalog.remove_put(put, kLeaveNoTrace);
      }
      catalog.journal().restore(std::move(put), bytes);
    });
  }
  return {};
}

Status Recovery::finish() {
  if (!is_tree_whole_ && loader_.has_given_up()) {
    SC_TRY(rebuild("an earlier rebuild failed"));
  }
  if (!is_tree_whole_) {
    Status scanned = loader_.scan();
    if (!scanned && scanned.error().code == ErrorCode::Damaged) {
      SC_TRY(rebuild(scanned.error().message));
    } else {
      SC_TRY(std::move(scanned));
      SC_TRY(reconcile_files());
      is_tree_whole_ = true;
    }
  }
  ids_.skip_to(committer_.call([](Catalog& catalog) {
    catalog.finish_loading();
    return catalog.last_file_id();
  }));
  return {};
}

Status Recovery::reconcile_files() {
  SC_ASSIGN(const FileListing listing, FileListing::of(dir_));
  const std::vector<ListedFile>& files = listing.files;
  std::vector<bool> is_known(files.size());
  std::vector<ExtentPtr> missing;
  for (size_t shard = 0; shard < ExtentMap::kShards; ++shard) {
    for (const ExtentPtr& extent : map_.extents_in(shard)) {
      const ListedFile own{extent->file.id, extent->volume};
      if (const auto found = std::ranges::lower_bound(files, own); found != files.end() && *found == own) {
        is_known[found - files.begin()] = true;
      } else if (own.id < first_new_file_id_ && !listing.unlisted.contains(own.volume)) {
        missing.push_back(extent);
      }
    }
  }
  if (!missing.empty()) {
    committer_.call([&](Catalog& catalog) {
      for (const ExtentPtr& extent : missing) {
        if (!extent->refs.is_removed()) {
          catalog.tree().remove(*extent, StopReason::Damaged);
        }
      }
    });
    counters_.add(&Counters::damaged_files, missing.size());
    log::warning("dropped {} entries whose block files are missing", missing.size());
  }
  size_t deleted = 0;
  for (size_t i = 0; i < files.size() && files[i].id < first_new_file_id_; ++i) {
    deleted += !is_known[i] && remove_listed(dir_, files[i]) ? 1 : 0;
  }
  if (deleted > 0) {
    log::info("deleted {} block files of unfinished puts and removed entries", deleted);
  }
  ids_.skip_to(files.empty() ? 0 : files.back().id);
  return {};
}

Status Recovery::rebuild(std::string_view why) {
  loader_.give_up();
  has_totals_ = false;
  SC_TRY(rebuilder_.rebuild(why, first_new_file_id_));
  is_tree_whole_ = true;
  return {};
}

}  // namespace statecache::store
