// Brings objects into the store, verified and in order. Thread-safe.
#pragma once

#include "remote/bucket/ancestry.h"
#include "store/transfer/importer.h"

namespace statecache::remote {

struct Wanted {
  std::string name;
  const View* view = nullptr;
  Ancestry* ancestry = nullptr;
  const store::KeyedPrompt* prompt = nullptr;
  store::Import* import = nullptr;
  std::function<bool()> is_stored;          // another fetch or a put may have brought it meanwhile
  std::function<void()> note_void = [] {};  // an eviction covers it, which no search can see
  // For a keyed block that may lie in a bundle.
  BundleReader* bundles = nullptr;
  Digest node{};
};

class Downloads {
 public:
  explicit Downloads(SharedObjects& shared) : shared_(shared) {}

  // Gives up once `max_absent` of them were absent, damaged, evicted or expired. `width` run at a time.
  Status run(std::span<const Wanted> objects, size_t max_absent, size_t width = kTransferWidth);

  // Nothing if it is absent or damaged.
  Result<std::optional<Manifest>> manifest(const Folder& folder, const Digest& id);

  uint64_t fetched_objects() const { return fetched_objects_; }
  uint64_t damaged_objects() const { return damaged_objects_; }

 private:
  struct Received {
    std::unique_ptr<store::IncomingFiles> files;  // null if the object is of no use
    int64_t last_used_us = INT64_MAX;             // where its time to live counts from, if it has one
  };

  using Get = std::function<Result<std::optional<s3::Version>>(const s3::Sink&)>;

  Status run_once(std::span<const Wanted> objects, size_t max_absent, size_t width);
  Result<Received> receive(const Wanted& wanted);
  // From the object of that name, whose bytes for this one come from `get`.
  Result<Received> receive(const Wanted& wanted, const std::string& name, const Get& get);
  void discard(const std::string& name, const Error& cause);

  SharedObjects& shared_;
  Claims claims_;
  std::atomic<uint64_t> fetched_objects_ = 0;
  std::atomic<uint64_t> damaged_objects_ = 0;
};

}  // namespace statecache::remote
