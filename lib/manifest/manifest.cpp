#include "statecache/manifest.h"

#include <algorithm>
#include <cstring>

#include "manifest/geometry.h"
#include "manifest/limits.h"
#include "manifest/manifest_fields.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache {
namespace {

bool is_digit(char character) {
  return character >= '0' && character <= '9';
}

// Takes the leading digits off the text, and returns them without leading zeros.
std::string_view take_number(std::string_view& text) {
  std::string_view digits(text.begin(), std::find_if_not(text.begin(), text.end(), is_digit));
  text.remove_prefix(digits.size());
  digits.remove_prefix(std::min(digits.find_first_not_of('0'), digits.size()));
  return digits;
}

}  // namespace

bool model::name_precedes(std::string_view left, std::string_view right) {
  std::string_view left_rest = left;
  std::string_view right_rest = right;
  while (!left_rest.empty() && !right_rest.empty()) {
    if (is_digit(left_rest.front()) && is_digit(right_rest.front())) {
      const std::string_view left_number = take_number(left_rest);
      const std::string_view right_number = take_number(right_rest);
      if (left_number != right_number) {
        return std::pair(left_number.size(), left_number) < std::pair(right_number.size(), right_number);
      }
    } else if (left_rest.front() != right_rest.front()) {
      return static_cast<uint8_t>(left_rest.front()) < static_cast<uint8_t>(right_rest.front());
    } else {
      left_rest.remove_prefix(1);
      right_rest.remove_prefix(1);
    }
  }
  // Names that differ only in leading zeros go by their bytes.
  return left_rest.empty() && right_rest.empty() ? left < right : left_rest.empty();
}

TensorStorage model::resolve_storage(const ManifestStorage& storage, Role role, DType dtype,
                                     const OwnStorage& own) {
  if (!is_float(dtype) || (own.store && !own.store->type)) {
    return {};
  }
  const ManifestStorage inherited = role == Role::State ? ManifestStorage{} : storage;
  TensorStorage result{.max_error = own.max_error.value_or(inherited.max_error)};
  if (own.store) {
    result.type = own.store->type;
  } else if (role == Role::Key && inherited.cache_type_k) {
    result.type = inherited.cache_type_k;
  } else if (role == Role::Value && inherited.cache_type_v) {
    result.type = inherited.cache_type_v;
  } else if (result.max_error > 0) {
    result.type = CacheQuantType::Q4_0;
  } else if (inherited.kv_storage == KvStorage::F16) {
    result = {.type = CacheQuantType::F16, .allows_overflow = true};
  }
  result.transform =
      own.transform.value_or(inherited.transform) && result.type && result.type->group_values() > 1;
  return result;
}

struct Manifest::Data {
  model::ManifestFields fields;
  Digest id{};
  std::string json;
};

Manifest::Manifest(std::shared_ptr<const Data> data) : data_(std::move(data)) {}

Result<Manifest> Manifest::parse(std::string_view json) {
  auto data = std::make_shared<Data>();
  SC_ASSIGN(data->fields, model::read_manifest(json));
  data->id = model::manifest_id(data->fields);
  data->json = model::write_manifest(data->fields);
  // Otherwise the daemon would refuse a manifest that the client took.
  if (data->json.size() > model::kMaxManifestBytes) {
    return util::invalid("with its layers expanded the manifest has {} bytes; the limit is {}",
                         data->json.size(), model::kMaxManifestBytes);
  }
  return Manifest(std::move(data));
}

std::string Manifest::to_json() const {
  return data_->json;
}

const Digest& Manifest::id() const {
  return data_->id;
}

const std::string& Manifest::label() const {
  return data_->fields.label;
}

const ManifestIdentity& Manifest::identity() const {
  return data_->fields.identity;
}

const ManifestStorage& Manifest::storage() const {
  return data_->fields.storage;
}

uint32_t Manifest::batch() const {
  return data_->fields.batch;
}

uint32_t Manifest::block_tokens() const {
  return data_->fields.block_tokens;
}

const std::vector<TensorSpec>& Manifest::tensors() const {
  return data_->fields.tensors;
}

Result<uint32_t> Manifest::find_tensor(std::string_view name) const {
  const std::vector<TensorSpec>& all = tensors();
  const auto found = std::partition_point(all.begin(), all.end(), [&](const TensorSpec& tensor) {
    return model::name_precedes(tensor.name, name);
  });
  if (found != all.end() && found->name == name) {
    return static_cast<uint32_t>(found - all.begin());
  }
  std::vector<std::string_view> names;
  names.reserve(all.size());
  for (const TensorSpec& tensor : all) {
    names.push_back(tensor.name);
  }
  std::string hint = util::suggestion(name, names);
  if (hint.empty()) {
    hint =
        fmt::format("; its names are like {}", util::quote(found == all.end() ? names.back() : found->name));
  }
  return util::invalid("the manifest has no tensor {}{}", util::quote(name), hint);
}

Shape Manifest::shape(uint32_t tensor, uint64_t tokens) const {
  const TensorSpec& spec = tensors()[tensor];
  Shape extents;
  extents.reserve(spec.shape.size());
  for (const StateTensorDimension dimension : spec.shape) {
    extents.push_back(dimension.extent(batch(), tokens));
  }
  if (spec.window > 0) {
    extents[model::token_axis(spec)] = model::rows_of_hit(*this, tensor, tokens).size();
  }
  return extents;
}

}  // namespace statecache

size_t std::hash<statecache::Manifest>::operator()(const statecache::Manifest& manifest) const noexcept {
  size_t result = 0;
  std::memcpy(&result, manifest.id().data(), sizeof result);
  return result;
}
