// The digests of models and other files that a server loads. Thread-safe.
#pragma once

#include <string>

#include "statecache/error.h"

namespace statecache::proxy {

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

}  // namespace statecache::proxy
