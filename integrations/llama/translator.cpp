#include <algorithm>
#include <nlohmann/json.hpp>

#include "codec/codec.h"
#include "llama/state_format.h"
#include "statecache/llama.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::llama {
namespace {

constexpr uint32_t kNoCell = UINT32_MAX;

// A run that has content, as a tensor.
struct Mapped {
  std::string name;
  Role role = Role::State;
  size_t context = 0;
  size_t part = 0;
  size_t run = 0;
  DType dtype = DType::U8;
  uint64_t values = 0;  // in a row
  bool is_transposed = false;
  int32_t ggml_type = 0;

  uint64_t offset_in(const ContextMap& map) const { return map.parts[part].offsets[run]; }

  // Over `cells` cells, in the state's order.
  template <class Memory>
  TensorView<Memory> view(Memory* data, uint64_t cells) const {
    if (role == Role::State) {
      return {.name = name, .data = data, .dtype = dtype, .shape = {1, values}};
    }
    const auto strides = is_transposed ? std::vector<int64_t>{0, 1, static_cast<int64_t>(cells)}
                                       : std::vector<int64_t>{0, static_cast<int64_t>(values), 1};
    return {.name = name, .data = data, .dtype = dtype, .shape = {1, cells, values}, .strides = strides};
  }
};

// llama.cpp's quantized rows may be rotated, so they are bytes to us.
DType dtype_of(int32_t ggml_type) {
  switch (ggml_type) {
    case 0:
      return DType::F32;
    case 1:
      return DType::F16;
    case 30:
      return DType::BF16;
    default:
      return DType::U8;
  }
}

// A block of quantized values starts with its f16 scale, and in some types its minimum.
struct QuantizedBlock {
  int32_t ggml_type = 0;
  uint32_t bytes = 0;
  uint32_t floats = 0;
};
// Those that llama.cpp keeps a cache in: q4_0, q4_1, q5_0, q5_1, q8_0 and iq4_nl.
constexpr QuantizedBlock kQuantizedBlocks[] = {{2, 18, 1}, {3, 20, 2}, {6, 22, 1},
                                               {7, 24, 2}, {8, 34, 1}, {20, 18, 1}};

bool is_finite(const Mapped& tensor, const std::byte* data, uint64_t values) {
  if (is_float(tensor.dtype)) {
    return codec::all_finite(tensor.dtype, data, values);
  }
  const auto* block = std::ranges::find(kQuantizedBlocks, tensor.ggml_type, &QuantizedBlock::ggml_type);
  if (block == std::end(kQuantizedBlocks)) {
    return true;
  }
  constexpr std::byte kExponent{0x7c};  // of an f16's second byte
  for (uint64_t at = 0; at + block->bytes <= values; at += block->bytes) {
    for (uint64_t index = 0; index < block->floats; ++index) {
      if ((data[at + 2 * index + 1] & kExponent) == kExponent) {
        return false;
      }
    }
  }
  return true;
}

// Checks cells [first, end) of a run of `cells`. One faulty replica's state would win over every later put.
Status check_finite(const Mapped& tensor, const std::byte* data, uint64_t cells, uint64_t first, uint64_t end,
                    std::string_view whose) {
  const bool has_gaps = tensor.is_transposed && end - first < cells;
  const uint64_t stretches = has_gaps ? tensor.values : 1;
  const uint64_t values_in_cell = has_gaps ? 1 : tensor.values;
  for (uint64_t stretch = 0; stretch < stretches; ++stretch) {
    const uint64_t start = stretch * cells + first * values_in_cell;
    if (!is_finite(tensor, data + start * size_of(tensor.dtype), (end - first) * values_in_cell)) {
      return util::invalid("{} state has NaN or infinity in {}", whose, tensor.name);
    }
  }
  return {};
}

Status map_runs(const ContextFormat& format, size_t context, std::vector<Mapped>& tensors) {
  const auto add = [&](const Run& run, std::string name, Role role, size_t part, size_t number) -> Status {
    const DType dtype = dtype_of(run.type);
    const bool is_transposed = run.transposed_element_bytes > 0;
    if (run.row_bytes % size_of(dtype) != 0 ||
        (is_transposed && run.transposed_element_bytes != size_of(dtype))) {
      return util::invalid("llama.cpp's {} has rows of {} bytes, which don't suit its type, {}", name,
                           run.row_bytes, run.type);
    }
    if (run.row_bytes > 0) {
      // The name keeps opaque rows of different types apart.
      name += dtype == DType::U8 ? fmt::format(".ggml{}", run.type) : "";
      tensors.push_back({(context == 0 ? "" : "draft.") + name, role, context, part, number, dtype,
                         run.row_bytes / size_of(dtype), is_transposed, run.type});
    }
    return {};
  };
  for (size_t part = 0; part < format.attention.size(); ++part) {
    const auto& [streams, is_transposed, layers, rotations, runs] = format.attention[part];
    for (size_t run = 0; run < runs.size(); ++run) {
      const Role role = run < layers ? Role::Key : Role::Value;
      std::string name =
          fmt::format("{}.{}.{}", part == 0 ? "full" : "window", run % layers, to_string(role));
      if (const uint32_t rotation = rotations[run / layers]; rotation != 0) {
        name += fmt::format(".rotated{}", rotation);
      }
      SC_TRY(add(runs[run], std::move(name), role, part, run));
    }
  }
  const size_t layers = format.recurrent.size() / 2;
  for (size_t run = 0; run < format.recurrent.size(); ++run) {
    SC_TRY(add(format.recurrent[run], fmt::format("recurrent.{}.{}", run % layers, run < layers ? "r" : "s"),
               Role::State, format.attention.size(), run));
  }
  return {};
}

// The cells that a build needs to resume with that window. Attention sees one less than the window, and the
// builds of version 4 keep no more for sure. Those of version 3 save no more than the window.
uint64_t cells_for(uint64_t window, const StateFormat& format, const ContextFormat& context) {
  if (context.states_rotations) {
    return std::max<uint64_t>(window, 2) - 1;
  }
  return format.file_version == 3 || context.extra_cell_fields == 3 ? window : window + 1;
}

bool can_be_cut(const ContextFormat& format) {
  return format.attention.size() == 1 && format.model_layers == 0;
}

Result<Manifest> describe(const std::vector<Mapped>& tensors, const std::vector<uint64_t>& window_cells,
                          const TranslatorOptions& options) {
  using Json = nlohmann::json;
  Json identity = {
      {"weights", options.weights}, {"engine", "llama.cpp " + options.build}, {"extra", options.extra}};
  if (!options.adapter.empty()) {
    identity["adapter"] = options.adapter;
  }
  Json manifest = {{"version", 1}, {"identity", identity}};
  if (!options.label.empty()) {
    manifest["label"] = options.label;
  }
  if (options.transform) {
    manifest["storage"]["transform"] = true;
  }
  if (options.max_error != 0) {
    manifest["storage"]["max_error"] = options.max_error;
  }
  for (const Mapped& tensor : tensors) {
    Json spec = {{"name", tensor.name}, {"role", to_string(tensor.role)}, {"dtype", to_string(tensor.dtype)}};
    spec["shape"] = tensor.role == Role::State ? Json::array({"batch", tensor.values})
                                               : Json::array({"batch", "prefix_tokens", tensor.values});
    if (tensor.role != Role::State && tensor.part > 0) {
      spec["window"] = window_cells[tensor.context] + 1;
    }
    const auto& type = tensor.role == Role::Key ? options.cache_type_k : options.cache_type_v;
    if (type && tensor.role != Role::State && is_float(tensor.dtype)) {
      spec["store"] = to_string(*type);
    }
    manifest["tensors"].push_back(std::move(spec));
  }
  return Manifest::parse(manifest.dump(-1, ' ', false, Json::error_handler_t::replace));
}

// The cell of each of the latest positions before `length`, as far back as they go without a gap.
Result<std::vector<uint32_t>> latest_cells(const std::vector<uint32_t>& positions, uint64_t length) {
  const uint64_t first = length - std::min<uint64_t>(length, positions.size());
  std::vector<uint32_t> cells(length - first, kNoCell);
  for (uint32_t cell = 0; cell < positions.size(); ++cell) {
    if (positions[cell] >= first && positions[cell] < length &&
        std::exchange(cells[positions[cell] - first], cell) != kNoCell) {
      return util::invalid("llama.cpp's state has position {} twice", positions[cell]);
    }
  }
  cells.erase(cells.begin(), std::find(cells.rbegin(), cells.rend(), kNoCell).base());
  return cells;
}

// The rows of those cells, out of a run of `all_cells`.
Result<TensorSource> rows_of(const Mapped& tensor, const std::byte* data, uint64_t all_cells,
                             const std::vector<uint32_t>& cells) {
  TensorSource source = tensor.view<const void>(data, all_cells);
  source.shape[1] = cells.size();
  if (cells.empty()) {
    return source;
  }
  const auto [first, last] = std::ranges::minmax(cells);
  SC_TRY(check_finite(tensor, data, all_cells, first, uint64_t{last} + 1, "llama.cpp's"));
  const auto is_jump = [](uint32_t cell, uint32_t next) { return next != cell + 1; };
  if (std::ranges::adjacent_find(cells, is_jump) != cells.end()) {
    // The cache has wrapped. Pages of one row put the cells in order without a copy.
    source.paging = Paging{1, source.strides[1], cells};
  } else {
    source.data = data + first * static_cast<uint64_t>(source.strides[1]) * size_of(tensor.dtype);
  }
  return source;
}

// A draft model may lag behind.
uint64_t shortest_context(const StateMap& map) {
  return std::ranges::min(map.contexts, {}, &ContextMap::length).length;
}

// Makes the map one of the state at that length, as far as a checkpoint has it.
void go_back(StateMap& map, uint64_t length) {
  const auto checkpoint = std::ranges::find(map.checkpoints, length, &CheckpointMap::length);
  for (size_t context = 0; checkpoint != map.checkpoints.end() && context < map.contexts.size(); ++context) {
    std::vector<PartMap>& parts = checkpoint->contexts[context].parts;
    for (size_t part = 0; part < parts.size(); ++part) {
      if (!parts[part].positions.empty()) {
        map.contexts[context].parts[part] = std::move(parts[part]);
      }
    }
  }
}

}  // namespace

