// The translator, on a slot file of one layer that is written here.
#include <statecache/llama.h>

#include "program.h"

using namespace statecache;
using namespace std::chrono_literals;

namespace {

constexpr uint32_t kWidth = 32;

template <class Number>
void append(std::vector<std::byte>& state, std::initializer_list<Number> numbers) {
  const auto bytes = std::as_bytes(std::span(numbers));
  state.insert(state.end(), bytes.begin(), bytes.end());
}

std::vector<std::byte> slot_file(uint32_t length) {
  std::vector<std::byte> state;
  append<uint32_t>(state, {0x67677371, 2, length});
  for (uint32_t position = 0; position < length; ++position) {
    append<uint32_t>(state, {100 + position});
  }
  append<uint32_t>(state, {1, length});  // streams and cells
  for (uint32_t position = 0; position < length; ++position) {
    append<uint32_t>(state, {position, 1, 0});
  }
  append<uint32_t>(state, {0, 1});  // V isn't transposed; one layer
  for (const uint32_t first_value : {0x3000, 0x4000}) {
    append<uint32_t>(state, {1, 2 * kWidth, 0});  // f16, and a row's bytes in 64 bits
    for (uint32_t index = 0; index < length * kWidth; ++index) {
      append(state, {static_cast<uint16_t>(first_value + index)});
    }
  }
  return state;
}

}  // namespace

void use_llama(const std::string& socket) {
  const llama::TranslatorOptions options{.label = "tiny",
                                         .weights = "w",
                                         .build = "b1",
                                         .adapter = "lora",
                                         .extra = {{"rope", "yarn"}},
                                         .sliding_window = 0,
                                         .cache_type_k = CacheQuantType::F16,
                                         .cache_type_v = std::nullopt,
                                         .transform = false,
                                         .max_error = 0};
  const llama::Translator translator = must(llama::Translator::learn(slot_file(5), options));
  const Manifest& manifest = translator.manifest();
  CHECK(manifest.label() == "tiny" && manifest.identity().adapter == "lora" &&
        !translator.needs_checkpoints());
  CHECK(to_hex(manifest.id()) == "45e757974354073be4a5fc073ea09ad205f576ed146955b30780942974c6d583");

  const std::vector<std::byte> saved = slot_file(20);
  const llama::Sequence sequence = must(translator.split(saved, 0));
  CHECK(sequence.length == 20 && sequence.tokens.size() == 20 && sequence.tokens.back() == 119);
  const Client client({.address = socket, .lookup_timeout = 60s});
  const Prompt prompt(sequence.tokens);
  must(client.put(manifest, prompt, sequence.sources));

  const Hit hit = must(client.lookup(manifest, prompt, {.max_tokens = 13}));
  std::vector<std::byte> restored(translator.state_bytes(hit.tokens()));
  CHECK(translator.join(hit, prompt, restored, 2, 60s) && restored == slot_file(13));
}
