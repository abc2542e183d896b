#include <fmt/core.h>

#include <algorithm>

#include "cli/files.h"
#include "cli/models/model.h"
#include "cli/request.h"
#include "cli/table.h"
#include "statecache/capture_shape.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

constexpr std::string_view kRecommended = "q5_0/q4_0";

std::string request_text(const CaptureRequestShape& request) {
  return fmt::format("{}, batch {}, {}\n", count_of(request.prompt_tokens, "prompt token"), request.batch,
                     count_of(request.max_predictions, "prediction"));
}

std::string bytes_line(std::string_view title, uint64_t bytes) {
  return fmt::format("{:8}{} ({})\n", title, util::format_bytes(bytes), count_of(bytes, "byte"));
}

JsonObject size_json(const CaptureRequestShape& request, const PayloadSize& size) {
  return succeeded()
      .number("raw_bytes", size.raw_bytes)
      .number("stored_bytes", size.stored_bytes)
      .number("batch", request.batch)
      .number("prompt_tokens", request.prompt_tokens)
      .number("max_predictions", request.max_predictions);
}

Result<Report> size_of_manifest(const Arguments& arguments, CaptureRequestShape request) {
  SC_ASSIGN(const Manifest manifest, choose_manifest(arguments));
  request.batch = manifest.batch();
  SC_ASSIGN(const PayloadSize size, manifest.peak_size(request));
  return Report{.text = request_text(request) + bytes_line("raw", size.raw_bytes) +
                        bytes_line("stored", size.stored_bytes),
                .json = size_json(request, size).dump()};
}

// Widest first.
std::vector<std::pair<std::string, StorageSetting>> storage_settings() {
  using enum CacheQuantType::Value;
  std::vector<std::pair<std::string, StorageSetting>> settings = {{"exact", {}}};
  for (const CacheQuantType type : {F16, Q8_0, Q5_1, Q5_0, Q4_1, Q4_0, Iq4Nl}) {
    settings.emplace_back(to_string(type), StorageSetting{type, type});
    if (type == Q5_0) {
      settings.emplace_back(kRecommended, StorageSetting{Q5_0, Q4_0});
    }
  }
  return settings;
}

Result<Manifest> manifest_of(const Model& model, const StorageSetting& storage) {
  auto manifest = Manifest::parse(manifest_text(model.layout, "any", storage));
  return manifest ? std::move(manifest) : in_file(model.path, manifest.error());
}

Result<PayloadSize> peak_size(const Model& model, const StorageSetting& storage,
                              const CaptureRequestShape& request) {
  SC_ASSIGN(const Manifest manifest, manifest_of(model, storage));
  return manifest.peak_size(request);
}

// What the table alone doesn't say.
std::string notes_on(const Manifest& manifest) {
  const auto has = [&](Role role) {
    return std::ranges::count(manifest.tensors(), role, &TensorSpec::role) > 0;
  };
  std::string notes;
  if (has(Role::Rows)) {
    notes += wrap(
        "Latents and pooled rows are counted in the keys' type. In a manifest they take it from "
        "their own \"store\".");
  }
  if (has(Role::State)) {
    notes += wrap("Fixed state stays exact, and is counted once. Each further checkpoint adds a copy.");
  }
  return notes;
}

Result<Report> size_of_model(const Arguments& arguments, const CaptureRequestShape& request) {
  SC_ASSIGN(Model model, load_model(arguments));
  const bool is_assumed = !model.layout.dtype;
  const DType dtype = model.layout.dtype.value_or(DType::BF16);
  model.layout.dtype = dtype;
  SC_ASSIGN(const Manifest manifest, manifest_of(model, {}));
  SC_ASSIGN(const PayloadSize exact, manifest.peak_size(request));

  Table table({{"STORAGE"},
               {"ON DISK", Column::Kind::Number},
               {"WITH TRANSFORM", Column::Kind::Number},
               {"OF EXACT", Column::Kind::Number},
               {""}});
  std::vector<JsonObject> rows;
  for (const auto& [name, setting] : storage_settings()) {
    SC_ASSIGN(const PayloadSize plain, peak_size(model, setting, request));
    SC_ASSIGN(const PayloadSize transformed, peak_size(model, {setting.keys, setting.values, true}, request));
    table.add({name, util::format_bytes(plain.stored_bytes), util::format_bytes(transformed.stored_bytes),
               percent(transformed.stored_bytes, exact.stored_bytes),
               name == kRecommended ? "recommended, with the transform" : ""});
    rows.push_back(JsonObject()
                       .text("name", name)
                       .number("stored_bytes", plain.stored_bytes)
                       .number("transform_stored_bytes", transformed.stored_bytes));
  }

  const uint64_t last_length = request.prompt_tokens + request.max_predictions - 1;
  SC_ASSIGN(const PayloadSize last, manifest.size(last_length));
  const uint64_t padding = group_padding_bytes(model.layout, last_length);
  if (padding > UINT64_MAX - last.raw_bytes) {
    return util::invalid("the size overflows 64 bits");
  }
  const uint64_t engine_bytes = last.raw_bytes + padding;
  std::string text =
      fmt::format("{} in {}, {}{}\n", model.layout.model_type, model.layout.engine, to_string(dtype),
                  is_assumed ? " (assumed: the config has no dtype, and --dtype names one)" : "");
  text += request_text(request) + bytes_line("raw", exact.raw_bytes);
  if (padding > 0) {
    text += bytes_line("engine", engine_bytes) +
            "        with the padding of unfinished groups, which isn't stored\n";
  }
  return Report{.text = text + "\n" + table.text() + notes_on(manifest),
                .json = size_json(request, exact)
                            .number("engine_bytes", engine_bytes)
                            .text("model_type", model.layout.model_type)
                            .text("engine", model.layout.engine)
                            .text("dtype", to_string(dtype))
                            .boolean("dtype_assumed", is_assumed)
                            .objects("storage", rows)
                            .dump()};
}

Result<Report> run_size(const Arguments& arguments) {
  SC_ASSIGN(const CaptureRequestShape request, request_shape_of(arguments));
  const bool has_model = arguments.has(kModelArgument);
  if (has_model && arguments.has(kManifestFlag.name)) {
    return util::invalid("give a model or --manifest, not both");
  }
  if (!has_model && arguments.has(kDtypeFlag.name)) {
    return util::invalid("--dtype applies only to a model; a manifest has its own dtypes");
  }
  return has_model ? size_of_model(arguments, request) : size_of_manifest(arguments, request);
}

}  // namespace

Command size_command() {
  return {"size",
          "Compute the disk space for a prompt, from a model or a manifest",
          {{kModelArgument, "MODEL", "A config.json, folder, GGUF file or name in the Hugging Face cache"},
           kManifestFlag,
           kPromptTokensFlag,
           kMaxPredictionsFlag,
           kDtypeFlag},
          run_size};
}

}  // namespace statecache::cli
