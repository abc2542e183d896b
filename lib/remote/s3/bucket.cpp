#include "remote/s3/bucket.h"

#include <cstring>

#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::s3 {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxIdleTransfers = 32;
constexpr uint64_t kMaxPageBytes = 4 << 20;
constexpr auto kFirstBackoff = 50ms;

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

Error error_of(const Location& location, const Response& response) {
  if (!response.transport.empty()) {
    return util::fail(ErrorCode::Unavailable, "{}: {}", location.endpoint, response.transport);
  }
  const char* hint = response.status / 100 == 3
                         ? "; redirects aren't followed, so check the endpoint and region"
                     : response.status == 403 ? "; check the credentials, their permissions and the clock"
                                              : "";
  return util::fail(ErrorCode::Unavailable, "{} answered {}{} for {}{}", location.endpoint, response.status,
                    response.error_code.empty() ? "" : " " + util::quote(response.error_code), location.url(),
                    hint);
}

std::optional<Version> version_of(const Response& response) {
  return response.status == 404 ? std::nullopt
                                : std::optional(Version{response.etag, response.age_s, response.metadata});
}

Sink into(std::string& content, uint64_t max_bytes) {
  return [&content, max_bytes](uint64_t offset, util::Bytes bytes) -> Status {
    if (offset + bytes.size() > max_bytes) {
      return util::fail(ErrorCode::Damaged, "it is larger than the limit of {}",
                        util::format_bytes(max_bytes));
    }
    content.resize(offset);
    content += util::as_text(bytes);
    return {};
  };
}

}  // namespace

std::string if_absent() {
  return "If-None-Match: *";
}

std::string if_unchanged(const Version& version) {
  return version.etag.empty() ? "" : "If-Match: " + version.etag;
}

std::string Bucket::target_of(std::string_view key) const {
  return "/" + location_.bucket + "/" + location_.prefix + encode(key, true);
}

Response Bucket::attempt(const Request& request) {
  std::unique_lock lock(mutex_);
  const Credentials credentials = *credentials_;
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
  Response response = transfer->perform(location_, credentials, request, stopping_);
  ++counters_.requests;
  if (response.shows_versions) {
    has_shown_versions_ = true;
  }
  counters_.received_bytes += response.received_bytes;
  counters_.sent_bytes += response.sent_bytes;
  lock.lock();
  if (idle_.size() < kMaxIdleTransfers) {
    idle_.push_back(std::move(transfer));
  }
  return response;
}

Result<Response> Bucket::call(const Request& request) {
  SC_TRY(check_credentials());
  Breaker& breaker = request.method == Method::Put || request.method == Method::Delete ? writes_ : reads_;
  for (uint32_t attempts = 1; !stopping_; ++attempts) {
    if (const Status admitted = breaker.admit(); !admitted) {
      ++counters_.skipped_requests;
      return admitted.error();
    }
    Response response = attempt(request);
    SC_TRY(response.caller);
    if (is_answer(request, response)) {
      breaker.succeed();
      return response;
    }
    ++counters_.failed_requests;
    const Error error = error_of(location_, response);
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

Result<std::optional<Text>> Bucket::get_text(std::string_view key, uint64_t max_bytes) {
  std::string content;
  SC_ASSIGN(const Response response, call({.target = target_of(key), .sink = into(content, max_bytes)}));
  content.resize(response.received_bytes);
  const auto version = version_of(response);
  return version ? std::optional(Text{std::move(content), *version}) : std::nullopt;
}

Result<std::optional<Text>> Bucket::get_start(std::string_view key, uint64_t bytes) {
  std::string content;
  SC_ASSIGN(const Response response, call({.target = target_of(key),
                                           .headers = {fmt::format("Range: bytes=0-{}", bytes - 1)},
                                           .sink = into(content, bytes)}));
  content.resize(response.received_bytes);
  const auto version = version_of(response);
  return version ? std::optional(Text{std::move(content), *version}) : std::nullopt;
}

Result<bool> Bucket::put(std::string_view key, uint64_t bytes, const Source& source,
                         const std::string& condition, const std::string& metadata) {
  Request request{.method = Method::Put, .target = target_of(key), .source = source, .source_bytes = bytes};
  if (!condition.empty()) {
    request.headers.push_back(condition);
  }
  if (!metadata.empty()) {
    request.headers.push_back(fmt::format("{}: {}", kMetadataHeader, metadata));
  }
  SC_ASSIGN(const Response response, call(request));
  return response.status < 300;
}

Result<bool> Bucket::put_text(std::string_view key, std::string_view content, const std::string& condition) {
  const Source source = [content](uint64_t offset, util::MutableBytes bytes) {
    std::memcpy(bytes.data(), content.data() + offset, bytes.size());
    return Status();
  };
  return put(key, content.size(), source, condition);
}

Status Bucket::remove(std::string_view key) {
  SC_TRY(call({Method::Delete, target_of(key)}));
  return {};
}

Status Bucket::remove_version(const ObjectVersion& version) {
  SC_TRY(call({Method::Delete, target_of(version.key) + "?versionId=" + encode(version.id, false)}));
  return {};
}

Result<Page> Bucket::list(std::string_view prefix, uint32_t max_objects, const std::string& from) {
  const std::string whole_prefix = location_.prefix + std::string(prefix);
  const std::string target =
      fmt::format("/{}?{}list-type=2&max-keys={}&prefix={}", location_.bucket,
                  from.empty() ? "" : "continuation-token=" + encode(from, false) + "&", max_objects,
                  encode(whole_prefix, false));
  std::string xml;
  SC_TRY(call({.target = target, .sink = into(xml, kMaxPageBytes)}));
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
      fmt::format("/{}?{}max-keys={}&prefix={}&{}versions=", location_.bucket,
                  last.next_key.empty() ? "" : "key-marker=" + encode(last.next_key, false) + "&",
                  kMaxPageObjects, encode(whole_prefix, false),
                  last.next_id.empty() ? "" : "version-id-marker=" + encode(last.next_id, false) + "&");
  std::string xml;
  SC_TRY(call({.target = target, .sink = into(xml, kMaxPageBytes)}));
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

void Bucket::set_credentials(Result<Credentials> credentials) {
  const std::lock_guard lock(mutex_);
  if (credentials || !credentials_) {
    credentials_ = std::move(credentials);
  }
}

Status Bucket::check_credentials() const {
  const std::lock_guard lock(mutex_);
  return credentials_ ? Status() : Error{ErrorCode::Unavailable, credentials_.error().message};
}

void Bucket::stop() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  stopped_.notify_all();
}

}  // namespace statecache::s3
