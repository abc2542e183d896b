#include "remote/bucket/bundle.h"

#include "remote/envelope.h"
#include "util/archive.h"
#include "util/try.h"

namespace statecache::remote {

bool has_bundles(const Manifest& manifest) {
  const auto size = manifest.size(manifest.block_tokens());
  return size && size->raw_bytes <= kMaxBundledBlockBytes;
}

std::string seal_bundle(std::string_view name, const std::vector<BundledBlock>& blocks) {
  return seal(name, util::encode(blocks));
}

Result<std::vector<BundledBlock>> unseal_bundle(std::string_view name, std::string_view content) {
  SC_ASSIGN(const std::string_view record, unseal(name, content));
  return util::decode<std::vector<BundledBlock>>(util::as_bytes(record), ErrorCode::Damaged, "bundle");
}

}  // namespace statecache::remote
