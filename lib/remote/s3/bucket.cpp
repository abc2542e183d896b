#include "remote/s3/bucket.h"

#include "remote/s3/aws_config.h"
#include "remote/s3/signature.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::s3 {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxIdleTransfers = 32;
constexpr uint64_t kMaxPageBytes = 4 << 20;
constexpr auto kFirstBackoff = 50ms;
constexpr std::string_view kTrialKey = "conditional-writes";
constexpr std::string_view kTrialContent = "statecache tests conditional writes on this object.\n";

// A 404 to a put means that the object which it was to replace is gone, and a 416 that the object is empty.
bool is_answer(const Request& request, const Response& response) {
  const long status = response.status;
  const bool is_ranged = request.method == Method::Get && !request.headers.empty();
  return response.transport.empty() && (status == 200 || (status == 204 && request.method != Method::Get) ||
                                        (status == 404 && response.error_code != "NoSuchBucket") ||
                                        (status == 412 && request.method == Method::Put) ||
                                        (is_ranged && (status == 206 || status == 416)));
}

// 409 is for a conditional put that raced with another request.
bool may_pass(const Response& response) {
  const long status = response.status;
  return !response.transport.empty() || (status >= 500 && status != 501) || status == 408 || status == 409 ||
         status == 429 || response.error_code == "RequestTimeout";
}

bool refuses_credentials(const Response& response) {
  const std::string& code = response.error_code;
  return code == "ExpiredToken" || code == "InvalidToken" || code == "InvalidAccessKeyId";
}

const char* hint_for(const Request& request, const Response& response) {
  if (response.status / 100 == 3) {
    return "; redirects aren't followed, so check the endpoint and region";
  }
  if (request.method == Method::Put && response.error_code == "AccessDenied") {
    return "; allow these credentials to write, with any encryption that the bucket demands, or set "
           "s3_read_only";
  }
  return response.status == 403 ? "; check the credentials, their permissions and the clock" : "";
}

Error error_of(const Location& location, const Request& request, const Response& response) {
  const std::string proxy = location.route().proxy.origin;
  const std::string server = location.endpoint + (proxy.empty() ? "" : " (proxy " + proxy + ")");
  if (!response.transport.empty()) {
    return util::fail(ErrorCode::Unavailable, "{}: {}", server, response.transport);
  }
  return util::fail(ErrorCode::Unavailable, "{} answered {}{} for {}{}", server, response.status,
                    response.error_code.empty() ? "" : " " + util::quote(response.error_code), location.url(),
                    hint_for(request, response));
}

std::vector<std::string> encryption_headers(const Settings& settings) {
  std::vector<std::string> headers;
  if (settings.encryption != Encryption::Off) {
    headers.push_back(fmt::format("x-amz-server-side-encryption: {}",
                                  settings.encryption == Encryption::Kms ? "aws:kms" : "AES256"));
  }
  if (!settings.kms_key.empty()) {
    headers.push_back("x-amz-server-side-encryption-aws-kms-key-id: " + settings.kms_key);
  }
  return headers;
}

std::optional<Version> version_of(const Response& response) {
  return response.status == 404 ? std::nullopt
                                : std::optional(Version{response.etag, response.age_s, response.metadata});
}

}  // namespace

std::string if_absent() {
  return std::string(kIfAbsent);
}

std::string if_unchanged(const Version& version) {
  return version.etag.empty() ? "" : std::string(kIfMatch) + version.etag;
}

Bucket::Bucket(Location location, const Settings& settings, std::chrono::milliseconds reread_interval)
    : location_(std::move(location)),
      route_(location_.route()),
      is_read_only_(settings.is_read_only),
      encryption_headers_(encryption_headers(settings)),
      credentials_(settings, location_, reread_interval),
      conditions_({.put =
                       [this](const std::string& condition) {
                         return call_once(put_request(kTrialKey, kTrialContent.size(),
                                                      from_text(kTrialContent), condition, {}));
                       },
                   .head =
                       [this] {
                         return call_once({Method::Head, target_of(kTrialKey)});
                       }}) {}

std::string Bucket::target_of(std::string_view key) const {
  return location_.path() + "/" + location_.prefix + encode(key, true);
}

