// llama.cpp's sequence state, byte for byte. docs/llama.md gives the format. Plain values.
#pragma once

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
  std::vector<Run> runs;  // every layer's keys, then every layer's values, which MLA lacks

  bool operator==(const AttentionPart&) const = default;
};

// What is the same in every state of one context.
struct StateFormat {
  bool is_slot_file = false;
  bool has_mrope = false;
  std::vector<AttentionPart> attention;  // the full layers, then those with a window
  uint32_t model_layers = 0;             // 0 without a recurrent part
  std::vector<Run> recurrent;            // every layer's r, then every layer's s

  bool operator==(const StateFormat&) const = default;
};

// Where one state's content lies.
struct StateMap {
  uint64_t length = 0;
  std::vector<uint32_t> tokens;
  std::vector<std::vector<uint32_t>> positions;  // of each attention part's cells
  std::vector<uint64_t> offsets;                 // of each run, in the state's order
  uint64_t bytes = 0;
};

struct ParsedState {
  StateFormat format;
  StateMap map;
};

// Nothing in the bytes marks their parts, so this tries each arrangement. Exactly one must fit.
Result<ParsedState> discover_state(util::Bytes state);
Result<StateMap> parse_state(util::Bytes state, const StateFormat& format);

// Lays out a state of `length` tokens, whose window part has the last `window_cells`. Unless `out` is null,
// it writes all but the runs' content there, with the tokens if it is a slot file.
StateMap write_state(const StateFormat& format, uint64_t length, uint64_t window_cells,
                     const uint32_t* tokens, std::byte* out);

}  // namespace statecache::llama
