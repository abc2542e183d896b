// The messages of the data socket. docs/protocol.md specifies them.
//
// A request's reply has the request's id, and is the request's Reply or a Failure. Requests without a
// Reply are never answered.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "statecache/change.h"
#include "statecache/error.h"
#include "statecache/manifest.h"
#include "statecache/outcome.h"
#include "statecache/prompt.h"
#include "tensor/keyed_block.h"
#include "tensor/segment.h"
#include "util/trailing.h"

namespace statecache::protocol {

constexpr uint32_t kProtocolVersion = 1;

// Bounds on one ReadBatch.
constexpr size_t kMaxBatchFiles = 32;
constexpr size_t kMaxBatchSegments = 4096;
constexpr uint64_t kFullBatchBytes = 64 << 20;  // no segment is added after this many

enum class MessageType : uint16_t {
  Failure = 1,
  Done = 2,
  Hello = 3,
  Welcome = 4,
  Lookup = 5,
  Found = 6,
  Attach = 7,
  Release = 8,
  Read = 9,
  ReadBatch = 10,
  ReportDamage = 11,
  BeginPut = 12,
  PutPlan = 13,
  Write = 14,
  Commit = 15,
  Committed = 16,
  Abort = 17,
  Admit = 18,
  Admitted = 19,
  LookupBlocks = 20,
  FoundBlocks = 21,
  GetBlocks = 22,
  GotBlocks = 23,
  ReleaseAll = 24,
  BeginBlocks = 25,
  BlockPlan = 26,
  WriteBlocks = 27,
  CommitBlocks = 28,
  CommittedBlocks = 29,
  ReadBlocks = 30,
  BlockReads = 31,
  OpenRing = 32,
  Ring = 33,
  WriteInRing = 34,
  ReadFeed = 35,
  Changes = 36,
  Hint = 37,
  Hinted = 38,
  OpenExport = 39,
  Export = 40,
  ReadExport = 41,
  ExportBatch = 42,
  CloseExport = 43,
  ReportOutcome = 44,
};

constexpr bool is_for_peers(MessageType type) {
  return type == MessageType::OpenExport || type == MessageType::ReadExport ||
         type == MessageType::CloseExport;
}

constexpr bool is_write(MessageType type) {
  return type == MessageType::Write || type == MessageType::WriteBlocks;
}

using LeaseId = std::array<uint8_t, 16>;

#define SC_MESSAGE(name, ...)                             \
  static constexpr MessageType kType = MessageType::name; \
  static constexpr std::string_view kName = #name;        \
  template <class Archive>                                \
  void serialize(Archive& archive) {                      \
    archive(__VA_ARGS__);                                 \
  }

struct Failure {
  ErrorCode code = ErrorCode::Internal;
  std::string message;
  SC_MESSAGE(Failure, code, message)
};

struct Done {
  uint8_t reserved = 0;
  SC_MESSAGE(Done, reserved)
};

// Bits of Hello::features and Welcome::features. Unknown ones are ignored.
constexpr uint64_t kFeatureDescriptors = 1;  // reads may pass file descriptors
// In a ReadBatch, consecutive blocks of one file share a descriptor, and count as one file.
constexpr uint64_t kFeatureSharedDescriptors = 2;
constexpr uint64_t kFeatureBlockBatches = 4;    // the messages from GetBlocks to BlockReads
constexpr uint64_t kFeatureRing = 8;            // writes may go through shared memory
constexpr uint64_t kFeatureFeedsAndHints = 16;  // the messages from ReadFeed to Hinted
constexpr uint64_t kFeaturePacking = 32;    // its puts may be packed, and its reads may have packed segments
constexpr uint64_t kFeatureExports = 64;    // the messages from OpenExport to CloseExport, for other daemons
constexpr uint64_t kFeatureOutcomes = 128;  // ReportOutcome, and the trailing fields of lookups
constexpr uint64_t kFeaturePutTerms = 256;  // the trailing field of BeginPut and BeginBlocks

struct Welcome {
  uint32_t version = kProtocolVersion;
  uint64_t features = 0;  // those that both sides have
  SC_MESSAGE(Welcome, version, features)
};

// The first message of a connection. In every version, its first four bytes are the version.
struct Hello {
  using Reply = Welcome;
  uint32_t version = kProtocolVersion;
  uint64_t features = 0;
  std::string client_name;
  std::string namespace_name;  // empty: "default"
  std::string credential;      // empty: none
  SC_MESSAGE(Hello, version, features, client_name, namespace_name, credential)
};

struct Found {
  uint64_t tokens = 0;
  uint64_t matched_tokens = 0;
  StopReason reason = StopReason::Diverged;
  LeaseId lease{};  // zeros for a miss or a probe
  // With a lease, for each manifest: the optional tensors that its checkpoint left out.
  std::vector<std::vector<uint32_t>> omitted;
  Digest prefix_id{};
  SC_MESSAGE(Found, tokens, matched_tokens, reason, lease, omitted, prefix_id)
};

struct Lookup {
  using Reply = Found;
  std::vector<Digest> manifests;
  Prompt prompt;
  uint64_t max_tokens = 0;
  uint32_t align = 1;
  uint32_t lease_ms = 0;  // 0: a probe
  uint32_t wait_ms = 0;   // the most that it may wait for the shared tier
  uint64_t request = 0;   // unless it is 0, a ReportOutcome with this number follows
  SC_MESSAGE(Lookup, manifests, prompt, max_tokens, align, lease_ms, wait_ms, util::Trailing{request})
};

struct FoundBlocks {
  std::vector<Found> blocks;  // one for each key
  SC_MESSAGE(FoundBlocks, blocks)
};

struct LookupBlocks {
  using Reply = FoundBlocks;
  Digest manifest{};
  std::vector<std::string> keys;
  uint32_t lease_ms = 0;     // 0: a probe
  uint32_t wait_ms = 0;      // as in Lookup
  bool is_reported = false;  // its reads don't count as restored, and a probe counts lost blocks
  SC_MESSAGE(LookupBlocks, manifest, keys, lease_ms, wait_ms, util::Trailing{is_reported})
};

// Describes one manifest's part of a lease.
struct Attach {
  using Reply = Found;
  LeaseId lease{};
  Digest manifest{};
  SC_MESSAGE(Attach, lease, manifest)
};

// From any connection in the namespace. An unknown lease is ignored.
struct Release {
  LeaseId lease{};
  SC_MESSAGE(Release, lease)
};

enum class Delivery : uint8_t {
  Descriptors = 0,      // read-only descriptors, sent with the frame's first byte
  WarmDescriptors = 1,  // the same, once the daemon has brought the segments into the page cache
  Inline = 2,           // the frame's payload is every item's whole segment, in order
};

struct ReadBatch {
  std::vector<model::FileRead> files;     // one for each block
  std::optional<model::ReadCursor> next;  // nothing after the last batch
  SC_MESSAGE(ReadBatch, files, next)
};

// Asks for one batch. The same request gives the same batch, whatever its delivery.
struct Read {
  using Reply = ReadBatch;
  LeaseId lease{};
  Digest manifest{};
  model::Range tokens;            // clipped to the hit; state tensors ignore it
  std::vector<uint32_t> tensors;  // those that the hit lacks give nothing
  model::ReadCursor cursor;
  Delivery delivery = Delivery::Inline;
  SC_MESSAGE(Read, lease, manifest, tokens, tensors, cursor, delivery)
};

// The daemon checks the file, and drops it if it is bad, before it answers.
struct ReportDamage {
  using Reply = Done;
  LeaseId lease{};
  uint64_t file_id = 0;
  SC_MESSAGE(ReportDamage, lease, file_id)
};

struct PutPlan {
  uint64_t reused_tokens = 0;
  std::vector<model::TensorRows> missing;  // by tensor, then by row
  SC_MESSAGE(PutPlan, reused_tokens, missing)
};

// As in PutOptions.
struct PutTerms {
  uint64_t time_to_live_ms = 0;
  std::string user_salt;

