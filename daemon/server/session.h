// What one data connection's messages mean. It knows nothing of sockets, and any call but handle_at_once()
// may wait for the disk. Writes may overlap each other; no other calls overlap.
#pragma once

#include "daemon/peer.h"
#include "daemon/service.h"
#include "protocol/frame.h"

namespace statecache::daemon {

// Hashing a prompt of this size holds up the other connections of its thread for about 0.2 ms.
constexpr size_t kMaxQuickMessageBytes = 256 << 10;

struct Reply;

// A lookup that is answered once its fetch has ended, or at the deadline.
struct Deferral {
  std::shared_ptr<remote::Wait> wait;
  std::chrono::steady_clock::time_point deadline;
  std::function<Result<Reply>()> answer;
};

struct Reply {
  // A run of the payload, from one of the files.
  struct FileBytes {
    size_t file = 0;
    uint64_t offset = 0;
    uint64_t bytes = 0;
  };

  std::string frame;  // empty for a request that isn't answered
  std::vector<util::UniqueFd> files;
  bool passes_files = false;
  std::vector<FileBytes> payload;
  bool closes = false;               // the stream can't be followed any further
  std::optional<Deferral> deferral;  // in place of all the rest
};

// It closes the connection after a fault in the protocol.
Reply failure_reply(const Error& error, uint32_t request_id);

protocol::Found to_wire(store::LookupResult found);

// Gives the reply the batch's files, and its segments as the payload. Returns their size.
uint64_t attach_payload(store::ReadBatch& batch, Reply& reply);

class Session {
 public:
  Session(Service& service, Peer peer);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  // For every message but a write.
  Reply handle(const protocol::FrameHeader& header, util::Bytes message);
  // The same, if that takes neither long nor the disk. Otherwise it gives nothing, and has no effect.
  std::optional<Reply> handle_at_once(const protocol::FrameHeader& header, util::Bytes message);
  // For a deferred reply, once the wait is over.
  Reply resume(const protocol::FrameHeader& header, const Deferral& deferral);
  // A fault is kept for Commit to report.
  void write(protocol::MessageType type, util::Bytes message, util::Bytes payload);
  // The same for a WriteInRing. The client can still change the slot.
  void write_slot(util::Bytes message, util::Bytes slot);
  // Ends the put, the feed and the leases.
  void close();

  bool is_greeted() const { return client_ != nullptr; }
  // Whether the client is another daemon.
  bool is_peer() const { return (features_ & protocol::kFeatureExports) != 0; }
  bool may_have_ring() const { return (features_ & protocol::kFeatureRing) != 0 && right() == Right::Write; }
  // Nothing unless a put is open.
  std::optional<std::chrono::steady_clock::time_point> put_began() const {
    return put_ ? std::optional(put_began_) : std::nullopt;
  }

 private:
  struct TracedPut {
    Manifest manifest;
    Prompt prompt;
  };

  Result<Reply> dispatch(const protocol::FrameHeader& header, util::Bytes message);
  template <class Request>
  Result<Reply> answer(uint32_t request_id, util::Bytes message);

  Result<protocol::Welcome> serve(const protocol::Hello& hello);
  Result<protocol::Found> serve(const protocol::Attach& attach);
  Result<protocol::Done> serve(const protocol::ReportDamage& report);
  Result<protocol::Admitted> serve(const protocol::Admit& admit);
  Result<protocol::PutPlan> serve(protocol::BeginPut&& begin);
  Result<protocol::BlockPlan> serve(const protocol::BeginBlocks& begin);
  Result<protocol::Committed> serve(const protocol::Commit& commit);
  Result<protocol::CommittedBlocks> serve(const protocol::CommitBlocks& commit);
  Result<protocol::Changes> serve(protocol::ReadFeed&& request);
  using BeginWith = std::function<Result<std::unique_ptr<store::Put>>(const Manifest&)>;
  Status begin_put(const Digest& manifest_id, const std::string& manifest_json, const BeginWith& begin);
  Result<std::vector<model::PutSize>> commit_put(bool sync);
  Result<Reply> read(uint32_t request_id, util::Bytes message);
  Result<Reply> read_blocks(uint32_t request_id, util::Bytes message);
  Status check_delivery(protocol::Delivery delivery) const;
  // `make_message` is called once the batch has given up its files.
  template <class MakeMessage>
  Reply reply_with_batch(store::ReadBatch& batch, protocol::Delivery delivery, uint32_t request_id,
                         const MakeMessage& make_message);
  Reply conclude(const protocol::FrameHeader& header, const std::function<Result<Reply>()>& answer);

  Result<protocol::Export> serve(protocol::OpenExport&& request);
  Result<Reply> read_export(uint32_t request_id, util::Bytes message);

  // session_lookups.cpp
  using Clock = std::chrono::steady_clock;
  Result<Reply> lookup(uint32_t request_id, util::Bytes message);
  Result<std::optional<Reply>> lookup_in_memory(uint32_t request_id, util::Bytes message);
  Result<Reply> lookup_blocks(const protocol::FrameHeader& header, util::Bytes message);
  Reply reply_with_small_blocks(const Digest& manifest, std::vector<store::LookupResult> results,
                                uint32_t request_id);
  Reply reply_with(store::LookupResult found, const store::LookupRequest& request, uint64_t request_number,
                   uint32_t request_id, Clock::time_point started);
  Result<Reply> answer_or_defer(remote::Fetch fetch, Clock::time_point started, uint32_t wait_ms,
                                std::function<Result<Reply>()> answer);
  Result<protocol::Hinted> serve(protocol::Hint&& hint);
  Result<uint64_t> prefetch(const store::HintSubject& subject);
  // Null unless lookups may go there.
  remote::Tier* usable_tier() const;
  void count_lookups(std::span<const store::LookupResult> results, const usage::Totals& counted);
  void count_restored(const Digest& manifest, const store::ReadBatch& batch);
  void credit(const usage::Totals& counted);
  usage::Series series_of(const Digest& manifest) const {
    return {manifest, caller_.namespace_name, caller_.name};
  }
  std::chrono::milliseconds time_to_live() const;
  void note_hits(std::span<const store::LookupResult> results);

  // By the grants as they are now, so that a reload reaches open connections.
  Right right() const;
  // Counts and logs it. It doesn't tell the client whether the namespace exists.
  Error refuse(Right held) const;

  Result<Manifest> manifest_of(const Digest& id, const std::string& json);
  // Does nothing after a fault, and keeps the first.
  void attempt_write(const std::function<Status()>& write);
  void end_put();

  Service& service_;
  store::Store& store_;
  store::Caller caller_;
  Peer peer_;
  std::optional<Digest> token_digest_;
  uint64_t features_ = 0;
  ClientRecord* client_ = nullptr;
  std::optional<Manifest> last_manifest_;

  std::unique_ptr<store::Feed> feed_;
  protocol::ReadFeed feed_request_;  // what it was opened for

  std::unique_ptr<store::Put> put_;
  std::chrono::steady_clock::time_point put_began_;
  std::optional<TracedPut> traced_put_;  // while a trace is recorded
  bool put_is_exact_ = true;
  util::Guarded<Status> written_;
};

}  // namespace statecache::daemon
