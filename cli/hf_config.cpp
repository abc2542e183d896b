#include "cli/hf_config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>

#include "cli/hf_families.h"
#include "manifest/json.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

using Json = nlohmann::json;
using Layers = std::vector<uint64_t>;

constexpr uint64_t kMaxLayers = 1024;
constexpr uint64_t kMaxExtent = 1 << 24;  // so that no product here overflows

// Other names that some families give a field.
constexpr std::pair<const char*, const char*> kAliases[] = {
    {"n_layer", "num_hidden_layers"}, {"n_embd", "hidden_size"},       {"n_head", "num_attention_heads"},
    {"state_size", "mamba_d_state"},  {"conv_kernel", "mamba_d_conv"}, {"expand", "mamba_expand"},
    {"n_groups", "mamba_n_groups"},   {"num_heads", "mamba_n_heads"},  {"torch_dtype", "dtype"}};

// Users change these without changing the weights, and the state changes with them.
constexpr std::array kRopeFields = {"rope_theta", "rope_scaling", "rope_parameters", "rope_local_base_freq",
                                    "partial_rotary_factor"};

std::string json_text(const Json& value) {
  return value.dump(-1, ' ', true, Json::error_handler_t::replace);
}

const Json& field(const Json& object, const char* name) {
  static const Json absent;
  const auto found = object.find(name);
  return found == object.end() ? absent : *found;
}

std::string word(const Json& value) {
  return value.is_string() ? util::to_lower(value.get_ref<const std::string&>()) : "";
}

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

// The language model's fields, with its family's defaults.
struct Model {
  const HfFamily* family = nullptr;
  Json fields;

  const Json& at(const char* name) const { return field(fields, name); }

  // A null counts as absent.
  Result<uint64_t> number(const char* name, std::optional<uint64_t> fallback = {}, uint64_t minimum = 1,
                          uint64_t maximum = kMaxExtent) const {
    const Json& value = at(name);
    if (value.is_null()) {
      return fallback ? Result<uint64_t>(*fallback) : util::invalid("{} is missing", name);
    }
    if (!value.is_number_unsigned() || value.get<uint64_t>() < minimum || value.get<uint64_t>() > maximum) {
      return util::invalid("{} is {}; expected a whole number from {} to {}", name,
                           util::quote(json_text(value)), minimum, maximum);
    }
    return value.get<uint64_t>();
  }
};

Error refusal(const Json& config, std::string_view type, std::string_view reason) {
  const Json& architectures = field(config, "architectures");
  const bool is_named = architectures.is_array() && !architectures.empty() && architectures[0].is_string();
  return util::invalid("can't describe model type {}{}: {}", util::quote(type),
                       is_named ? " (" + util::quote(architectures[0].get<std::string>()) + ")" : "", reason);
}

// Some families have a set of rope settings for each type of layer.
bool scales_with_length(const Json& rope) {
  for (const char* key : {"rope_type", "type"}) {
    const std::string type = word(field(rope, key));
    if (type == "dynamic" || type == "longrope" || type == "su") {
      return true;
    }
  }
  return rope.is_object() && std::any_of(rope.begin(), rope.end(), scales_with_length);
}

// Why a prefix's state would depend on more than the prefix; empty if it doesn't.
std::string_view why_not_causal(const Json& config) {
  if (field(config, "is_encoder_decoder") == true || field(config, "add_cross_attention") == true) {
    return "it attends to an encoder's output";
  }
  if (field(config, "use_bidirectional_attention") == true || field(config, "is_causal") == false ||
      word(field(config, "model_type")) == "paligemma") {
    return "its attention is bidirectional, so a prefix's state depends on what follows";
  }
  for (const char* name : {"rope_scaling", "rope_parameters"}) {
    if (scales_with_length(field(config, name))) {
      return "its rope scaling changes with the prompt's length, and so does a prefix's state";
    }
  }
  return "";
}

