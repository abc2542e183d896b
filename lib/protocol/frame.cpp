#include "protocol/frame.h"

#include "util/checksum.h"
#include "util/fail.h"

namespace statecache::protocol {
namespace {

util::Bytes bytes_of(const FrameHeader& header) {
  return std::as_bytes(std::span(&header, 1));
}

uint64_t frame_checksum(const FrameHeader& header, util::Bytes message) {
  return util::checksum(message, util::checksum(bytes_of(header).first(offsetof(FrameHeader, checksum))));
}

}  // namespace

std::string frame_bytes(FrameHeader header, std::string_view message) {
  header.message_bytes = static_cast<uint32_t>(message.size());
  header.checksum = frame_checksum(header, util::as_bytes(message));
  std::string frame;
  frame.reserve(sizeof header + message.size());
  frame.append(util::as_text(bytes_of(header))).append(message);
  return frame;
}

Status check_header(const FrameHeader& header) {
  if (header.magic != kFrameMagic) {
    return util::fail(
        ErrorCode::Protocol,
        "malformed frame: its magic is {:#010x}, expected {:#010x}; is this a statecache data socket?",
        header.magic, kFrameMagic);
  }
  if (header.message_bytes > kMaxMessageBytes) {
    return util::fail(ErrorCode::Protocol, "malformed frame: message_bytes is {}, expected at most {}",
                      header.message_bytes, kMaxMessageBytes);
  }
  if (header.descriptors > kMaxBatchFiles) {
    return util::fail(ErrorCode::Protocol, "malformed frame: descriptors is {}, expected at most {}",
                      header.descriptors, kMaxBatchFiles);
  }
  const bool has_segments = header.type == MessageType::ReadBatch || header.type == MessageType::GotBlocks ||
                            header.type == MessageType::BlockReads || header.type == MessageType::ExportBatch;
  const uint64_t max_payload = is_write(header.type) ? kMaxWritePayloadBytes
                               : has_segments        ? kMaxBatchSegments * 4 * model::kMaxPieceBytes
                                                     : 0;
  if (header.payload_bytes > max_payload) {
    return util::fail(ErrorCode::Protocol, "malformed frame: payload_bytes is {}, expected at most {}",
                      header.payload_bytes, max_payload);
  }
  return {};
}

Status check_message(const FrameHeader& header, util::Bytes message) {
  if (frame_checksum(header, message) != header.checksum) {
    return util::fail(ErrorCode::Protocol, "malformed frame: its checksum doesn't match");
  }
  return {};
}

}  // namespace statecache::protocol
