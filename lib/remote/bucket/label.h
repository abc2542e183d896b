// What an object's metadata says about its life. docs/store-format.md specifies it. A plain value.
#pragma once

#include "remote/s3/bucket.h"

namespace statecache::remote {

constexpr int64_t kMicrosecondsPerSecond = 1'000'000;

struct Label {
  static constexpr int64_t kNever = INT64_MAX;

  int64_t generation = 0;  // of the last clear or eviction that its uploader had applied
  int64_t used_us = 0;     // its last use before the upload, since 1970
  int64_t expires_us = kNever;
  bool is_replaceable = false;  // of an end: a put that goes on from it deletes it

  // It expires by its uploader's time to live or by this one, whichever is shorter. Zero is never. An object
  // without metadata counts as used when it was uploaded.
  static Label of(const s3::Version& version, std::chrono::milliseconds time_to_live);
  // From a listing, which shows no metadata. It never expires earlier than the whole label.
  static Label of(const s3::Object& object, std::chrono::milliseconds time_to_live);
  static Label make(int64_t generation, int64_t used_us, std::chrono::milliseconds time_to_live);
  std::string metadata() const;

  bool has_expired() const;
  // A use after half of its life uploads it again, so that what is in use never expires.
  int64_t renewal_us() const { return expires_us == kNever ? kNever : used_us + (expires_us - used_us) / 2; }
};

}  // namespace statecache::remote
