#include "remote/bucket/object_body.h"

#include <zstd.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "codec/packing.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

constexpr size_t kLengthBytes = sizeof(uint32_t);

}  // namespace

std::vector<store::Range> code_planes_of(std::span<const store::BlockFooter> footers) {
  std::vector<store::Range> planes;
  uint64_t block_begin = 0;
  for (const store::BlockFooter& footer : footers) {
    const uint64_t begin = block_begin;
    for (const model::Segment& segment : footer.segments) {
      block_begin += segment.bytes;
      const codec::CodePlane plane =
          codec::code_plane_of(std::min<size_t>(segment.piece.value_count(), UINT32_MAX));
      if (segment.is_packed() && plane.bytes > 0 && plane.offset + plane.bytes <= segment.bytes) {
        const uint64_t offset = begin + segment.offset + plane.offset;
        planes.push_back({offset, offset + plane.bytes});
      }
    }
  }
  std::ranges::sort(planes, {}, &store::Range::begin);
  return planes;
}

Result<std::string> compress_codes(util::Bytes codes) {
  thread_local const std::unique_ptr<ZSTD_CCtx, size_t (*)(ZSTD_CCtx*)> context(ZSTD_createCCtx(),
                                                                                ZSTD_freeCCtx);
  if (context == nullptr) {
    return util::fail(ErrorCode::Busy, "there is no memory for compression");
  }
  // The gain is in the Huffman codes. Matches are mostly chance, and cost more than they save.
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel, 1);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_minMatch, 7);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_hashLog, 6);
  std::string frame(kLengthBytes + ZSTD_compressBound(codes.size()), '\0');
  const size_t bytes = ZSTD_compress2(context.get(), frame.data() + kLengthBytes, frame.size() - kLengthBytes,
                                      codes.data(), codes.size());
  if (ZSTD_isError(bytes) != 0) {
    return util::fail(ErrorCode::Busy, "can't compress: {}", ZSTD_getErrorName(bytes));
  }
  const auto length = static_cast<uint32_t>(bytes);
  std::memcpy(frame.data(), &length, kLengthBytes);
  frame.resize(kLengthBytes + bytes);
  frame.shrink_to_fit();
  return frame;
}

Status BodyExpander::write(util::Bytes bytes, const Sink& sink) {
  while (!planes_.empty() && !bytes.empty()) {
    if (offset_ < planes_.front().begin) {
      const util::Bytes plain =
          bytes.first(std::min<uint64_t>(bytes.size(), planes_.front().begin - offset_));
      SC_TRY(sink(plain));
      offset_ += plain.size();
      bytes = bytes.subspan(plain.size());
    } else {
      SC_TRY(take_frame(bytes, sink));
    }
  }
  return sink(bytes);
}

Status BodyExpander::take_frame(util::Bytes& bytes, const Sink& sink) {
  const auto fill_to = [&](size_t size) {
    const util::Bytes taken = bytes.first(std::min(bytes.size(), size - std::min(size, frame_.size())));
    frame_ += util::as_text(taken);
    bytes = bytes.subspan(taken.size());
    return frame_.size() >= size;
  };
  if (!fill_to(kLengthBytes)) {
    return {};
  }
  uint32_t length = 0;
  std::memcpy(&length, frame_.data(), kLengthBytes);
  const uint64_t code_bytes = planes_.front().size();
  if (length > ZSTD_compressBound(code_bytes)) {
    return util::fail(ErrorCode::Damaged, "a segment's compressed codes are too long");
  }
  if (!fill_to(kLengthBytes + length)) {
    return {};
  }
  std::vector<std::byte> codes(code_bytes);
  if (ZSTD_decompress(codes.data(), codes.size(), frame_.data() + kLengthBytes, length) != codes.size()) {
    return util::fail(ErrorCode::Damaged, "a segment's codes can't be decompressed");
  }
  frame_.clear();
  offset_ += code_bytes;
  planes_.pop_front();
  return sink(codes);
}

}  // namespace statecache::remote
