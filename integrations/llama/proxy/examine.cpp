#include "llama/proxy/examine.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <set>

#include "model_files/gguf.h"
#include "util/fail.h"
#include "util/sha256.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::proxy {
namespace {

namespace fs = std::filesystem;
using model_files::digest_file;
using model_files::FileDigest;
using model_files::Gguf;
using model_files::read_gguf;

constexpr uint64_t kProbeTokens = 96;  // the server makes context checkpoints from 64 on
constexpr int64_t kDefaultBatchTokens = 2048;

Result<std::string> digest_files(const std::vector<std::string>& paths, std::vector<FileDigest>& seen) {
  for (const std::string& path : paths) {
    SC_ASSIGN(FileDigest digest, digest_file(path));
    seen.push_back(std::move(digest));
  }
  return model_files::joint_digest(std::span(seen).last(paths.size()));
}

// Every build from a source archive calls itself "b0-unknown".
Result<std::string> name_of_build(const ServerFacts& facts, const Launch* launch) {
  if (launch == nullptr || !facts.build.ends_with("unknown")) {
    return facts.build;
  }
  std::set<std::string> code = {fmt::format("/proc/{}/exe", launch->pid)};
  std::ifstream maps(fmt::format("/proc/{}/maps", launch->pid));
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/libllama.so") != std::string::npos) {
      code.insert(line.substr(line.find('/')));
    }
  }
  std::set<std::string> digests;
  for (const std::string& path : code) {
    SC_ASSIGN(const FileDigest digest, digest_file(path));
    digests.insert(digest.sha256.substr(0, 16));
  }
  return fmt::format("{} {}", facts.build, fmt::join(digests, " "));
}

std::optional<std::string> draft_model_of(const ServerCommand& command) {
  return command.text({"md", "model-draft", "spec-draft-model"});
}

Status add_command(const ServerCommand& command, const CacheSettings& settings,
                   llama::TranslatorOptions& options, std::vector<FileDigest>& files) {
  options.extra.insert(command.settings().begin(), command.settings().end());
  if (const auto& vectors = command.control_vector_files(); !vectors.empty()) {
    SC_ASSIGN(options.extra["--control-vector"], digest_files(vectors, files));
  }
  if (const std::optional<std::string> path = draft_model_of(command)) {
    SC_ASSIGN(const Gguf draft, read_gguf(*path));
    SC_ASSIGN(options.extra["draft"], digest_files(draft.files, files));
    options.draft_sliding_window = draft.metadata.sliding_window();
  }
  const auto sets_window = [](const auto& setting) {
    return setting.second.find("sliding_window") != std::string::npos;
  };
  if (settings.sliding_window == 0 && std::ranges::any_of(command.settings(), sets_window)) {
    return util::invalid("--override-kv changes the sliding window; give the proxy --sliding-window too");
  }
  return {};
}

