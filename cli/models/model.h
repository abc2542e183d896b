// The model that a user names: a config.json, a folder, a name in the Hugging Face cache, or a GGUF file.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cli/command.h"
#include "cli/models/cache_layout.h"

namespace statecache::cli {

inline constexpr std::string_view kModelArgument = "model";
inline constexpr Parameter kDtypeFlag = {"--dtype", "DTYPE",
                                         "The dtype that the model runs in; by default its files give it"};

// A plain value.
struct Model {
  std::string path;  // of the config or the GGUF file, for errors
  CacheLayout layout;
  std::vector<std::string> gguf_files;
  std::filesystem::path folder;  // where a config's weights would be; empty for a config on its own

  // Reads all of the weights.
  Result<std::string> digest() const;
};

// From the argument and the flag above. It reads no more of the weights than a header.
Result<Model> load_model(const Arguments& arguments);

}  // namespace statecache::cli
