#include "remote/s3/transfer.h"

#include <curl/curl.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "remote/s3/xml.h"
#include "util/ca_bundle.h"
#include "util/fail.h"
#include "util/text.h"

namespace statecache::s3 {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMaxErrorBytes = 64 << 10;
constexpr long kBufferBytes = 512 << 10;
constexpr long kHttpPort = 80;

// What libcurl's callbacks share.
struct Call {
  CURL* handle;
  const Request& request;
  const std::atomic<bool>& stopping;
  Response response;
  std::string error_body;
  Clock::time_point began = Clock::now();
  Clock::time_point last_moved = began;
  uint64_t moved_bytes = 0;

  // No exception may pass through libcurl.
  template <class Work>
  bool run(const Work& work) {
    try {
      response.caller = work();
    } catch (const std::exception& exception) {
      response.caller = Error{ErrorCode::Internal, exception.what()};
    }
    return response.caller.has_value();
  }
};

size_t on_body(char* data, size_t, size_t bytes, void* context) {
  Call& call = *static_cast<Call*>(context);
  curl_easy_getinfo(call.handle, CURLINFO_RESPONSE_CODE, &call.response.status);
  if ((call.response.status != 200 && call.response.status != 206) || !call.request.sink) {
    call.error_body.append(data, bytes);
    return call.error_body.size() <= kMaxErrorBytes ? bytes : 0;
  }
  const uint64_t offset = call.response.received_bytes;
  call.response.received_bytes += bytes;
  return call.run([&] { return call.request.sink(offset, util::as_bytes({data, bytes})); }) ? bytes : 0;
}

size_t on_upload(char* data, size_t, size_t room, void* context) {
  Call& call = *static_cast<Call*>(context);
  const uint64_t offset = call.response.sent_bytes;
  const std::span bytes(data, std::min<uint64_t>(room, call.request.source_bytes - offset));
  call.response.sent_bytes += bytes.size();
  return bytes.empty() || call.run([&] { return call.request.source(offset, std::as_writable_bytes(bytes)); })
             ? bytes.size()
             : CURL_READFUNC_ABORT;
}

// libcurl sends a body again when a kept connection turns out to be closed.
int on_seek(void* context, curl_off_t offset, int origin) {
  static_cast<Call*>(context)->response.sent_bytes = 0;
  return offset == 0 && origin == SEEK_SET ? CURL_SEEKFUNC_OK : CURL_SEEKFUNC_CANTSEEK;
}

int on_progress(void* context, curl_off_t, curl_off_t received, curl_off_t, curl_off_t sent) {
  Call& call = *static_cast<Call*>(context);
  const Clock::time_point now = Clock::now();
  if (const auto moved = static_cast<uint64_t>(received + sent); moved != call.moved_bytes) {
    call.moved_bytes = moved;
    call.last_moved = now;
  }
  if (call.stopping) {
    call.response.caller = Error{ErrorCode::Busy, "the daemon is stopping"};
  } else if (now - call.last_moved > kStallTimeout) {
    call.response.transport = fmt::format("the server was silent for {} s", kStallTimeout.count());
  } else if (now - call.began > kStallTimeout + std::chrono::seconds(call.moved_bytes / kMinBytesPerSecond)) {
    call.response.transport =
        fmt::format("it moved less than {} a second", util::format_bytes(kMinBytesPerSecond));
  }
  return call.response.caller && call.response.transport.empty() ? 0 : 1;
}

std::string header_of(CURL* handle, const char* name) {
  curl_header* header = nullptr;
  return curl_easy_header(handle, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK ? header->value : "";
}

int64_t age_of(CURL* handle) {
  const time_t modified = curl_getdate(header_of(handle, "Last-Modified").c_str(), nullptr);
  const time_t now = curl_getdate(header_of(handle, "Date").c_str(), nullptr);
  return modified < 0 || now < 0 ? 0 : now - modified;
}

void set_method(CURL* handle, Call& call) {
  switch (call.request.method) {
    case Method::Get:
      break;
    case Method::Head:
      curl_easy_setopt(handle, CURLOPT_NOBODY, 1L);
      break;
    case Method::Delete:
      curl_easy_setopt(handle, CURLOPT_CUSTOMREQUEST, "DELETE");
      break;
    case Method::Post:
      curl_easy_setopt(handle, CURLOPT_CUSTOMREQUEST, "POST");
      [[fallthrough]];
    case Method::Put:
      curl_easy_setopt(handle, CURLOPT_UPLOAD, 1L);
      curl_easy_setopt(handle, CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(call.request.source_bytes));
      curl_easy_setopt(handle, CURLOPT_UPLOAD_BUFFERSIZE, kBufferBytes);
      curl_easy_setopt(handle, CURLOPT_READFUNCTION, on_upload);
      curl_easy_setopt(handle, CURLOPT_READDATA, &call);
      curl_easy_setopt(handle, CURLOPT_SEEKFUNCTION, on_seek);
      curl_easy_setopt(handle, CURLOPT_SEEKDATA, &call);
      break;
  }
}

void set_route(CURL* handle, const Route& route) {
  // An empty one overrides libcurl's variables: like a redirect, they give an address that nobody gave us.
  curl_easy_setopt(handle, CURLOPT_PROXY, route.proxy.origin.c_str());
  if (route.proxy.origin.starts_with("http:")) {
    curl_easy_setopt(handle, CURLOPT_PROXYPORT, kHttpPort);  // if it names none, libcurl would take 1080
  }
  if (!route.proxy.obeys_no_proxy) {
    curl_easy_setopt(handle, CURLOPT_NOPROXY, "");
  }
  if (!route.proxy.user_and_password.empty()) {
    curl_easy_setopt(handle, CURLOPT_PROXYUSERPWD, route.proxy.user_and_password.c_str());
  }
  if (!route.origin.starts_with("https:") && !route.proxy.origin.starts_with("https:")) {
    return;
  }
  const char* bundle = route.ca_file.empty()
                           ? util::find_ca_bundle(curl_version_info(CURLVERSION_NOW)->cainfo)
                           : route.ca_file.c_str();
  if (bundle != nullptr) {
    curl_easy_setopt(handle, CURLOPT_CAINFO, bundle);
    curl_easy_setopt(handle, CURLOPT_PROXY_CAINFO, bundle);
  }
}

}  // namespace

Transfer::Transfer(void* handle) : handle_(handle, curl_easy_cleanup) {}

std::unique_ptr<Transfer> Transfer::create() {
  static const CURLcode initialized = curl_global_init(CURL_GLOBAL_DEFAULT);
  CURL* handle = initialized == CURLE_OK ? curl_easy_init() : nullptr;
  return std::unique_ptr<Transfer>(handle == nullptr ? nullptr : new Transfer(handle));
}

Response Transfer::perform(const Route& route, const Request& request, const std::atomic<bool>& stopping) {
  CURL* handle = handle_.get();
  Call call{handle, request, stopping};
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl_slist_free_all);
  for (const std::string& header : request.headers) {
    curl_slist* first = curl_slist_append(headers.get(), header.c_str());
    if (first == nullptr) {
      return {.transport = "there is no memory"};
    }
    if (!headers) {
      headers.reset(first);
    }
  }
  std::array<char, CURL_ERROR_SIZE> reason{};
  curl_easy_setopt(handle, CURLOPT_URL, (route.origin + request.target).c_str());
  curl_easy_setopt(handle, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, static_cast<long>(kConnectTimeout.count()));
  curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, kBufferBytes);
  curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, reason.data());
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, &call);
  curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, on_progress);
  curl_easy_setopt(handle, CURLOPT_XFERINFODATA, &call);
  set_route(handle, route);
  set_method(handle, call);

  const CURLcode result = curl_easy_perform(handle);
  Response& response = call.response;
  if (result != CURLE_OK && response.transport.empty()) {
    response.transport = util::printable(reason[0] != '\0' ? reason.data() : curl_easy_strerror(result));
  }
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &response.status);
  response.error_code = call.error_body.empty() ? "" : parse_error_code(call.error_body);
  response.etag = header_of(handle, "ETag");
  response.metadata = header_of(handle, kMetadataHeader);
  const std::string version = header_of(handle, "x-amz-version-id");
  response.shows_versions =
      (!version.empty() && version != "null") || header_of(handle, "x-amz-delete-marker") == "true";
  response.age_s = age_of(handle);
  curl_easy_reset(handle);  // it keeps the connection, and forgets the pointers to this frame
  return std::move(response);
}

Source from_text(std::string_view text) {
  return [text](uint64_t offset, util::MutableBytes bytes) {
    std::memcpy(bytes.data(), text.data() + offset, bytes.size());
    return Status();
  };
}

Sink into_text(std::string& text, uint64_t max_bytes) {
  return [&text, max_bytes](uint64_t offset, util::Bytes bytes) -> Status {
    if (offset + bytes.size() > max_bytes) {
      return util::fail(ErrorCode::Damaged, "it is larger than the limit of {}",
                        util::format_bytes(max_bytes));
    }
    text.resize(offset);
    text += util::as_text(bytes);
    return {};
  };
}

const char* name_of(Method method) {
  constexpr std::array kNames = {"GET", "HEAD", "PUT", "POST", "DELETE"};
  return kNames.at(static_cast<size_t>(method));
}

std::string encode(std::string_view text, bool keeps_slashes) {
  std::string encoded;
  for (const char c : text) {
    const bool is_plain = is_made_of({&c, 1}, keeps_slashes ? "-._~/" : "-._~");
    encoded += is_plain ? std::string(1, c) : fmt::format("%{:02X}", static_cast<unsigned char>(c));
  }
  return encoded;
}

}  // namespace statecache::s3
