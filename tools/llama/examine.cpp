#include "llama/examine.h"

#include <algorithm>
#include <filesystem>
#include <numeric>

#include "llama/gguf.h"
#include "util/fail.h"
#include "util/sha256.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::proxy {
namespace {

constexpr uint64_t kProbeTokens = 96;  // the server makes context checkpoints from 64 on

Result<std::string> digest_files(const std::vector<std::string>& paths, std::vector<FileDigest>& seen) {
  util::Sha256 joined;
  for (const std::string& path : paths) {
    SC_ASSIGN(FileDigest digest, digest_file(path));
    joined.field(digest.sha256);
    seen.push_back(std::move(digest));
  }
  return "sha256:" + (paths.size() == 1 ? seen.back().sha256 : to_hex(joined.finish()));
}

Result<llama::TranslatorOptions> identify(const ServerFacts& facts, const CacheSettings& settings,
                                          std::vector<FileDigest>& files) {
  const std::string model = settings.model.empty() ? facts.model_path : settings.model;
  const Result<GgufFacts> gguf = read_gguf(model);
  if (!gguf) {
    return util::invalid("{}; name the server's model with --model", gguf.error().message);
  }
  llama::TranslatorOptions options{.label = util::printable(std::filesystem::path(model).filename().string()),
                                   .build = facts.build,
                                   .sliding_window = std::max(settings.sliding_window, gguf->sliding_window),
                                   .cache_type_k = settings.cache_type_k,
                                   .cache_type_v = settings.cache_type_v,
                                   .transform = settings.transform,
                                   .max_error = settings.max_error};
  SC_ASSIGN(options.weights, digest_files(gguf->files, files));
  for (const ServerFacts::Lora& lora : facts.loras) {
    if (lora.scale != 0) {
      SC_ASSIGN(const std::string digest, digest_files({lora.path}, files));
      options.adapter += fmt::format("{}*{};", digest, lora.scale);
    }
  }
  if (gguf->original_context > 0 && facts.slot_tokens > gguf->original_context) {
    options.extra["context"] = "past the original";
  }
  if (!settings.command) {
    return options;
  }
  options.extra.insert(settings.command->settings().begin(), settings.command->settings().end());
  if (const auto& vectors = settings.command->control_vector_files(); !vectors.empty()) {
    SC_ASSIGN(options.extra["--control-vector"], digest_files(vectors, files));
  }
  const auto overrides = options.extra.find("--override-kv");
  if (overrides != options.extra.end() && overrides->second.find("sliding_window") != std::string::npos &&
      settings.sliding_window == 0) {
    return util::invalid("--override-kv changes the sliding window; give the proxy --sliding-window too");
  }
  return options;
}

// Leaves out the framing, which differs with the number of slots.
std::string digest_tensors(const llama::Sequence& sequence) {
  util::Sha256 digest;
  for (const TensorSource& source : sequence.sources) {
    const uint64_t bytes = std::accumulate(source.shape.begin(), source.shape.end(),
                                           uint64_t{size_of(source.dtype)}, std::multiplies<>());
    digest.raw(std::span(static_cast<const std::byte*>(source.data), bytes));
  }
  return to_hex(digest.finish());
}

// Whether a slot that holds the probe can take its last token back.
Result<bool> can_go_back(const Server& server, Tokens probe) {
  ++probe.back();
  SC_ASSIGN(const uint64_t reused, server.prefill(0, probe));
  return reused > 0;
}

Tokens make_probe(uint64_t length) {
  Tokens probe(length);
  std::iota(probe.begin(), probe.end(), 3);
  return probe;
}

}  // namespace

bool has_fixed_state(const llama::Translator& translator) {
  return std::ranges::any_of(translator.manifest().tensors(),
                             [](const TensorSpec& tensor) { return tensor.role == Role::State; });
}

Status Examined::check_unchanged(const Server& server) const {
  SC_ASSIGN(const ServerFacts now, server.facts());
  if (now != facts || std::ranges::any_of(files, &FileDigest::may_have_been_written)) {
    return util::fail(ErrorCode::Busy, "the server or its files have changed");
  }
  return {};
}

bool aborts_on_repeat(const Server& server) {
  const Tokens probe = make_probe(kProbeTokens);
  if (!server.prefill(0, probe)) {
    return false;
  }
  const Result<bool> goes_back = can_go_back(server, probe);
  return goes_back && !*goes_back;
}

Result<Examined> examine(const Server& server, const ServerFacts& facts, const CacheSettings& settings) {
  std::vector<FileDigest> files;
  SC_ASSIGN(llama::TranslatorOptions options, identify(facts, settings, files));

  const Tokens probe = make_probe(std::clamp<uint64_t>(facts.slot_tokens / 2, 2, kProbeTokens));
  SlotFile file(server.slot_directory());
  SC_TRY(server.erase(0));
  SC_TRY(server.prefill(0, probe));
  SC_ASSIGN(const auto state, server.save(0, file));
  SC_ASSIGN(llama::Translator translator, llama::Translator::learn(state, options));
  SC_ASSIGN(const llama::Sequence sequence, translator.split(state));
  if (sequence.tokens != probe) {
    return util::fail(ErrorCode::Busy, "another client is using its slots");
  }

  if (!settings.command) {
    // Its flags can't be seen, but what they do to the state can.
    options.extra["probe"] = digest_tensors(sequence);
    SC_ASSIGN(translator, llama::Translator::learn(state, options));
  }
  if (has_fixed_state(translator)) {
    // Only context checkpoints let fixed state go back, and with them one conversation's state can enter the
    // next after a restore.
    SC_ASSIGN(const bool has_checkpoints, can_go_back(server, probe));
    if (has_checkpoints) {
      return util::invalid("it keeps context checkpoints; start it with --ctx-checkpoints 0");
    }
  }
  SC_TRY(server.erase(0));
  return Examined{facts, translator, std::move(files), !settings.command};
}

}  // namespace statecache::proxy
