// Which bundles hold a keyed block. A bundle's name has a time and a tag of each of its blocks, so this
// learns of new ones by listing the names after those that it has. Thread-safe.
#pragma once

#include <map>
#include <unordered_map>

#include "remote/claims.h"
#include "remote/names.h"
#include "remote/s3/bucket.h"

namespace statecache::remote {

// Beyond this, keyed blocks are uploaded one by one, so that a new daemon can still list every bundle.
constexpr size_t kMaxFolderBundles = 16384;

class BundleIndex {
 public:
  using Clock = std::chrono::steady_clock;

  // It borrows the bucket.
  explicit BundleIndex(s3::Bucket& bucket) : bucket_(bucket) {}

  // Lists the folder's new bundles, unless a listing has begun since that time.
  Status refresh(const Folder& folder, Clock::time_point since);

  // The others send no request.
  // The names of the few newest bundles that may hold the block, newest first.
  std::vector<std::string> find(const Folder& folder, const Digest& node) const;
  bool is_full(const Folder& folder) const;
  // It sorts after all that are known, however slow this machine's clock is.
  std::string new_name(const Folder& folder, std::span<const Digest> nodes) const;
  void add(const Folder& folder, const std::string& name);
  void remove(const Folder& folder, const std::string& name);

 private:
  // One folder's bundles, by their names within it.
  struct Listing {
    std::set<std::string> names;
    std::unordered_multimap<uint64_t, const std::string*> by_tag;
    std::string settled;  // no more are expected up to this name
    std::string newest;   // as of `newest_at`; it is the next to be settled
    Clock::time_point newest_at;
    Clock::time_point begun_at = Clock::time_point::min();        // of the last listing
    Clock::time_point whole_begun_at = Clock::time_point::min();  // of the last one from the start

    void add(const std::string& name);
  };

  Result<std::vector<std::string>> list(const Folder& folder, const std::string& after);
  void make_room(const Folder& kept) SC_REQUIRES(mutex_);

  s3::Bucket& bucket_;
  Claims turns_;  // a folder is listed by one thread at a time, and those that waited share the next listing
  mutable util::Mutex mutex_;
  std::map<std::string, Listing> listings_ SC_GUARDED_BY(mutex_);  // by folder
};

}  // namespace statecache::remote