Request Bucket::put_request(std::string_view key, uint64_t bytes, const Source& source,
                            const std::string& condition, const std::string& metadata) const {
  Request request{.method = Method::Put,
                  .target = target_of(key),
                  .headers = encryption_headers_,
                  .source = source,
                  .source_bytes = bytes};
  if (!condition.empty()) {
    request.headers.push_back(condition);
  }
  if (!metadata.empty()) {
    request.headers.push_back(fmt::format("{}: {}", kMetadataHeader, metadata));
  }
  return request;
}

Response Bucket::attempt(Request request, const Credentials& credentials) {
  // Objects carry their own checksums, and hashing a body before it is sent would read it twice.
  sign(request, {authority_of(route_.origin), location_.region, "UNSIGNED-PAYLOAD", std::time(nullptr)},
       credentials);
  std::unique_lock lock(mutex_);
  std::unique_ptr<Transfer> transfer;
  if (!idle_.empty()) {
    transfer = std::move(idle_.back());
    idle_.pop_back();
  }
  lock.unlock();
  transfer = transfer ? std::move(transfer) : Transfer::create();
  if (!transfer) {
    return {.transport = "libcurl can't start"};
  }
  Response response = transfer->perform(route_, request, stopping_);
  ++counters_.requests;
  if (response.shows_versions) {
    has_shown_versions_ = true;
  }
  if (refuses_credentials(response)) {
    credentials_.note_refusal();
  }
  counters_.received_bytes += response.received_bytes;
  counters_.sent_bytes += response.sent_bytes;
  lock.lock();
  if (idle_.size() < kMaxIdleTransfers) {
    idle_.push_back(std::move(transfer));
  }
  return response;
}

// It passes the breakers by, so that a check can neither pause the real requests nor resume them.
Result<Response> Bucket::call_once(const Request& request) {
  SC_ASSIGN(const Credentials credentials, credentials_.current());
  Response response = attempt(request, credentials);
  SC_TRY(response.caller);
  if (is_answer(request, response)) {
    return response;
  }
  ++counters_.failed_requests;
  return Error{response.status == 501 ? ErrorCode::Refused : ErrorCode::Unavailable,
               error_of(location_, request, response).message};
}

Result<Response> Bucket::call(const Request& request) {
  const bool is_write = request.method == Method::Put || request.method == Method::Delete;
  if (is_write) {
    SC_TRY(check_writable());
  }
  credentials_.wait_for_first();
  Breaker& breaker = is_write ? writes_ : reads_;
  for (uint32_t attempts = 1; !stopping_; ++attempts) {
    SC_ASSIGN(const Credentials credentials, credentials_.current());
    if (const Status admitted = breaker.admit(); !admitted) {
      ++counters_.skipped_requests;
      return admitted.error();
    }
    Response response = attempt(request, credentials);
    SC_TRY(response.caller);
    if (is_answer(request, response)) {
      breaker.succeed();
      if (!is_read_only_) {
        conditions_.check_if_due();
      }
      return response;
    }
    ++counters_.failed_requests;
    const Error error = error_of(location_, request, response);
    breaker.fail(error);
    if (attempts == kMaxAttempts || !may_pass(response)) {
      return error;
    }
    std::unique_lock lock(mutex_);
    stopped_.wait_for(lock, with_jitter(kFirstBackoff * (1 << attempts)), [&] { return stopping_.load(); });
  }
  return Error{ErrorCode::Busy, "the daemon is stopping"};
}

Result<std::optional<Version>> Bucket::head(std::string_view key) {
  SC_ASSIGN(const Response response, call({Method::Head, target_of(key)}));
  return version_of(response);
}

Result<std::optional<Version>> Bucket::get(std::string_view key, const Sink& sink) {
  SC_ASSIGN(const Response response, call({.target = target_of(key), .sink = sink}));
  return version_of(response);
}

Result<std::optional<Text>> Bucket::call_for_text(Request request, uint64_t max_bytes) {
  std::string content;
  request.sink = into_text(content, max_bytes);
  SC_ASSIGN(const Response response, call(request));
  content.resize(response.received_bytes);  // an earlier attempt may have left some
  const auto version = version_of(response);
  return version ? std::optional(Text{std::move(content), *version}) : std::nullopt;
}

