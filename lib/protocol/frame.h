// A frame is a fixed header, a message, then raw tensor bytes.
#pragma once

#include <cstdint>
#include <string>

#include "protocol/messages.h"
#include "statecache/error.h"
#include "util/bytes.h"

namespace statecache::protocol {

constexpr uint32_t kFrameMagic = 0x48434353;  // "SCCH"
constexpr uint32_t kMaxMessageBytes = 48 << 20;
constexpr uint64_t kMaxWritePayloadBytes = model::kMaxPieceBytes;

// Its bytes in memory are its bytes on the wire.
struct FrameHeader {
  uint32_t magic = kFrameMagic;
  MessageType type = MessageType::Failure;
  uint16_t descriptors = 0;
  uint32_t request_id = 0;
  uint32_t message_bytes = 0;
  uint64_t payload_bytes = 0;
  uint64_t checksum = 0;  // of the fields above and the message
};
static_assert(sizeof(FrameHeader) == 32);

// The header and the message, ready to send. The payload follows them.
std::string frame_bytes(FrameHeader header, std::string_view message);

template <class Message>
std::string make_frame(const Message& message, uint32_t request_id, uint64_t payload_bytes = 0,
                       uint16_t descriptors = 0) {
  return frame_bytes({.type = Message::kType,
                      .descriptors = descriptors,
                      .request_id = request_id,
                      .payload_bytes = payload_bytes},
                     encode(message));
}

// Checks what can be checked before the message is read. After either of these fails, the stream can't
// be followed any further.
Status check_header(const FrameHeader& header);
Status check_message(const FrameHeader& header, util::Bytes message);

}  // namespace statecache::protocol
