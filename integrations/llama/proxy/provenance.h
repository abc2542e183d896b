// Whether the files that were hashed are the ones that a server loaded. For one thread.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "model_files/file_digest.h"

namespace statecache::proxy {

// When the process that listens on that TCP address started, if it is on this machine and we may see it.
std::optional<int64_t> listener_started_ns(const std::string& address);

class Provenance {
 public:
  // Call it just before starting a server, with the paths that it may load.
  void note_start(const std::vector<std::string>& paths);
  // For a server that someone else has started.
  void note_upstream(std::optional<int64_t> started_ns);

  // Call it after hashing.
  Status check(const std::vector<model_files::FileDigest>& files);

 private:
  bool was_loaded(const model_files::FileDigest& file) const;

  std::optional<int64_t> started_ns_;
  std::map<std::string, std::string> stamps_at_start_;  // by path, as are the digests
  std::map<std::string, std::string> loaded_digests_;
  std::vector<std::string> seen_paths_;  // since the latest start
};

}  // namespace statecache::proxy
