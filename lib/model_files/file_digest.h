// The digests of models and other files that an engine loads. Thread-safe.
#pragma once

#include <span>
#include <string>

#include "statecache/error.h"

namespace statecache::model_files {

struct FileDigest {
  std::string path;
  std::string sha256;
  std::string inode;  // with its device
  std::string stamp;  // changes whenever the file does

  // A server maps its model, so it computes with what is written in place. A new file under the name is
  // harmless.
  bool may_have_been_written() const;
};

// Remembers the answer under XDG_CACHE_HOME, for as long as the file stays the same.
Result<FileDigest> digest_file(const std::string& path);

// "sha256:" and the digest of the one file, or one over those of several in their order.
std::string joint_digest(std::span<const FileDigest> files);

}  // namespace statecache::model_files
