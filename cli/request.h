// What the commands that ask about a prompt have in common.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "cli/manifests.h"
#include "statecache/client.h"

namespace statecache::cli {

inline constexpr Parameter kTokensFlag = {
    "--tokens", "FILE", "The prompt's token ids, or a /tokenize response; - reads standard input", true};
inline constexpr Parameter kSaltFlag = {.name = "--salt",
                                        .placeholder = "TEXT",
                                        .help = "The cache salt; prompts with different salts share no state",
                                        .may_be_empty = true};
inline constexpr Parameter kMaxTokensFlag = {"--max-tokens", "N", "Find a prefix of at most N tokens"};

inline constexpr Parameter kPromptTokensFlag = {"--prompt-tokens", "N", "The prompt's length in tokens",
                                                true};
inline constexpr Parameter kMaxPredictionsFlag = {
    "--max-predictions", "N", "Use the peak size while N tokens are generated; default 1"};

// From the global flags. It connects on first use.
Client client_of(const Arguments& arguments);
std::string namespace_of(const Arguments& arguments);
// From --prompt-tokens and --max-predictions, with a batch of 1.
Result<CaptureRequestShape> request_shape_of(const Arguments& arguments);

// For one thread at a time.
struct Request {
  Manifest manifest;
  Prompt prompt;
  uint64_t storable_tokens = 0;  // the prompt's length, or that of its whole pages
  uint64_t page_tokens = 0;      // 0 if the manifest has no pages
  Client client;
  uint64_t max_tokens = 0;
  std::optional<std::chrono::steady_clock::time_point> deadline;

  // What is left of --timeout, which all of a command's calls share. Nothing without that flag.
  Timeout time_left() const;
  LookupOptions lookup_options() const { return {.max_tokens = max_tokens, .timeout = time_left()}; }
};

// Reads and checks the files and flags above. With a manifest's file it doesn't connect, so bad input is told
// as such without a daemon.
Result<Request> load_request(const Arguments& arguments);

// The hit or miss, as `lookup` and `get` print it. `json` has the fields that come first.
Report report_of(const Request& request, const Match& match, JsonObject json = succeeded());

}  // namespace statecache::cli
