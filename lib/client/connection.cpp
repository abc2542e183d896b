#include "client/connection.h"

#include <vector>

namespace statecache::client {
namespace {

constexpr size_t kMaxFailureBytes = 4096;
constexpr size_t kSkipBufferBytes = 256 << 10;

Error failure_in(std::string_view message) {
  const auto failure = protocol::decode<protocol::Failure>(util::as_bytes(message));
  if (!failure) {
    return failure.error();
  }
  const bool known = failure->code >= ErrorCode::InvalidArgument && failure->code <= ErrorCode::Internal;
  return {known ? failure->code : ErrorCode::Internal,
          util::printable(std::string_view(failure->message).substr(0, kMaxFailureBytes))};
}

}  // namespace

Result<std::unique_ptr<Connection>> Connection::open(const Route& route, protocol::Hello hello,
                                                     const Deadline& deadline) {
  SC_ASSIGN(hello.credential, route.token());
  SC_ASSIGN(Socket socket, route.connect(deadline));
  return open(std::move(socket), std::move(hello), deadline);
}

Result<std::unique_ptr<Connection>> Connection::open(Socket socket, protocol::Hello hello,
                                                     const Deadline& deadline) {
  std::unique_ptr<Connection> connection(new Connection(std::move(socket)));
  SC_ASSIGN(const protocol::Welcome welcome, connection->call(hello, deadline));
  if (welcome.version != protocol::kProtocolVersion) {
    return util::fail(ErrorCode::VersionMismatch, "{} speaks protocol version {}, and this client version {}",
                      connection->socket_.name(), welcome.version, protocol::kProtocolVersion);
  }
  connection->features_ = welcome.features & hello.features;
  connection->credential_ = std::move(hello.credential);
  return connection;
}

Status Connection::send_frame(std::string_view frame, util::Bytes payload, const Deadline& deadline) {
  if (!in_step_ || payload_left_bytes_ > 0) {
    return util::fail(ErrorCode::Unavailable, "the connection to the daemon broke earlier");
  }
  in_step_ = false;
  Status sent = socket_.send(util::as_bytes(frame), payload, deadline);
  if (!sent && sent.error().code == ErrorCode::Unavailable) {
    // The daemon may have said why before it closed.
    auto last = receive_frame(Deadline::now(), nullptr);
    for (size_t left = unanswered_writes_.size();
         left > 0 && last && last->header.type == protocol::MessageType::Done; --left) {
      last = receive_frame(Deadline::now(), nullptr);
    }
    if (last && last->header.type == protocol::MessageType::Failure) {
      return failure_in(last->message);
    }
  }
  in_step_ = sent.has_value();
  return sent;
}

Result<Connection::Frame> Connection::receive_frame(const Deadline& deadline, PassedFds* passed) {
  Frame frame;
  SC_TRY(socket_.receive(std::as_writable_bytes(std::span(&frame.header, 1)), deadline, passed));
  SC_TRY(protocol::check_header(frame.header));
  frame.message.resize(frame.header.message_bytes);
  SC_TRY(socket_.receive(std::as_writable_bytes(std::span(frame.message)), deadline));
  SC_TRY(protocol::check_message(frame.header, util::as_bytes(frame.message)));
  return frame;
}

Result<std::string> Connection::receive_reply(protocol::MessageType expected, uint32_t request_id,
                                              const Deadline& deadline, PassedFds* passed) {
  in_step_ = false;
  SC_ASSIGN(Frame frame, receive_frame(deadline, passed));
  const protocol::FrameHeader& header = frame.header;
  if (header.type == protocol::MessageType::Failure) {
    Error error = failure_in(frame.message);
    in_step_ = header.request_id == request_id && error.code != ErrorCode::Protocol;
    return error;
  }
  if (header.type != expected || header.request_id != request_id) {
    return reject(fmt::format("it has type {} and request id {}, expected {} and {}",
                              static_cast<int>(header.type), header.request_id, static_cast<int>(expected),
                              request_id));
  }
  const size_t received = passed == nullptr ? 0 : passed->fds.size();
  if (header.descriptors != received && (passed == nullptr || !passed->truncated)) {
    return reject(fmt::format("{} descriptors came with it, expected {}", received, header.descriptors));
  }
  payload_left_bytes_ = header.payload_bytes;
  return std::move(frame.message);
}

Result<bool> Connection::open_ring(const Deadline& deadline) {
  if (ring_ || (features_ & protocol::kFeatureRing) == 0) {
    return has_ring();
  }
  PassedFds passed;
  const auto opened = call(protocol::OpenRing{}, deadline, &passed);
  if (!opened && (opened.error().code != ErrorCode::Busy || !is_reusable())) {
    return opened.error();
  }
  if (opened && passed.fds.size() == 1) {
    if (auto ring =
            protocol::RingMemory::map(passed.fds.front().get(), protocol::RingMemory::Access::Write)) {
      ring_ = *std::move(ring);
    }
  }
  return has_ring();
}

Result<util::MutableBytes> Connection::next_slot(const Deadline& deadline) {
  SC_TRY(receive_answers(protocol::kRingSlots - protocol::kRingWritesUnderWay - 1, deadline));
  return ring_->slot_of(ring_writes_);
}

Status Connection::send_slot(const protocol::WriteInRing& write, const Deadline& deadline) {
  unanswered_writes_.reserve(protocol::kRingSlots);  // nothing may throw once it is sent
  SC_TRY(send(write, deadline));
  unanswered_writes_.push_back(request_id_);
  ++ring_writes_;
  return {};
}

Status Connection::receive_answers(size_t max_left, const Deadline& deadline) {
  while (unanswered_writes_.size() > max_left) {
    SC_TRY(receive_reply(protocol::MessageType::Done, unanswered_writes_.front(), deadline, nullptr));
    unanswered_writes_.erase(unanswered_writes_.begin());
    in_step_ = true;
  }
  return {};
}

Status Connection::receive_payload(util::MutableBytes bytes, const Deadline& deadline) {
  if (bytes.size() > payload_left_bytes_) {
    return reject("its payload ends before its segments do");
  }
  in_step_ = false;
  SC_TRY(socket_.receive(bytes, deadline));
  payload_left_bytes_ -= bytes.size();
  in_step_ = true;
  return {};
}

Status Connection::skip_payload(const Deadline& deadline) {
  std::vector<std::byte> buffer(std::min<uint64_t>(payload_left_bytes_, kSkipBufferBytes));
  while (payload_left_bytes_ > 0) {
    SC_TRY(deadline.check("reading"));
    SC_TRY(receive_payload(std::span(buffer).first(std::min<uint64_t>(payload_left_bytes_, buffer.size())),
                           deadline));
  }
  return {};
}

Result<protocol::PutTerms> Connection::terms_of(const PutOptions& options) const {
  if (options.time_to_live.count() < 0) {
    return util::invalid("time_to_live is {} ms, expected at least 0", options.time_to_live.count());
  }
  if ((features_ & protocol::kFeaturePutTerms) != 0) {
    return protocol::PutTerms{static_cast<uint64_t>(options.time_to_live.count()), options.user_salt};
  }
  if (options.time_to_live.count() > 0) {
    return util::fail(ErrorCode::VersionMismatch, "this daemon can't give a put a time to live; upgrade it");
  }
  return protocol::PutTerms();
}

Error Connection::reject(std::string_view fault) {
  give_up();
  return malformed_reply(fault);
}

}  // namespace statecache::client
