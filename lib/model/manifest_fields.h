// A manifest's content, and its ways in and out.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "statecache/manifest.h"

namespace statecache::model {

constexpr uint64_t kManifestVersion = 1;

// Valid and normalized: two spellings of one manifest give equal fields.
struct ManifestFields {
  std::string label;
  ManifestIdentity identity;
  uint32_t batch = 1;
  uint32_t block_tokens = 256;
  ManifestStorage storage;
  std::vector<TensorSpec> tensors;  // by name_precedes
};

Result<ManifestFields> read_manifest(std::string_view content);
// Equal fields give equal text.
std::string write_manifest(const ManifestFields& fields);
Digest manifest_id(const ManifestFields& fields);

// What a tensor without its own `store` is stored as.
TensorStorage inherited_storage(const ManifestStorage& storage, Role role, DType dtype);

// A total order in which runs of digits compare by value. Tensor indexes on disk depend on it.
bool name_precedes(std::string_view left, std::string_view right);

}  // namespace statecache::model
