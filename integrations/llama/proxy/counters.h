// What the proxy has done since it started. Thread-safe.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

namespace statecache::proxy {

// Why a request had nothing to do with the daemon.
enum class Bypass : uint8_t { CachePrompt, Media, SeveralPrompts, UnknownPrompt, Endpoint, UncachedReplica };
constexpr std::array<std::string_view, 6> kBypassNames = {"cache_prompt",   "media",    "several prompts",
                                                          "unknown prompt", "endpoint", "uncached replica"};

struct Counters {
  using Count = std::atomic<uint64_t>;

  Count computed_tokens = 0;  // of prompts, as are these two
  Count reused_tokens = 0;
  Count restored_tokens = 0;  // from the daemon
  Count restores = 0;
  Count ram_restores = 0;
  Count saves = 0;
  Count skipped_saves = 0;  // they would have added too little
  Count failed_saves = 0;   // at the server, or in a put
  Count stored_puts = 0;
  Count refused_puts = 0;
  Count dropped_puts = 0;  // the queue was full
  Count failed_puts = 0;
  std::array<Count, kBypassNames.size()> bypasses{};
};

}  // namespace statecache::proxy