struct Translator::Data {
  StateFormat format;
  std::vector<Mapped> tensors;
  std::vector<uint64_t> window_cells;  // for each context
  Manifest manifest;

  uint64_t cells_needed(size_t context, size_t part, uint64_t length) const {
    return part == 0 ? length : std::min(length, window_cells[context]);
  }

  // The cells of an attention part that a put at that length sends.
  Result<std::vector<uint32_t>> cells_to_put(const StateMap& map, size_t context, size_t part,
                                             uint64_t length, uint64_t stored_tokens) const {
    SC_ASSIGN(std::vector<uint32_t> cells, latest_cells(map.contexts[context].parts[part].positions, length));
    if (const uint64_t needed = cells_needed(context, part, length); cells.size() < needed) {
      return util::invalid("llama.cpp's state has the last {} of {} positions in its {} layers, expected {}",
                           cells.size(), length, part == 0 ? "full" : "window", needed);
    }
    const uint64_t kept = std::min<uint64_t>(cells.size(), length - std::min(stored_tokens, length));
    cells.erase(cells.begin(), cells.end() - static_cast<ptrdiff_t>(kept));
    return cells;
  }

  Result<Sequence> split(std::span<const std::byte> state, StateMap map, uint64_t length,
                         uint64_t stored_tokens) const {
    if (length == 0 || length > shortest_context(map)) {
      return util::invalid("llama.cpp's state has {} tokens, and {} are asked for", shortest_context(map),
                           length);
    }
    go_back(map, length);
    auto tables = std::make_shared<std::map<std::pair<size_t, size_t>, std::vector<uint32_t>>>();
    Sequence sequence;
    sequence.length = length;
    sequence.tokens = std::move(map.tokens);
    sequence.tokens.resize(std::min<uint64_t>(sequence.tokens.size(), length));
    sequence.page_tables_ = tables;
    for (const Mapped& tensor : tensors) {
      const std::byte* data = state.data() + tensor.offset_in(map.contexts[tensor.context]);
      const std::vector<uint32_t>& positions = map.contexts[tensor.context].parts[tensor.part].positions;
      if (tensor.role == Role::State) {
        if (positions.front() != length - 1) {
          return util::invalid("llama.cpp's state has no checkpoint at {} tokens", length);
        }
        SC_TRY(check_finite(tensor, data, 1, 0, 1, "llama.cpp's"));
        sequence.sources.push_back(tensor.view<const void>(data, 1));
        continue;
      }
      const auto [cells, is_new] = tables->try_emplace({tensor.context, tensor.part});
      if (is_new) {
        SC_ASSIGN(cells->second, cells_to_put(map, tensor.context, tensor.part, length, stored_tokens));
      }
      SC_ASSIGN(sequence.sources.emplace_back(), rows_of(tensor, data, positions.size(), cells->second));
    }
    return sequence;
  }
};

