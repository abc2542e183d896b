// What state is keyed by, and how far a prompt matched. Plain values.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace statecache {

// Tokens [position, position + length) stand for an image or other media. Prompts with equal tokens
// and different marks part ways at the mark, and no hit or put ends inside one.
struct MediaMark {
  uint64_t position = 0;
  uint64_t length = 0;
  std::string digest;  // a whole cryptographic digest of the media: 1 to 256 bytes

  bool operator==(const MediaMark&) const = default;
};

struct Prompt {
  // A list for each sequence of the manifest's batch, all of one length. One list stands for equal ones.
  std::vector<std::vector<uint32_t>> tokens;
  std::string salt;              // prompts with different salts share nothing; empty for none
  std::vector<MediaMark> marks;  // in order, without overlap

  Prompt() = default;
  explicit Prompt(std::vector<uint32_t> sequence) { tokens.push_back(std::move(sequence)); }

  uint64_t length() const { return tokens.empty() ? 0 : tokens.front().size(); }

  bool operator==(const Prompt&) const = default;
};

// Why a lookup went no further. The numbers travel on the wire.
enum class StopReason : uint8_t {
  Complete = 0,         // it reached the limit that the caller gave
  UnknownManifest = 1,  // the namespace holds nothing under the manifest
  Diverged = 2,         // the prompt differs from every stored one after this
  Evicted = 3,
  Expired = 4,
  NoCheckpoint = 5,      // rows go further, but fixed state wasn't saved there
  IncompleteWindow = 6,  // rows go further, but a sliding window has a gap
  Damaged = 7,
};

// The name in JSON output, such as "no_checkpoint".
std::string_view to_string(StopReason reason);

struct Match {
  uint64_t tokens = 0;          // the prefix that can be restored; 0 on a miss. Never shorten it.
  uint64_t matched_tokens = 0;  // how far the prompt follows any known prefix, whatever the limit
  StopReason reason = StopReason::Diverged;
  // Names the last block that the prompt follows, for the admin commands. Zeros if it follows none.
  std::array<uint8_t, 32> prefix_id{};

  bool operator==(const Match&) const = default;
};

}  // namespace statecache
