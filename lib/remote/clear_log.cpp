#include "remote/clear_log.h"

#include <thread>

#include "remote/envelope.h"
#include "remote/parallel.h"
#include "util/archive.h"
#include "util/clock.h"
#include "util/files.h"
#include "util/log.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

using store::ModelFilter;

constexpr uint32_t kMaxRaces = 8;
constexpr std::string_view kStateName = "tier";

template <class Record>
struct WithEvictions {
  Record record;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(record);
    record.serialize_evictions(archive);
  }
};

// Until the first eviction, daemons that know none can share the bucket.
template <class Record>
std::string seal_record(std::string_view name, const Record& record) {
  return record.has_evictions() ? seal(name, util::encode(WithEvictions<Record>{record}), kEvictionsVersion)
                                : seal(name, util::encode(record));
}

template <class Record>
Result<Record> open_record(std::string_view name, std::string_view envelope) {
  SC_ASSIGN(const std::string_view record, unseal(name, envelope, kEvictionsVersion));
  if (version_of(envelope) == kObjectVersion) {
    return util::decode<Record>(util::as_bytes(record), ErrorCode::Damaged, "record");
  }
  SC_ASSIGN(auto whole,
            util::decode<WithEvictions<Record>>(util::as_bytes(record), ErrorCode::Damaged, "record"));
  return std::move(whole.record);
}

Evictions in_generation(Evictions evictions, int64_t generation) {
  for (auto& [writer, own] : evictions.writers) {
    own = generation;
  }
  for (auto& [cut, own] : evictions.cuts) {
    own = generation;
  }
  return evictions;
}

}  // namespace

ClearLog::ClearLog(s3::Bucket& bucket, store::Remover& store, store::TierFile& file, Clock::duration max_age)
    : bucket_(bucket), store_(store), file_(file), max_age_(max_age) {}

Status ClearLog::load() {
  const std::string bucket = bucket_.location().url();
  const auto content = file_.latest().content;
  const auto saved = content ? open_record<State>(kStateName, *content) : State();
  if (!saved && saved.error().code != ErrorCode::Damaged) {
    return saved.error();
  }
  if (saved && saved->bucket == bucket) {
    const util::MutexLock lock(mutex_);
    adopt(*saved);
    return {};
  }
  if (!saved) {
    log::warning("{} is damaged, so the bucket's clears will all be applied again",
                 util::printable(file_.path()));
  }
  const State joined{.bucket = bucket, .joined_us = saved ? util::now_us() : 0};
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
}

ClearLog::State ClearLog::state() const {
  const util::MutexLock lock(mutex_);
  return state_;
}

// The caller ends the block on the scopes, once the state keeps them from their old folders.
Result<store::Removed> ClearLog::clear_store(const ModelFilter& filter) {
  {
    const util::MutexLock lock(mutex_);
    clearing_.push_back(filter);
  }
  return store_.clear(filter);
}

// The caller ends the block here too.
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
    const auto is_evicted = [&](const store::ModelNamespace&, const std::string& writer, int64_t stored_us) {
      const auto found = evictions.writers.find(writer);
      return found != evictions.writers.end() && stored_us < stored_before(found->second);
    };
    SC_ASSIGN(all, store_.evict_matching(is_evicted));
  }
  for (const auto& [cut, generation] : evictions.cuts) {
    SC_ASSIGN(const store::Removed removed, store_.evict_from(cut, stored_before(generation)));
    all.files += removed.files;
    all.disk_bytes += removed.disk_bytes;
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
    ++clears_;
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
    return util::fail(ErrorCode::Busy, "{} clears wait for the bucket, which is the limit", kMaxClearRules);
  }
  next.pending.push_back(filter);
  const auto removed = clear_store(filter);
  const Status saved = removed ? save(next) : removed.error();
  const util::MutexLock lock(mutex_);
  clearing_.clear();
  if (removed) {
    adopt(std::move(next));
    ++clears_;
  }
  return saved ? removed : saved.error();
}

