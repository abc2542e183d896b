// Block files: segments, then a footer, then a fixed trailer. They never change once finished.
// Thread-safe.
#pragma once

#include "store/disk/data_dir.h"
#include "store/disk/volume_file.h"
#include "store/index/extent.h"
#include "store/index/records.h"

namespace statecache::store {

constexpr uint64_t kMaxSegmentBytes = 4 * model::kMaxPieceBytes;  // padding and wider types add to a piece

// Upper estimates of what a footer takes, apart from media marks: for a segment, for a block without its
// segments, and for a whole block.
constexpr uint64_t kSegmentFooterBytes = 48;
uint64_t footer_bytes_of(const BlockMetadata& metadata, uint64_t token_ids);
uint64_t footer_bytes_of(const BlockFooter& block);

// Appends the footer and the trailer at `offset`, the end of the segments.
Result<FileInfo> finish_block_file(const VolumeFile& file, uint64_t offset, const Footer& footer);

// Read-only, from wherever it lies now.
Result<VolumeFile> open_block_file(const DataDir& dir, const Extent& extent);

struct BlockFile {
  VolumeFile file;  // read-only
  FileInfo info;
  Footer footer;

  // Fails with Damaged unless it is the very file that the extent describes.
  static Result<BlockFile> open(const DataDir& dir, const Extent& extent);
  // The same, and it reads and checks every segment.
  static Result<BlockFile> open_verified(const DataDir& dir, const Extent& extent);
  // For a file that no index knows. It vouches for itself.
  static Result<BlockFile> open_unindexed(const Volume& volume, uint64_t file_id);

  Status verify_segments() const;
};

// Opens a file and reads all of it.
Status verify_block_file(const DataDir& dir, const Extent& extent);
Status verify_block(const VolumeFile& file, const BlockFooter& block);
// Reads and checks one of a block's segments. `key` is the block's end_key, and `output` has its size.
Status read_segment(const VolumeFile& file, const Digest& key, const model::Segment& segment,
                    util::MutableBytes output);

// The same, and it gives a packed one as exact: `segment` then describes the bytes, apart from its checksum.
Result<std::string> read_unpacked(const VolumeFile& file, const Digest& key, model::Segment& segment);

// The bytes of a block's segments.
uint64_t segment_bytes_of(const BlockFooter& block);
// Checks a block's footer against itself and the `segment_bytes` that its segments must lie in.
Status check_footer(const BlockFooter& block, uint64_t segment_bytes);
// Decodes a file's footer, and checks it.
Result<Footer> parse_footer(util::Bytes bytes, uint64_t segment_bytes);

// Whether a failure to read a file says something about the file, rather than about this moment.
inline bool is_damage(const Error& error) {
  return error.code == ErrorCode::Damaged || error.code == ErrorCode::Io;
}

}  // namespace statecache::store
