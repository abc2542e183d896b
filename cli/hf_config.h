// Describes the cache that transformers builds for a model, from its config.json. No I/O.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "statecache/dtype.h"
#include "statecache/error.h"

namespace statecache::cli {

struct HfOptions {
  std::string weights;
  std::optional<DType> dtype;  // nothing: the config's, which must then name one
};

// A float dtype, by our name or by torch's. `place` is for the error.
Result<DType> parse_hf_dtype(std::string_view place, std::string_view name);

// The text of a manifest. A model that isn't among hf_families() is refused by name.
Result<std::string> manifest_from_hf(std::string_view content, const HfOptions& options);

}  // namespace statecache::cli
