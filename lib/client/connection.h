// One connection to the data socket. It has one request in flight, or a few writes. For one thread at a time.
#pragma once

#include <memory>

#include "client/process.h"
#include "client/route.h"
#include "protocol/frame.h"
#include "protocol/ring.h"
#include "statecache/client.h"
#include "util/try.h"

namespace statecache::client {

inline Error malformed_reply(std::string_view fault) {
  return util::fail(ErrorCode::Protocol, "malformed reply from the daemon: {}", fault);
}

class Connection {
 public:
  // Connects and exchanges the hello, to which it adds the route's token.
  static Result<std::unique_ptr<Connection>> open(const Route& route, protocol::Hello hello,
                                                  const Deadline& deadline);
  static Result<std::unique_ptr<Connection>> open(Socket socket, protocol::Hello hello,
                                                  const Deadline& deadline);

  // Sends a request and takes its reply's message. Any payload must then be received or skipped.
  template <class Request>
  Result<typename Request::Reply> call(const Request& request, const Deadline& deadline,
                                       PassedFds* passed = nullptr) {
    using Reply = typename Request::Reply;
    SC_TRY(send(request, deadline));
    SC_ASSIGN(const std::string message, receive_reply(Reply::kType, request_id_, deadline, passed));
    auto reply = protocol::decode<Reply>(util::as_bytes(message));
    in_step_ = reply.has_value();
    return reply;
  }

  // For requests that are never answered.
  template <class Request>
  Status send(const Request& request, const Deadline& deadline, util::Bytes payload = {}) {
    request_id_ = request_id_ == UINT32_MAX ? 1 : request_id_ + 1;  // 0 marks an unasked Failure
    return send_frame(protocol::make_frame(request, request_id_, payload.size()), payload, deadline);
  }

  // Whether it has a ring now. One is opened if the daemon offers them and both sides have the room.
  Result<bool> open_ring(const Deadline& deadline);
  bool has_ring() const { return ring_.has_value(); }
  // Waits until the daemon has finished with the slot of the next write.
  Result<util::MutableBytes> next_slot(const Deadline& deadline);
  Status send_slot(const protocol::WriteInRing& write, const Deadline& deadline);
  // No other request may follow writes in the ring before this.
  Status finish_slots(const Deadline& deadline) { return receive_answers(0, deadline); }

  // Never waits. If Abort can't be sent at once, the pool closes the connection, which also ends the put.
  void abort_put() noexcept {
    (void)without_exceptions([&] { return send(protocol::Abort{}, Deadline::now()); });
  }

  uint64_t payload_left_bytes() const { return payload_left_bytes_; }
  Status receive_payload(util::MutableBytes bytes, const Deadline& deadline);
  Status skip_payload(const Deadline& deadline);

  // Gives up a connection whose peer sent something wrong.
  void give_up() { in_step_ = false; }
  Error reject(std::string_view fault);

  // Whether the next request may follow: no fault, no timeout and no reply unread or half read.
  bool is_reusable() const { return in_step_ && payload_left_bytes_ == 0 && unanswered_writes_.empty(); }
  // Whether an idle connection still has its daemon, and belongs to this process.
  bool is_alive() const { return socket_.is_quiet(); }

  // A lease ends with its connection, so each Hit holds a copy of this, which keeps it in the pool.
  std::shared_ptr<const void> lease_token() const { return lease_token_; }
  bool holds_leases() const { return lease_token_.use_count() > 1; }

  // What its hello presented.
  const std::string& credential() const { return credential_; }

  bool passes_descriptors() const { return (features_ & protocol::kFeatureDescriptors) != 0; }
  bool shares_descriptors() const { return (features_ & protocol::kFeatureSharedDescriptors) != 0; }
  bool takes_block_batches() const { return (features_ & protocol::kFeatureBlockBatches) != 0; }
  bool has_exports() const { return (features_ & protocol::kFeatureExports) != 0; }
  bool takes_outcomes() const { return (features_ & protocol::kFeatureOutcomes) != 0; }
  // What a put with those options tells this daemon. State must never outlive its time to live unnoticed.
  Result<protocol::PutTerms> terms_of(const PutOptions& options) const;
  Status check_feeds_and_hints() const {
    if ((features_ & protocol::kFeatureFeedsAndHints) == 0) {
      return util::fail(ErrorCode::VersionMismatch, "this daemon has neither feeds nor hints; upgrade it");
    }
    return {};
  }
  // Whether the daemon's file system takes RWF_NOWAIT, as far as is known.
  bool has_nowait() const { return has_nowait_; }
  void note_no_nowait() { has_nowait_ = false; }

 private:
  struct Frame {
    protocol::FrameHeader header;
    std::string message;
  };

  explicit Connection(Socket socket) : socket_(std::move(socket)) {}

  Status send_frame(std::string_view frame, util::Bytes payload, const Deadline& deadline);
  Result<Frame> receive_frame(const Deadline& deadline, PassedFds* passed);
  Result<std::string> receive_reply(protocol::MessageType expected, uint32_t request_id,
                                    const Deadline& deadline, PassedFds* passed);
  Status receive_answers(size_t max_left, const Deadline& deadline);

  Socket socket_;
  std::string credential_;
  std::shared_ptr<const void> lease_token_ = std::make_shared<char>();
  std::optional<protocol::RingMemory> ring_;
  uint64_t ring_writes_ = 0;
  std::vector<uint32_t> unanswered_writes_;  // their request ids, oldest first
  uint64_t features_ = 0;
  uint64_t payload_left_bytes_ = 0;
  uint32_t request_id_ = 0;
  bool in_step_ = true;  // false during an exchange, so that any early exit leaves it false
  bool has_nowait_ = true;
};

}  // namespace statecache::client
