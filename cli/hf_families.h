// The model types whose caches are known. tests/suites/model/test_from_hf.py checks each against
// transformers.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace statecache::cli {

// Which layers are of which type, where a config has no layer_types.
enum class LayerRule : uint8_t {
  Uniform,          // all slide if there is a sliding_window, else none does
  SlidingPattern,   // every sliding_window_pattern-th is full, and the others slide
  SlidingFrom,      // from max_window_layers on they slide
  SlidingEven,      // the even ones below max_window_layers slide
  LinearPattern,    // every full_attention_interval-th is full, and the others are recurrent
  AttentionPeriod,  // attn_layer_period and attn_layer_offset
  AttentionList,    // attn_layer_indices
  ConvOrList,       // full_attn_idxs, and the others are convolutions
  Recurrent,
  Parallel,  // each has attention and a recurrent mixer
};

// What a layer keeps beside, or in place of, a key and a value for each head.
enum class Mixer : uint8_t { None, Latent, GatedDelta, ShortConv, Mamba, Mamba2 };

struct HfFamily {
  std::string_view model_type;
  LayerRule rule = LayerRule::Uniform;
  Mixer mixer = Mixer::None;
  // What transformers assumes for a field that a config leaves out, as the members of a JSON object.
  std::string_view defaults;
  // The same for the model's size. Only a nested text_config is saved without it.
  std::string_view nested_defaults;
};

std::span<const HfFamily> hf_families();

}  // namespace statecache::cli
