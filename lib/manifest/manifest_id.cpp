// The canonical form behind a manifest's id. docs/store-internals.md specifies it, and stores depend on it.
//
// It is a run of (tag, value) pairs. A new field gets a new tag and is written only where it is set, so
// that manifests without it keep their ids.
#include <bit>

#include "manifest/manifest_fields.h"
#include "util/sha256.h"

namespace statecache::model {
namespace {

class CanonicalForm {
 public:
  void add(std::string_view tag, std::string_view value) { sha_.field(tag).field(value); }
  void add(std::string_view tag, uint64_t value) { add(tag, std::to_string(value)); }
  Digest finish() { return sha_.finish(); }

 private:
  util::Sha256 sha_;
};

void add_policy(CanonicalForm& form, const PrecisionPolicy& policy) {
  form.add("precision.tier", to_string(policy.tier));
  for (const std::string& cap : policy.caps) {
    form.add("precision.cap", cap);
  }
  for (const PrecisionRule& rule : policy.engine) {
    form.add("precision.match", rule.match);
    form.add("precision.weight", to_string(rule.formats.weight));
    form.add("precision.activation", to_string(rule.formats.activation));
  }
}

void add_identity(CanonicalForm& form, const ManifestIdentity& identity) {
  form.add("weights", identity.weights);
  if (!identity.engine.empty()) {
    form.add("engine", identity.engine);
  }
  if (!identity.adapter.empty()) {
    form.add("adapter", identity.adapter);
  }
  if (const auto& policy = identity.precision.policy()) {
    add_policy(form, *policy);
  }
  for (const auto& [axis, place] : identity.topology) {
    form.add("topology.axis", axis);
    form.add("topology.size", place.size);
    form.add("topology.rank", place.rank);
  }
  for (const auto& [name, value] : identity.extra) {
    form.add("extra.name", name);
    form.add("extra.value", value);
  }
}

void add_storage(CanonicalForm& form, const ManifestStorage& storage) {
  if (storage.kv_storage != KvStorage::Exact) {
    form.add("kv_storage", to_string(storage.kv_storage));
  }
  if (storage.cache_type_k) {
    form.add("cache_type_k", to_string(*storage.cache_type_k));
  }
  if (storage.cache_type_v) {
    form.add("cache_type_v", to_string(*storage.cache_type_v));
  }
  if (storage.transform) {
    form.add("transform", "true");
  }
  if (storage.max_error > 0) {
    form.add("max_error", std::bit_cast<uint64_t>(storage.max_error));
  }
}

void add_tensor(CanonicalForm& form, const TensorSpec& tensor) {
  form.add("tensor.name", tensor.name);
  form.add("tensor.role", to_string(tensor.role));
  form.add("tensor.dtype", to_string(tensor.dtype));
  for (const StateTensorDimension dimension : tensor.shape) {
    form.add("tensor.axis", to_string(dimension));
  }
  if (tensor.storage.type) {
    form.add(tensor.storage.allows_overflow ? "tensor.kv_storage" : "tensor.store",
             to_string(*tensor.storage.type));
  }
  if (tensor.storage.transform) {
    form.add("tensor.transform", "true");
  }
  if (tensor.storage.max_error > 0) {
    form.add("tensor.max_error", std::bit_cast<uint64_t>(tensor.storage.max_error));
  }
  if (tensor.window > 0) {
    form.add("tensor.window", tensor.window);
  }
  if (tensor.optional) {
    form.add("tensor.presence", "optional");
  }
  if (tensor.due_at_tokens > 0) {
    form.add("tensor.prefix_at_least", tensor.due_at_tokens);
  }
}

}  // namespace

Digest manifest_id(const ManifestFields& fields) {
  CanonicalForm form;
  form.add("statecache.manifest", "1");
  add_identity(form, fields.identity);
  form.add("batch", fields.batch);
  form.add("block_tokens", fields.block_tokens);
  add_storage(form, fields.storage);
  for (const TensorSpec& tensor : fields.tensors) {
    add_tensor(form, tensor);
  }
  return form.finish();
}

}  // namespace statecache::model