Result<Model> find_model(const Json& config) {
  const bool is_nested = field(config, "text_config").is_object();
  const Json& own = is_nested ? field(config, "text_config") : config;
  const std::string outer_type = word(field(config, "model_type"));
  std::string type = word(field(own, "model_type"));
  if (type.empty() && outer_type.empty()) {
    return util::invalid("model_type is missing; is this a model's config.json?");
  }
  type = type.empty() ? outer_type : type;
  for (const Json* part : {&config, &own}) {
    if (const std::string_view reason = why_not_causal(*part); !reason.empty()) {
      return refusal(config, outer_type.empty() ? type : outer_type, reason);
    }
  }
  Model model;
  std::vector<std::string_view> known;
  for (const HfFamily& family : hf_families()) {
    known.push_back(family.model_type);
    if (family.model_type == type || (is_nested && family.model_type == type + "_text")) {
      model.family = &family;
    }
  }
  if (model.family == nullptr) {
    std::ranges::sort(known);
    return refusal(config, type, fmt::format("the known ones are {}", fmt::join(known, ", ")));
  }
  model.fields = Json::parse(fmt::format("{{{}}}", model.family->defaults));
  model.fields.update(Json::parse(fmt::format("{{{}}}", is_nested ? model.family->nested_defaults : "")));
  model.fields.update(own);
  for (const auto& [alias, name] : kAliases) {
    if (own.contains(alias) && field(own, name).is_null()) {
      model.fields[name] = field(own, alias);
    }
  }
  // Loading casts the whole model to the outer dtype.
  for (const char* name : {"torch_dtype", "dtype"}) {
    if (!field(config, name).is_null()) {
      model.fields["dtype"] = field(config, name);
    }
  }
  if (model.at("use_sliding_window") == false &&
      model.family->defaults.find("use_sliding") != std::string::npos) {
    model.fields.erase("sliding_window");
  }
  return model;
}

Result<bool> is_listed(const Model& model, const char* name, uint64_t layer, bool without_list) {
  const Json& list = model.at(name);
  if (!list.is_null() && !list.is_array()) {
    return util::invalid("{} is {}; expected a list of layers", name, util::quote(json_text(list)));
  }
  return list.is_null() ? without_list : std::find(list.begin(), list.end(), layer) != list.end();
}

// By the family's rule, in the words of layer_types.
Result<std::string> implied_type(const Model& model, uint64_t layer) {
  const bool has_window = !model.at("sliding_window").is_null();
  const auto full_if = [](bool is_full, const char* other) { return is_full ? "full_attention" : other; };
  switch (model.family->rule) {
    case LayerRule::Uniform:
      return full_if(!has_window, "sliding_attention");
    case LayerRule::SlidingPattern: {
      SC_ASSIGN(const uint64_t period, model.number("sliding_window_pattern"));
      return full_if((layer + 1) % period == 0, "sliding_attention");
    }
    case LayerRule::SlidingFrom:
    case LayerRule::SlidingEven: {
      SC_ASSIGN(const uint64_t edge, model.number("max_window_layers", {}, 0));
      const bool slides =
          model.family->rule == LayerRule::SlidingFrom ? layer >= edge : layer < edge && layer % 2 == 0;
      return full_if(!has_window || !slides, "sliding_attention");
    }
    case LayerRule::LinearPattern: {
      SC_ASSIGN(const uint64_t period, model.number("full_attention_interval", 4));
      return full_if((layer + 1) % period == 0, "linear_attention");
    }
    case LayerRule::AttentionPeriod: {
      SC_ASSIGN(const uint64_t period, model.number("attn_layer_period", 8));
      SC_ASSIGN(const uint64_t offset, model.number("attn_layer_offset", 4, 0));
      return full_if(layer % period == offset, "linear_attention");
    }
    case LayerRule::AttentionList: {
      SC_ASSIGN(const bool listed, is_listed(model, "attn_layer_indices", layer, false));
      return full_if(listed, "linear_attention");
    }
    case LayerRule::ConvOrList: {
      SC_ASSIGN(const bool listed, is_listed(model, "full_attn_idxs", layer, true));
      return full_if(listed, "conv");
    }
    case LayerRule::Recurrent:
      return "linear_attention";
    case LayerRule::Parallel:
      break;
  }
  return "hybrid";
}

struct LayerSets {
  Layers full;
  Layers sliding;
  Layers recurrent;
};

