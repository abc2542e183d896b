// One HTTP request through libcurl, with no retry.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "remote/s3/address.h"
#include "util/bytes.h"

namespace statecache::s3 {

constexpr std::chrono::seconds kConnectTimeout{3};
constexpr std::chrono::seconds kStallTimeout{10};
constexpr uint64_t kMinBytesPerSecond = 128 << 10;  // on average, once kStallTimeout has passed

// One word that is kept with an object, and comes with every answer about it.
constexpr const char* kMetadataHeader = "x-amz-meta-statecache";

// A failure of either ends the request, and is passed on as it is. A request may start again at offset 0.
using Sink = std::function<Status(uint64_t offset, util::Bytes bytes)>;
using Source = std::function<Status(uint64_t offset, util::MutableBytes bytes)>;  // fills them all

enum class Method { Get, Head, Put, Post, Delete };

struct Request {
  Method method = Method::Get;
  std::string target;  // the path and the query: sorted and encoded, since they are signed as they are
  std::vector<std::string> headers;
  Sink sink;  // for the body of a 200 or 206
  Source source;
  uint64_t source_bytes = 0;
};

struct Response {
  Status caller;          // the sink's or the source's failure
  std::string transport;  // why no whole answer came; empty if one did
  long status = 0;
  std::string error_code;  // S3's or STS's
  std::string etag;
  std::string metadata;
  bool shows_versions = false;  // it names a version, or a delete marker
  int64_t age_s = 0;            // of the object, by the server's own clock
  uint64_t received_bytes = 0;
  uint64_t sent_bytes = 0;
};

// Keeps its connection open between requests. For one thread at a time.
class Transfer {
 public:
  // Null without memory.
  static std::unique_ptr<Transfer> create();

  // It gives up within a second once `stopping` is set.
  Response perform(const Route& route, const Request& request, const std::atomic<bool>& stopping);

 private:
  explicit Transfer(void* handle);

  std::unique_ptr<void, void (*)(void*)> handle_;
};

// It borrows the text.
Source from_text(std::string_view text);
// Fills the text, which it borrows. More than `max_bytes` is Damaged.
Sink into_text(std::string& text, uint64_t max_bytes);

const char* name_of(Method method);

// Percent-encodes all but the characters that SigV4 leaves alone.
std::string encode(std::string_view text, bool keeps_slashes);

}  // namespace statecache::s3
