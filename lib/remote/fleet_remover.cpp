#include "remote/fleet_remover.h"

#include "manifest/enum_names.h"
#include "remote/bucket/evicted_objects.h"
#include "remote/bucket/sweep.h"
#include "util/log.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

constexpr size_t kMaxTails = 8;
constexpr size_t kMaxTracedBlocks = 4096;

// A tail for each block of the path that is the last one that some daemon holds.
Result<Evictions> tails_of(peers::Directory& directory, std::span<const store::NodeSpan> path) {
  std::vector<store::Cut> tails;
  for (size_t i = 0; i < path.size() && tails.size() <= kMaxTracedBlocks; ++i) {
    if (i == 0 || path[i].last.block_node != path[i - 1].last.block_node) {
      tails.push_back({path[i].last.scope, path[i].last.tokens});
    }
    tails.back().block_node = path[i].first.key;
  }
  std::vector<Digest> nodes;
  std::ranges::transform(tails, std::back_inserter(nodes), &store::Cut::block_node);
  SC_ASSIGN(const auto holders, directory.holders_of(nodes, peers::Deadline(peers::kDirectoryTimeout)));
  Evictions found;
  std::set<peers::HolderId> seen;
  for (size_t i = 0; i < tails.size() && found.size() < kMaxTails; ++i) {
    const size_t known = seen.size();
    seen.insert(holders[i].begin(), holders[i].end());
    if (seen.size() > known) {
      found.cuts.emplace(tails[i], 0);
    }
  }
  return found;
}

void note_local_only(Cleared& cleared, const Error& cause) {
  cleared.error = fmt::format("{}; the blocks before the named one were removed only from this daemon",
                              cleared.error.empty() ? cause.message : cleared.error);
}

}  // namespace

