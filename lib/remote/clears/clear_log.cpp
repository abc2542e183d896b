#include "remote/clears/clear_log.h"

#include "remote/clears/clear_record.h"
#include "remote/parallel.h"
#include "util/checksum.h"
#include "util/clock.h"
#include "util/files.h"
#include "util/log.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

using store::ModelFilter;

constexpr std::string_view kStateName = "tier";

}  // namespace

ClearLog::ClearLog(std::string fleet, store::Remover& store, store::TierFile& file,
                   store::NodesAbove above_cuts)
    : fleet_(std::move(fleet)), store_(store), file_(file), above_cuts_(above_cuts) {}

Status ClearLog::load() {
  const auto content = file_.latest().content;
  const auto saved = content ? open_record<State>(kStateName, *content) : State();
  if (!saved && saved.error().code != ErrorCode::Damaged) {
    return saved.error();
  }
  if (saved && saved->fleet == fleet_) {
    const util::MutexLock lock(mutex_);
    adopt(*saved);
    return {};
  }
  if (!saved) {
    log::warning("{} is damaged, so the fleet's clears will all be applied again",
                 util::printable(file_.path()));
  }
  const State joined{.fleet = fleet_, .joined_us = saved ? util::now_us() : 0};
  // A full disk mustn't keep the daemon from serving. The next change is saved, or fails.
  if (const Status kept = save(joined); !kept) {
    log::warning("{}", kept.error().message);
  }
  const util::MutexLock lock(mutex_);
  adopt(joined);
  return {};
}

Status ClearLog::save(const State& state) const {
  return file_.save(seal_record(kStateName, state));
}

void ClearLog::adopt(State state) {
  state_ = std::move(state);
  generation_ = state_.applied.latest();
  evictions_ = std::make_shared<const Evictions>(state_.applied.evictions);
  salts_checksum_ = util::checksum(util::as_bytes(util::encode(evictions_->salts)));
}

ClearLog::State ClearLog::state() const {
  const util::MutexLock lock(mutex_);
  return state_;
}

// The caller empties clearing_, once the state keeps the scopes from their old folders.
Result<store::Removed> ClearLog::clear_store(const ModelFilter& filter) {
  {
    const util::MutexLock lock(mutex_);
    clearing_.push_back(filter);
  }
  return store_.clear(filter);
}

// The caller empties evicting_.
Result<store::Removed> ClearLog::evict_store(const Evictions& evictions, int64_t joined_us) {
  {
    const util::MutexLock lock(mutex_);
    evicting_ = evictions;
    ++evictions_applied_;
    while (!placing_.empty() && *placing_.begin() < evictions_applied_) {
      placed_.wait(mutex_);
    }
  }
  const auto stored_before = [&](int64_t generation) {
    return generation < joined_us ? generation : INT64_MAX;
  };
  store::Removed all;
  if (!evictions.writers.empty()) {
    const auto is_evicted = [&](const store::ExtentPtr& extent) {
      const auto found = evictions.writers.find(extent->writer);
      return found != evictions.writers.end() && extent->stored_us < stored_before(found->second);
    };
    SC_ASSIGN(all, store_.evict_matching(is_evicted));
  }
  if (store::SaltMarks marks = evictions.salts; !marks.empty()) {
    for (auto& [mark, time] : marks) {
      time = stored_before(time);
    }
    SC_ASSIGN(const store::Removed removed, store_.evict_salts(marks));
    all += removed;
  }
  for (const auto& [cut, generation] : evictions.cuts) {
    SC_ASSIGN(const store::Removed removed, store_.evict_from(cut, stored_before(generation), above_cuts_));
    all += removed;
  }
  return all;
}

Result<store::Removed> ClearLog::evict(const Evictions& evictions) {
  return change_thread_.call([&] { return evict_now(evictions); });
}

Result<store::Removed> ClearLog::evict_now(const Evictions& evictions) {
  State next = state();
  next.pending_evictions.merge(evictions);
  const auto removed = evict_store(evictions, 0);
  const Status saved = removed ? save(next) : removed.error();
  const util::MutexLock lock(mutex_);
  evicting_ = {};
  if (removed) {
    adopt(std::move(next));
    ++commands_;
  }
  return saved ? removed : saved.error();
}

Result<store::Removed> ClearLog::clear(const ModelFilter& filter) {
  return change_thread_.call([&] { return clear_now(filter); });
}

Result<store::Removed> ClearLog::clear_now(const ModelFilter& filter) {
  State next = state();
  std::erase_if(next.pending, [&](const ModelFilter& earlier) { return filter.includes(earlier); });
  if (next.pending.size() >= kMaxClearRules) {
    return util::fail(ErrorCode::Busy, "{} clears wait to be sent, which is the limit", kMaxClearRules);
  }
  next.pending.push_back(filter);
  const auto removed = clear_store(filter);
  const Status saved = removed ? save(next) : removed.error();
  const util::MutexLock lock(mutex_);
  clearing_.clear();
  if (removed) {
    adopt(std::move(next));
    ++commands_;
  }
  return saved ? removed : saved.error();
}

