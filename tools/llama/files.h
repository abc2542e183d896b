// Slot files, and the digests of models. Thread-safe.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "statecache/error.h"
#include "util/unique_fd.h"

namespace statecache::proxy {

// A name of our own in the servers' slot directory. The file goes when this does.
class SlotFile {
 public:
  explicit SlotFile(const std::string& directory);
  SlotFile(const SlotFile&) = delete;
  SlotFile& operator=(const SlotFile&) = delete;
  ~SlotFile();

  const std::string& name() const { return name_; }

  // Each maps the file, once, for as long as this lives.
  Result<std::span<std::byte>> create(uint64_t bytes);
  Result<std::span<const std::byte>> open();

 private:
  Result<std::span<std::byte>> map(int fd, uint64_t bytes, int protection);

  std::string name_;
  std::string path_;
  std::span<std::byte> mapping_;
};

// A directory for this process alone. Making one removes those that dead processes left in `parent`.
struct PrivateDirectory {
  static Result<PrivateDirectory> make(const std::string& parent);

  std::string path;
  util::UniqueFd lock;
};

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