Result<LayerSets> sort_layers(const Model& model) {
  SC_ASSIGN(const uint64_t count, model.number("num_hidden_layers", {}, 1, kMaxLayers));
  const Json& listed = model.at("layer_types");
  if (!listed.is_null() && (!listed.is_array() || listed.size() != count)) {
    return util::invalid("layer_types isn't a list of {} entries, as num_hidden_layers says", count);
  }
  const bool has_state = model.family->mixer != Mixer::None && model.family->mixer != Mixer::Latent;
  LayerSets sets;
  for (uint64_t layer = 0; layer < count; ++layer) {
    SC_ASSIGN(const std::string type, listed.is_null() ? implied_type(model, layer) : word(listed[layer]));
    if (type == "full_attention" || type == "attention") {
      sets.full.push_back(layer);
    } else if (type == "sliding_attention") {
      sets.sliding.push_back(layer);
    } else if (has_state && (type == "linear_attention" || type == "mamba" || type == "conv")) {
      sets.recurrent.push_back(layer);
    } else if (has_state && type == "hybrid") {
      sets.full.push_back(layer);
      sets.recurrent.push_back(layer);
    } else {
      return util::invalid("can't describe layer {} of this {} model: its type is {}", layer,
                           model.family->model_type, util::quote(type));
    }
  }
  return sets;
}

// One tensor of each layer in a set.
struct Part {
  std::string_view name;
  std::string_view role;
  std::string axes;     // after the batch
  bool is_f32 = false;  // whatever the model's dtype
};
using Parts = std::vector<Part>;

Result<Parts> attention_parts(const Model& model) {
  const auto axes = [](uint64_t heads, uint64_t size) {
    return fmt::format(R"({}, "prefix_tokens", {})", heads, size);
  };
  if (model.family->mixer == Mixer::Latent) {
    SC_ASSIGN(const uint64_t rank, model.number("kv_lora_rank"));
    SC_ASSIGN(const uint64_t rope_size, model.number("qk_rope_head_dim"));
    return Parts{{"latent", "rows", axes(1, rank)}, {"rope", "rows", axes(1, rope_size)}};
  }
  SC_ASSIGN(const uint64_t heads, model.number("num_attention_heads"));
  SC_ASSIGN(const uint64_t kv_heads, model.number("num_key_value_heads", heads));
  SC_ASSIGN(const uint64_t hidden,
            model.at("head_dim").is_null() ? model.number("hidden_size", {}, heads) : 0);
  SC_ASSIGN(const uint64_t size, model.number("head_dim", hidden / heads));
  return Parts{{"key", "key", axes(kv_heads, size)}, {"value", "value", axes(kv_heads, size)}};
}

Part state_part(std::string_view name, const std::vector<uint64_t>& extents) {
  return {name, "state", fmt::format("{}", fmt::join(extents, ", ")), name == "recurrent"};
}

Result<Parts> gated_delta_parts(const Model& model) {
  SC_ASSIGN(const uint64_t kernel, model.number("linear_conv_kernel_dim", 4));
  SC_ASSIGN(const uint64_t key_heads, model.number("linear_num_key_heads", 16));
  SC_ASSIGN(const uint64_t value_heads, model.number("linear_num_value_heads", 32));
  SC_ASSIGN(const uint64_t key_size, model.number("linear_key_head_dim", 128));
  SC_ASSIGN(const uint64_t value_size, model.number("linear_value_head_dim", 128));
  return Parts{state_part("conv", {2 * key_heads * key_size + value_heads * value_size, kernel}),
               state_part("recurrent", {value_heads, key_size, value_size})};
}

Result<Parts> recurrent_parts(const Model& model) {
  if (model.family->mixer == Mixer::GatedDelta) {
    return gated_delta_parts(model);
  }
  SC_ASSIGN(const uint64_t hidden, model.number("hidden_size"));
  if (model.family->mixer == Mixer::ShortConv) {
    SC_ASSIGN(const uint64_t kernel, model.number("conv_L_cache", 3));
    return Parts{state_part("conv", {hidden, kernel})};
  }
  SC_ASSIGN(const uint64_t expand, model.number("mamba_expand", 2));
  SC_ASSIGN(const uint64_t inner, model.number("mamba_d_ssm", expand * hidden));
  SC_ASSIGN(const uint64_t kernel, model.number("mamba_d_conv", 4));
  SC_ASSIGN(const uint64_t state, model.number("mamba_d_state"));
  if (model.family->mixer == Mixer::Mamba) {
    return Parts{state_part("conv", {inner, kernel}), state_part("recurrent", {inner, state})};
  }
  SC_ASSIGN(const uint64_t groups, model.number("mamba_n_groups", 1));
  SC_ASSIGN(const uint64_t heads, model.number("mamba_n_heads", 128));
  if (inner % heads != 0) {
    return util::invalid("the mixer's {} channels don't divide into {} heads", inner, heads);
  }
  return Parts{state_part("conv", {inner + 2 * groups * state, kernel}),
               state_part("recurrent", {heads, inner / heads, state})};
}