Translator::Translator(std::shared_ptr<const Data> data) : data_(std::move(data)) {}

Result<Translator> Translator::learn(std::span<const std::byte> sample, const TranslatorOptions& options) {
  if (options.build.empty()) {
    return util::invalid("the build of llama.cpp is empty; builds differ in what their rows mean");
  }
  SC_ASSIGN(ParsedState parsed, discover_state(sample));
  std::vector<Mapped> tensors;
  std::vector<uint64_t> window_cells;
  for (const ContextFormat& context : parsed.format.contexts) {
    const bool is_draft = !window_cells.empty();
    const uint32_t window = is_draft ? options.draft_sliding_window : options.sliding_window;
    if (context.attention.size() > 1 && (window == 0 || window > INT32_MAX)) {
      return util::invalid("llama.cpp's state has sliding-window layers{}, and their window isn't known",
                           is_draft ? " in its draft model" : "");
    }
    SC_TRY(map_runs(context, window_cells.size(), tensors));
    window_cells.push_back(cells_for(window, parsed.format, context));
  }
  SC_ASSIGN(const Manifest manifest, describe(tensors, window_cells, options));
  return Translator(std::make_shared<const Data>(
      Data{std::move(parsed.format), std::move(tensors), std::move(window_cells), manifest}));
}

