#include <algorithm>
#include <nlohmann/json.hpp>

#include "codec/codec.h"
#include "llama/state_format.h"
#include "statecache/llama.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::llama {
namespace {

// The server resumes only if it has a cell or two beyond those that attention sees.
constexpr uint32_t kSpareWindowCells = 2;
constexpr uint32_t kNoCell = UINT32_MAX;

// A run that has content, as a tensor.
struct Mapped {
  std::string name;
  Role role = Role::State;
  size_t part = 0;  // for rows, the attention part
  size_t run = 0;   // counted over the whole state
  DType dtype = DType::U8;
  uint64_t values = 0;  // in a row
  bool is_transposed = false;
  int32_t ggml_type = 0;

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

bool is_finite(const Mapped& tensor, const std::byte* data, uint64_t cells) {
  const uint64_t values = tensor.values * cells;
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

// One faulty replica's state would win over every later put.
Status check_finite(const Mapped& tensor, const std::byte* data, uint64_t cells, std::string_view whose) {
  if (!is_finite(tensor, data, tensor.role == Role::State ? 1 : cells)) {
    return util::invalid("{} state has NaN or infinity in {}", whose, tensor.name);
  }
  return {};
}

Result<std::vector<Mapped>> map_runs(const StateFormat& format) {
  std::vector<Mapped> tensors;
  size_t number = 0;
  const auto add = [&](const Run& run, std::string name, Role role, size_t part) -> Status {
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
      tensors.push_back({std::move(name), role, part, number, dtype, run.row_bytes / size_of(dtype),
                         is_transposed, run.type});
    }
    ++number;
    return {};
  };
  for (size_t part = 0; part < format.attention.size(); ++part) {
    const auto& [streams, is_transposed, layers, runs] = format.attention[part];
    for (size_t run = 0; run < runs.size(); ++run) {
      const Role role = run < layers ? Role::Key : Role::Value;
      SC_TRY(add(runs[run],
                 fmt::format("{}.{}.{}", part == 0 ? "full" : "window", run % layers, to_string(role)), role,
                 part));
    }
  }
  const size_t layers = format.recurrent.size() / 2;
  for (size_t run = 0; run < format.recurrent.size(); ++run) {
    SC_TRY(add(format.recurrent[run], fmt::format("recurrent.{}.{}", run % layers, run < layers ? "r" : "s"),
               Role::State, 0));
  }
  return tensors;
}

Result<Manifest> describe(const std::vector<Mapped>& tensors, uint32_t window,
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
    if (tensor.part > 0) {
      spec["window"] = window;
    }
    const auto& type = tensor.role == Role::Key ? options.cache_type_k : options.cache_type_v;
    if (type && tensor.role != Role::State && is_float(tensor.dtype)) {
      spec["store"] = to_string(*type);
    }
    manifest["tensors"].push_back(std::move(spec));
  }
  return Manifest::parse(manifest.dump(-1, ' ', false, Json::error_handler_t::replace));
}

// The cell of each of the latest positions, as far back as they go without a gap.
Result<std::vector<uint32_t>> latest_cells(const std::vector<uint32_t>& positions, uint64_t length) {
  const uint64_t first = length - std::min<uint64_t>(length, positions.size());
  std::vector<uint32_t> cells(length - first, kNoCell);
  for (uint32_t cell = 0; cell < positions.size(); ++cell) {
    if (positions[cell] >= first && std::exchange(cells[positions[cell] - first], cell) != kNoCell) {
      return util::invalid("llama.cpp's state has position {} twice", positions[cell]);
    }
  }
  cells.erase(cells.begin(), std::find(cells.rbegin(), cells.rend(), kNoCell).base());
  return cells;
}

}  // namespace

struct Translator::Data {
  StateFormat format;
  std::vector<Mapped> tensors;
  uint64_t window_cells = 0;
  Manifest manifest;
};

Translator::Translator(std::shared_ptr<const Data> data) : data_(std::move(data)) {}

