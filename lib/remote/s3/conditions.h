// Conditional puts, on servers that disagree about them. Thread-safe. It owns the thread that checks them.
//
// HTTP wants the ETag in If-Match quoted, but Ceph RGW and DigitalOcean answer 412 to that. A lost race gets
// 412 too, so the other form is tried only if the object turns out to be unchanged.
#pragma once

#include "remote/s3/access_report.h"
#include "remote/s3/transfer.h"
#include "util/worker_thread.h"

namespace statecache::s3 {

constexpr std::string_view kIfAbsent = "If-None-Match: *";
constexpr std::string_view kIfMatch = "If-Match: ";  // and an ETag

// For one object. 404 and 412 are answers, and not errors.
struct ObjectRequests {
  std::function<Result<Response>(const std::string& condition)> put;
  std::function<Result<Response>()> head;
};

class Conditions {
 public:
  // Between checks that came to no verdict. It doubles.
  static constexpr std::chrono::milliseconds kFirstPause{10'000};
  static constexpr std::chrono::milliseconds kLongestPause{3'600'000};

  // The check overwrites that object, which all daemons share. Its requests fail with Refused if the server
  // doesn't implement them.
  explicit Conditions(ObjectRequests trial) : trial_(std::move(trial)) {}

  // False if the condition, which may be empty, doesn't hold.
  Result<bool> put(const ObjectRequests& object, const std::string& condition);

  // Returns at once. Once there is a verdict, it does nothing.
  void check_if_due();
  ConditionalWrites verdict() const { return verdict_; }

 private:
  using Clock = std::chrono::steady_clock;
  enum class Outcome { Written, Changed, Refused };

  Result<Outcome> put_if_match(const ObjectRequests& object, const std::string& etag);
  Result<ConditionalWrites> find_verdict();
  void check();

  const ObjectRequests trial_;
  std::atomic<bool> wants_other_form_ = false;  // than the one in which the server gives ETags
  std::atomic<ConditionalWrites> verdict_ = ConditionalWrites::Unchecked;
  std::atomic<Clock::time_point> next_check_ = Clock::time_point::min();
  std::chrono::milliseconds pause_ = kFirstPause;  // for its thread
  util::WorkerThread thread_;                      // last, so that it ends first
};

}  // namespace statecache::s3