// One item of the manifest's `tensors`, but for its dtype.
struct Entry {
  Part part;
  uint64_t window = 0;
  std::string layers;
};

Result<std::vector<Entry>> tensor_entries(const Model& model) {
  SC_ASSIGN(const LayerSets sets, sort_layers(model));
  std::vector<Entry> entries;
  for (const Layers* layers : {&sets.full, &sets.sliding, &sets.recurrent}) {
    if (layers->empty()) {
      continue;
    }
    SC_ASSIGN(const Parts parts, layers == &sets.recurrent ? recurrent_parts(model) : attention_parts(model));
    SC_ASSIGN(const uint64_t window, layers == &sets.sliding ? model.number("sliding_window") : 0);
    const std::string list = layers->back() + 1 == layers->size()
                                 ? std::to_string(layers->size())
                                 : fmt::format("[{}]", fmt::join(*layers, ", "));
    for (const Part& part : parts) {
      entries.push_back({part, window, list});
    }
  }
  return entries;
}

std::string entry_text(const Entry& entry, DType dtype) {
  const Part& part = entry.part;
  return fmt::format(R"(    {{"name": "layers.{{layer}}.{}", "role": "{}", "dtype": "{}",{}
     "shape": ["batch", {}],
     "layers": {}}})",
                     part.name, part.role, to_string(part.is_f32 ? DType::F32 : dtype),
                     entry.window == 0 ? "" : fmt::format(R"( "window": {},)", entry.window), part.axes,
                     entry.layers);
}

// Without one in the config, transformers takes that of the weights, which aren't here to look at.
Result<DType> dtype_of(const Model& model) {
  const Json& named = model.at("dtype");
  auto dtype = named.is_null() ? util::invalid("the config has no dtype")
                               : parse_hf_dtype("dtype", named.is_string() ? word(named) : json_text(named));
  if (!dtype) {
    return util::invalid("{}; name the one that the model runs in, as in --dtype bfloat16",
                         dtype.error().message);
  }
  return dtype;
}

// 10000 and 10000.0 are one setting.
Json with_real_numbers(Json value) {
  if (value.is_structured()) {
    for (Json& item : value) {
      item = with_real_numbers(item);
    }
  }
  return value.is_number() ? Json(value.get<double>()) : value;
}

}  // namespace

Result<DType> parse_hf_dtype(std::string_view place, std::string_view name) {
  static const std::map<std::string, DType> kDTypes = {{"bf16", DType::BF16}, {"bfloat16", DType::BF16},
                                                       {"f16", DType::F16},   {"float16", DType::F16},
                                                       {"f32", DType::F32},   {"float32", DType::F32}};
  const std::string lower = util::to_lower(name);
  const auto found = kDTypes.find(lower.substr(lower.starts_with("torch.") ? 6 : 0));
  if (found == kDTypes.end()) {
    return util::invalid("{} is {}; expected bfloat16, float16 or float32", place, util::quote(name));
  }
  return found->second;
}

Result<std::string> manifest_from_hf(std::string_view content, const HfOptions& options) {
  SC_ASSIGN(const std::string text, util::decode_text(content));
  SC_ASSIGN(const Json config, model::parse_json(without_non_finite(text)));
  SC_ASSIGN(const Model model, find_model(config));
  SC_ASSIGN(const std::vector<Entry> entries, tensor_entries(model));
  SC_ASSIGN(const DType dtype, options.dtype ? *options.dtype : dtype_of(model));
  std::vector<std::string> tensors;
  tensors.reserve(entries.size());
  for (const Entry& entry : entries) {
    tensors.push_back(entry_text(entry, dtype));
  }
  std::vector<std::string> identity = {R"("weights": )" + json_text(options.weights),
                                       R"("engine": "transformers")"};
  Json extra;
  for (const char* name : kRopeFields) {
    if (!model.at(name).is_null()) {
      extra[name] = json_text(with_real_numbers(model.at(name)));
    }
  }
  if (!extra.is_null()) {
    identity.push_back(R"("extra": )" + json_text(extra));
  }
  return fmt::format(R"({{
  "version": 1,
  "label": "{}, {}",
  "identity": {{
    {}
  }},
  "tensors": [
{}
  ]
}}
)",
                     model.family->model_type, to_string(dtype), fmt::join(identity, ",\n    "),
                     fmt::join(tensors, ",\n"));
}

}  // namespace statecache::cli
