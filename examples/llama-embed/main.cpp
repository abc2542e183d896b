// A program that embeds llama.cpp, and keeps its prompts' state in statecache. Run it twice.
#include <llama.h>
#include <statecache/llama.h>

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

namespace {

using statecache::llama::Translator;

bool feed(llama_context* context, std::span<llama_token> tokens) {
  return tokens.empty() ||
         llama_decode(context, llama_batch_get_one(tokens.data(), static_cast<int32_t>(tokens.size()))) == 0;
}

std::vector<std::byte> state_of(llama_context* context) {
  std::vector<std::byte> state(llama_state_seq_get_size(context, 0));
  llama_state_seq_get_data(context, reinterpret_cast<uint8_t*>(state.data()), state.size(), 0);
  return state;
}

// Gives the number of tokens that needn't be computed. Any fault is a miss.
size_t restore(const statecache::Client& client, const Translator& translator,
               const statecache::Prompt& prompt, llama_context* context) {
  const auto hit = client.lookup(translator.manifest(), prompt);
  if (!hit || hit->tokens() == 0) {
    return 0;
  }
  std::vector<std::byte> state(translator.state_bytes(hit->tokens()));
  const bool is_restored =
      translator.join(*hit, prompt, state) &&
      llama_state_seq_set_data(context, reinterpret_cast<const uint8_t*>(state.data()), state.size(), 0) > 0;
  return is_restored ? hit->tokens() : 0;
}

int fail(const std::string& message) {
  std::cerr << "llama-embed: " << message << '\n';
  return 1;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    return fail("expected MODEL.gguf WEIGHTS_ID TEXT, where the id is such as the file's SHA-256");
  }
  ggml_backend_load_all();
  llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (model == nullptr) {
    return fail("the model didn't load");
  }
  const llama_vocab* vocabulary = llama_model_get_vocab(model);
  const std::string text = argv[3];
  std::vector<llama_token> tokens(text.size() + 2);
  tokens.resize(std::max(0, llama_tokenize(vocabulary, text.data(), static_cast<int32_t>(text.size()),
                                           tokens.data(), static_cast<int32_t>(tokens.size()), true, true)));
  llama_context_params parameters = llama_context_default_params();
  parameters.n_ctx = parameters.n_batch = static_cast<uint32_t>(tokens.size()) + 16;
  llama_context* context = llama_init_from_model(model, parameters);

  // The state of one token shows the layout.
  if (context == nullptr || tokens.size() < 2 || !feed(context, std::span(tokens).first(1))) {
    return fail("the model can't run on that text");
  }
  const auto translator = Translator::learn(
      state_of(context), {.weights = argv[2],
                          .build = ggml_commit(),
                          .sliding_window = static_cast<uint32_t>(llama_model_n_swa(model))});
  if (!translator) {
    return fail(translator.error().message);
  }
  llama_memory_clear(llama_get_memory(context), true);

  // The last token is always computed, for its logits.
  const std::span start = std::span(tokens).first(tokens.size() - 1);
  const statecache::Prompt prompt(std::vector<uint32_t>(start.begin(), start.end()));
  const statecache::Client client;
  const size_t restored = restore(client, *translator, prompt, context);
  if (!feed(context, start.subspan(restored))) {
    return fail("the prefill failed");
  }
  const std::vector<std::byte> state = state_of(context);
  const auto sequence = translator->split(state, restored);
  if (!sequence || !client.put(translator->manifest(), prompt, sequence->sources)) {
    std::cerr << "llama-embed: the state wasn't stored\n";
  }

  if (!feed(context, std::span(tokens).last(1))) {
    return fail("the prefill failed");
  }
  const std::span logits(llama_get_logits_ith(context, -1), llama_vocab_n_tokens(vocabulary));
  std::cout << "restored " << restored << " of " << tokens.size() << " tokens\n"
            << "next token: " << std::ranges::max_element(logits) - logits.begin() << '\n';
  llama_free(context);
  llama_model_free(model);
}
