// Engines that pack rows in pages, of which two prompts may never share a part. docs/manifest.md has the
// rules.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "statecache/error.h"
#include "statecache/manifest.h"
#include "statecache/prompt.h"

namespace statecache::model {

// Keys of identity.extra.
constexpr std::string_view kPageTokens = "statecache.page_tokens";
constexpr std::string_view kLookaheadTokens = "statecache.lookahead_tokens";
constexpr std::string_view kPartOf = "statecache.part_of";

// 0 if the manifest has no pages.
Result<uint64_t> page_tokens_of(const Manifest& manifest);

// The prompt as the store knows it: cut to whole pages, with a mark on each that stands for its tokens, those
// that it looks ahead to, and the media among them. Nothing if the manifest has no pages.
Result<std::optional<Prompt>> paged_prompt(const Manifest& manifest, const Prompt& prompt);

}  // namespace statecache::model
