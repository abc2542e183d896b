// What transformers knows of a model type, and a config of that type therefore needn't say. A type that isn't
// here is described by its config alone. tests/suites/model/test_from_hf.py checks both against transformers.
// Constant data.
#pragma once

#include <cstdint>
#include <string_view>

namespace statecache::cli {

// Which layers are of which type, where a config has no list of them.
enum class LayerRule : uint8_t {
  FromFields,       // one of those below, by the fields that the config has
  Uniform,          // all slide if there is a sliding_window, else none does
  SlidingPattern,   // every sliding_window_pattern-th is full, and the others slide
  SlidingFrom,      // from max_window_layers on they slide
  SlidingEven,      // the even ones below max_window_layers slide
  SlidingNoRope,    // those without rope slide
  ChunkedRope,      // those with rope attend within chunks
  LinearPattern,    // every full_attention_interval-th is full, and the others are recurrent
  AttentionPeriod,  // attn_layer_period and attn_layer_offset
  AttentionList,    // attn_layer_indices
  ConvOrList,       // full_attn_idxs, and the others are convolutions
  Recurrent,
  Parallel,  // each has attention and a recurrent mixer
  Listed,    // the config must have the list
};

// What a family's code does, and no field says.
enum class Quirk : uint8_t {
  None,
  WideFullLayers,      // full layers have heads of their own size, and the last layer is full
  DoubleSlidingHeads,  // sliding layers have twice the key heads
  TwoAttentions,       // each of num_layers attends twice
  Lightning,           // linear layers keep a square state for each attention head
  StaticAlphaRope,     // "dynamic" rope with an alpha doesn't change with the length
};

struct HfFamily {
  std::string_view types;  // with spaces between them
  LayerRule rule = LayerRule::FromFields;
  // What transformers assumes for a field that a config leaves out, as the members of a JSON object.
  std::string_view defaults;
  // The same for the model's size. Only a nested text_config is saved without it.
  std::string_view nested_defaults;
  Quirk quirk = Quirk::None;
};

// That of the type, or of the type with "_text" after it. Otherwise one without types.
const HfFamily& hf_family(std::string_view type);

// For a type whose config looks ordinary though its cache isn't. Otherwise empty.
std::string_view why_hf_type_is_refused(std::string_view type);

}  // namespace statecache::cli
