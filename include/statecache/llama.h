// Translates between llama.cpp's sequence state and a manifest's tensors. It doesn't link llama.cpp.
// A Translator is immutable, cheap to copy and safe to share between threads.
//
// "State" is what llama_state_seq_get_data gives, or the content of a slot file. A translator writes the
// kind that it learned from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "statecache/client.h"

namespace statecache::llama {

struct TranslatorOptions {
  std::string label;
  // The state names none of these, and llama.cpp restores another model's without complaint.
  std::string weights;                       // such as the GGUF's SHA-256
  std::string build;                         // of llama.cpp
  std::string adapter;                       // LoRAs with their scales; empty for none
  std::map<std::string, std::string> extra;  // whatever else changes the state, such as rope settings

  uint32_t sliding_window = 0;  // llama_model_n_swa; needed if the state has window layers
  // What float rows are stored as. Rows that llama.cpp has quantized keep their bytes, and fixed state too.
  std::optional<CacheQuantType> cache_type_k;
  std::optional<CacheQuantType> cache_type_v;
  bool transform = false;  // these two as in a manifest's storage section
  double max_error = 0;

  uint32_t draft_sliding_window = 0;  // for a slot file that has a draft model's state too
};

// What a state holds, apart from its tensors.
struct Outline {
  std::vector<uint32_t> tokens;       // a slot file has them; else empty
  std::vector<uint64_t> checkpoints;  // the lengths of the server's context checkpoints in a slot file
  std::vector<uint64_t> lengths;      // those that split_at() takes, ascending; a dense model's longest alone
  uint32_t file_version = 0;          // 0 unless it is a slot file
  bool has_draft = false;
  bool has_one_stream = false;         // so that the context's sequences share its cells
  bool has_transposed_values = false;  // as without flash attention
};

// One sequence's state as tensors, for Client::put or Capture::step.
class Sequence {
 public:
  uint64_t length = 0;                // in tokens
  std::vector<uint32_t> tokens;       // a slot file has them; else empty
  std::vector<TensorSource> sources;  // valid while this and the state's bytes live

 private:
  friend class Translator;
  std::shared_ptr<const void> page_tables_;  // the sources point into them
};

class Translator {
 public:
  // Learns the layout from the state of any text of a few tokens, saved by a context with the settings that
  // later ones will have. A layout that can't be accounted for to the byte is refused.
  static Result<Translator> learn(std::span<const std::byte> sample, const TranslatorOptions& options);

  // The same for any number of streams, and whether V is transposed or not.
  const Manifest& manifest() const;
  // Whether it has window layers or fixed state, and so resumes only where its state was saved.
  bool needs_checkpoints() const;

  // Copies no rows. It leaves out those of the first `stored_tokens`: pass the length of a restore that may
  // have been lossy, so that nothing is quantized twice. A state with NaN or infinity is refused.
  Result<Sequence> split(std::span<const std::byte> state, uint64_t stored_tokens = 0) const;
  // The same for the state's first `length` tokens.
  Result<Sequence> split_at(std::span<const std::byte> state, uint64_t length,
                            uint64_t stored_tokens = 0) const;
  // Reads no rows.
  Result<Outline> outline(std::span<const std::byte> state) const;

  // The size of the state of that many tokens.
  uint64_t state_bytes(uint64_t tokens) const;
  // Reads a hit of the prompt into `state`, which has state_bytes(hit.tokens()). Give it to llama.cpp only if
  // this succeeds, and only for a prompt that is longer than the hit. It fails on NaN or infinity.
  Status join(const Hit& hit, const Prompt& prompt, std::span<std::byte> state, uint32_t threads = 1,
              Timeout timeout = {}) const;

 private:
  struct Data;
  explicit Translator(std::shared_ptr<const Data> data);

  std::shared_ptr<const Data> data_;
};

}  // namespace statecache::llama
