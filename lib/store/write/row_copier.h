// Gathers rows of stored blocks into the segments of a new file, in memory. It copies stored bytes, so no
// value is quantized twice, and it joins the segments that a block got from separate puts. For one thread.
#pragma once

#include "store/disk/block_file.h"

namespace statecache::store {

class RowCopier {
 public:
  // Some of a stored segment's rows.
  struct Rows {
    model::Segment segment;
    std::string bytes;
    bool was_packed = false;  // it is exact now
  };

  // It borrows the manifest.
  explicit RowCopier(const Manifest& manifest) : manifest_(manifest) {}

  // Reads and checks the rows of those tokens.
  Status add(const VolumeFile& file, const BlockFooter& source, Range tokens);
  // Gives the block the rows that were added since the last one. Its end_key must be final.
  void end_block(BlockFooter& block);

  // The segments of all ended blocks.
  const std::string& bytes() const { return bytes_; }

 private:
  const Manifest& manifest_;
  std::vector<Rows> pending_;
  std::string bytes_;
};

// Makes `target` end with the token before `end` of the source, which is the same block.
void end_block_at(BlockFooter& target, const BlockFooter& source, uint64_t end);

struct CopiedBlock {
  BlockFooter footer;
  std::string segments;
};

// The block, as if its put had ended with the token before `end`.
Result<CopiedBlock> head_of(const Manifest& manifest, const VolumeFile& file, const BlockFooter& source,
                            uint64_t end);

}  // namespace statecache::store
