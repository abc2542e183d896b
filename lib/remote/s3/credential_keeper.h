// Holds the bucket's credentials, and renews them on a thread of its own, so that no request waits for their
// source. Thread-safe.
//
// Each reread interval it looks at AWS's files for the source. It asks that only when the credentials are
// half way to their expiry, when the source has changed, or when the bucket has refused them.
#pragma once

#include "remote/s3/access_report.h"
#include "remote/s3/credential_source.h"
#include "util/worker_thread.h"

namespace statecache::s3 {

class CredentialKeeper {
 public:
  static constexpr std::chrono::seconds kMaxFirstWait{2};
  // Between two fetches. After a failure the pause doubles, from the shortest up to kLongestRetryPause.
  static constexpr std::chrono::milliseconds kShortestPause{1000};
  static constexpr std::chrono::milliseconds kLongestPause{3'600'000};
  static constexpr std::chrono::milliseconds kLongestRetryPause{60'000};

  // It has fixed keys when it returns, and fetches any others later.
  CredentialKeeper(Settings settings, Location location, std::chrono::milliseconds reread_interval);
  ~CredentialKeeper() { stop(); }

  // Waits for the first fetch, but never past kMaxFirstWait after the start.
  void wait_for_first();
  // Fails with Unavailable and the reason if there are none, or they have expired.
  Result<Credentials> current() const;
  CredentialReport report() const;

  // The bucket called them invalid. They are fetched early, at most once in kLongestRetryPause.
  void note_refusal() { is_refused_ = true; }
  // Makes a fetch give up, now and later.
  void stop();

 private:
  using Clock = std::chrono::steady_clock;

  void renew();
  bool is_due(const CredentialSource& source);
  void fetch(const CredentialSource& source);
  void keep(const Credentials& credentials, const char* source_name);
  void note_failure(const std::string& failure);

  const Settings settings_;
  const Location location_;
  const std::chrono::milliseconds reread_interval_;
  const Clock::time_point first_deadline_ = Clock::now() + kMaxFirstWait;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> is_refused_ = false;

  mutable util::Mutex mutex_;
  util::CondVar tried_;
  bool has_tried_ SC_GUARDED_BY(mutex_) = false;
  std::optional<Credentials> credentials_ SC_GUARDED_BY(mutex_);
  std::string source_name_ SC_GUARDED_BY(mutex_);
  std::string failure_ SC_GUARDED_BY(mutex_);  // of the last try

  // For its thread.
  std::optional<CredentialSource> source_;  // of the last fetch
  std::string fetch_failure_;
  Clock::time_point last_round_;
  Clock::time_point next_fetch_;
  Clock::time_point next_early_fetch_;
  std::chrono::milliseconds retry_pause_ = kShortestPause;
  util::WorkerThread thread_;  // last, so that it ends first
};

}  // namespace statecache::s3
