// llama.cpp's sequence state, byte for byte. docs/adapter-internals.md gives the format. Plain values.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "statecache/error.h"
#include "util/bytes.h"

namespace statecache::llama {

// One layer's keys or values, or one recurrent tensor.
struct Run {
  int32_t type = 0;  // ggml's number
  uint64_t row_bytes = 0;
  uint32_t transposed_element_bytes = 0;  // 0 unless it lies as [values][cells]

  bool operator==(const Run&) const = default;
};

struct AttentionPart {
  uint32_t streams = 1;
  bool is_transposed = false;
  uint32_t layers = 0;
  std::array<uint32_t, 2> rotations{};  // the sizes of the Hadamard matrices of quantized keys and values
  std::vector<Run> runs;                // every layer's keys, then every layer's values, which MLA lacks

  bool operator==(const AttentionPart&) const = default;
};

// The memory of one llama_context.
struct ContextFormat {
  uint32_t extra_cell_fields = 0;  // none, M-RoPE's x and y, or those and the token
  bool states_rotations = false;
  std::vector<AttentionPart> attention;  // the full layers, then those with a window
  uint32_t model_layers = 0;             // 0 without a recurrent part
  std::vector<Run> recurrent;            // every layer's r, then every layer's s

  bool operator==(const ContextFormat&) const = default;
};

// What is the same in every state of one server or context.
struct StateFormat {
  uint32_t file_version = 0;  // 0 for the data of llama_state_seq_get_data
  bool packs_tokens = false;
  std::vector<ContextFormat> contexts;  // the model's, then its draft model's

  bool operator==(const StateFormat&) const = default;
};

// Where one part's content lies.
struct PartMap {
  std::vector<uint32_t> positions;  // of its cells; a recurrent part has one
  std::vector<uint64_t> offsets;    // of its runs
};

struct ContextMap {
  uint64_t length = 0;
  std::vector<PartMap> parts;  // the attention parts, then the recurrent one
};

// The server's copy of what can't be cut back, at an earlier length. Its full layers' parts are empty.
struct CheckpointMap {
  uint64_t length = 0;
  std::vector<ContextMap> contexts;
};

struct StateMap {
  std::vector<uint32_t> tokens;
  std::vector<ContextMap> contexts;
  std::vector<CheckpointMap> checkpoints;
  bool has_draft_section = false;  // a draft that shares the model's memory has no context in it
  uint64_t bytes = 0;
};

struct ParsedState {
  StateFormat format;
  StateMap map;
};

// Nothing in the bytes marks a context's parts, so this tries each arrangement. Exactly one must fit.
Result<ParsedState> discover_state(util::Bytes state);
Result<StateMap> parse_state(util::Bytes state, const StateFormat& format);

// Lays out a state of `length` tokens, with the last `window_cells` of them in each context's window part.
// Unless `out` is null, it writes all but the runs' content there. The map has no positions.
StateMap write_state(const StateFormat& format, uint64_t length, const std::vector<uint64_t>& window_cells,
                     const uint32_t* tokens, std::byte* out);

}  // namespace statecache::llama
