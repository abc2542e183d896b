// Downloads the bundles of one fetch, and keeps the last few so that each is downloaded once. Thread-safe.
#pragma once

#include <deque>

#include "remote/bucket/bundle.h"
#include "remote/bucket/shared_objects.h"

namespace statecache::remote {

struct Bundle {
  s3::Version version;
  std::vector<BundledBlock> blocks;
};

// Without blocks if it is absent. Fails as unseal() does, or if the bucket fails.
Result<Bundle> read_bundle(s3::Bucket& bucket, const std::string& name);

class BundleReader {
 public:
  // It borrows both.
  BundleReader(SharedObjects& shared, const Folder& folder) : shared_(shared), folder_(folder) {}

  // Those that may hold the block, as of the index's last refresh.
  std::vector<std::string> names_of(const Digest& node) const {
    return shared_.bundles().find(folder_, node);
  }
  // As Bucket::get() would for the block's own object. Of a damaged bundle, only the first caller learns.
  Result<std::optional<s3::Version>> get(const std::string& name, const Digest& node, const s3::Sink& sink);

 private:
  using BundlePtr = std::shared_ptr<const Bundle>;

  Result<BundlePtr> load(const std::string& name);

  SharedObjects& shared_;
  const Folder& folder_;
  Claims loading_;
  util::Guarded<std::deque<std::pair<std::string, BundlePtr>>> kept_;
};

}  // namespace statecache::remote
