#include "cli/files.h"
#include "cli/models/model.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

constexpr Parameter kWeightsFlag = {"--weights", "ID",
                                    "An identifier for the weights; by default the digest of their files"};
constexpr Parameter kLengthFlag = {"--prompt-tokens", "N",
                                   "The prompts' length, if the model's rope changes with it"};

// The lengths that share their rope frequencies with a sequence of `tokens`, which is 0 if it wasn't given.
// It goes into the identity, so that state from the two sides of the switch never meets.
Result<std::string> rope_regime(const RopeSwitch& rope, uint64_t tokens) {
  if (tokens == 0) {
    return util::invalid(
        "its rope scaling changes past {} tokens, and so does a prefix's state. Give --prompt-tokens for a "
        "manifest of the sequences on that side of the limit",
        rope.tokens);
  }
  if (tokens > rope.tokens && rope.is_continuous) {
    return util::invalid(
        "past {0} tokens its rope scaling changes with every length, so no two prompts could share state. "
        "Give "
        "--prompt-tokens {0} or less, or run the model with a fixed scaling such as yarn",
        rope.tokens);
  }
  return fmt::format("{} {} tokens", tokens > rope.tokens ? "over" : "up to", rope.tokens);
}

Result<std::string> weights_of(const Arguments& arguments, const Model& model) {
  if (arguments.has(kWeightsFlag.name)) {
    const std::string weights = arguments.text(kWeightsFlag.name);
    return util::is_utf8(weights) ? Result<std::string>(weights) : util::invalid("--weights isn't UTF-8");
  }
  auto digest = model.digest();
  return digest ? std::move(digest) : util::invalid("--weights is required: {}", digest.error().message);
}

Result<Report> run_from_hf(const Arguments& arguments) {
  SC_ASSIGN(const uint64_t tokens, arguments.number(kLengthFlag.name, 0, 1));
  SC_ASSIGN(Model model, load_model(arguments));
  if (!model.layout.dtype) {
    return in_file(model.path,
                   util::invalid("the config has no dtype; name the one that the model runs in, as "
                                 "in --dtype bfloat16"));
  }
  if (model.layout.rope_switch) {
    const auto regime = rope_regime(*model.layout.rope_switch, tokens);
    if (!regime) {
      return in_file(model.path, regime.error());
    }
    model.layout.extra["rope_regime"] = *regime;
    model.layout.model_type += " " + *regime;
  }
  SC_ASSIGN(const std::string weights, weights_of(arguments, model));
  const std::string text = manifest_text(model.layout, weights);
  const auto manifest = Manifest::parse(text);
  if (!manifest) {
    return in_file(model.path, manifest.error());
  }
  // No string in it holds a line end.
  std::string line = text;
  std::erase(line, '\n');
  return Report{.text = text,
                .json = succeeded().text("id", to_hex(manifest->id())).raw("manifest", line).dump()};
}

}  // namespace

Command manifest_from_hf_command() {
  return {
      "manifest from-hf",
      "Print a manifest for a Hugging Face or GGUF model",
      {{kModelArgument, "MODEL", "A config.json, folder, GGUF file or name in the Hugging Face cache", true},
       kWeightsFlag,
       kDtypeFlag,
       kLengthFlag},
      run_from_hf};
}

}  // namespace statecache::cli
