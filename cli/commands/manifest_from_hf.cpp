#include "cli/files.h"
#include "cli/hf_config.h"
#include "cli/request.h"
#include "manifest/limits.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

Result<Report> run_from_hf(const Arguments& arguments) {
  HfOptions options = {.weights = arguments.text("--weights")};
  if (!util::is_utf8(options.weights)) {
    return util::invalid("--weights isn't UTF-8");
  }
  if (arguments.has("--dtype")) {
    SC_ASSIGN(options.dtype, parse_hf_dtype("--dtype", arguments.text("--dtype")));
  }
  const std::string path = arguments.text("config");
  SC_ASSIGN(const std::string content, read_small_file(path, model::kMaxManifestBytes));
  const auto text = manifest_from_hf(content, options);
  const auto manifest = text ? Manifest::parse(*text) : text.error();
  if (!manifest) {
    return in_file(path, manifest.error());
  }
  // No string in it holds a line end.
  std::string line = *text;
  std::erase(line, '\n');
  return Report{.text = *text,
                .json = succeeded().text("id", to_hex(manifest->id())).raw("manifest", line).dump()};
}

}  // namespace

Command manifest_from_hf_command() {
  return {"manifest from-hf",
          "Print a manifest for a Hugging Face config.json",
          {{"config", "FILE", "The model's config.json", true},
           {"--weights", "ID", "Names the weights, best by a digest", true},
           {"--dtype", "DTYPE", "The dtype that it runs in; needed if the config has none"}},
          run_from_hf};
}

}  // namespace statecache::cli
