#include "remote/bucket/bundle_reader.h"

#include "remote/envelope.h"
#include "util/try.h"

namespace statecache::remote {

Result<Bundle> read_bundle(s3::Bucket& bucket, const std::string& name) {
  SC_ASSIGN(const auto object, bucket.get_text(name, kMaxEnvelopeBytes));
  if (!object) {
    return Bundle();
  }
  SC_ASSIGN(std::vector<BundledBlock> blocks, unseal_bundle(name, object->content));
  return Bundle{object->version, std::move(blocks)};
}

Result<BundleReader::BundlePtr> BundleReader::load(const std::string& name) {
  const auto claim = loading_.claim(name);
  BundlePtr bundle = kept_.with([&](const auto& kept) {
    const auto found = std::ranges::find_if(kept, [&](const auto& each) { return each.first == name; });
    return found == kept.end() ? nullptr : found->second;
  });
  if (bundle) {
    return bundle;
  }
  Result<Bundle> read = read_bundle(shared_.bucket(), name);
  if (!read && read.error().code != ErrorCode::Damaged) {
    return read.error();
  }
  bundle = std::make_shared<const Bundle>(read ? std::move(*read) : Bundle());
  if (bundle->blocks.empty()) {
    shared_.bundles().remove(folder_, name);
  }
  kept_.with([&](auto& kept) {
    kept.emplace_front(name, bundle);
    kept.resize(std::min(kept.size(), kTransferWidth));
  });
  if (!read) {
    return read.error();
  }
  return bundle;
}

Result<std::optional<s3::Version>> BundleReader::get(const std::string& name, const Digest& node,
                                                     const s3::Sink& sink) {
  SC_ASSIGN(const BundlePtr bundle, load(name));
  const auto block = std::ranges::find(bundle->blocks, node, &BundledBlock::node);
  if (block == bundle->blocks.end()) {
    return std::nullopt;
  }
  SC_TRY(sink(0, util::as_bytes(block->object)));
  return std::optional(bundle->version);
}

}  // namespace statecache::remote
