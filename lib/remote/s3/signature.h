// AWS's Signature Version 4, for S3. Safe to call from any thread.
//
// libcurl has it too, but 7.88 misorders two headers if one's name starts with the other's, as SSE-KMS's do.
#pragma once

#include <ctime>

#include "remote/s3/credentials.h"
#include "remote/s3/transfer.h"

namespace statecache::s3 {

struct Signing {
  std::string_view authority;
  std::string_view region;
  std::string_view payload_hash;
  std::time_t time = 0;
};

// Adds the headers that authenticate the request. Its own must each be "Name: value", with single spaces.
void sign(Request& request, const Signing& signing, const Credentials& credentials);

}  // namespace statecache::s3
