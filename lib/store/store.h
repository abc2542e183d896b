// The store, as the daemon sees it. Thread-safe. Any call may wait for the disk, so none belongs on a thread
// that moves messages. Puts and ReadBatches must be destroyed before their Store.
#pragma once

#include <array>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "statecache/admission.h"
#include "statecache/manifest.h"
#include "statecache/prompt.h"
#include "store/settings.h"
#include "store/stats.h"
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
constexpr size_t kMaxPutFiles = 1 << 18;
constexpr size_t kMaxWritePieces = 4096;
constexpr size_t kMaxOpenSegments = 1 << 21;  // of one put, in files that aren't whole yet
// Bounds on one ReadBatch.
constexpr size_t kMaxBatchFiles = 32;
constexpr size_t kMaxBatchSegments = 4096;
constexpr uint64_t kMaxBatchBytes = 64 << 20;

struct Caller {
  uint64_t connection = 0;  // its leases end with disconnect()
  std::string namespace_name;
  std::string name;  // recorded as the writer
};

struct LookupRequest {
  std::vector<Digest> manifests;
  Prompt prompt;
  uint64_t max_tokens = UINT64_MAX;
  uint32_t align = 1;
  std::chrono::milliseconds lease{0};  // zero: a probe
};

struct BlockLookupRequest {
  Digest manifest{};
  std::vector<std::string> keys;
  std::chrono::milliseconds lease{0};  // zero: a probe
};

// What a put stores the state of.
using PutSubject = std::variant<Prompt, model::BlockName>;

// Names a stored prefix, also across a restart.
struct PrefixRef {
  Digest node{};  // the one that it ends in
  uint64_t tokens = 0;
  bool is_keyed = false;
};

struct Found {
  Match match;
  LeaseId lease{};                             // zeros for a miss or a probe
  std::vector<std::vector<uint32_t>> omitted;  // with a lease, for each manifest: what its checkpoint lacks
  uint64_t wanted_tokens = 0;                  // for hit rates; an absent keyed block counts as a full one
  std::vector<PrefixRef> prefixes;             // with a lease, for each manifest: what the hit consists of
};

struct ReadRequest {
  LeaseId lease{};
  Digest manifest{};
  model::Range tokens;
  std::vector<uint32_t> tensors;
  model::ReadCursor cursor;
  bool warm = false;  // bring the segments into the page cache first
};

struct ReadBatch {
  std::vector<model::FileRead> files;
  std::vector<util::UniqueFd> descriptors;  // read-only, one for each file
  std::optional<model::ReadCursor> next;
};

struct Committed {
  PrefixRef prefix;
  uint64_t stored_bytes = 0;
  uint64_t exact_segments = 0;
  bool non_finite = false;  // it held a NaN or an infinity
};

// Nothing is visible before commit(), and destroying it earlier leaves nothing behind.
class Put {
 public:
  virtual ~Put() = default;

  virtual uint64_t reused_tokens() const = 0;
  virtual const std::vector<model::TensorRows>& missing() const = 0;  // by tensor, then by row

  // `payload` is the pieces' bytes in order. Calls may overlap each other, but not commit(). After a
  // failure, the put can only be destroyed.
  virtual Status write(std::span<const model::Piece> pieces, util::Bytes payload) = 0;
  virtual Result<Committed> commit(bool sync) = 0;
};

struct StoreOptions {
  std::string data_dir;
  Settings settings;
  // Without, no thread is started, and syncing, expiry and repair happen only in maintain().
  bool background = true;
};

struct Parts;

class Store {
 public:
  // Returns once it can serve lookups.
  static Result<std::unique_ptr<Store>> open(const StoreOptions& options);
  // Syncs everything, recency too.
  ~Store();

  // A hit below `min_tokens` takes no lease and counts for nothing, since the caller will ask again.
  Result<Found> lookup(const Caller& caller, const LookupRequest& request, uint64_t min_tokens = 0);
  // A result for each key, with a lease of its own. A block is found whole or not at all.
  Result<std::vector<Found>> lookup_blocks(const Caller& caller, const BlockLookupRequest& request);
  Result<Found> attach(const Caller& caller, const LeaseId& lease, const Digest& manifest);
  void release(const Caller& caller, const LeaseId& lease);
  void disconnect(const Caller& caller);

  // A file that turns out to be missing or cut short is dropped, and the read fails with Damaged.
  Result<ReadBatch> read(const Caller& caller, const ReadRequest& request);
  // Drops the file if it really is damaged.
  Status report_damage(const Caller& caller, const LeaseId& lease, uint64_t file_id);

  // Only if the caller's namespace holds state under it.
  std::optional<Manifest> find_manifest(const Caller& caller, const Digest& id);
  // Checks the offers, and reserves the space.
  Result<std::unique_ptr<Put>> begin_put(const Caller& caller, const Manifest& manifest, PutSubject subject,
                                         std::span<const model::Offer> offers);

  // Whether the state of such a request would be taken now. It evicts and reserves nothing.
  Result<Admission> admit(const Caller& caller, const Manifest& manifest, const CaptureRequestShape& request);

  // It touches no disk.
  Stats stats();

  // One round of background work.
  void maintain();

 private:
  friend class Control;
  friend class Exchange;
  explicit Store(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace statecache::store
