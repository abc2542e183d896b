// The files through which a sequence's state leaves a server and enters it.
#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "statecache/error.h"
#include "util/unique_fd.h"

namespace statecache::proxy {

// The servers' --slot-save-path. A plain value.
struct SlotDirectory {
  std::string path;
  // Whether its files are only links to this process's memory, which no small /dev/shm limits.
  bool links_to_memory = false;

  // Removes the slot files that dead proxies left.
  void sweep() const;
};

// A name of our own in the slot directory. The file goes when this does. Once it is filled, threads may share
// it.
class SlotFile {
 public:
  static Result<std::shared_ptr<SlotFile>> reserve(const SlotDirectory& directory);
  explicit SlotFile(const std::string& directory);
  SlotFile(const SlotFile&) = delete;
  SlotFile& operator=(const SlotFile&) = delete;
  ~SlotFile();

  const std::string& name() const { return name_; }
  std::span<const std::byte> content() const { return mapping_; }

  // To write the file, or to write it anew.
  Result<std::span<std::byte>> create(uint64_t bytes);
  // Once, after the server has written it.
  Status open(uint64_t bytes);

 private:
  Status map(uint64_t bytes, int protection, int flags);

  std::string name_;
  std::string path_;
  util::UniqueFd fd_;
  std::span<std::byte> mapping_;
};

// Keeps the file of the last restore for a while: filling its pages again is several times faster than
// getting new ones. Thread-safe.
class SpareFile {
 public:
  Result<std::shared_ptr<SlotFile>> take(const SlotDirectory& directory);
  // No server may still be reading it.
  void give_back(std::shared_ptr<SlotFile> file);
  void drop_if_old();

 private:
  std::mutex mutex_;
  std::shared_ptr<SlotFile> file_;
  std::chrono::steady_clock::time_point given_back_;
};

// A directory for this process alone. Making one removes those that dead processes left in `parent`.
struct PrivateDirectory {
  static Result<PrivateDirectory> make(const std::string& parent);

  std::string path;
  util::UniqueFd lock;
};

}  // namespace statecache::proxy