Result<std::optional<Text>> Bucket::get_text(std::string_view key, uint64_t max_bytes) {
  return call_for_text({.target = target_of(key)}, max_bytes);
}

Result<std::optional<Text>> Bucket::get_start(std::string_view key, uint64_t bytes) {
  return call_for_text({.target = target_of(key), .headers = {fmt::format("Range: bytes=0-{}", bytes - 1)}},
                       bytes);
}

Result<bool> Bucket::put(std::string_view key, uint64_t bytes, const Source& source,
                         const std::string& condition, const std::string& metadata) {
  const ObjectRequests object{.put =
                                  [&](const std::string& spelled) {
                                    return call(put_request(key, bytes, source, spelled, metadata));
                                  },
                              .head =
                                  [&] {
                                    return call({Method::Head, target_of(key)});
                                  }};
  return conditions_.put(object, condition);
}

Result<bool> Bucket::put_text(std::string_view key, std::string_view content, const std::string& condition) {
  return put(key, content.size(), from_text(content), condition);
}

Status Bucket::remove(std::string_view key) {
  SC_TRY(call({Method::Delete, target_of(key)}));
  return {};
}

Status Bucket::remove_version(const ObjectVersion& version) {
  SC_TRY(call({Method::Delete, target_of(version.key) + "?versionId=" + encode(version.id, false)}));
  return {};
}

Result<Page> Bucket::list(std::string_view prefix, uint32_t max_objects, const std::string& from,
                          const std::string& after) {
  const std::string whole_prefix = location_.prefix + std::string(prefix);
  const std::string target =
      fmt::format("{}?{}list-type=2&max-keys={}&prefix={}", first_of({location_.path(), "/"}),
                  from.empty() ? "" : "continuation-token=" + encode(from, false) + "&", max_objects,
                  encode(whole_prefix, false));
  const std::string start = after.empty() ? "" : "&start-after=" + encode(location_.prefix + after, false);
  std::string xml;
  SC_TRY(call({.target = target + start, .sink = into_text(xml, kMaxPageBytes)}));
  SC_ASSIGN(Page page, parse_page(xml));
  if (!from.empty() && page.next == from) {
    return util::fail(ErrorCode::Protocol, "the server's listing makes no progress");
  }
  std::erase_if(page.objects, [&](const Object& object) { return !object.key.starts_with(whole_prefix); });
  for (Object& object : page.objects) {
    object.key.erase(0, location_.prefix.size());
  }
  return page;
}

Result<VersionPage> Bucket::list_versions(std::string_view prefix, const VersionPage& last) {
  const std::string whole_prefix = location_.prefix + std::string(prefix);
  const std::string target =
      fmt::format("{}?{}max-keys={}&prefix={}&{}versions=", first_of({location_.path(), "/"}),
                  last.next_key.empty() ? "" : "key-marker=" + encode(last.next_key, false) + "&",
                  kMaxPageObjects, encode(whole_prefix, false),
                  last.next_id.empty() ? "" : "version-id-marker=" + encode(last.next_id, false) + "&");
  std::string xml;
  SC_TRY(call({.target = target, .sink = into_text(xml, kMaxPageBytes)}));
  SC_ASSIGN(VersionPage page, parse_version_page(xml));
  if (!page.next_key.empty() && page.next_key == last.next_key && page.next_id == last.next_id) {
    return util::fail(ErrorCode::Protocol, "the server's listing of versions makes no progress");
  }
  std::erase_if(page.versions,
                [&](const ObjectVersion& each) { return !each.key.starts_with(whole_prefix); });
  for (ObjectVersion& version : page.versions) {
    version.key.erase(0, location_.prefix.size());
  }
  return page;
}

Status Bucket::check_writable() const {
  if (is_read_only_) {
    return util::fail(ErrorCode::Refused,
                      "s3_read_only is set, so this daemon doesn't change the bucket; run that on a daemon "
                      "that does, or use --local to clear or evict only here");
  }
  return {};
}

Status Bucket::check_credentials() const {
  SC_TRY(credentials_.current());
  return {};
}

AccessReport Bucket::access() const {
  return {is_read_only_, conditions_.verdict(), credentials_.report()};
}

void Bucket::stop() {
  credentials_.stop();
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  stopped_.notify_all();
}

}  // namespace statecache::s3