Result<llama::TranslatorOptions> identify(const ServerFacts& facts, const std::vector<Lora>& loras,
                                          const CacheSettings& settings, const Launch* launch,
                                          std::vector<FileDigest>& files) {
  const std::string model = settings.model.empty() ? facts.model_path : settings.model;
  const Result<Gguf> gguf = read_gguf(model);
  if (!gguf) {
    return util::invalid("{}; name the server's model with --model", gguf.error().message);
  }
  llama::TranslatorOptions options{
      .label = util::printable(fs::path(model).filename().string()),
      .sliding_window = std::max(settings.sliding_window, gguf->metadata.sliding_window()),
      .cache_type_k = settings.cache_type_k,
      .cache_type_v = settings.cache_type_v,
      .transform = settings.transform,
      .max_error = settings.max_error};
  SC_ASSIGN(options.build, name_of_build(facts, launch));
  SC_ASSIGN(options.weights, digest_files(gguf->files, files));
  for (const Lora& lora : loras) {
    if (lora.scale != 0) {
      SC_ASSIGN(const std::string digest, digest_files({lora.path}, files));
      options.adapter += fmt::format("{}*{};", digest, double{lora.scale});
    }
  }
  if (const uint64_t original = gguf->metadata.original_context();
      original > 0 && facts.slot_tokens > original) {
    options.extra["context"] = "past the original";
  }
  if (launch != nullptr) {
    SC_TRY(add_command(launch->command, settings, options, files));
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
  SC_ASSIGN(const Prefilled prefilled, server.prefill(0, probe));
  return prefilled.reused_tokens > 0;
}

// Ask after a request in the first slot.
bool has_draft_model(const Server& server, const Launch* launch) {
  const bool is_named = launch != nullptr && draft_model_of(launch->command);
  const Result<Json> slots = server.get("/slots");
  if (!slots || items_of(*slots).empty()) {
    return is_named;
  }
  const std::string types = text_of(member(member(slots->front(), "params"), "speculative.types"));
  const bool is_ngram_alone =
      types.find("ngram") != std::string::npos && types.find("draft") == std::string::npos;
  return member(slots->front(), "speculative") == true && (is_named || !is_ngram_alone);
}

// What the proxy can't cache, because the server has no use for it or changes slots unseen.
Status check_suitable(const Server& server, const Launch* launch) {
  if (server.post("/embeddings", {{"input", "a"}})) {
    return util::invalid("it serves embeddings");
  }
  if (launch != nullptr) {
    if (launch->command.number({"sleep-idle-seconds"}, -1) >= 0) {
      return util::invalid("with --sleep-idle-seconds it loads its files again unseen");
    }
    return {};
  }
  SC_ASSIGN(const bool has_ram_cache, server.has_ram_cache());
  if (has_ram_cache) {
    return util::invalid("its RAM cache moves state between slots unseen; start it with --cache-ram 0");
  }
  return {};
}

Result<std::shared_ptr<const SlotFile>> save_first_slot(const Server& server) {
  SC_ASSIGN(auto file, server.save(0));
  if (!file) {
    return util::fail(ErrorCode::Refused, "its slot was empty after a prompt");
  }
  return file;
}

// Call it while the first slot holds the probe.
Result<Behaviour> behaviour_of(const Server& server, const ServerFacts& facts,
                               const llama::Translator& translator, const llama::Outline& probe,
                               const CacheSettings& settings, const Launch* launch) {
  const auto& tensors = translator.manifest().tensors();
  const bool has_fixed_state = std::ranges::count(tensors, Role::State, &TensorSpec::role) > 0;
  Behaviour behaviour{.cache_ram_bytes = settings.upstream_cache_ram_bytes,
                      .shares_cells = probe.has_one_stream && facts.slots > 1,
                      .attends_to_idle_cells = probe.file_version < 4 || probe.has_transposed_values,
                      .keeps_checkpoints = translator.needs_checkpoints(),
                      .saves_checkpoints = !probe.checkpoints.empty()};
  if (has_fixed_state && !behaviour.saves_checkpoints) {
    behaviour.aborts_on_repeat = true;
    SC_ASSIGN(behaviour.keeps_checkpoints, can_go_back(server, probe.tokens));
  }
  const bool has_window_alone = translator.needs_checkpoints() && !has_fixed_state;
  if (launch == nullptr) {
    behaviour.clears_idle_slots = behaviour.shares_cells && behaviour.cache_ram_bytes > 0;
    behaviour.may_cut_windows = has_window_alone && !behaviour.saves_checkpoints;
    behaviour.may_shift_context = true;
    return behaviour;
  }
  const ServerCommand& command = launch->command;
  const int64_t mib = command.number({"cache-ram", "cram"}, kDefaultCacheRamBytes >> 20);
  behaviour.cache_ram_bytes = mib < 0 ? UINT64_MAX : static_cast<uint64_t>(mib) << 20;
  behaviour.reuses_by_default = command.is_on("cache-prompt", true);
  behaviour.clears_idle_slots = behaviour.shares_cells && mib != 0 && command.is_on("cache-idle-slots", true);
  behaviour.cuts_windows = has_window_alone && command.is_on("swa-full", false);
  // A config.ini turns it on whatever value it gives.
  behaviour.may_cut_windows = behaviour.cuts_windows || (has_window_alone && command.text({"swa-full"}));
  behaviour.hides_slots = !command.is_on("slots", command.is_on("endpoint-slots", true));
  behaviour.may_shift_context = command.is_on("context-shift", false);
  behaviour.shifts_chunks = command.number({"cache-reuse"}, 0) > 0;
  return behaviour;
}

// It fails for a model that has no infill tokens.
Result<InfillTemplate> learn_infill(const Server& server, const Examined& examined, const Launch* launch) {
  Json request = InfillTemplate::sample_request();
  request.update({{"id_slot", 0}, {"n_predict", 0}, {"cache_prompt", false}});
  SC_TRY(server.post("/infill", request));
  SC_ASSIGN(const auto file, save_first_slot(server));
  SC_ASSIGN(llama::Outline sample, examined.translator.outline(file->content()));
  InfillTemplate::Limits limits{static_cast<int64_t>(examined.facts.slot_tokens), kDefaultBatchTokens, -1};
  if (launch != nullptr) {
    limits.batch_tokens = launch->command.number({"b", "batch", "batch-size"}, limits.batch_tokens);
    limits.predicted_tokens = launch->command.number({"n", "predict", "n-predict"}, limits.predicted_tokens);
  }
  return InfillTemplate::learn(server, std::move(sample.tokens), limits);
}

}  // namespace

