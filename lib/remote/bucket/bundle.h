// A bundle is one object that holds the objects of several small keyed blocks. docs/store-format.md specifies
// it. Plain values.
#pragma once

#include <string>
#include <vector>

#include "statecache/manifest.h"

namespace statecache::remote {

// A larger block is worth requests of its own. Readers go by this too, so it is part of the format.
constexpr uint64_t kMaxBundledBlockBytes = 1 << 20;

struct BundledBlock {
  Digest node{};
  std::string object;  // as it would lie under its own name

  template <class Archive>
  void serialize(Archive& archive) {
    archive(node, object);
  }
};

bool has_bundles(const Manifest& manifest);

std::string seal_bundle(std::string_view name, const std::vector<BundledBlock>& blocks);
// Fails as unseal() does.
Result<std::vector<BundledBlock>> unseal_bundle(std::string_view name, std::string_view content);

}  // namespace statecache::remote
