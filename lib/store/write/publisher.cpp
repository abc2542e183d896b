#include "store/write/publisher.h"

#include "util/try.h"

namespace statecache::store {
namespace {

constexpr int kMaxPlacements = 32;

Status check_intact(const Catalog& catalog, const WriteSet& set) {
  if (catalog.clears().voids(set.scope, set.generation, set.salt_tag)) {
    return util::fail(ErrorCode::Refused, "an operator cleared this state while the put was in flight");
  }
  const auto is_lost = [](const ExtentPtr& extent) {
    return (extent->refs.is_removed() && !extent->refs.is_merged()) || extent->model->is_detached;
  };
  if (std::ranges::any_of(set.reused.extents(), is_lost) ||
      std::ranges::any_of(set.added.extents(), is_lost)) {
    return util::fail(ErrorCode::LeaseGone,
                      "a part of the prefix was removed while the put was in flight; put it again");
  }
  return {};
}

void add_to_journal(Journal& journal, std::span<const ExtentPtr> extents) {
  std::vector<ExtentId> ids;
  uint64_t bytes = 0;
  for (const ExtentPtr& extent : extents) {
    // The memory needs no sync: it is whole after a kill, and gone after power loss.
    if (!extent->is_in_memory()) {
      ids.push_back(extent->id());
      bytes += extent->disk_bytes();
    }
  }
  if (!ids.empty()) {
    journal.add(std::move(ids), bytes);
  }
}

// To a writer, Damaged would blame the bytes that it gave.
Error as_local(Error error) {
  error.code = error.code == ErrorCode::Damaged ? ErrorCode::Io : error.code;
  return error;
}

}  // namespace

Status Publisher::publish(WriteSet& set, NewFiles& files, int64_t used_us, const Place& place) {
  const auto claim = manifests_.add(set.manifest);
  if (!claim) {
    (void)dir_.home().create_layout();  // someone may have deleted a directory
    return as_local(claim.error());
  }
  for (int attempt = 0; attempt < kMaxPlacements; ++attempt) {
    SC_TRY(health_.check_writable());
    Placement placement(extents_, used_us);
    const Status placed = place(placement);
    bool is_applied = false;
    const auto apply = [&](Catalog& catalog) -> Status {
      SC_TRY(check_intact(catalog, set));
      if (!placed) {
        return placed;
      }
      if (catalog.can_apply(placement)) {
        SC_ASSIGN(const std::vector<ExtentPtr> added, catalog.apply(set.scope, placement));
        for (const ExtentPtr& extent : added) {
          set.added.add(extent);
        }
        // A racing put may have stored some of the rows, and sync() must notice if they are lost.
        for (const ExtentPtr& extent : placement.relied_on()) {
          set.reused.add(extent);
        }
        files.keep(added);
        add_to_journal(catalog.journal(), added);
        is_applied = true;
      }
      return {};
    };
    if (const Status committed = committer_.commit(apply, Committer::Sync::No); !committed) {
      return as_local(committed.error());
    }
    if (is_applied) {
      return {};
    }
  }
  return util::fail(ErrorCode::Busy, "other puts changed the prefix {} times during the commit",
                    kMaxPlacements);
}

Status Publisher::sync(const WriteSet& set) {
  std::vector<ExtentPtr> all = set.reused.extents();
  all.insert(all.end(), set.added.extents().begin(), set.added.extents().end());
  const Status moved = mover_.persist(all);
  if (const Status synced = moved ? syncer_.sync_puts() : moved; !synced) {
    return as_local(synced.error());
  }
  // An earlier sync may have failed on these very files.
  return committer_.call([&](const Catalog& catalog) { return check_intact(catalog, set); });
}

}  // namespace statecache::store
