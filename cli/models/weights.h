// The files that hold a Hugging Face model's weights. Safe to call from any thread.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "statecache/dtype.h"
#include "statecache/error.h"

namespace statecache::cli {

// Those that transformers would load from the folder, in the order of their names. Fails if there are none.
Result<std::vector<std::string>> weight_files(const std::filesystem::path& folder);

// The dtype of a safetensors file's weights, which transformers takes if the config names none. Nothing if
// the file doesn't tell.
std::optional<DType> dtype_of_weights(const std::string& path);

// "sha256:" and a digest of the files' content. It reads them whole, unless their digests are remembered.
Result<std::string> weights_digest(const std::vector<std::string>& files);

}  // namespace statecache::cli
