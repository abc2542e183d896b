// The objects for a put's end: their names, and which of them the next turn of a chat replaces. Thread-safe.
#pragma once

#include "remote/names.h"
#include "store/transfer/exporter.h"

namespace statecache::remote {

// For the first `tokens` of the plan's prefix, at least 1. It may read a footer from the disk.
Result<std::string> name_of_end(store::Exporter& store, const Folder& folder, const store::ExportPlan& plan,
                                uint64_t tokens);

// Whether the end of a put that added the tokens from `reused_tokens` on should go once another put goes on
// from it. An end repeats its block's rows and its windows, so a chat can't keep one for each short turn.
bool is_replaceable(const Manifest& manifest, uint64_t reused_tokens, uint64_t tokens);

}  // namespace statecache::remote