const Manifest& Translator::manifest() const {
  return data_->manifest;
}

bool Translator::needs_checkpoints() const {
  return !std::ranges::all_of(data_->format.contexts, can_be_cut);
}

Result<Sequence> Translator::split(std::span<const std::byte> state, uint64_t stored_tokens) const {
  SC_ASSIGN(StateMap map, parse_state(state, data_->format));
  const uint64_t length = shortest_context(map);
  return data_->split(state, std::move(map), length, stored_tokens);
}

Result<Sequence> Translator::split_at(std::span<const std::byte> state, uint64_t length,
                                      uint64_t stored_tokens) const {
  SC_ASSIGN(StateMap map, parse_state(state, data_->format));
  return data_->split(state, std::move(map), length, stored_tokens);
}

Result<Outline> Translator::outline(std::span<const std::byte> state) const {
  SC_ASSIGN(StateMap map, parse_state(state, data_->format));
  const std::vector<AttentionPart>& attention = data_->format.contexts.front().attention;
  Outline outline{.tokens = std::move(map.tokens),
                  .file_version = data_->format.file_version,
                  .has_draft = map.has_draft_section,
                  .has_one_stream = !attention.empty() && attention.front().streams == 1,
                  .has_transposed_values = !attention.empty() && attention.front().is_transposed};
  const uint64_t end = shortest_context(map);
  std::ranges::sort(map.checkpoints, {}, &CheckpointMap::length);
  for (const CheckpointMap& checkpoint : map.checkpoints) {
    outline.checkpoints.push_back(checkpoint.length);
    if (needs_checkpoints() && checkpoint.length > 0 && checkpoint.length < end) {
      outline.lengths.push_back(checkpoint.length);
    }
  }
  const auto reaches_end = [&](size_t context) {
    return can_be_cut(data_->format.contexts[context]) || map.contexts[context].length == end;
  };
  if (reaches_end(0) && reaches_end(map.contexts.size() - 1)) {
    outline.lengths.push_back(end);
  }
  return outline;
}

uint64_t Translator::state_bytes(uint64_t tokens) const {
  return write_state(data_->format, tokens, data_->window_cells, nullptr, nullptr).bytes;
}

Status Translator::join(const Hit& hit, const Prompt& prompt, std::span<std::byte> state, uint32_t threads,
                        Timeout timeout) const {
  const uint64_t tokens = hit.tokens();
  if (tokens == 0 || tokens > prompt.length()) {
    return util::invalid("the hit has {} tokens, expected 1 to the prompt's {}", tokens, prompt.length());
  }
  // llama.cpp aborts on a state that is short.
  if (state.size() != state_bytes(tokens)) {
    return util::invalid("the state has {} bytes, expected {} for {} tokens", state.size(),
                         state_bytes(tokens), tokens);
  }
  const StateMap map =
      write_state(data_->format, tokens, data_->window_cells, prompt.tokens.front().data(), state.data());
  const auto data_of = [&](const Mapped& tensor) {
    return state.data() + tensor.offset_in(map.contexts[tensor.context]);
  };
  const auto cells_of = [&](const Mapped& tensor) {
    return tensor.role == Role::State ? 1 : data_->cells_needed(tensor.context, tensor.part, tokens);
  };
  std::vector<TensorBuffer> buffers;
  for (const Mapped& tensor : data_->tensors) {
    buffers.push_back(tensor.view<void>(data_of(tensor), cells_of(tensor)));
  }
  SC_TRY(hit.read(buffers, {.threads = threads, .timeout = timeout}));
  for (const Mapped& tensor : data_->tensors) {
    SC_TRY(check_finite(tensor, data_of(tensor), cells_of(tensor), 0, cells_of(tensor), "the stored"));
  }
  return {};
}

}  // namespace statecache::llama
