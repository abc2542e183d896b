// The prompts that `statecache warm` sends. Plain values.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "statecache/error.h"

namespace statecache::cli {

constexpr size_t kMaxWarmBytes = 64 << 20;  // of all files
constexpr size_t kMaxWarmItems = 10000;

struct WarmItem {
  std::string title;    // printable
  nlohmann::json body;  // of a request, with `messages` or `prompt`
};

// JSON, JSON lines, or texts with a line of `---` between them. A name that ends in .json or .jsonl rules out
// the last.
Result<std::vector<WarmItem>> parse_warm_list(std::string_view content, std::string_view name);
// Such a file, or a directory in which each file is one text.
Result<std::vector<WarmItem>> load_warm_list(const std::string& path);

}  // namespace statecache::cli
