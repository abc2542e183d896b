// Traces in Mooncake's format: a JSON object a line, with `input_length` and `hash_ids`. It does no I/O.
#pragma once

#include "eviction/trace.h"
#include "statecache/error.h"

namespace statecache::cli {

constexpr size_t kMaxTraceBytes = 256 << 20;

// Errors name the line.
Result<eviction::Trace> parse_trace(std::string_view content);

}  // namespace statecache::cli
