#include "cli/models/hf_config.h"

#include <algorithm>
#include <map>
#include <set>

#include "cli/models/hf_hints.h"
#include "manifest/json.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxTypeBytes = 100;

// Where a multimodal config keeps its language model.
constexpr const char* kNestedNames[] = {"text_config", "llm_config", "language_config", "thinker_config"};

// Other names that some makers give a field.
constexpr std::pair<const char*, const char*> kAliases[] = {
    {"torch_dtype", "dtype"},
    {"n_layer", "num_hidden_layers"},
    {"n_layers", "num_hidden_layers"},
    {"num_layers", "num_hidden_layers"},
    {"n_embd", "hidden_size"},
    {"n_embed", "hidden_size"},
    {"d_model", "hidden_size"},
    {"n_head", "num_attention_heads"},
    {"n_heads", "num_attention_heads"},
    {"attention_heads", "num_attention_heads"},
    {"num_kv_heads", "num_key_value_heads"},
    {"n_kv_heads", "num_key_value_heads"},
    {"n_head_kv", "num_key_value_heads"},
    {"num_attention_groups", "num_key_value_heads"},
    {"num_query_groups", "num_key_value_heads"},
    {"attention_head_dim", "head_dim"},
    {"kv_channels", "head_dim"},
    {"layers_block_type", "layer_types"},
    {"state_size", "mamba_d_state"},
    {"ssm_state_size", "mamba_d_state"},
    {"mamba_state_dim", "mamba_d_state"},
    {"conv_kernel", "mamba_d_conv"},
    {"expand", "mamba_expand"},
    {"n_groups", "mamba_n_groups"},
    {"mamba_num_groups", "mamba_n_groups"},
    {"num_heads", "mamba_n_heads"},
    {"mamba_num_heads", "mamba_n_heads"},
};

// Python writes Infinity and NaN, which JSON lacks. They become strings.
std::string without_non_finite(std::string_view text) {
  std::string json;
  for (bool in_string = false; !text.empty();) {
    in_string ^= text.front() == '"';
    std::string_view piece = text.substr(0, in_string && text.front() == '\\' ? 2 : 1);
    std::string_view mark;
    for (const std::string_view name : {"Infinity", "-Infinity", "NaN"}) {
      if (!in_string && text.starts_with(name)) {
        piece = name;
        mark = "\"";
      }
    }
    json.append(mark).append(piece).append(mark);
    text.remove_prefix(piece.size());
  }
  return json;
}

// The config, then each one nested in it on the way to the language model's.
std::vector<const Json*> nesting_of(const Json& config) {
  std::vector<const Json*> levels = {&config};
  for (size_t level = 0; level < levels.size(); ++level) {
    for (const char* name : kNestedNames) {
      if (const Json& inner = member_of(*levels[level], name); inner.is_object()) {
        levels.push_back(&inner);
        break;
      }
    }
  }
  return levels;
}

std::string architecture_of(const Json& config) {
  const Json& list = member_of(config, "architectures");
  return list.is_array() && !list.empty() && list[0].is_string() ? list[0].get<std::string>() : "";
}

// Why the config's own words rule it out; empty if they don't.
std::string_view why_refused(const Json& config) {
  if (member_of(config, "is_encoder_decoder") == true || member_of(config, "add_cross_attention") == true) {
    return "it attends to an encoder's output";
  }
  // "vision" is bidirectional within an image only, and a hit never ends inside one.
  const Json& bidirectional = member_of(config, "use_bidirectional_attention");
  if (bidirectional == true || bidirectional == "all" || member_of(config, "is_causal") == false) {
    return "its attention is bidirectional, so a prefix's state depends on what follows";
  }
  return why_hf_type_is_refused(word_of(member_of(config, "model_type")));
}

// An encoder's config looks much like a decoder's, and only the class's name tells them apart.
bool may_generate(std::string_view architecture) {
  return architecture.empty() || architecture.ends_with("CausalLM") ||
         architecture.ends_with("LMHeadModel") || architecture.ends_with("ConditionalGeneration");
}

// Fields that a switch turns off stay in many configs.
void drop_unused(Json& fields, const HfFamily& family) {
  const auto drop_unless = [&](const char* name, std::initializer_list<const char*> governed) {
    if (member_of(fields, name) == false) {
      std::ranges::for_each(governed, [&](const char* each) { fields.erase(each); });
    }
  };
  // In transformers, a family without this switch slides whatever it says.
  if (family.types.empty() || family.defaults.find("use_sliding_window") != std::string::npos) {
    drop_unless("use_sliding_window", {"sliding_window"});
  }
  drop_unless("use_mla", {"kv_lora_rank", "v_head_dim"});
  drop_unless("use_cla", {"cla_share_factor"});
}

// Such as null, false, 0 and [].
bool is_off(const Json& value) {
  return value.empty() || value == false || value == 0 || value == "";
}

}  // namespace

struct HfConfig::Fields {
  Json values;
  std::string type;
  std::string architecture;
  const HfFamily* family = nullptr;
  bool has_own_code = false;
  std::map<std::string, std::string> spellings;  // of the config's own fields, by our name
  std::set<std::string, std::less<>> read;

  void take(const Json& own) {
    for (const auto& [name, value] : own.items()) {
      values[name] = value;
      spellings[name] = name;
    }
    for (const auto& [alias, name] : kAliases) {
      if (own.contains(alias) && member_of(own, name).is_null()) {
        values[name] = own[alias];
        spellings[name] = alias;
      }
      // One that disagrees with the usual name means something else.
      if (own.contains(alias) && own[alias] == values[name]) {
        spellings.erase(alias);
      }
    }
  }
};

