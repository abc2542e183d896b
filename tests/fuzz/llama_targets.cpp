// The target for llama.cpp's slot files and sequence data.
#include <array>

#include "fuzz/checks.h"
#include "llama/state_format.h"

namespace statecache::test {
namespace {

// The translator copies from these offsets without another check.
void require_inside(const llama::ContextMap& map, const llama::ContextFormat& format, size_t bytes) {
  for (size_t part = 0; part < map.parts.size(); ++part) {
    const auto& runs = part < format.attention.size() ? format.attention[part].runs : format.recurrent;
    const auto& [positions, offsets] = map.parts[part];
    require(offsets.size() <= runs.size(), "a part has more runs than its format");
    for (size_t run = 0; run < offsets.size(); ++run) {
      require(offsets[run] <= bytes && positions.size() * runs[run].row_bytes <= bytes - offsets[run],
              "a run lies outside its state");
    }
  }
}

bool parse_llama_state(util::Bytes input) {
  const auto state = llama::discover_state(input);
  if (!taken(state)) {
    return false;
  }
  for (size_t context = 0; context < state->format.contexts.size(); ++context) {
    const llama::ContextFormat& format = state->format.contexts[context];
    require_inside(state->map.contexts[context], format, input.size());
    for (const llama::CheckpointMap& checkpoint : state->map.checkpoints) {
      require_inside(checkpoint.contexts[context], format, input.size());
    }
  }
  require(taken(llama::parse_state(input, state->format)), "a state doesn't fit its own format");
  return true;
}

std::string state_of(const llama::StateFormat& format) {
  constexpr std::array<uint32_t, 3> kTokens = {5, 6, 7};
  const std::vector<uint64_t> window_cells(format.contexts.size(), 2);
  std::string state(llama::write_state(format, kTokens.size(), window_cells, kTokens.data(), nullptr).bytes,
                    'v');
  llama::write_state(format, kTokens.size(), window_cells, kTokens.data(),
                     reinterpret_cast<std::byte*>(state.data()));
  return state;
}

Seeds llama_state_seeds() {
  const llama::Run run{.type = 1, .row_bytes = 4};
  const llama::AttentionPart part{.layers = 1, .runs = {run, run}};
  const llama::AttentionPart transposed{.is_transposed = true, .layers = 1, .runs = {run, {1, 4, 2}}};
  const llama::ContextFormat dense{.attention = {part}};
  const llama::ContextFormat windowed{.extra_cell_fields = 2, .attention = {transposed, transposed}};
  const llama::ContextFormat hybrid{.attention = {part}, .model_layers = 2, .recurrent = {run, run}};

  // Only a server writes checkpoints. This one leaves out the full layers, as they all do.
  const std::string partial = state_of({.contexts = {{.model_layers = 2, .recurrent = {run, run}}}});
  const std::array<uint32_t, 9> head = {0x504b4353, 1, 1, 3, 0, 2, 2, static_cast<uint32_t>(partial.size()),
                                        0};
  const std::string checkpoints =
      std::string(util::as_text(std::as_bytes(std::span(head)))) + partial + std::string(16, '\0');

  return {state_of({.contexts = {dense}}), state_of({.file_version = 2, .contexts = {windowed}}),
          state_of({.file_version = 3, .packs_tokens = true, .contexts = {hybrid, dense}}),
          state_of({.file_version = 3, .contexts = {hybrid}}) + checkpoints};
}

}  // namespace

std::vector<FuzzTarget> llama_targets() {
  return {{"llama_states", parse_llama_state, llama_state_seeds}};
}

}  // namespace statecache::test