Result<Translator> Translator::learn(std::span<const std::byte> sample, const TranslatorOptions& options) {
  if (options.build.empty()) {
    return util::invalid("the build of llama.cpp is empty; builds differ in what their rows mean");
  }
  SC_ASSIGN(ParsedState parsed, discover_state(sample));
  const bool has_window = parsed.format.attention.size() > 1;
  if (has_window && (options.sliding_window == 0 || options.sliding_window > INT32_MAX)) {
    return util::invalid("llama.cpp's state has sliding-window layers, and their window isn't known");
  }
  const uint32_t window = has_window ? options.sliding_window + kSpareWindowCells : 1;
  SC_ASSIGN(std::vector<Mapped> tensors, map_runs(parsed.format));
  SC_ASSIGN(const Manifest manifest, describe(tensors, window, options));
  return Translator(
      std::make_shared<const Data>(Data{std::move(parsed.format), std::move(tensors), window - 1, manifest}));
}

const Manifest& Translator::manifest() const {
  return data_->manifest;
}

bool Translator::needs_checkpoints() const {
  return data_->format.attention.size() != 1 || data_->format.model_layers > 0;
}

Result<Sequence> Translator::split(std::span<const std::byte> state, uint64_t stored_tokens) const {
  SC_ASSIGN(StateMap map, parse_state(state, data_->format));
  auto tables = std::make_shared<std::vector<std::vector<uint32_t>>>();
  for (size_t part = 0; part < map.positions.size(); ++part) {
    SC_ASSIGN(std::vector<uint32_t> cells, latest_cells(map.positions[part], map.length));
    const uint64_t needed = part == 0 ? map.length : std::min(map.length, data_->window_cells);
    if (cells.size() < needed) {
      return util::invalid("llama.cpp's state has the last {} of {} positions in its {} layers, expected {}",
                           cells.size(), map.length, part == 0 ? "full" : "window", needed);
    }
    const uint64_t kept = std::min<uint64_t>(cells.size(), map.length - std::min(stored_tokens, map.length));
    tables->emplace_back(cells.end() - static_cast<ptrdiff_t>(kept), cells.end());
  }

  Sequence sequence;
  sequence.length = map.length;
  sequence.tokens = std::move(map.tokens);
  sequence.page_tables_ = tables;
  for (const Mapped& tensor : data_->tensors) {
    const std::byte* data = state.data() + map.offsets[tensor.run];
    if (tensor.role == Role::State) {
      SC_TRY(check_finite(tensor, data, 1, "llama.cpp's"));
      sequence.sources.push_back(tensor.view<const void>(data, 1));
      continue;
    }
    SC_TRY(check_finite(tensor, data, map.positions[tensor.part].size(), "llama.cpp's"));
    const std::vector<uint32_t>& cells = (*tables)[tensor.part];
    TensorSource source = tensor.view<const void>(data, map.positions[tensor.part].size());
    source.shape[1] = cells.size();
    const auto is_jump = [](uint32_t cell, uint32_t next) { return next != cell + 1; };
    if (std::ranges::adjacent_find(cells, is_jump) != cells.end()) {
      // The cache has wrapped. Pages of one row put the cells in order without a copy.
      source.paging = Paging{1, source.strides[1], cells};
    } else if (!cells.empty()) {
      source.data = data + cells.front() * static_cast<uint64_t>(source.strides[1]) * size_of(tensor.dtype);
    }
    sequence.sources.push_back(std::move(source));
  }
  return sequence;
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
  const auto cells_of = [&](const Mapped& tensor) {
    return tensor.part == 0 ? tokens : std::min(tokens, data_->window_cells);
  };
  std::vector<TensorBuffer> buffers;
  for (const Mapped& tensor : data_->tensors) {
    buffers.push_back(tensor.view<void>(state.data() + map.offsets[tensor.run], cells_of(tensor)));
  }
  SC_TRY(hit.read(buffers, {.threads = threads, .timeout = timeout}));
  for (const Mapped& tensor : data_->tensors) {
    SC_TRY(check_finite(tensor, state.data() + map.offsets[tensor.run], cells_of(tensor), "the stored"));
  }
  return {};
}

}  // namespace statecache::llama