Status FleetRemover::poll() {
  if (shared_ == nullptr) {
    Swept none;
    SC_TRY(primary_.sync());
    return sweep_sent(none);
  }
  // Taken first: whoever clears or evicts after this sync finds these in the bucket.
  std::vector<RecentUpload> recent = uploader_->take_recent();
  Status synced = primary_.sync();
  if (!synced || commands_ > 0) {
    for (RecentUpload& upload : recent) {
      uploader_->add_recent(std::move(upload));
    }
    return synced;
  }
  thread_.call([&] {
    Swept swept;
    for (const Status& removed : {sweep_sent(swept), uploader_->remove_late(recent)}) {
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
  const std::vector<store::ModelFilter> filters = clears_.take_sent();
  if (shared_ == nullptr) {
    return {};
  }
  for (const store::ModelFilter& filter : filters) {
    SC_TRY(remove_cleared(*shared_, filter, swept));
  }
  return remove_evicted(*shared_, evictions, swept);
}

Cleared FleetRemover::send_and_sweep(const store::Removed& local) {
  Cleared cleared{.local = local};
  Status done = primary_.sync();
  cleared.reached = done || clears_.pending() == 0;
  done = cleared.reached ? sweep_sent(cleared.swept) : done;
  cleared.error = done ? "" : done.error().message;
  return cleared;
}

Status FleetRemover::check_room_for_eviction() const {
  const Evictions known = clears_.rules().evictions;
  if (known.writers.size() + known.cuts.size() + clears_.pending() < kMaxEvictions) {
    return {};
  }
  return util::fail(ErrorCode::Refused,
                    "{} records {} evictions, which is the limit; a `clear` replaces those that it "
                    "covers, and `evict --local` needs no record",
                    primary_.board_name(), kMaxEvictions);
}

std::shared_ptr<void> FleetRemover::begin_command() {
  ++commands_;
  return {nullptr, [this](void*) { --commands_; }};
}

uint64_t FleetRemover::answered_requests() const {
  if (shared_ == nullptr) {
    return 0;
  }
  const s3::Counters& counted = shared_->bucket().counters();
  const uint64_t requests = counted.requests;
  return requests - std::min<uint64_t>(requests, counted.failed_requests);
}

Result<Cleared> FleetRemover::finish(std::shared_ptr<void> command, const store::Removed& local,
                                     const Job& job) {
  using Clock = std::chrono::steady_clock;
  auto result = thread_.start([job, command = std::move(command)] { return job(); });
  uint64_t answered = answered_requests();
  Clock::time_point deadline = Clock::now() + kClearDeadline;
  while (result.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
    // Deleting many objects may take long, so only silence ends the wait for that.
    const bool is_sent = clears_.pending() == 0;
    if (const uint64_t now_answered = answered_requests(); is_sent && now_answered > answered) {
      answered = now_answered;
      deadline = Clock::now() + kClearDeadline;
    } else if (Clock::now() >= deadline) {
      return Cleared{.local = local,
                     .reached = is_sent,
                     .error = fmt::format("{} didn't answer within {} s", primary_.board_name(),
                                          kClearDeadline.count())};
    }
  }
  return result.get();
}

Result<Cleared> FleetRemover::clear(const store::ModelFilter& filter) {
  auto command = begin_command();
  SC_ASSIGN(const store::Removed removed, clears_.clear(filter));
  return finish(std::move(command), removed, [this, removed] { return send_and_sweep(removed); });
}

Result<Cleared> FleetRemover::evict(const Digest& prefix) {
  auto command = begin_command();
  SC_TRY(check_room_for_eviction());
  SC_ASSIGN(const std::vector<store::NodeSpan> path, store_.eviction_path(prefix));
  if (path.empty()) {
    return util::invalid("prefix {} isn't stored any more", to_hex(prefix));
  }
  // The block itself goes at once, since learning what the blocks before it serve can take long.
  SC_ASSIGN(const store::Removed removed, clears_.evict({.cuts = {{path.front().last, 0}}}));
  return finish(std::move(command), removed, [this, path, removed] {
    if (shared_ == nullptr) {
      return evict_earlier_turns(path, removed);
    }
    return path.size() == 1 ? send_and_sweep(removed) : evict_unshared_nodes(path, removed);
  });
}

// A chat that has moved leaves its earlier turns on other daemons, and those lack the evicted token.
Result<Cleared> FleetRemover::evict_earlier_turns(std::span<const store::NodeSpan> path,
                                                  const store::Removed& removed) {
  const Result<Evictions> tails = tails_of(*directory_, path);
  if (tails && !tails->empty()) {
    SC_TRY(clears_.evict(*tails));
  }
  Cleared cleared = send_and_sweep(removed);
  if (!tails) {
    note_local_only(cleared, tails.error());
  }
  return cleared;
}

Result<Cleared> FleetRemover::evict_unshared_nodes(std::span<const store::NodeSpan> path,
                                                   store::Removed removed) {
  const Status synced = primary_.sync();
  const Result<size_t> unshared = synced ? count_unshared_nodes(*shared_, path) : synced.error();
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
    note_local_only(cleared, unshared.error());
  }
  return cleared;
}

Result<Cleared> FleetRemover::evict_writer(const std::string& writer) {
  if (const Status valid = model::validate_name(writer); !valid) {
    return util::invalid("no client can have that name: {}", valid.error().message);
  }
  auto command = begin_command();
  SC_TRY(check_room_for_eviction());
  SC_ASSIGN(const store::Removed removed, clears_.evict({.writers = {{writer, 0}}}));
  return finish(std::move(command), removed, [this, removed] { return send_and_sweep(removed); });
}

Result<Cleared> FleetRemover::evict_salt(std::span<const uint64_t> marks) {
  auto command = begin_command();
  if (clears_.rules().evictions.salts.size() + clears_.pending() + marks.size() > kMaxSaltMarks) {
    return util::fail(ErrorCode::Refused,
                      "{} has no room to record another salt, at its limit of {} entries; `clear --salt S "
                      "--local` on each daemon needs no record",
                      primary_.board_name(), kMaxSaltMarks);
  }
  Evictions evictions;
  for (const uint64_t mark : marks) {
    evictions.salts.emplace(mark, 0);
  }
  SC_ASSIGN(const store::Removed removed, clears_.evict(evictions));
  return finish(std::move(command), removed, [this, removed] { return send_and_sweep(removed); });
}

}  // namespace statecache::remote