// Applies the clears and evictions that the store hasn't had yet.
Status ClearLog::apply_to_store(const ClearRules& rules, const State& state) {
  ClearRules before_joining;
  for (const ClearRules::Rule& rule : rules.rules) {
    if (rule.generation < state.joined_us) {
      before_joining.rules.push_back(rule);
    } else if (!state.applied.covers(rule)) {
      SC_ASSIGN(const store::Removed removed, clear_store(rule.filter));
      log::info("applied another daemon's clear: {} files", removed.files);
    }
  }
  if (!before_joining.rules.empty()) {
    std::map<store::ModelNamespace, int64_t> cleared_us;
    const auto is_cleared = [&](const store::ExtentPtr& extent) {
      const store::ModelNamespace& scope = extent->model->scope;
      if (!cleared_us.contains(scope)) {
        cleared_us[scope] = before_joining.generation_of(scope);
      }
      return extent->stored_us < cleared_us[scope];
    };
    SC_ASSIGN(const store::Removed removed, store_.evict_matching(is_cleared));
    log::info("applied the clears from before this daemon joined: {} files", removed.files);
  }
  if (const Evictions news = state.applied.lacking(rules.evictions); !news.empty()) {
    SC_ASSIGN(const store::Removed removed, evict_store(news, state.joined_us));
    log::info("applied other daemons' evictions: {} files", removed.files);
  }
  return {};
}

ClearLog::Snapshot ClearLog::snapshot() const {
  const util::MutexLock lock(mutex_);
  return {state_.applied, state_.pending, state_.pending_evictions, state_.joined_us != 0, commands_};
}

Status ClearLog::apply(const Exchanged& exchanged, const Snapshot& before, bool is_sent) {
  return change_thread_.call([&] { return apply_now(exchanged, before, is_sent); });
}

Status ClearLog::apply_now(const Exchanged& exchanged, const Snapshot& before, bool is_sent) {
  State next = state();
  // Even those that our pending clears supersede, since state may have been put here after ours.
  Status done = apply_to_store(exchanged.others, next);
  // The other board's sync may have brought some meanwhile.
  ClearRules applied = exchanged.all;
  applied.merge(next.applied);
  next.applied = std::move(applied);
  next.joined_us = before.is_joining ? 0 : next.joined_us;
  // After a clear that came meanwhile, they are all sent again.
  if (const util::MutexLock lock(mutex_); is_sent && commands_ == before.commands) {
    next.pending.clear();
    next.pending_evictions = {};
  }
  done = done ? save(next) : done;
  const util::MutexLock lock(mutex_);
  clearing_.clear();
  evicting_ = {};
  if (done) {
    adopt(std::move(next));
  }
  if (done && is_sent) {
    sent_evictions_.merge(before.pending_evictions);
    sent_.insert(sent_.end(), before.pending.begin(), before.pending.end());
  }
  return done;
}

std::vector<ModelFilter> ClearLog::take_sent() {
  const util::MutexLock lock(mutex_);
  return std::exchange(sent_, {});
}

Evictions ClearLog::take_sent_evictions() {
  const util::MutexLock lock(mutex_);
  return std::exchange(sent_evictions_, {});
}

Result<View> ClearLog::view_of(const store::ModelNamespace& scope) const {
  const auto matches = [&](const ModelFilter& filter) { return filter.matches(scope); };
  const util::MutexLock lock(mutex_);
  if (std::ranges::any_of(clearing_, matches) || std::ranges::any_of(state_.pending, matches)) {
    return util::fail(ErrorCode::Busy, "a clear is under way");
  }
  if (evicting_.may_affect(scope) || state_.pending_evictions.may_affect(scope)) {
    return util::fail(ErrorCode::Busy, "an eviction is under way");
  }
  const int64_t cleared = state_.applied.generation_of(scope);
  return View{scope,   Folder(scope, cleared), generation_, evictions_, evictions_applied_,
              cleared, salts_checksum_};
}

Status ClearLog::unless_evicted_since(const View& view, const std::function<Status()>& place) {
  {
    const util::MutexLock lock(mutex_);
    if (evictions_applied_ != view.evictions_applied) {
      return util::fail(ErrorCode::Refused, "an operator evicted state while this was being fetched");
    }
    placing_.insert(view.evictions_applied);
  }
  Status placed = without_exceptions(place);
  {
    const util::MutexLock lock(mutex_);
    placing_.erase(placing_.find(view.evictions_applied));
  }
  placed_.notify_all();
  return placed;
}

int64_t ClearLog::generation() const {
  const util::MutexLock lock(mutex_);
  return generation_;
}

ClearRules ClearLog::rules() const {
  return state().applied;
}

size_t ClearLog::pending() const {
  const util::MutexLock lock(mutex_);
  return state_.pending.size() + state_.pending_evictions.size();
}

}  // namespace statecache::remote
