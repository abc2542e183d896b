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

// The fields of storage that a tensor sets for itself.
struct OwnStorage {
  std::optional<TensorStorage> store;
  std::optional<bool> transform;
  std::optional<double> max_error;  // 0 for null
};

// What a tensor is stored as.
TensorStorage resolve_storage(const ManifestStorage& storage, Role role, DType dtype,
                              const OwnStorage& own = {});

// A total order in which runs of digits compare by value. Tensor indexes on disk depend on it.
bool name_precedes(std::string_view left, std::string_view right);

}  // namespace statecache::model