Result<HfConfig> HfConfig::parse(std::string_view content) {
  SC_ASSIGN(const std::string text, util::decode_text(content));
  SC_ASSIGN(const Json json, model::parse_json(without_non_finite(text)));
  HfConfig config;
  config.fields_ = std::make_shared<Fields>();
  Fields& fields = *config.fields_;
  fields.architecture = architecture_of(json);
  const std::vector<const Json*> levels = nesting_of(json);
  for (const Json* level : levels) {
    if (const std::string type = word_of(member_of(*level, "model_type")); !type.empty()) {
      fields.type = util::printable(type.substr(0, kMaxTypeBytes));
    }
    if (const std::string_view reason = why_refused(*level); !reason.empty()) {
      return config.refusal(reason);
    }
    fields.has_own_code = fields.has_own_code || level->contains("auto_map");
  }
  if (fields.type.empty()) {
    return util::invalid("model_type is missing; {}",
                         json.contains("tensors") ? "this looks like a manifest, which --manifest takes"
                                                  : "is this a model's config.json?");
  }
  const HfFamily& family = hf_family(fields.type);
  fields.family = &family;
  if (const std::string own = architecture_of(*levels.back()); family.types.empty() && !may_generate(own)) {
    return config.refusal(
        fmt::format("architectures names {}, which may not be a causal language model", util::quote(own)));
  }
  fields.values = Json::parse(fmt::format("{{{}}}", family.defaults));
  fields.values.update(Json::parse(fmt::format("{{{}}}", levels.size() > 1 ? family.nested_defaults : "")));
  fields.take(*levels.back());
  // transformers once left each field out of a nested config that had its class's default.
  if (levels.size() > 1 && family.types.empty() && !fields.values.contains("num_key_value_heads") &&
      !fields.values.contains("kv_lora_rank")) {
    return config.refusal(
        "the nested config has no num_key_value_heads, and statecache doesn't know this type's default");
  }
  // Loading casts the whole model to the outer dtype.
  for (const char* name : {"torch_dtype", "dtype"}) {
    if (!member_of(json, name).is_null()) {
      fields.values["dtype"] = json[name];
    }
  }
  if (json.contains("quantization_config")) {
    fields.values["quantization_config"] = json["quantization_config"];
  }
  drop_unused(fields.values, family);
  return config;
}

const std::string& HfConfig::model_type() const {
  return fields_->type;
}

const HfFamily& HfConfig::family() const {
  return *fields_->family;
}

const Json& HfConfig::at(std::string_view name) const {
  const size_t dot = name.find('.');
  const std::string_view outer = name.substr(0, dot);
  fields_->read.emplace(outer);
  const Json& value = member_of(overrides_.contains(outer) ? overrides_ : fields_->values, outer);
  return dot == std::string_view::npos ? value : member_of(value, name.substr(dot + 1));
}

Result<uint64_t> HfConfig::number(std::string_view name, std::optional<uint64_t> fallback, uint64_t minimum,
                                  uint64_t maximum) const {
  const Json& value = at(name);
  if (value.is_null()) {
    return fallback ? Result<uint64_t>(*fallback) : refusal(fmt::format("{} is missing", name));
  }
  if (!value.is_number_unsigned() || value.get<uint64_t>() < minimum || value.get<uint64_t>() > maximum) {
    return unexpected(name, fmt::format("a whole number from {} to {}", minimum, maximum));
  }
  return value.get<uint64_t>();
}

void HfConfig::ignore(std::initializer_list<std::string_view> names) const {
  for (const std::string_view name : names) {
    fields_->read.emplace(name);
  }
}

HfConfig HfConfig::with(const Json& overrides) const {
  HfConfig layer = *this;
  layer.overrides_.update(overrides);
  return layer;
}

Status HfConfig::check_accounted_for(const std::string& name, const std::string& spelling) const {
  const Json& value = member_of(overrides_.contains(name) ? overrides_ : fields_->values, name);
  if (fields_->read.contains(name) || is_off(value) || !hints_at_cache_structure(spelling)) {
    return {};
  }
  return refusal(fmt::format("{} is {}, which may change the cache in a way that statecache doesn't know",
                             util::quote(spelling), util::quote(json_text(value))));
}

Status HfConfig::check_layer_accounted_for() const {
  for (const auto& [name, value] : overrides_.items()) {
    SC_TRY(check_accounted_for(name, name));
  }
  return {};
}

Status HfConfig::check_all_accounted_for() const {
  // transformers' own code for a family takes no notice of other fields.
  if (!family().types.empty() && !fields_->has_own_code) {
    return {};
  }
  for (const auto& [name, spelling] : fields_->spellings) {
    SC_TRY(check_accounted_for(name, spelling));
  }
  return {};
}

Error HfConfig::refusal(std::string_view reason) const {
  const std::string& architecture = fields_->architecture;
  return cannot_describe(fmt::format("model type {}{}", util::quote(fields_->type),
                                     architecture.empty() ? "" : " (" + util::quote(architecture) + ")"),
                         reason, "take wrap(model).statecache.manifest in Python");
}

Error HfConfig::unexpected(std::string_view name, std::string_view expected) const {
  const auto spelling = fields_->spellings.find(std::string(name));
  return util::invalid("{} is {}; expected {}",
                       spelling == fields_->spellings.end() ? name : spelling->second,
                       util::quote(json_text(at(name))), expected);
}

const Json& member_of(const Json& object, std::string_view name) {
  static const Json absent;
  const auto found = object.find(name);
  return found == object.end() ? absent : *found;
}

std::string word_of(const Json& value) {
  return value.is_string() ? util::to_lower(value.get_ref<const std::string&>()) : "";
}

std::string json_text(const Json& value) {
  return value.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace statecache::cli