  bool operator==(const PutTerms&) const = default;
  template <class Archive>
  void serialize(Archive& archive) {
    archive(time_to_live_ms, user_salt);
  }
};

// A connection has one put at a time, which ends with Commit, Abort or the connection.
struct BeginPut {
  using Reply = PutPlan;
  Digest manifest{};
  std::string manifest_json;  // may be empty; after UnknownManifest, send it
  Prompt prompt;
  std::vector<model::Offer> offers;
  std::optional<model::BlockName> block;  // in place of the prompt, which is then ignored
  PutTerms terms;
  SC_MESSAGE(BeginPut, manifest, manifest_json, prompt, offers, block, util::Trailing{terms})
};

// The frame's payload is the pieces' bytes in order, in the manifest's dtypes. Each missing value is
// written once, and a piece's rows lie in one block. A fault is reported by Commit.
struct Write {
  std::vector<model::Piece> pieces;
  uint64_t payload_checksum = 0;
  SC_MESSAGE(Write, pieces, payload_checksum)
};

struct Committed {
  uint64_t stored_bytes = 0;
  uint64_t exact_segments = 0;
  SC_MESSAGE(Committed, stored_bytes, exact_segments)
};

struct Commit {
  using Reply = Committed;
  bool sync = false;
  SC_MESSAGE(Commit, sync)
};

struct Abort {
  uint8_t reserved = 0;
  SC_MESSAGE(Abort, reserved)
};

struct Admitted {
  bool admitted = false;
  uint64_t raw_bytes = 0;
  uint64_t stored_bytes = 0;
  uint64_t fitting_tokens = 0;
  std::string reason;
  SC_MESSAGE(Admitted, admitted, raw_bytes, stored_bytes, fitting_tokens, reason)
};

struct Admit {
  using Reply = Admitted;
  Digest manifest{};
  std::string manifest_json;  // as in BeginPut
  uint64_t batch = 0;
  uint64_t prompt_tokens = 0;
  uint64_t max_predictions = 0;
  SC_MESSAGE(Admit, manifest, manifest_json, batch, prompt_tokens, max_predictions)
};

// The frame's payload is every item's whole segment, in order.
struct GotBlocks {
  std::vector<Found> blocks;           // one for each key
  std::vector<model::FileRead> reads;  // all of some of the hits
  std::vector<uint32_t> block_of;      // for each read, ascending
  SC_MESSAGE(GotBlocks, blocks, reads, block_of)
};

// Like LookupBlocks, and small hits come with the answer.
struct GetBlocks {
  using Reply = GotBlocks;
  Digest manifest{};
  std::vector<std::string> keys;
  uint32_t lease_ms = 0;
  uint32_t wait_ms = 0;
  bool is_reported = false;
  SC_MESSAGE(GetBlocks, manifest, keys, lease_ms, wait_ms, util::Trailing{is_reported})
};

struct ReleaseAll {
  std::vector<LeaseId> leases;
  SC_MESSAGE(ReleaseAll, leases)
};

struct BlockPlan {
  std::vector<uint64_t> reused_tokens;  // for each block: all of its tokens if it is stored, or else 0
  SC_MESSAGE(BlockPlan, reused_tokens)
};

// Begins one put of several keyed blocks, whose manifest has only append-only rows.
struct BeginBlocks {
  using Reply = BlockPlan;
  Digest manifest{};
  std::string manifest_json;  // as in BeginPut
  std::vector<model::BlockName> blocks;
  PutTerms terms;
  SC_MESSAGE(BeginBlocks, manifest, manifest_json, blocks, util::Trailing{terms})
};

struct WriteBlocks {
  std::vector<model::Piece> pieces;
  std::vector<uint32_t> blocks;  // for each piece
  uint64_t payload_checksum = 0;
  SC_MESSAGE(WriteBlocks, pieces, blocks, payload_checksum)
};

struct CommittedBlocks {
  std::vector<model::PutSize> blocks;
  SC_MESSAGE(CommittedBlocks, blocks)
};

struct CommitBlocks {
  using Reply = CommittedBlocks;
  bool sync = false;
  SC_MESSAGE(CommitBlocks, sync)
};

struct BlockReads {
  uint32_t blocks = 0;                 // how many of the first leases it has, each whole
  std::vector<model::FileRead> files;  // as in a ReadBatch
  std::vector<uint32_t> block_of;      // for each of those, its place among the leases
  SC_MESSAGE(BlockReads, blocks, files, block_of)
};

// Reads as many whole hits as fit in a batch. It stops before one with a fault, which a Read then names.
struct ReadBlocks {
  using Reply = BlockReads;
  std::vector<LeaseId> leases;
  Digest manifest{};
  std::vector<uint32_t> tensors;
  Delivery delivery = Delivery::Inline;
  SC_MESSAGE(ReadBlocks, leases, manifest, tensors, delivery)
};

// A ring is memory that a connection's two ends share. Its writes take the slots in turn, from the first.
constexpr uint64_t kRingSlots = 4;
constexpr uint64_t kRingSlotBytes = model::kMaxPieceBytes;
constexpr uint64_t kRingBytes = kRingSlots * kRingSlotBytes;
// When the daemon answers a write, it has finished with all but this many of the latest.
constexpr uint64_t kRingWritesUnderWay = 2;

// It comes with the descriptor of a memfd that can't shrink.
struct Ring {
  uint8_t reserved = 0;
  SC_MESSAGE(Ring, reserved)
};

// Replaces any ring that the connection has.
struct OpenRing {
  using Reply = Ring;
  uint8_t reserved = 0;
  SC_MESSAGE(OpenRing, reserved)
};

// A Write or a WriteBlocks whose payload lies in the ring's next slot. The client needn't wait for the
// answer.
struct WriteInRing {
  using Reply = Done;
  std::vector<model::Piece> pieces;
  std::vector<uint32_t> blocks;  // for each piece; empty unless the put is a batch
  uint32_t payload_bytes = 0;
  SC_MESSAGE(WriteInRing, pieces, blocks, payload_bytes)
};

struct Changes {
  std::vector<Change> changes;
  bool is_current = false;  // no more are waiting
  SC_MESSAGE(Changes, changes, is_current)
};

// A connection has one feed. A request for other manifests or another salt starts it again.
struct ReadFeed {
  using Reply = Changes;
  std::vector<Digest> manifests;
  std::string salt;
  SC_MESSAGE(ReadFeed, manifests, salt)
};

enum class HintAction : uint8_t { Prefetch = 0, Retain = 1, Release = 2 };

struct Hinted {
  uint64_t tokens = 0;  // of what is stored here
  SC_MESSAGE(Hinted, tokens)
};

struct Hint {
  using Reply = Hinted;
  HintAction action = HintAction::Prefetch;
  std::string name;  // of the retention
  uint32_t duration_ms = 0;
  std::vector<Digest> manifests;
  Prompt prompt;
  std::vector<std::string> keys;  // with any, there is one manifest, and the prompt is ignored
  SC_MESSAGE(Hint, action, name, duration_ms, manifests, prompt, keys)
};

// A hit that another daemon may read, with what it needs to store it.
struct Export {
  uint64_t tokens = 0;   // zero for keyed blocks
  uint32_t batches = 0;  // with none, there is nothing to read or to close
  LeaseId id{};
  SC_MESSAGE(Export, tokens, batches, id)
};

// It fails with Busy while the daemon serves as many as it may.
struct OpenExport {
  using Reply = Export;
  Digest proof{};  // that the sender is in the fleet, and has applied the same clears and evictions
  std::vector<Digest> manifests;
  Prompt prompt;
  uint64_t min_tokens = 0;  // a shorter hit is of no use
  uint64_t max_tokens = 0;
  uint32_t align = 1;
  std::vector<uint64_t> held_tokens;  // for each manifest: the sender has those rows
  std::vector<std::string> keys;      // with any, there is one manifest, and the prompt is ignored
  std::vector<Digest> listed_nodes;   // the directory's entries that led here, which may be stale
  SC_MESSAGE(OpenExport, proof, manifests, prompt, min_tokens, max_tokens, align, held_tokens, keys,
             listed_nodes)
};

// The frame's payload is each block's segments, in the order of their offsets.
struct ExportBatch {
  std::vector<uint32_t> subjects;  // for each block, the place of its manifest or its key in the request
  int64_t idle_us = 0;             // the longest that one has gone unused
  std::string footers;             // as in a bucket's objects
  SC_MESSAGE(ExportBatch, subjects, idle_us, footers)
};

// From any connection in the namespace.
struct ReadExport {
  using Reply = ExportBatch;
  LeaseId id{};
  uint32_t batch = 0;
  SC_MESSAGE(ReadExport, id, batch)
};

// From the connection that opened it. It also ends with that connection.
struct CloseExport {
  std::optional<uint32_t> damaged_batch;  // the daemon checks it before it drops anything
  SC_MESSAGE(CloseExport, damaged_batch)
};

// From any connection in the namespace.
struct ReportOutcome {
  Digest manifest{};
  Outcome outcome;
  SC_MESSAGE(ReportOutcome, manifest, outcome.request, outcome.prompt_tokens, outcome.engine_cached_tokens,
             outcome.restored_tokens, outcome.restore_seconds, outcome.prefill_tokens,
             outcome.prefill_seconds)
};

#undef SC_MESSAGE

// Defined for each message above, in one file, so that few files compile cereal.
template <class Message>
std::string encode(const Message& message);
template <class Message>
Result<Message> decode(util::Bytes bytes);

}  // namespace statecache::protocol
