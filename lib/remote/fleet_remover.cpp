#include "remote/fleet_remover.h"

#include "manifest/enum_names.h"
#include "remote/evicted_objects.h"
#include "remote/sweep.h"
#include "util/log.h"
#include "util/try.h"

namespace statecache::remote {

Status FleetRemover::poll() {
  // Taken first: whoever clears or evicts after this sync finds these in the bucket.
  std::vector<RecentUpload> recent = uploader_.take_recent();
  Status synced = clears_.sync();
  if (!synced || commands_ > 0) {
    for (RecentUpload& upload : recent) {
      uploader_.add_recent(std::move(upload));
    }
    return synced;
  }
  thread_.call([&] {
    Swept swept;
    for (const Status& removed : {sweep_sent(swept), uploader_.remove_late(recent)}) {
      if (!removed) {
        log::warning("removed state is left in the bucket until `statecache gc`: {}",
                     removed.error().message);
      }
    }
  });
  return {};
}

Status FleetRemover::sweep_sent(Swept& swept) {
  const Evictions evictions = clears_.take_sent_evictions();
  for (const store::ModelFilter& filter : clears_.take_sent()) {
    SC_TRY(remove_cleared(shared_, filter, swept));
  }
  return remove_evicted(shared_, evictions, swept);
}

Cleared FleetRemover::send_and_sweep(const store::Removed& local) {
  Cleared cleared{.local = local};
  Status done = clears_.sync();
  cleared.reached = done || clears_.pending() == 0;
  done = cleared.reached ? sweep_sent(cleared.swept) : done;
  cleared.error = done ? "" : done.error().message;
  return cleared;
}

Status FleetRemover::check_room_for_eviction() const {
  if (clears_.rules().evictions.size() + clears_.pending() < kMaxEvictions) {
    return {};
  }
  return util::fail(ErrorCode::Refused,
                    "the bucket records {} evictions, which is the limit; a `clear` replaces those that it "
                    "covers, and `evict --local` needs no record",
                    kMaxEvictions);
}

Result<Cleared> FleetRemover::run_command(const std::function<Result<Cleared>()>& command) {
  ++commands_;
  const std::shared_ptr<void> count_down(nullptr, [this](void*) { --commands_; });
  return thread_.call(command);
}

Result<Cleared> FleetRemover::clear(const store::ModelFilter& filter) {
  return run_command([&]() -> Result<Cleared> {
    SC_ASSIGN(const store::Removed removed, clears_.clear(filter));
    return send_and_sweep(removed);
  });
}

Result<Cleared> FleetRemover::evict(const Digest& prefix) {
  return run_command([&] { return evict_now(prefix); });
}

Result<Cleared> FleetRemover::evict_now(const Digest& prefix) {
  SC_TRY(check_room_for_eviction());
  SC_ASSIGN(const std::vector<store::NodeSpan> path, store_.eviction_path(prefix));
  if (path.empty()) {
    return util::invalid("prefix {} isn't stored any more", to_hex(prefix));
  }
  // The block itself goes at once, since learning what the blocks before it serve can take long.
  SC_ASSIGN(store::Removed removed, clears_.evict({.cuts = {{path.front().last, 0}}}));
  if (path.size() == 1) {
    return send_and_sweep(removed);
  }
  const Status synced = clears_.sync();
  const Result<size_t> unshared = synced ? count_unshared_nodes(shared_, path) : synced.error();
  Result<store::Removed> above = store::Removed();
  if (!unshared) {
    // The whole fleet may be using them.
    above = store_.evict_from(path.back().last, INT64_MAX);
  } else if (*unshared > 1) {
    above = clears_.evict({.cuts = {{path[*unshared - 1].last, 0}}});
  }
  if (!above) {
    return above.error();
  }
  removed += *above;
  Cleared cleared = send_and_sweep(removed);
  if (!unshared) {
    cleared.error = fmt::format("{}; the blocks before the named one were removed only from this daemon",
                                cleared.error.empty() ? unshared.error().message : cleared.error);
  }
  return cleared;
}

Result<Cleared> FleetRemover::evict_writer(const std::string& writer) {
  if (const Status valid = model::validate_name(writer); !valid) {
    return util::invalid("no client can have that name: {}", valid.error().message);
  }
  return run_command([&]() -> Result<Cleared> {
    SC_TRY(check_room_for_eviction());
    SC_ASSIGN(const store::Removed removed, clears_.evict({.writers = {{writer, 0}}}));
    return send_and_sweep(removed);
  });
}

}  // namespace statecache::remote
