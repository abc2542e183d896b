// Uploads keyed blocks of one folder in bundles. For one thread, and one batch from the queue.
#pragma once

#include "remote/bucket/bundle.h"
#include "remote/bucket/shared_objects.h"

namespace statecache::remote {

class BundleWriter {
 public:
  struct Block {
    Digest node{};
    std::span<const store::ExportPlan::Part> parts;
    Label label;
  };
  // Is told of each bundle that was written, or that may have been if `is_certain` is false.
  using Written =
      std::function<void(const std::string& name, std::span<const Block* const> blocks, bool is_certain)>;

  // It borrows the first three.
  BundleWriter(SharedObjects& shared, store::Exporter& store, const View& view, Written written)
      : shared_(shared), store_(store), view_(view), written_(std::move(written)) {}

  // Gives the places of the blocks that are left to go alone: those that are too few for a bundle or can't be
  // read, and all in a full folder.
  Result<std::vector<size_t>> write(std::span<const Block> blocks);

 private:
  Result<bool> is_in_bucket(const Block& block);
  Result<std::string> object_of(const Block& block);
  Status put(std::span<const Block* const> blocks, const std::vector<BundledBlock>& objects);

  SharedObjects& shared_;
  store::Exporter& store_;
  const View& view_;
  const Written written_;
  // For each bundle that was asked about, the time from which a use must upload its blocks again.
  std::map<std::string, int64_t> renewal_us_;
};

}  // namespace statecache::remote
