#include "store/write/committer.h"

#include "util/clock.h"
#include "util/try.h"

namespace statecache::store {
namespace {

constexpr std::chrono::milliseconds kIdleInterval{100};

}  // namespace

Committer::Committer(Catalog& catalog, Database& database, util::Event& wake, AccessLog& accesses,
                     RefTracker& refs, FileDeleter& deleter, DiskHealth& health, SharedCounters& counters)
    : catalog_(catalog),
      database_(database),
      wake_(wake),
      accesses_(accesses),
      refs_(refs),
      deleter_(deleter),
      health_(health),
      counters_(counters),
      thread_([this] {
        while (!is_stopping_) {
          if (!run_round()) {
            wake_.wait_until(std::chrono::steady_clock::now() + kIdleInterval);
          }
        }
        run_round();
      }) {}

Committer::~Committer() {
  is_stopping_ = true;
  wake_.signal();
  thread_.join();
}

Status Committer::run(std::function<void(Catalog&)> command, Sync sync) {
  Queued queued{std::move(command), sync};
  std::future<Status> written = queued.written.get_future();
  queue_.with([&](std::vector<Queued>& queue) { queue.push_back(std::move(queued)); });
  wake_.signal();
  return written.get();
}

Status Committer::commit(const std::function<Status(Catalog&)>& command, Sync sync) {
  std::packaged_task<Status(Catalog&)> task(std::cref(command));
  Status written = run(std::ref(task), sync);
  SC_TRY(task.get_future().get());
  return written;
}

Status Committer::sync_index() {
  return run([](Catalog&) {}, Sync::Yes);
}

bool Committer::run_round() {
  // Commands are taken first, so that each sees every lookup and release that came before it.
  std::vector<Queued> commands = queue_.exchange({});
  ExtentTree& tree = catalog_.tree();
  Evictor& evictor = catalog_.evictor();
  for (const Access& access : accesses_.take()) {
    tree.relink(access.path);
    evictor.note_lookup(access);
  }
  for (const ExtentPtr& extent : refs_.take_released()) {
    evictor.note_released(*extent);
  }
  bool has_more = catalog_.retentions().remove_expired(util::now_us());
  has_more |= tree.remove_detached();
  has_more |= evictor.evict(tree) == Evictor::Outcome::More;

  Sync sync = Sync::No;
  for (Queued& queued : commands) {
    queued.command(catalog_);
    sync = std::max(sync, queued.sync);
  }

  catalog_.end_round();
  const Status written = write_batch(sync);
  // A full disk must not stop the deletions that make room.
  deleter_.remove(evictor.take_dead_files());
  summary_.exchange({tree.totals(), tree.manifest_count(), catalog_.clears().generation, catalog_.copies(),
                     catalog_.journal().unsynced().size(), catalog_.journal().unsynced_bytes(),
                     catalog_.pins().size(), catalog_.pins().pinned_bytes(), catalog_.pins().changes(),
                     catalog_.retentions().size()});
  if (evictor.has_moves()) {
    moves_due_.signal();
  }
  for (Queued& queued : commands) {
    queued.written.set_value(written);
  }
  return has_more || tree.has_detached();
}

Status Committer::write_batch(Sync sync) {
  IndexBatch& batch = catalog_.batch();
  if (batch.changes().empty() && sync == Sync::No) {
    return {};
  }
  const bool was_writable = database_.writable();
  Status written = database_.write(batch.changes(), sync == Sync::Yes);
  if (written) {
    batch.clear();
  } else if (was_writable) {
    health_.note_failure(written.error());
  }
  if (written && sync == Sync::Yes) {
    catalog_.note_index_synced();
  }
  return written;
}

Status Committer::open_index() {
  return call([&](Catalog&) { return database_.writable() ? Status() : database_.open(); });
}

Status Committer::reset_index(const std::string& path) {
  return call([&](Catalog& catalog) {
    catalog.begin_rebuild();
    return database_.reset(path);
  });
}

Evictor::Outcome Committer::evict() {
  return call([](Catalog& catalog) { return catalog.evictor().evict(catalog.tree()); });
}

bool Committer::drop_damaged(const ExtentPtr& extent, const Error& cause) {
  const bool was_there = !extent->refs.is_removed() && call([&](Catalog& catalog) {
    return !extent->refs.is_removed() && catalog.tree().remove(*extent, StopReason::Damaged).files > 0;
  });
  if (was_there) {
    counters_.add(&Counters::damaged_files);
    log::warning("dropped a damaged {} file: {}", to_string(extent->kind), cause.message);
  }
  return was_there;
}

}  // namespace statecache::store