Status Examined::check_unchanged(const Server& server) const {
  SC_ASSIGN(const ServerFacts now, server.facts());
  // Asking for the scales waits for a batch, and only an upstream's can change without the proxy.
  SC_ASSIGN(const std::vector<Lora> loras_now,
            server.is_upstream() && !loras.empty() ? server.loras() : loras);
  if (now != facts || loras_now != loras || std::ranges::any_of(files, &FileDigest::may_have_been_written)) {
    return util::fail(ErrorCode::Busy, "the server or its files have changed");
  }
  return {};
}

std::string Examined::scales_of(const Json& lora) const {
  if (loras.empty() || lora.empty()) {
    return "";
  }
  std::vector<Lora> asked = loras;
  std::ranges::for_each(asked, [](Lora& each) { each.scale = 0; });
  for (const Json& entry : lora) {
    if (!member(entry, "id").is_number_unsigned() || count_of(entry["id"]) > INT32_MAX ||
        !member(entry, "scale").is_number()) {
      return to_text(lora);  // whatever the server makes of it
    }
    if (const uint64_t id = count_of(entry["id"]); id < asked.size()) {
      asked[id].scale = entry["scale"].get<float>();
    }
  }
  std::string scales;
  std::ranges::for_each(asked, [&](const Lora& each) { scales += fmt::format("{};", each.scale); });
  return asked == loras ? "" : scales;
}

bool takes_message_fields(const Server& server) {
  const auto said = [](const char* text) {
    return Json{{"messages", {{{"role", "user"}, {"content", text}}}}};
  };
  Json overridden = said("a");
  overridden["extra_params"] = said("a b c d");
  const Result<Json> plain_count = server.post("/v1/messages/count_tokens", said("a"));
  const Result<Json> overridden_count = server.post("/v1/messages/count_tokens", overridden);
  return plain_count && overridden_count && *plain_count != *overridden_count;
}

Result<Examined> examine(const Server& server, const ServerFacts& facts, const CacheSettings& settings,
                         const Launch* launch) {
  SC_TRY(server.erase(0));
  SC_TRY(check_suitable(server, launch));
  SC_ASSIGN(const std::vector<Lora> loras, server.loras());
  Tokens probe(std::clamp<uint64_t>(facts.slot_tokens / 2, 2, kProbeTokens));
  std::iota(probe.begin(), probe.end(), 3);
  SC_TRY(server.prefill(0, probe, {{"cache_prompt", false}}));
  SC_ASSIGN(const auto sample, save_first_slot(server));

  std::vector<FileDigest> files;
  SC_ASSIGN(llama::TranslatorOptions options, identify(facts, loras, settings, launch, files));
  SC_ASSIGN(llama::Translator translator, llama::Translator::learn(sample->content(), options));
  SC_ASSIGN(const llama::Outline outline, translator.outline(sample->content()));
  if (outline.tokens != probe) {
    return util::fail(ErrorCode::Busy, "another client is using its slots");
  }
  if (!outline.has_draft && has_draft_model(server, launch)) {
    return util::invalid("this build leaves the draft model's state out of its slot files");
  }
  if (launch == nullptr) {
    // Its flags can't be seen, but what they do to the state can.
    SC_ASSIGN(const llama::Sequence sequence, translator.split(sample->content()));
    options.extra["probe"] = digest_tensors(sequence);
    SC_ASSIGN(translator, llama::Translator::learn(sample->content(), options));
  }

  std::vector<std::string> lora_paths;
  std::ranges::transform(loras, std::back_inserter(lora_paths), &Lora::path);
  SC_ASSIGN(std::string loras_digest, digest_files(lora_paths, files));
  SC_ASSIGN(Behaviour behaviour, behaviour_of(server, facts, translator, outline, settings, launch));
  behaviour.clears_idle_slots &= !behaviour.may_cut_windows;  // since not every request can get them back
  Examined examined{facts, loras, std::move(loras_digest), translator, std::move(files), behaviour};
  if (Result<InfillTemplate> infill = learn_infill(server, examined, launch)) {
    examined.infill = *std::move(infill);
  }
  for (uint32_t slot = 0; slot < facts.slots; ++slot) {
    SC_TRY(server.erase(slot));
  }
  return examined;
}

}  // namespace statecache::proxy
