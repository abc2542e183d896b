// Reads and validates a manifest's JSON.
#include <algorithm>
#include <limits>
#include <set>

#include "manifest/geometry.h"
#include "manifest/limits.h"
#include "manifest/manifest_fields.h"
#include "manifest/stored_size.h"
#include "manifest/value_input.h"
#include "util/fail.h"
#include "util/text.h"

namespace statecache::model {
namespace {

using Kind = StateTensorDimension::Kind;

constexpr std::string_view kLayerPlaceholder = "{layer}";

// For the fields whose default is "none", which null spells out.
std::optional<JsonField> find_unless_null(const JsonField& object, std::string_view name) {
  auto field = object.find(name);
  return field && !field->is_null() ? field : std::nullopt;
}

Result<uint32_t> read_count(const JsonField& field, uint64_t min, uint64_t max) {
  SC_ASSIGN(const uint64_t count, field.integer(min, max));
  return static_cast<uint32_t>(count);
}

// It comes first, because a newer manifest may hold fields that would be refused as unknown.
Status check_version(const JsonField& root) {
  const auto field = root.find("version");
  if (!field) {
    return {};
  }
  const Result<uint64_t> version = field->integer(1, std::numeric_limits<uint64_t>::max());
  if (!version) {
    return field->expected(fmt::format("the number {}", kManifestVersion));
  }
  if (*version > kManifestVersion) {
    return util::fail(
        ErrorCode::VersionMismatch,
        "version: the manifest has version {}, which is newer than this build's {}; upgrade statecache",
        *version, kManifestVersion);
  }
  return {};
}

// An empty one is most often a variable that wasn't set, and would let two models share their state.
Result<std::string> read_identity_string(const JsonField& field) {
  SC_ASSIGN(std::string text, field.text());
  if (text.empty()) {
    return field.error("the string can't be empty");
  }
  return text;
}

Status read_topology(const JsonField& field, ManifestIdentity& identity) {
  static constexpr auto kAxes = words("tensor", "pipeline", "expert", "context");
  SC_ASSIGN(const auto members, field.members(kMaxExtraEntries));
  std::set<size_t> seen;
  for (const auto& [name, member] : members) {
    const Result<size_t> axis = find_word("topology axis", name, kAxes);
    if (!axis) {
      return field.error(axis.error().message);
    }
    if (!seen.insert(*axis).second) {
      return field.error(fmt::format("duplicate axis {}", util::quote(name)));
    }
    SC_TRY(member.check_fields(words("size", "rank")));
    TopologyPlace place;
    SC_ASSIGN(const JsonField size, member.require("size"));
    SC_ASSIGN(place.size, read_count(size, 1, kMaxInt32));
    SC_ASSIGN(const JsonField rank, member.require("rank"));
    SC_ASSIGN(place.rank, read_count(rank, 0, place.size - 1));
    if (place.size > 1) {
      identity.topology.emplace(kAxes[*axis], place);
    }
  }
  return {};
}

Status read_extra(const JsonField& field, ManifestIdentity& identity) {
  SC_ASSIGN(const auto members, field.members(kMaxExtraEntries));
  for (const auto& [name, member] : members) {
    if (const Status status = validate_name(name); !status) {
      return field.error(status.error().message);
    }
    SC_ASSIGN(identity.extra[name], member.text());
  }
  return {};
}

Result<ManifestIdentity> read_identity(const JsonField& field) {
  SC_TRY(field.check_fields(words("weights", "engine", "adapter", "precision", "topology", "extra")));
  ManifestIdentity identity;
  SC_ASSIGN(const JsonField weights, field.require("weights"));
  SC_ASSIGN(identity.weights, read_identity_string(weights));
  if (const auto engine = find_unless_null(field, "engine")) {
    SC_ASSIGN(identity.engine, read_identity_string(*engine));
  }
  if (const auto adapter = find_unless_null(field, "adapter")) {
    SC_ASSIGN(identity.adapter, read_identity_string(*adapter));
  }
  if (const auto precision = field.find("precision")) {
    SC_ASSIGN(identity.precision, read_precision(*precision));
  }
  if (const auto topology = field.find("topology")) {
    SC_TRY(read_topology(*topology, identity));
  }
  if (const auto extra = field.find("extra")) {
    SC_TRY(read_extra(*extra, identity));
  }
  return identity;
}

// The fields that `storage` and a tensor share.
Result<OwnStorage> read_lossy_fields(const JsonField& object) {
  OwnStorage own;
  if (const auto transform = object.find("transform")) {
    SC_ASSIGN(own.transform, transform->boolean());
  }
  if (const auto bound = object.find("max_error")) {
    SC_ASSIGN(own.max_error,
              bound->is_null() ? Result<double>(0.0) : bound->real(kLeastMaxError, kGreatestMaxError));
  }
  return own;
}

Result<ManifestStorage> read_storage(const JsonField& field) {
  SC_TRY(field.check_fields(words("kv_storage", "cache_type_k", "cache_type_v", "transform", "max_error")));
  SC_ASSIGN(const OwnStorage lossy, read_lossy_fields(field));
  ManifestStorage storage{.transform = lossy.transform.value_or(false),
                          .max_error = lossy.max_error.value_or(0)};
  if (const auto kv_storage = field.find("kv_storage")) {
    SC_ASSIGN(storage.kv_storage, kv_storage->parsed(parse_kv_storage));
  }
  if (const auto type = find_unless_null(field, "cache_type_k")) {
    SC_ASSIGN(storage.cache_type_k, type->parsed(CacheQuantType::parse));
  }
  if (const auto type = find_unless_null(field, "cache_type_v")) {
    SC_ASSIGN(storage.cache_type_v, type->parsed(CacheQuantType::parse));
  }
  return storage;
}

Status read_shape(const JsonField& field, uint32_t batch, TensorSpec& tensor) {
  SC_ASSIGN(const auto axes, field.elements(kMaxRank));
  if (axes.empty()) {
    return field.error(R"(a shape needs an axis; a single value is ["scalar"])");
  }
  size_t token_axes = 0;
  uint64_t least_bytes = size_of(tensor.dtype);
  for (const JsonField& axis : axes) {
    SC_ASSIGN(const StateTensorDimension dimension, read_dimension(axis));
    if (dimension.kind() == Kind::Scalar && axes.size() > 1) {
      return axis.error("scalar is valid only as a shape's sole entry");
    }
    if (dimension.kind() == Kind::PrefixTokensRem && tensor.role != Role::State) {
      return axis.error("prefix_tokens_rem isn't append-only, so it needs the role state");
    }
    token_axes += is_token_axis(dimension.kind()) ? 1 : 0;
    const uint64_t extent = std::max<uint64_t>(1, dimension.extent(batch, 1));
    if (extent > kMaxTensorBytes / least_bytes) {
      return axis.error(
          fmt::format("the size overflows a tensor's limit of {}", util::format_bytes(kMaxTensorBytes)));
    }
    least_bytes *= extent;
    tensor.shape.push_back(dimension);
  }
  if (tensor.role != Role::State && token_axes != 1) {
    return field.error(
        fmt::format("the role {} needs exactly one prefix_tokens or prefix_tokens_div axis, not {}",
                    to_string(tensor.role), token_axes));
  }
  return {};
}

Status read_window(const JsonField& field, TensorSpec& tensor) {
  if (tensor.role == Role::State) {
    return field.error("a window applies only to the roles key, value and rows");
  }
  if (std::count(tensor.shape.begin(), tensor.shape.end(), StateTensorDimension::prefix_tokens()) == 0) {
    return field.error("a window applies only to a prefix_tokens axis, not to prefix_tokens_div");
  }
  SC_ASSIGN(tensor.window, read_count(field, 1, kMaxInt32));
  return {};
}

Status read_presence(const JsonField& field, TensorSpec& tensor) {
  if (tensor.role != Role::State) {
    return field.error("presence applies only to the role state");
  }
  if (field.is_string()) {
    SC_ASSIGN(const size_t index, field.word("presence", words("required", "optional")));
    tensor.optional = index == 1;
    return {};
  }
  if (!field.is_object()) {
    return field.expected(R"("required", "optional" or {"prefix_at_least": n})");
  }
  SC_TRY(field.check_fields(words("prefix_at_least")));
  SC_ASSIGN(const JsonField tokens, field.require("prefix_at_least"));
  SC_ASSIGN(tensor.due_at_tokens, tokens.integer(1, std::numeric_limits<int64_t>::max()));
  return {};
}

Result<TensorStorage> read_store(const JsonField& field, DType dtype) {
  SC_ASSIGN(const std::string word, field.text());
  if (util::to_lower(word) == "exact") {
    return TensorStorage{};
  }
  const Result<CacheQuantType> type = CacheQuantType::parse(word);
  if (!type) {
    std::vector<std::string_view> valid(kCacheTypeWords.begin(), kCacheTypeWords.end());
    valid.emplace_back("exact");
    return field.error(unknown_word("cache type", word, valid).message);
  }
  if (!is_float(dtype)) {
    return field.error(fmt::format("{} can't apply to dtype {}: integer tensors are stored exact",
                                   to_string(*type), to_string(dtype)));
  }
  return TensorStorage{*type};
}

Status read_tensor_storage(const JsonField& field, const ManifestStorage& storage, TensorSpec& tensor) {
  SC_ASSIGN(OwnStorage own, read_lossy_fields(field));
  if (const auto store = field.find("store")) {
    SC_ASSIGN(own.store, read_store(*store, tensor.dtype));
  }
  tensor.storage = resolve_storage(storage, tensor.role, tensor.dtype, own);
  if (own.max_error.value_or(0) > 0 && !tensor.storage.type) {
    return field.error("max_error can't apply to an integer tensor, or to one whose store is exact");
  }
  if (own.transform.value_or(false) && !tensor.storage.transform) {
    return field.error("transform needs a float tensor with max_error or a type with groups, such as q4_0");
  }
  return {};
}

// All but the name.
Result<TensorSpec> read_tensor(const JsonField& field, const ManifestFields& manifest) {
  TensorSpec tensor;
  SC_ASSIGN(const JsonField role, field.require("role"));
  SC_ASSIGN(const size_t role_index, role.word("role", kRoleWords));
  tensor.role = static_cast<Role>(role_index);
  SC_ASSIGN(const JsonField dtype, field.require("dtype"));
  SC_ASSIGN(tensor.dtype, dtype.parsed(parse_dtype));
  SC_ASSIGN(const JsonField shape, field.require("shape"));
  SC_TRY(read_shape(shape, manifest.batch, tensor));
  if (const auto window = find_unless_null(field, "window")) {
    SC_TRY(read_window(*window, tensor));
  }
  if (const auto presence = field.find("presence")) {
    SC_TRY(read_presence(*presence, tensor));
  }
  SC_TRY(read_tensor_storage(field, manifest.storage, tensor));
  return tensor;
}

Result<std::set<uint32_t>> read_layers(const JsonField& field) {
  std::set<uint32_t> layers;
  if (field.is_number()) {
    SC_ASSIGN(const uint32_t count, read_count(field, 1, kMaxTensors));
    for (uint32_t layer = 0; layer < count; ++layer) {
      layers.insert(layer);
    }
    return layers;
  }
  if (!field.is_array()) {
    return field.expected("a count or a list of layers");
  }
  SC_ASSIGN(const auto entries, field.elements(kMaxTensors));
  if (entries.empty()) {
    return field.error("the list can't be empty");
  }
  for (const JsonField& entry : entries) {
    SC_ASSIGN(const uint32_t layer, read_count(entry, 0, kMaxInt32));
    if (!layers.insert(layer).second) {
      return entry.error(fmt::format("duplicate layer {}", layer));
    }
  }
  return layers;
}

std::string name_in_layer(std::string name, uint32_t layer) {
  for (size_t at = 0; (at = name.find(kLayerPlaceholder, at)) != std::string::npos;) {
    name.replace(at, kLayerPlaceholder.size(), std::to_string(layer));
  }
  return name;
}

// One name for each of the entry's layers.
Result<std::vector<std::string>> read_names(const JsonField& entry) {
  SC_ASSIGN(const JsonField name_field, entry.require("name"));
  SC_ASSIGN(const std::string name, name_field.name());
  if (name == "__metadata__") {
    return name_field.error("safetensors files reserve this name");
  }
  const bool has_placeholder = name.find(kLayerPlaceholder) != std::string::npos;
  const auto layers_field = entry.find("layers");
  if (!layers_field) {
    if (has_placeholder) {
      return name_field.error("a name with {layer} needs the field layers");
    }
    return std::vector{name};
  }
  if (!has_placeholder) {
    return layers_field->error("layers applies only to a name with {layer}");
  }
  SC_ASSIGN(const std::set<uint32_t> layers, read_layers(*layers_field));
  std::vector<std::string> names;
  for (const uint32_t layer : layers) {
    if (const Status status = validate_name(names.emplace_back(name_in_layer(name, layer))); !status) {
      return name_field.error(status.error().message);
    }
  }
  return names;
}

// Makes errors name the tensor as well as its index.
JsonField with_tensor_name(const JsonField& entry) {
  if (const auto field = entry.find("name")) {
    if (const auto name = field->name()) {
      return entry.with_remark(fmt::format(" (tensor {})", util::quote(*name)));
    }
  }
  return entry;
}

Status read_tensors(const JsonField& field, ManifestFields& manifest) {
  SC_ASSIGN(const auto entries, field.elements(kMaxTensors));
  if (entries.empty()) {
    return field.error("a manifest needs at least one tensor");
  }
  std::map<std::string, size_t> entry_by_name;
  for (size_t i = 0; i < entries.size(); ++i) {
    const JsonField entry = with_tensor_name(entries[i]);
    SC_TRY(entry.check_fields(words("name", "layers", "role", "dtype", "shape", "window", "presence", "store",
                                    "transform", "max_error")));
    SC_ASSIGN(const std::vector<std::string> names, read_names(entry));
    SC_ASSIGN(const TensorSpec tensor, read_tensor(entry, manifest));
    if (manifest.tensors.size() + names.size() > kMaxTensors) {
      return entry.error(fmt::format("the manifest passes the limit of {} tensors", kMaxTensors));
    }
    for (const std::string& name : names) {
      if (const auto [other, is_new] = entry_by_name.emplace(name, i); !is_new) {
        return entry.error(
            fmt::format("duplicate tensor name {}, also in tensors[{}]", util::quote(name), other->second));
      }
      manifest.tensors.emplace_back(tensor).name = name;
    }
  }
  std::sort(
      manifest.tensors.begin(), manifest.tensors.end(),
      [](const TensorSpec& left, const TensorSpec& right) { return name_precedes(left.name, right.name); });
  return {};
}

}  // namespace

Result<ManifestFields> read_manifest(std::string_view content) {
  SC_ASSIGN(const JsonField root, JsonField::parse(content));
  SC_TRY(check_version(root));
  SC_TRY(root.check_fields(
      words("version", "label", "identity", "batch", "block_tokens", "storage", "tensors")));
  SC_TRY(root.require("version"));
  ManifestFields manifest;
  if (const auto label = root.find("label")) {
    SC_ASSIGN(manifest.label, label->text());
  }
  SC_ASSIGN(const JsonField identity, root.require("identity"));
  SC_ASSIGN(manifest.identity, read_identity(identity));
  if (const auto batch = root.find("batch")) {
    SC_ASSIGN(manifest.batch, read_count(*batch, 1, kMaxBatch));
  }
  if (const auto block_tokens = root.find("block_tokens")) {
    SC_ASSIGN(manifest.block_tokens, read_count(*block_tokens, 1, kMaxBlockTokens));
  }
  if (const auto storage = root.find("storage")) {
    SC_ASSIGN(manifest.storage, read_storage(*storage));
  }
  SC_ASSIGN(const JsonField tensors, root.require("tensors"));
  SC_TRY(read_tensors(tensors, manifest));
  return manifest;
}

}  // namespace statecache::model
