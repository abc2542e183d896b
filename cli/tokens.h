// Token files.
#pragma once

#include <cstdint>
#include <vector>

#include "statecache/error.h"
#include "util/bytes.h"

namespace statecache::cli {

constexpr size_t kMaxTokensFileBytes = 256 << 20;

// A JSON array of token ids, an array of such arrays for a batch, a /tokenize response, or ids separated by
// white space or commas. The lists aren't empty, and hold at most model::kMaxPromptTokens together.
Result<std::vector<std::vector<uint32_t>>> parse_tokens(util::Bytes content);

}  // namespace statecache::cli