Result<ClearRules> ClearLog::exchange_rules(const State& state, ClearRules& earlier, Status& sent) {
  for (uint32_t races = 1;; ++races) {
    const auto object = bucket_.get_text(kClearsName, kMaxEnvelopeBytes);
    if (!object && object.error().code != ErrorCode::Damaged) {
      return object.error();
    }
    const auto found = !object   ? object.error()
                       : *object ? open_record<ClearRules>(kClearsName, (*object)->content)
                                 : ClearRules();
    if (!found && found.error().code != ErrorCode::Damaged) {
      return found.error();
    }
    ClearRules rules = found ? *found : ClearRules();
    if (found && state.pending.empty() && state.pending_evictions.empty() && rules.covers(state.applied)) {
      earlier = rules;
      return rules;
    }
    for (const ClearRules::Rule& rule : state.applied.rules) {
      rules.merge(rule);
    }
    rules.merge(state.applied.evictions);
    earlier = rules;
    const ClearRules known = rules;
    rules.merge(in_generation(state.pending_evictions, rules.next({}, util::now_us()).generation));
    for (const ModelFilter& filter : state.pending) {
      const ClearRules::Rule own = rules.next(filter, util::now_us());
      rules.merge(own);
      // At the limit it became a clear of everything, which this store hasn't been through.
      if (rules.rules.back().generation != own.generation) {
        earlier.merge(rules.rules.back());
      }
    }
    const std::string condition = !object   ? ""
                                  : *object ? s3::if_unchanged((*object)->version)
                                            : s3::if_absent();
    const auto is_written = bucket_.put_text(kClearsName, seal_record(kClearsName, rules), condition);
    if (is_written && *is_written) {
      if (!found) {
        log::warning("replaced the bucket's list of clears: {}", found.error().message);
      }
      return rules;
    }
    if (!is_written) {
      sent = is_written.error();
    } else if (races == kMaxRaces) {
      sent = util::fail(ErrorCode::Busy, "other daemons changed the list of clears {} times in a row", races);
    }
    if (!sent) {
      earlier = known;
      return found ? Result<ClearRules>(known) : sent.error();
    }
    std::this_thread::sleep_for(s3::with_jitter(std::chrono::milliseconds(5 << std::min(races, 5U))));
  }
}

// Removes from the store what those of the rules that it hasn't been through remove.
Status ClearLog::apply(const ClearRules& rules, const State& state) {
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
    const auto is_cleared = [&](const store::ModelNamespace& scope, const std::string&, int64_t stored_us) {
      if (!cleared_us.contains(scope)) {
        cleared_us[scope] = before_joining.generation_of(scope);
      }
      return stored_us < cleared_us[scope];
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

Status ClearLog::sync_once(Status& sent) {
  State before;
  uint64_t clears_before = 0;
  {
    const util::MutexLock lock(mutex_);
    before = state_;
    clears_before = clears_;
  }
  ClearRules earlier;
  SC_ASSIGN(const ClearRules rules, exchange_rules(before, earlier, sent));
  const bool has_sent_any = sent && !(before.pending.empty() && before.pending_evictions.empty());
  if (before.joined_us == 0 && !has_sent_any && before.applied.covers(rules)) {
    return {};
  }
  return change_thread_.call(
      [&] { return apply_and_save(earlier, rules, before, clears_before, sent.has_value()); });
}

Status ClearLog::apply_and_save(const ClearRules& earlier, const ClearRules& rules, const State& before,
                                uint64_t clears_before, bool is_sent) {
  State next = state();
  // Also those that our own outdo, since they cover what was put here after ours.
  Status done = apply(earlier, next);
  next.applied = rules;
  next.joined_us = 0;
  // After a clear that came meanwhile, they are all sent again.
  if (const util::MutexLock lock(mutex_); is_sent && clears_ == clears_before) {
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

Status ClearLog::sync_and_note() {
  const Clock::time_point began = Clock::now();
  Status sent;
  const Status applied = sync_once(sent);
  Status synced = applied ? sent : applied;
  const std::string failure = synced ? "" : synced.error().message;
  bool had_failed = false;
  bool had_synced = false;
  {
    const util::MutexLock lock(mutex_);
    had_failed = !std::exchange(failure_, failure).empty();
    had_synced = synced_at_.has_value();
    if (applied) {
      synced_at_ = began;
    } else if (synced.error().code == ErrorCode::VersionMismatch) {
      synced_at_.reset();
    }
  }
  if (!synced && !had_failed) {
    log::warning("can't use the bucket: {}", failure);
  } else if (synced && (!had_synced || had_failed)) {
    log::info("sharing state through {}", bucket_.location().url());
  }
  return synced;
}

Status ClearLog::sync() {
  return sync_thread_.call([this] { return sync_and_note(); });
}

std::vector<ModelFilter> ClearLog::take_sent() {
  const util::MutexLock lock(mutex_);
  return std::exchange(sent_, {});
}

Evictions ClearLog::take_sent_evictions() {
  const util::MutexLock lock(mutex_);
  return std::exchange(sent_evictions_, {});
}

Status ClearLog::sync_if_out_of_date() {
  const auto is_current = [this] {
    const util::MutexLock lock(mutex_);
    return synced_at_ && Clock::now() - *synced_at_ <= max_age_;
  };
  if (is_current()) {
    return {};
  }
  const Status synced = sync_thread_.call([&] { return is_current() ? Status() : sync_and_note(); });
  return is_current() ? Status() : synced;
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
  return View{scope, Folder(scope, state_.applied.generation_of(scope)), generation_, evictions_,
              evictions_applied_};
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

std::string ClearLog::failure() const {
  const util::MutexLock lock(mutex_);
  return failure_;
}

}  // namespace statecache::remote
