// Compares two manifests through their normalized JSON, which is equal exactly when their ids are.
#include <algorithm>
#include <set>

#include "manifest/json.h"
#include "manifest/manifest_fields.h"
#include "util/fail.h"
#include "util/text.h"

namespace statecache {
namespace {

using Json = nlohmann::json;
using Differences = std::vector<ManifestDifference>;

// Null stands for an absent field, since normalized JSON holds none.
const Json& member_of(const Json& object, const std::string& key) {
  static const Json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

std::string text_of(const Json& value) {
  if (value.is_null()) {
    return "";
  }
  // JSON lets direction overrides and some control characters through unescaped.
  const std::string text = value.dump();
  return util::printable(text) == text ? text : value.dump(-1, ' ', /*ensure_ascii=*/true);
}

void compare_whole(const std::string& field, const Json& left, const Json& right, Differences& differences) {
  if (left != right) {
    differences.push_back({field, text_of(left), text_of(right)});
  }
}

// Entries are shown whole, so that each comes with its glob.
void compare_rules(const std::string& field, const Json& left, const Json& right, Differences& differences) {
  for (size_t i = 0; i < std::max(left.size(), right.size()); ++i) {
    compare_whole(fmt::format("{}[{}]", field, i), i < left.size() ? left[i] : Json(),
                  i < right.size() ? right[i] : Json(), differences);
  }
}

void compare(const std::string& field, const Json& left, const Json& right, Differences& differences) {
  if (field == "identity.precision.policy.engine") {
    compare_rules(field, left, right, differences);
    return;
  }
  if (!left.is_object() || !right.is_object()) {
    compare_whole(field, left, right, differences);
    return;
  }
  std::set<std::string, decltype(&model::name_precedes)> keys(model::name_precedes);
  for (const Json* object : {&left, &right}) {
    for (const auto& [key, value] : object->get_ref<const Json::object_t&>()) {
      keys.insert(key);
    }
  }
  for (const std::string& key : keys) {
    const std::string inner = field == "tensors"
                                  ? fmt::format("tensors[{}]", key)
                                  : fmt::format("{}{}{}", field, field.empty() ? "" : ".", key);
    compare(inner, member_of(left, key), member_of(right, key), differences);
  }
}

// Without the label, and with the tensors keyed by name.
Json comparable(const Manifest& manifest) {
  Json json = *model::parse_json(manifest.to_json());
  json.erase("label");
  Json tensors;
  for (size_t i = 0; i < manifest.tensors().size(); ++i) {
    if (Json& tensor = json["tensors"][i]; tensor.contains("max_error") && tensor["max_error"].is_null()) {
      tensor["max_error"] = "none";  // null would pass for an absent field
    }
    tensors[manifest.tensors()[i].name] = std::move(json["tensors"][i]);
  }
  json["tensors"] = std::move(tensors);
  return json;
}

}  // namespace

std::vector<ManifestDifference> diff(const Manifest& left, const Manifest& right) {
  Differences differences;
  compare("", comparable(left), comparable(right), differences);
  return differences;
}

}  // namespace statecache
