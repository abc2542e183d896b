#include "remote/s3/credential_keeper.h"

#include <algorithm>

#include "remote/s3/breaker.h"
#include "remote/s3/credential_fetch.h"
#include "util/fail.h"
#include "util/log.h"

namespace statecache::s3 {
namespace {

using std::chrono::milliseconds;

milliseconds time_until(std::chrono::sys_seconds expiry) {
  // In milliseconds, since the clock's nanoseconds overflow at an expiry such as the year 9999.
  return expiry - std::chrono::floor<milliseconds>(std::chrono::system_clock::now());
}

bool has_expired(const Credentials& credentials) {
  return credentials.expiry && time_until(*credentials.expiry).count() <= 0;
}

}  // namespace

CredentialKeeper::CredentialKeeper(Settings settings, Location location, milliseconds reread_interval)
    : settings_(std::move(settings)), location_(std::move(location)), reread_interval_(reread_interval) {
  const auto source = find_credential_source(settings_, location_.region);
  if (!source) {
    note_failure(source.error().message);
  } else if (const auto* keys = std::get_if<Credentials>(&*source)) {
    keep(*keys, name_of(*source));
  } else {
    const util::MutexLock lock(mutex_);
    failure_ = fmt::format("waiting for the first credentials ({})", name_of(*source));
  }
  thread_.repeat(
      [this] {
        const auto until_fetch = std::chrono::ceil<milliseconds>(next_fetch_ - last_round_);
        return until_fetch.count() > 0 ? std::min(until_fetch, reread_interval_) : reread_interval_;
      },
      [this] {
        last_round_ = Clock::now();
        try {
          renew();
        } catch (const std::exception&) {  // its text could quote an answer
          note_failure("an internal error stopped the renewal of the credentials");
        }
      });
}

void CredentialKeeper::renew() {
  const auto source = find_credential_source(settings_, location_.region);
  if (!source) {
    note_failure(source.error().message);
  } else if (const auto* keys = std::get_if<Credentials>(&*source)) {
    source_.reset();
    keep(*keys, name_of(*source));
  } else if (is_due(*source)) {
    fetch(*source);
  } else {
    note_failure(fetch_failure_);  // a file that couldn't be read is no longer the cause
  }
}

bool CredentialKeeper::is_due(const CredentialSource& source) {
  const Clock::time_point now = Clock::now();
  if (source != source_ || now >= next_fetch_) {
    return true;
  }
  // They expire ahead of the schedule if the machine was suspended, or its clock was set.
  const bool has_expired_early = fetch_failure_.empty() && !current();
  if ((is_refused_.exchange(false) || has_expired_early) && now >= next_early_fetch_) {
    next_early_fetch_ = now + kLongestRetryPause;
    return true;
  }
  return false;
}

void CredentialKeeper::fetch(const CredentialSource& source) {
  source_ = source;
  auto fetched = fetch_credentials(source, location_, stopping_);
  if (stopping_) {
    return;
  }
  if (fetched && has_expired(*fetched)) {
    fetched =
        util::fail(ErrorCode::Unavailable,
                   "the source ({}) gave credentials that have expired; check the clock", name_of(source));
  }
  if (!fetched) {
    next_fetch_ = Clock::now() + with_jitter(retry_pause_);
    retry_pause_ = std::min(2 * retry_pause_, kLongestRetryPause);
    fetch_failure_ = fetched.error().message;
    note_failure(fetch_failure_);
    return;
  }
  const milliseconds half_life = fetched->expiry ? time_until(*fetched->expiry) / 2 : kLongestPause;
  next_fetch_ = Clock::now() + std::clamp(half_life, kShortestPause, kLongestPause);
  retry_pause_ = kShortestPause;
  fetch_failure_.clear();
  log::debug("fetched S3 credentials ({})", name_of(source));
  keep(*fetched, name_of(source));
}

void CredentialKeeper::keep(const Credentials& credentials, const char* source_name) {
  const util::MutexLock lock(mutex_);
  credentials_ = credentials;
  source_name_ = source_name;
  failure_.clear();
  has_tried_ = true;
  tried_.notify_all();
}

void CredentialKeeper::note_failure(const std::string& failure) {
  bool is_news = false;
  {
    const util::MutexLock lock(mutex_);
    // Without credentials the requests fail, and their callers log that.
    is_news = credentials_ && failure_.empty() && !failure.empty();
    failure_ = failure;
    has_tried_ = true;
    tried_.notify_all();
  }
  if (is_news) {
    log::warning("keeping the S3 credentials from before: {}", failure);
  }
}

void CredentialKeeper::wait_for_first() {
  const util::MutexLock lock(mutex_);
  while (!has_tried_ && !stopping_ && tried_.wait_until(mutex_, first_deadline_)) {
  }
}

Result<Credentials> CredentialKeeper::current() const {
  const util::MutexLock lock(mutex_);
  if (!credentials_) {
    return Error{ErrorCode::Unavailable, failure_};
  }
  if (has_expired(*credentials_)) {
    return util::fail(ErrorCode::Unavailable, "the credentials have expired: {}",
                      failure_.empty() ? "their source hasn't given new ones yet" : failure_);
  }
  return *credentials_;
}

CredentialReport CredentialKeeper::report() const {
  const util::MutexLock lock(mutex_);
  if (!credentials_) {
    return {};
  }
  CredentialReport report{.source = source_name_, .renewal_failure = failure_};
  if (credentials_->expiry) {
    report.seconds_left = std::max<int64_t>(time_until(*credentials_->expiry).count() / 1000, 0);
  }
  return report;
}

void CredentialKeeper::stop() {
  const util::MutexLock lock(mutex_);
  stopping_ = true;
  tried_.notify_all();
}

}  // namespace statecache::s3
