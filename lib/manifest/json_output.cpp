// Writes the value types and manifests as JSON.
#include <nlohmann/json.hpp>

#include "manifest/enum_names.h"
#include "manifest/geometry.h"
#include "manifest/manifest_fields.h"
#include "statecache/value_json.h"

namespace statecache {
namespace {

using Json = nlohmann::json;

// An observation point's name may be any bytes, on which dump() would otherwise throw.
std::string dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json object_of(std::string_view key, Json value) {
  Json json;
  json[key] = std::move(value);
  return json;
}

Json json_of(StateTensorDimension dimension) {
  const std::string_view word = model::word_for(dimension.kind(), model::kDimensionWords);
  return model::has_number(dimension.kind()) ? object_of(word, dimension.n()) : Json(word);
}

Json json_of(const ObservationAxis& axis) {
  return axis.kind() == ObservationAxis::Kind::Known ? object_of("known", axis.n()) : Json(to_string(axis));
}

Json json_of(const LinearFormats& formats) {
  Json json;
  json["weight"] = to_string(formats.weight);
  json["activation"] = to_string(formats.activation);
  return json;
}

Json json_of(const ServePrecision& precision) {
  const auto& policy = precision.policy();
  if (!policy) {
    return "declared";
  }
  Json json;
  json["tier"] = to_string(policy->tier);
  json["caps"] = policy->caps;
  Json& rules = json["engine"] = Json::array();
  for (const PrecisionRule& rule : policy->engine) {
    rules.emplace_back(json_of(rule.formats))["match"] = rule.match;
  }
  return object_of("policy", std::move(json));
}

Json json_of(const ManifestIdentity& identity) {
  Json json;
  json["weights"] = identity.weights;
  if (!identity.engine.empty()) {
    json["engine"] = identity.engine;
  }
  if (!identity.adapter.empty()) {
    json["adapter"] = identity.adapter;
  }
  json["precision"] = json_of(identity.precision);
  Json& topology = json["topology"] = Json::object();
  for (const auto& [axis, place] : identity.topology) {
    topology[axis]["size"] = place.size;
    topology[axis]["rank"] = place.rank;
  }
  json["extra"] = identity.extra;
  return json;
}

Json json_of(const ManifestStorage& storage) {
  Json json = object_of("kv_storage", to_string(storage.kv_storage));
  if (storage.cache_type_k) {
    json["cache_type_k"] = to_string(*storage.cache_type_k);
  }
  if (storage.cache_type_v) {
    json["cache_type_v"] = to_string(*storage.cache_type_v);
  }
  if (storage.transform) {
    json["transform"] = true;
  }
  if (storage.max_error > 0) {
    json["max_error"] = storage.max_error;
  }
  return json;
}

// Adds each field that the tensor wouldn't get from the section and the fields before it.
void add_own_storage(Json& json, const TensorSpec& tensor, const ManifestStorage& storage) {
  const TensorStorage& wanted = tensor.storage;
  model::OwnStorage own;
  const auto resolved = [&] { return model::resolve_storage(storage, tensor.role, tensor.dtype, own); };
  if (wanted.type && wanted.max_error != resolved().max_error) {
    own.max_error = wanted.max_error;
    json["max_error"] = wanted.max_error > 0 ? Json(wanted.max_error) : Json();
  }
  if (wanted.type != resolved().type || wanted.allows_overflow != resolved().allows_overflow) {
    own.store = TensorStorage{wanted.type};
    json["store"] = wanted.type ? to_string(*wanted.type) : "exact";
  }
  if (wanted.transform != resolved().transform) {
    json["transform"] = wanted.transform;
  }
}

Json json_of(const TensorSpec& tensor, const ManifestStorage& storage) {
  Json json;
  json["name"] = tensor.name;
  json["role"] = to_string(tensor.role);
  json["dtype"] = to_string(tensor.dtype);
  for (const StateTensorDimension dimension : tensor.shape) {
    json["shape"].push_back(json_of(dimension));
  }
  add_own_storage(json, tensor, storage);
  if (tensor.window > 0) {
    json["window"] = tensor.window;
  }
  if (tensor.optional) {
    json["presence"] = "optional";
  } else if (tensor.due_at_tokens > 0) {
    json["presence"] = object_of("prefix_at_least", tensor.due_at_tokens);
  }
  return json;
}

}  // namespace

std::string to_json(StateTensorDimension dimension) {
  return dump(json_of(dimension));
}

std::string to_json(CacheQuantType type) {
  return dump(to_string(type));
}

std::string to_json(KvStorage storage) {
  return dump(to_string(storage));
}

std::string to_json(const LinearFormats& formats) {
  return dump(json_of(formats));
}

std::string to_json(const ServePrecision& precision) {
  return dump(json_of(precision));
}

std::string to_json(CapturePhase phase) {
  return dump(to_string(phase));
}

std::string to_json(const ObservationPoint& point) {
  Json json = object_of("name", point.name);
  if (point.axes) {
    Json& axes = json["axes"] = Json::array();
    for (const ObservationAxis& axis : *point.axes) {
      axes.push_back(json_of(axis));
    }
  }
  return dump(json);
}

std::string to_json(const CaptureRequestShape& request) {
  Json json;
  json["batch"] = request.batch;
  json["prompt_tokens"] = request.prompt_tokens;
  json["max_predictions"] = request.max_predictions;
  return dump(json);
}

std::string model::write_manifest(const ManifestFields& fields) {
  Json json = object_of("version", kManifestVersion);
  if (!fields.label.empty()) {
    json["label"] = fields.label;
  }
  json["identity"] = json_of(fields.identity);
  json["batch"] = fields.batch;
  json["block_tokens"] = fields.block_tokens;
  json["storage"] = json_of(fields.storage);
  for (const TensorSpec& tensor : fields.tensors) {
    json["tensors"].push_back(json_of(tensor, fields.storage));
  }
  return dump(json);
}

}  // namespace statecache
