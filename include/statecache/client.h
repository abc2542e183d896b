// The client of statecached.
//
// Every call has a deadline and reports failure as a value, an absent daemon included. Connections
// are opened on demand and again after a fault. A Client may be shared between threads and used on both
// sides of a fork. A Hit or a Put may outlive its Client.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "statecache/admission.h"
#include "statecache/change.h"
#include "statecache/error.h"
#include "statecache/manifest.h"
#include "statecache/outcome.h"
#include "statecache/prompt.h"
#include "statecache/tensor_view.h"

namespace statecache {

// The time that one call may take. Left out, it is the ClientOptions' timeout for that kind of call.
using Timeout = std::optional<std::chrono::milliseconds>;

struct ClientOptions {
  // A socket path, tls://host:port, tcp://host:port, or host:port, which means TLS if a tls_ option is set.
  // Empty: STATECACHE_ADDRESS, or else the daemon's default socket.
  std::string address;
  // Empty: STATECACHE_NAMESPACE, or else "default".
  std::string namespace_name;
  // Shown to operators, and recorded as the writer of what this client stores. Give each replica its own.
  // Empty: STATECACHE_CLIENT_NAME, or else the program's name.
  std::string name;
  std::chrono::milliseconds lookup_timeout{5'000};     // calls that move no tensors
  std::chrono::milliseconds transfer_timeout{60'000};  // reads and puts

  // Files, each read again for every new connection. Empty: STATECACHE_TOKEN_FILE, STATECACHE_TLS_CA,
  // STATECACHE_TLS_CERTIFICATE and STATECACHE_TLS_KEY.
  std::string token_file;       // it leaves this machine without TLS only for a tcp:// address
  std::string tls_ca;           // the PEM authorities to trust; with none, the system's
  std::string tls_certificate;  // a PEM chain, for a daemon that asks for one
  std::string tls_key;          // its PEM private key
};

struct LookupOptions {
  uint64_t max_tokens = std::numeric_limits<uint64_t>::max();  // engines pass the prompt's length - 1
  uint32_t align = 1;                                          // the hit is a multiple of this
  std::chrono::milliseconds lease{60'000};                     // each read starts this time again
  Timeout timeout;
  // A random number for the request, if Client::report() will tell what became of it. With 0, the daemon
  // counts every token that is read as restored.
  uint64_t request = 0;
};

struct ReadOptions {
  uint32_t part = 0;  // which of the lookup's manifests
  // The rows of tokens [begin_token, end_token) are read, as far as the hit has them. State is read whole.
  uint64_t begin_token = 0;
  uint64_t end_token = std::numeric_limits<uint64_t>::max();
  uint32_t threads = 1;  // the caller's included; at most 256
  // If set, tensors are read in the order given, and this is called with each one's index in that order
  // as soon as it is complete and valid. Calls never overlap, but may come from any of the threads.
  std::function<void(size_t)> on_tensor;
  Timeout timeout;
  bool packed = false;  // for read_stored: pass packed segments on as they are, and not as plain bf16
};

// A checksummed run of a tensor as it is stored: rows [first_row, first_row + rows), and of each the
// values [first_value, first_value + values).
struct StoredSegment {
  std::string_view tensor;
  uint64_t first_row = 0;
  uint64_t rows = 0;
  uint64_t first_value = 0;
  uint64_t values = 0;
  std::optional<CacheQuantType> type;  // nothing: exact, in the manifest's dtype
  std::span<const std::byte> bytes;    // valid during the callback
  // Unless this is None, `bytes` decode to transformed values. docs/codecs.md says how to undo that.
  Transform transform = Transform::None;
  std::span<const std::byte> parameters;  // for Centered: `values` means, as bf16
  bool is_packed = false;  // only on request: `bytes` are exact bf16 in the packed form of docs/codecs.md
};

// Unguessable. Any connection in the namespace can read by it.
using LeaseId = std::array<uint8_t, 16>;

// The result of a lookup, and a lease: the prefix stays readable until the Hit is destroyed or released,
// the lease expires or its connection breaks. A miss is a Hit of 0 tokens. Reads may run concurrently.
class Hit {
 public:
  Hit(Hit&&) noexcept;
  Hit& operator=(Hit&&) noexcept;
  ~Hit();

  uint64_t tokens() const { return match().tokens; }
  const Match& match() const;
  const LeaseId& lease_id() const;

  // False for a state tensor that isn't due yet or that its writer left out, and on a miss.
  bool has_tensor(std::string_view name, uint32_t part = 0) const;

  // Fills the buffers, one for each tensor wanted. A float tensor is converted to its buffer's float
  // dtype. A buffer is valid only once this succeeds, or on_tensor has reported it; after a failure,
  // discard the restore and look up again.
  Status read(std::span<const TensorBuffer> buffers, const ReadOptions& options = {}) const;

  // Passes on the verified segments of those tensors without decoding them, on the calling thread.
  Status read_stored(std::span<const std::string> tensors,
                     const std::function<void(const StoredSegment&)>& on_segment,
                     const ReadOptions& options = {}) const;

  // Ends the lease without waiting for the daemon. A Hit from attach() leaves that to the lease's owner. The
  // leases of small blocks from one get_blocks() end together, with the last.
  void release();

 private:
  friend class Client;
  struct State;
  explicit Hit(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// A tensor that the caller can supply, from that row to the prompt's end. State tensors have first_row 0.
struct TensorOffer {
  std::string name;
  uint64_t first_row = 0;
};

// Rows [begin_row, end_row) of a tensor that the store lacks. A state tensor is one row.
struct MissingRows {
  std::string name;
  uint64_t begin_row = 0;
  uint64_t end_row = 0;

  bool operator==(const MissingRows&) const = default;
};

struct PutOptions {
  bool sync = false;  // return only once the put, and the prefix that it reused, would survive power loss
  Timeout timeout;
  // What the put adds is removed once nobody has used it for this long. Zero leaves that to the daemon.
  std::chrono::milliseconds time_to_live{0};
  // The salt by which `statecache clear --salt` finds what the put adds. Empty: the prompt's own.
  std::string user_salt;
};

struct PutResult {
  uint64_t tokens = 0;         // the prompt's length
  uint64_t reused_tokens = 0;  // the prefix whose rows were stored already
  uint64_t sent_bytes = 0;
  uint64_t stored_bytes = 0;    // the payload that this put added
  uint64_t exact_segments = 0;  // stored exact, because their type couldn't hold the values

  bool operator==(const PutResult&) const = default;
};

// A put in progress, for one thread at a time. Nothing is visible before commit; destroying it
// earlier abandons it. After a failure every further call fails.
class Put {
 public:
  Put(Put&&) noexcept;
  Put& operator=(Put&&) noexcept;
  ~Put();

  const std::vector<MissingRows>& missing() const;

  // Sends those rows of the sources that are still missing. Any order will do.
  Status write(std::span<const TensorSource> sources, Timeout timeout = {});
  Result<PutResult> commit(Timeout timeout = {});

 private:
  friend class Client;
  struct State;
  explicit Put(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// One block of an engine that exposes hashes in place of tokens. Its tensors have the shapes of a prefix of
// that length. The sources are borrowed.
struct KeyedBlock {
  std::string key;      // opaque, 1 to 1,024 bytes. It must stand for all that the state depends on.
  std::string parent;   // the key of the block before it, if known, which is then evicted after it
  uint64_t tokens = 0;  // 1 to the manifest's block_tokens
  std::span<const TensorSource> sources;
};

struct BlockOptions {
  std::chrono::milliseconds lease{60'000};  // each read starts this time again
  Timeout timeout;
  bool is_reported = false;  // Client::report() will tell what was restored, so reads don't count
};

// A hit, and a buffer for each tensor that is wanted of it. Both are borrowed.
struct BlockBuffers {
  const Hit* hit = nullptr;
  std::span<const TensorBuffer> buffers;
};

struct BlockReadOptions {
  uint32_t threads = 1;  // as in ReadOptions; they share the blocks
  Timeout timeout;
};

// What a namespace holds under some manifests: a snapshot, and then each change. It has a connection of its
// own. For one thread at a time.
class Feed {
 public:
  Feed(Feed&&) noexcept;
  Feed& operator=(Feed&&) noexcept;
  ~Feed();

  // The next changes, without waiting for any. The first is a Reset, and so is the first after a failure,
  // after a restart of the daemon, or for a reader that has fallen behind.
  Result<std::vector<Change>> read(Timeout timeout = {});
  // Whether the last read() brought the reader up to date.
  bool is_current() const;

 private:
  friend class Client;
  struct State;
  explicit Feed(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

struct RetainOptions {
  std::chrono::milliseconds duration{300'000};  // at most an hour
  Timeout timeout;
};

class Client {
 public:
  // Connects on first use.
  explicit Client(ClientOptions options = {});

  // The longest prefix at which every tensor can be supplied.
  Result<Hit> lookup(const Manifest& manifest, const Prompt& prompt, const LookupOptions& options = {}) const;
  // The longest that suits all of the manifests, such as one for each rank.
  Result<Hit> lookup(std::span<const Manifest> manifests, const Prompt& prompt,
                     const LookupOptions& options = {}) const;

  // A lookup that takes no lease and leaves recency alone.
  Result<Match> probe(const Manifest& manifest, const Prompt& prompt,
                      const LookupOptions& options = {}) const;
  Result<Match> probe(std::span<const Manifest> manifests, const Prompt& prompt,
                      const LookupOptions& options = {}) const;

  // Opens one manifest's part of a lease that another client or process took.
  Result<Hit> attach(const LeaseId& lease, const Manifest& manifest, Timeout timeout = {}) const;

  // Sizes a request before anything is computed, and tells whether its state would be taken.
  Result<Admission> admit(const Manifest& manifest, const CaptureRequestShape& request,
                          Timeout timeout = {}) const;

  // Stores the state of the whole prompt atomically, and sends only what is missing. Every tensor with
  // rows needs a source; the state tensors, which make a checkpoint, come together or not at all.
  // Sources that start too late for what is stored give ErrorCode::MissingPrefix.
  Result<PutResult> put(const Manifest& manifest, const Prompt& prompt, std::span<const TensorSource> sources,
                        const PutOptions& options = {}) const;

  // The same in steps, for callers that produce tensors one at a time.
  Result<Put> begin_put(const Manifest& manifest, const Prompt& prompt, std::span<const TensorOffer> offers,
                        const PutOptions& options = {}) const;

  // Keyed blocks share nothing with prompts. Each is found whole or not at all, whatever became of the
  // others. For each key, its block's tokens, or 0. It takes no lease and leaves recency alone. With
  // `counts_losses`, the blocks that the store once had count as lost tokens in `statecache report`.
  Result<std::vector<uint64_t>> probe_blocks(const Manifest& manifest, std::span<const std::string> keys,
                                             Timeout timeout = {}, bool counts_losses = false) const;
  // For each key, a Hit to read its block from, or a miss. It takes at most 4,096 keys.
  Result<std::vector<Hit>> get_blocks(const Manifest& manifest, std::span<const std::string> keys,
                                      const BlockOptions& options = {}) const;
  // Reads each of this client's hits whole, as Hit::read() does, but with one request for many. After a
  // failure none of the buffers is valid.
  Status read_blocks(std::span<const BlockBuffers> blocks, const BlockReadOptions& options = {}) const;
  // Stores the blocks in order, each atomically; a key that is stored keeps its bytes. A failure leaves the
  // earlier ones stored.
  Result<std::vector<PutResult>> put_blocks(const Manifest& manifest, std::span<const KeyedBlock> blocks,
                                            const PutOptions& options = {}) const;

  // Follows those manifests. It gives the token ids only of the prompts with that salt.
  Feed watch(std::span<const Manifest> manifests, std::string salt = {}) const;

  // Hints. Each gives the tokens that it applied to, counts as no lookup, and leaves recency alone.
  //
  // Has what is stored of the prompt evicted only after all that isn't retained. A name, of 1 to 256 bytes,
  // stands for one retention in the namespace: using it again adds to that, and never shortens it. It fails
  // with NoSpace once the namespace retains its share.
  Result<uint64_t> retain(std::string_view name, std::span<const Manifest> manifests, const Prompt& prompt,
                          const RetainOptions& options = {}) const;
  Result<uint64_t> retain_blocks(std::string_view name, const Manifest& manifest,
                                 std::span<const std::string> keys, const RetainOptions& options = {}) const;
  // Ends a retention, if there is one.
  Status release(std::string_view name, Timeout timeout = {}) const;
  // Starts to bring the prompt's state into the page cache, and from the shared tier. It doesn't wait.
  Result<uint64_t> prefetch(std::span<const Manifest> manifests, const Prompt& prompt,
                            Timeout timeout = {}) const;
  Result<uint64_t> prefetch_blocks(const Manifest& manifest, std::span<const std::string> keys,
                                   Timeout timeout = {}) const;

  // Tells the daemon what became of a request. It never waits, and is lost if no daemon takes it soon.
  void report(const Manifest& manifest, const Outcome& outcome) const noexcept;

  // The socket's path or host:port that it connects to, whether that was given or is the default.
  std::string address() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace statecache
