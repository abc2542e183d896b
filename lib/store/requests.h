// What callers ask of the store, what it answers, and the limits on both.
#pragma once

#include <array>
#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "statecache/change.h"
#include "statecache/manifest.h"
#include "statecache/prompt.h"
#include "tensor/keyed_block.h"
#include "tensor/segment.h"
#include "util/unique_fd.h"

namespace statecache::store {

using LeaseId = std::array<uint8_t, 16>;

constexpr std::chrono::milliseconds kMaxLeaseTime = std::chrono::hours(1);  // however often it is renewed
constexpr size_t kMaxLeases = 65536;
constexpr size_t kMaxConnectionLeases = 4096;
constexpr size_t kMaxLeasedFiles = 1 << 20;  // counted once for each lease
constexpr size_t kMaxConnectionLeasedFiles = kMaxLeasedFiles / 8;
constexpr size_t kMaxManifests = 4096;
constexpr size_t kMaxLookupBlocks = 1 << 20;  // over all of its manifests
constexpr size_t kMaxPutFiles = 1 << 18;      // if each block had its own
constexpr size_t kMaxWritePieces = 4096;
constexpr size_t kMaxOpenSegments = 1 << 21;  // of one put, in files that aren't whole yet
// Bounds on one ReadBatch.
constexpr size_t kMaxBatchFiles = 32;
constexpr size_t kMaxBatchSegments = 4096;
constexpr uint64_t kMaxBatchBytes = 64 << 20;
constexpr size_t kMaxFeeds = 256;
constexpr size_t kMaxRetentions = 16384;
constexpr size_t kMaxRetainedFiles = 1 << 18;  // counted once for each retention
constexpr size_t kMaxRetentionNameBytes = 256;
constexpr std::chrono::milliseconds kMaxRetentionTime = std::chrono::hours(1);
constexpr std::chrono::milliseconds kMaxTimeToLive = std::chrono::days(36525);
// For a put that needs room and sees no progress, and for an operator's command while the index loads.
constexpr std::chrono::seconds kMaxWait{20};

struct Caller {
  uint64_t connection = 0;  // its leases end with disconnect()
  std::string namespace_name;
  std::string name;            // recorded as the writer
  bool knows_packing = false;  // otherwise nothing is packed for it, and its reads are unpacked
};

struct LookupRequest {
  std::vector<Digest> manifests;
  Prompt prompt;
  uint64_t max_tokens = UINT64_MAX;
  uint32_t align = 1;
  std::chrono::milliseconds lease{0};  // zero: a probe
  bool is_reported = false;            // its client tells what it restored, so its reads count no tokens
};

struct BlockLookupRequest {
  Digest manifest{};
  std::vector<std::string> keys;
  std::chrono::milliseconds lease{0};  // zero: a probe
  bool is_reported = false;            // as in LookupRequest
};

// What a hint is about. The requests' `lease` is ignored.
using HintSubject = std::variant<LookupRequest, BlockLookupRequest>;

struct FeedBatch {
  std::vector<Change> changes;
  bool is_current = false;  // no more are waiting
};

// A reader's place in the changes to some manifests. For one thread at a time.
class Feed {
 public:
  virtual ~Feed() = default;

  // After a failure it can only be destroyed.
  virtual Result<FeedBatch> read() = 0;
};

// What a put stores the state of.
using PutSubject = std::variant<Prompt, model::BlockName>;

// Names a stored prefix, also across a restart.
struct PrefixRef {
  Digest node{};  // the one that it ends in
  uint64_t tokens = 0;
  bool is_keyed = false;
};

struct LookupResult {
  Match match;
  LeaseId lease{};                             // zeros for a miss or a probe
  std::vector<std::vector<uint32_t>> omitted;  // with a lease, for each manifest: what its checkpoint lacks
  uint64_t wanted_tokens = 0;                  // for hit rates; an absent keyed block counts as a full one
  std::vector<PrefixRef> prefixes;             // with a lease, for each manifest: what the hit consists of
  // Unless it is a probe of a prompt: how far the store once had it, by the removals that it remembers.
  uint64_t former_tokens = 0;
};

struct ReadRequest {
  LeaseId lease{};
  Digest manifest{};
  model::Range tokens;
  std::vector<uint32_t> tensors;
  model::ReadCursor cursor;
  bool warm = false;                // bring the segments into the page cache first
  bool shares_descriptors = false;  // consecutive reads from one file get one descriptor, and count as one
  bool unpacks = false;
};

struct ReadBatch {
  std::vector<model::FileRead> reads;       // one for each block
  std::vector<util::UniqueFd> descriptors;  // read-only
  std::vector<uint32_t> descriptor_of;      // for each read
  std::optional<model::ReadCursor> next;
  // In place of the descriptors, where segments had to be unpacked: every item's whole segment, in order.
  std::string payload;
  uint64_t restored_tokens = 0;  // that no earlier read of the lease asked for
};

// Several hits in one batch, each whole.
struct WholeBlocks {
  ReadBatch batch;
  std::vector<uint32_t> block_of;  // for each read, its hit's place among those that were asked for
  uint32_t blocks = 0;             // for read_blocks(): how many of the first it has
};

struct Committed {
  std::vector<PrefixRef> prefixes;    // one for a prompt, or one for each keyed block
  std::vector<model::PutSize> sizes;  // of what was new, for each of those
  bool non_finite = false;            // it held a NaN or an infinity
};

// Nothing is visible before commit(), and destroying it earlier leaves nothing behind.
class Put {
 public:
  virtual ~Put() = default;

  // One for a prompt, or one for each keyed block.
  virtual const std::vector<uint64_t>& reused_tokens() const = 0;
  // By tensor, then by row. Empty for a batch of keyed blocks, of which each is stored or wholly missing.
  virtual const std::vector<model::TensorRows>& missing() const = 0;

  // `payload` is the pieces' bytes in order. In a batch, `blocks` gives each piece's keyed block. Calls may
  // overlap each other, but not commit(). After a failure, the put can only be destroyed.
  virtual Status write(std::span<const model::Piece> pieces, std::span<const uint32_t> blocks,
                       util::Bytes payload) = 0;
  virtual Result<Committed> commit(bool sync) = 0;
};

}  // namespace statecache::store
