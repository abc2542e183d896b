// Writes the files of one put, from the first piece to their footers. write() may run on several threads at
// once; nothing else may overlap it. Pieces are encoded with no lock held, and each file has a lock of its
// own.
#pragma once

#include <deque>
#include <mutex>

#include "store/requests.h"
#include "store/write/new_files.h"
#include "store/write/put_plan.h"
#include "store/write/segment_encoder.h"

namespace statecache::store {

// It borrows the group and the block.
struct PlannedBlock {
  const TensorGroup* group = nullptr;
  const Block* block = nullptr;
  Range tokens;
  Digest keyed_parent{};
  uint32_t subject = 0;  // in a batch, its place among the keyed blocks
};

struct PlannedFile {
  Chaining chaining = Chaining::Prefix;
  std::vector<PlannedBlock> blocks;
};

class PutWriter {
 public:
  // `common` has the fields that all of the blocks share. Subjects, and within each a group's blocks, come in
  // order. `tokens` is the longest subject's length.
  PutWriter(FileAllocator& allocator, const Manifest& manifest, const BlockMetadata& common,
            std::span<const PlannedFile> plan, size_t subjects, uint64_t tokens, bool packs);

  NewFiles& new_files() { return new_files_; }
  uint64_t nominal_disk_bytes() const { return nominal_disk_bytes_; }

  // `subjects` gives each piece's, or is empty if there is only one.
  Status write(std::span<const model::Piece> pieces, std::span<const uint32_t> subjects, util::Bytes payload);
  // The files, in the plan's order. Fails unless every value has come.
  Result<std::vector<FinishedFile>> finish();

  // These are for after finish().
  EncodingCounts encodings() const;
  bool has_non_finite() const;
  // How many of a block's segments are exact, because their type couldn't hold the values.
  uint64_t exact_segments(size_t file, size_t block) const {
    return blocks_[files_[file].first_block + block].exact_segments;
  }

 private:
  struct OpenBlock : PlannedBlock {
    size_t file = 0;
    Digest end_key{};
    uint64_t raw_bytes = 0;
    // Its file's lock guards these.
    std::vector<model::Segment> segments;
    uint64_t exact_segments = 0;
  };
  struct OpenFile {
    Chaining chaining = Chaining::Prefix;
    size_t first_block = 0;
    size_t block_count = 0;
    uint64_t nominal_bytes = 0;
    std::once_flag placing;
    Status placed;                             // once that has run
    std::atomic<uint64_t> expected_bytes = 0;  // its size with the pieces that have begun to be written
    // Guards the fields below. It is held through a write, since the file system lets one thread at a time
    // extend a file, and makes the others spin. It is no util::Mutex, since a write takes its volume's lock
    // within this one.
    mutable std::mutex mutex;
    std::optional<VolumeFile> descriptor;
    uint64_t missing_raw_bytes = 0;
    uint64_t end_offset = 0;
    EncodingCounts encodings;
    bool has_non_finite = false;
    std::optional<FinishedFile> finished;  // for the thread that wrote its last piece
  };
  struct Part {
    OpenBlock* block = nullptr;
    model::Piece piece;
    util::Bytes raw;
  };

  void add_file(const PlannedFile& planned);
  std::span<OpenBlock> blocks_of(uint32_t subject, uint32_t tensor);
  Status check(const model::Piece& piece, std::span<const OpenBlock> blocks) const;
  Result<std::vector<Part>> split(std::span<const model::Piece> pieces, std::span<const uint32_t> subjects,
                                  util::Bytes payload);
  Status append(std::span<const Part> parts);
  Status claim(size_t index, uint64_t more_bytes);
  Result<bool> write_segments(std::span<const Part> parts, std::span<EncodedSegment> encoded);
  Status check_tiling(OpenBlock& block) const;
  Status finish_file(size_t index);

  const Manifest& manifest_;
  const BlockMetadata& common_;
  const bool packs_;
  std::vector<uint64_t> row_values_;  // for each tensor
  NewFiles new_files_;
  std::vector<OpenBlock> blocks_;
  std::deque<OpenFile> files_;
  std::vector<Range> subject_blocks_;  // places in blocks_
  uint64_t nominal_disk_bytes_ = 0;
  std::vector<uint64_t> footer_bytes_;  // for each file, without its segments
  std::atomic<uint64_t> open_segments_ = 0;
  std::atomic<uint64_t> open_descriptors_ = 0;
};

}  // namespace statecache::store
