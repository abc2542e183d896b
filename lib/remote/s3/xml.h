// The answers that S3 and STS give as XML. Safe to call from any thread.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "statecache/error.h"

namespace statecache::s3 {

struct Object {
  std::string key;
  uint64_t bytes = 0;
  int64_t modified_s = 0;  // since 1970
};

struct Page {
  std::vector<Object> objects;  // by key
  std::string next;             // what to ask for to go on; empty at the end
};

struct ObjectVersion {
  std::string key;
  std::string id;
  bool is_latest = false;
  bool is_delete_marker = false;
};

struct VersionPage {
  std::vector<ObjectVersion> versions;  // by key
  std::string next_key;                 // with next_id, what to ask for to go on; empty at the end
  std::string next_id;
};

// Of ListObjectsV2.
Result<Page> parse_page(std::string_view xml);
// Of ListObjectVersions.
Result<VersionPage> parse_version_page(std::string_view xml);
// Of AssumeRoleWithWebIdentity: the fields of its credentials, by name. Empty if it is malformed.
std::map<std::string, std::string> parse_role_credentials(std::string_view xml);
// Such as "NoSuchKey". Empty if there is none.
std::string parse_error_code(std::string_view xml);

}  // namespace statecache::s3
