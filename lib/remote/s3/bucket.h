// The objects under one prefix of an S3 bucket. Thread-safe. Every call blocks, with retries, within the
// limits in transfer.h. Keys leave out the prefix. It owns the threads that renew its credentials and check
// its conditional writes.
#pragma once

#include <condition_variable>
#include <optional>

#include "remote/s3/access_report.h"
#include "remote/s3/breaker.h"
#include "remote/s3/conditions.h"
#include "remote/s3/credential_keeper.h"
#include "remote/s3/transfer.h"
#include "remote/s3/xml.h"

namespace statecache::s3 {

constexpr uint64_t kMaxObjectBytes = 5'000'000'000;  // the most that one PUT takes
constexpr uint32_t kMaxPageObjects = 1000;
constexpr uint32_t kMaxAttempts = 3;

struct Version {
  std::string etag;
  int64_t age_s = 0;
  std::string metadata;  // as it was put
};

struct Text {
  std::string content;
  Version version;
};

// When a put may happen. Each is a header, or none.
std::string if_absent();
std::string if_unchanged(const Version& version);

struct Counters {
  std::atomic<uint64_t> requests = 0;  // retries included
  std::atomic<uint64_t> failed_requests = 0;
  std::atomic<uint64_t> skipped_requests = 0;  // while a breaker was open
  std::atomic<uint64_t> received_bytes = 0;
  std::atomic<uint64_t> sent_bytes = 0;
};

class Bucket {
 public:
  // Until it has credentials, every call fails with Unavailable and the reason, and sends nothing.
  // AWS's files are read again each `reread_interval`.
  Bucket(Location location, const Settings& settings, std::chrono::milliseconds reread_interval);
  ~Bucket() { stop(); }

  // These give nothing for an object that isn't there.
  Result<std::optional<Version>> head(std::string_view key);
  Result<std::optional<Version>> get(std::string_view key, const Sink& sink);
  Result<std::optional<Text>> get_text(std::string_view key, uint64_t max_bytes);  // more is Damaged
  Result<std::optional<Text>> get_start(std::string_view key, uint64_t bytes);

  // These give false if the condition doesn't hold.
  Result<bool> put(std::string_view key, uint64_t bytes, const Source& source, const std::string& condition,
                   const std::string& metadata = {});
  Result<bool> put_text(std::string_view key, std::string_view content, const std::string& condition);

  // These succeed if it is gone already. In a versioned bucket the first only hides it.
  Status remove(std::string_view key);
  Status remove_version(const ObjectVersion& version);
  // `from` is empty, or the last page's `next`. A first page leaves out the keys up to `after`.
  Result<Page> list(std::string_view prefix, uint32_t max_objects, const std::string& from = {},
                    const std::string& after = {});
  // `last` is empty, or the page before.
  Result<VersionPage> list_versions(std::string_view prefix, const VersionPage& last);
  // Whether any answer so far has shown that the bucket keeps versions.
  bool has_shown_versions() const { return has_shown_versions_; }

  // If so, every put and removal fails as check_writable() does, with Refused, and sends nothing.
  bool is_read_only() const { return is_read_only_; }
  Status check_writable() const;
  Status check_credentials() const;
  AccessReport access() const;
  // Makes every call give up, now and later.
  void stop();

  const Location& location() const { return location_; }
  const Counters& counters() const { return counters_; }
  // Why requests of that kind are paused; empty if they aren't.
  std::string read_failure() const { return reads_.failure(); }
  std::string write_failure() const { return writes_.failure(); }

 private:
  std::string target_of(std::string_view key) const;
  Request put_request(std::string_view key, uint64_t bytes, const Source& source,
                      const std::string& condition, const std::string& metadata) const;
  Response attempt(Request request, const Credentials& credentials);
  Result<Response> call_once(const Request& request);
  Result<Response> call(const Request& request);
  Result<std::optional<Text>> call_for_text(Request request, uint64_t max_bytes);

  const Location location_;
  const Route route_;
  const bool is_read_only_;
  const std::vector<std::string> encryption_headers_;
  Counters counters_;
  // Apart, so that credentials which may only read still give hits.
  Breaker reads_{"reading"};
  Breaker writes_{"writing to"};
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> has_shown_versions_ = false;

  std::mutex mutex_;  // guards the next two
  std::condition_variable stopped_;
  std::vector<std::unique_ptr<Transfer>> idle_;

  CredentialKeeper credentials_;
  Conditions conditions_;  // last, since its thread sends requests through all the rest
};

}  // namespace statecache::s3
