// The values that the store and the wire share.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "manifest/geometry.h"
#include "statecache/manifest.h"
#include "util/bytes.h"
#include "util/checksum.h"

namespace statecache::model {

// The most raw bytes in a piece, and so in a segment. It bounds every buffer on the data path.
constexpr uint64_t kMaxPieceBytes = 1 << 20;

// Whole rows of one tensor, or a part of one row that starts at a multiple of 32 values and ends at one
// or with the row. Its bytes are row after row.
struct Piece {
  uint32_t tensor = 0;
  uint32_t first_row = 0;
  uint32_t rows = 0;
  uint64_t first_value = 0;
  uint32_t values = 0;  // of each row

  size_t value_count() const { return size_t{rows} * values; }
  Range row_range() const { return {first_row, uint64_t{first_row} + rows}; }

  bool operator==(const Piece&) const = default;
  template <class Archive>
  void serialize(Archive& archive) {
    archive(tensor, first_row, rows, first_value, values);
  }
};

// A piece as it is stored in a block file.
struct Segment {
  static constexpr uint8_t kExact = 255;
  static constexpr uint8_t kPacked = 254;  // exact too: bf16, as in codec/packing.h
  static constexpr uint8_t kTransformStep = 16;

  Piece piece;
  uint8_t encoding = kExact;  // kPacked, or a CacheQuantType's number plus kTransformStep times a Transform's
  uint64_t offset = 0;
  uint32_t bytes = 0;
  uint64_t checksum = 0;

  bool is_packed() const { return encoding == kPacked; }
  // Meaningful once `encoding` is known to be valid.
  std::optional<CacheQuantType> type() const {
    if (encoding % kTransformStep >= CacheQuantType::kCount || transform() > Transform::Centered) {
      return std::nullopt;
    }
    const CacheQuantType named(static_cast<CacheQuantType::Value>(encoding % kTransformStep));
    return transform() == Transform::None || named.group_values() > 1 ? std::optional(named) : std::nullopt;
  }
  Transform transform() const {
    return encoding >= kPacked ? Transform::None : static_cast<Transform>(encoding / kTransformStep);
  }
  static uint8_t encoding_of(CacheQuantType type, Transform transform) {
    return static_cast<uint8_t>(type.to_u8() + kTransformStep * static_cast<uint8_t>(transform));
  }

  template <class Archive>
  void serialize(Archive& archive) {
    archive(piece, encoding, offset, bytes, checksum);
  }
};

// Binds the bytes to the key of the file's prefix, to their place in the tensor and to their type.
inline uint64_t segment_checksum(const Digest& key, const Segment& segment, util::Bytes stored) {
  const Piece& piece = segment.piece;
  const uint64_t place[] = {piece.tensor,      piece.first_row, piece.rows,
                            piece.first_value, piece.values,    segment.encoding};
  const uint64_t seed =
      util::checksum(std::as_bytes(std::span(place)), util::checksum(std::as_bytes(std::span(key))));
  return util::checksum(stored, seed);
}

// A tensor that a writer can supply, from that row to the prompt's end.
struct Offer {
  uint32_t tensor = 0;
  uint64_t first_row = 0;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(tensor, first_row);
  }
};

struct TensorRows {
  uint32_t tensor = 0;
  Range rows;

  bool operator==(const TensorRows&) const = default;
  template <class Archive>
  void serialize(Archive& archive) {
    archive(tensor, rows);
  }
};

// What a put added for one prompt or keyed block.
struct PutSize {
  uint64_t stored_bytes = 0;
  uint64_t exact_segments = 0;  // stored exact, because their type couldn't hold the values

  template <class Archive>
  void serialize(Archive& archive) {
    archive(stored_bytes, exact_segments);
  }
};

// Where a read goes on. All zeros at first.
struct ReadCursor {
  uint32_t file = 0;
  uint32_t segment = 0;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(file, segment);
  }
};

// One block's share of a read.
struct FileRead {
  struct Item {
    Segment segment;
    Range rows;  // those of the segment's rows that the read takes

    template <class Archive>
    void serialize(Archive& archive) {
      archive(segment, rows);
    }
  };

  uint64_t file_id = 0;
  Digest key{};  // for segment_checksum
  std::vector<Item> items;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(file_id, key, items);
  }
};

}  // namespace statecache::model
