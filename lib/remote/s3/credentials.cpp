#include "remote/s3/credentials.h"

#include <algorithm>

#include "util/fail.h"

namespace statecache::s3 {

Result<Credentials> checked(Credentials found, const std::string& source) {
  if (found.access_key.empty() || found.secret_key.empty()) {
    return util::invalid("{} has no {}", source,
                         found.access_key.empty() ? "access key id" : "secret access key");
  }
  // They go into headers.
  for (const std::string* value : {&found.access_key, &found.secret_key, &found.session_token}) {
    if (value->size() > kMaxCredentialBytes ||
        !std::ranges::all_of(*value, [](char c) { return c > ' ' && c <= '~'; })) {
      return util::invalid("{} has a credential that isn't one word of at most {} ASCII characters", source,
                           kMaxCredentialBytes);
    }
    if (value->ends_with(',') || value->ends_with(';')) {
      return util::invalid("{} has a credential that ends with a separator; remove it", source);
    }
  }
  return found;
}

}  // namespace statecache::s3
