// A manifest says who computed the state, what its tensors look like and how they are stored.
// docs/manifest.md describes the JSON. A Manifest is immutable, cheap to copy and safe to share
// between threads; references that it returns live as long as any copy of it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "statecache/cache_type.h"
#include "statecache/capture_shape.h"
#include "statecache/dimension.h"
#include "statecache/dtype.h"
#include "statecache/error.h"
#include "statecache/precision.h"

namespace statecache {

// A SHA-256 value.
using Digest = std::array<uint8_t, 32>;
std::string to_hex(const Digest& digest);

enum class Role : uint8_t { Key, Value, Rows, State };
std::string_view to_string(Role role);

// One tensor, with `layers` expanded and the storage rules applied.
struct TensorSpec {
  std::string name;
  Role role = Role::Rows;
  DType dtype = DType::F16;
  std::vector<StateTensorDimension> shape;
  TensorStorage storage;
  uint32_t window = 0;         // W of sliding attention; 0 for none
  bool optional = false;       // a state tensor that a checkpoint may leave out
  uint64_t due_at_tokens = 0;  // a state tensor that exists only from this prefix length on

  bool operator==(const TensorSpec&) const = default;
};

// Tensor payload before and after quantization. The stored size is nominal: a segment that its type
// can't hold is stored exact, one under max_error counts as exact, and a transform's parameters count
// wherever they may be kept.
struct PayloadSize {
  uint64_t raw_bytes = 0;
  uint64_t stored_bytes = 0;

  bool operator==(const PayloadSize&) const = default;
};

// This process's place along one axis of parallelism.
struct TopologyPlace {
  uint32_t size = 1;
  uint32_t rank = 0;

  bool operator==(const TopologyPlace&) const = default;
};

// Who computed the state.
struct ManifestIdentity {
  std::string weights;
  std::string engine;   // empty for none
  std::string adapter;  // empty for none
  ServePrecision precision;
  // By "tensor", "pipeline", "expert" and "context". An axis of size 1 is left out.
  std::map<std::string, TopologyPlace> topology;
  std::map<std::string, std::string> extra;

  bool operator==(const ManifestIdentity&) const = default;
};

// The `storage` section as declared. TensorSpec::storage is what it comes to for a tensor.
struct ManifestStorage {
  KvStorage kv_storage = KvStorage::Exact;
  std::optional<CacheQuantType> cache_type_k;
  std::optional<CacheQuantType> cache_type_v;
  bool transform = false;
  double max_error = 0;  // 0 for none

  bool operator==(const ManifestStorage&) const = default;
};

class Manifest {
 public:
  // Errors name the place in the JSON, and the nearest valid word if there is one.
  static Result<Manifest> parse(std::string_view json);

  // JSON that parses to the same id and label.
  std::string to_json() const;

  // Covers everything but the label, whatever the spelling.
  const Digest& id() const;
  const std::string& label() const;
  const ManifestIdentity& identity() const;
  const ServePrecision& precision() const { return identity().precision; }
  const ManifestStorage& storage() const;
  uint32_t batch() const;
  uint32_t block_tokens() const;

  // In an order that depends on the names alone, so equal ids give equal indexes. Numbers within names
  // sort by value: layer 2 comes before layer 10.
  const std::vector<TensorSpec>& tensors() const;
  // The index in tensors(). The error names the nearest tensor.
  Result<uint32_t> find_tensor(std::string_view name) const;

  // The shape that a read of a whole prefix returns; a window has its last min(tokens, W - 1) rows.
  Shape shape(uint32_t tensor, uint64_t tokens) const;
  // The payload of one prefix, with every state tensor that is due. Fails on overflow.
  Result<PayloadSize> size(uint64_t tokens) const;
  // The greatest raw and the greatest stored size() over the lengths that the request passes through,
  // prompt_tokens to prompt_tokens + max_predictions - 1. Fails on overflow, and unless the request has
  // the manifest's batch.
  Result<PayloadSize> peak_size(const CaptureRequestShape& request) const;

  bool operator==(const Manifest& other) const { return id() == other.id(); }

 private:
  struct Data;
  explicit Manifest(std::shared_ptr<const Data> data);

  std::shared_ptr<const Data> data_;
};

struct ManifestDifference {
  std::string field;  // such as "identity.weights"
  std::string left;   // JSON text; empty where the field is absent
  std::string right;

  bool operator==(const ManifestDifference&) const = default;
};

// Empty exactly when the ids are equal.
std::vector<ManifestDifference> diff(const Manifest& left, const Manifest& right);

}  // namespace statecache

template <>
struct std::hash<statecache::Manifest> {
  size_t operator()(const statecache::Manifest& manifest) const noexcept;
};
