// Block files: segments, then a footer, then a fixed trailer. They never change once finished.
// Thread-safe.
#pragma once

#include "store/data_dir.h"
#include "store/records.h"

namespace statecache::store {

constexpr uint64_t kMaxSegmentBytes = 4 * model::kMaxPieceBytes;  // padding and wider types add to a piece

// Appends the footer and the trailer at `offset`, the end of the segments.
Result<FileInfo> finish_block_file(const File& file, uint64_t offset, const Footer& footer);

struct BlockFile {
  File file;  // read-only
  FileInfo info;
  Footer footer;

  // Fails with Damaged unless it is the very file that `expected` describes.
  static Result<BlockFile> open(const DataDir& dir, const FileInfo& expected);
  // The same, and it reads and checks every segment.
  static Result<BlockFile> open_verified(const DataDir& dir, const FileInfo& expected);
  // For a file that no index knows. It vouches for itself.
  static Result<BlockFile> open_unindexed(const DataDir& dir, uint64_t file_id);

  Status verify_segments() const;
};

// Opens a file and reads all of it.
Status verify_block_file(const DataDir& dir, const FileInfo& expected);

// Checks a footer against itself and the `segment_bytes` before it.
Status check_footer(const Footer& footer, uint64_t segment_bytes);
// Decodes it first.
Result<Footer> parse_footer(util::Bytes bytes, uint64_t segment_bytes);

// Whether a failure to read a file says something about the file, rather than about this moment.
inline bool is_damage(const Error& error) {
  return error.code == ErrorCode::Damaged || error.code == ErrorCode::Io;
}

}  // namespace statecache::store
