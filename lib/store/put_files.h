// The files of one put, from the first piece to their footers. write() may run on several threads at once;
// nothing else may overlap it.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "store/data_dir.h"
#include "store/put_plan.h"
#include "store/segment_encoder.h"
#include "store/store.h"
#include "store/write_back.h"

namespace statecache::store {

struct PutFile {
  const FileGroup* group = nullptr;
  Contents contents;
  FileInfo info;  // whole once it is finished
  bool created = false;
  bool finished = false;
  bool kept = false;  // the tree owns it

  uint64_t unclaimed_bytes = 0;  // raw
  uint64_t end_offset = 0;
  uint64_t reserved_bytes = 0;
  uint64_t footer_base_bytes = 0;
  uint32_t writers = 0;
  std::vector<model::Segment> segments;
};

class PutFiles {
 public:
  // Asked for more disk space when files outgrow their nominal size.
  using Reserve = std::function<Status(uint64_t bytes)>;

  // `common` has the fields that all of the files share; the other references are borrowed. `written_bytes`
  // counts what is written, until stop_counting() or the end.
  PutFiles(const DataDir& dir, WriteBack& write_back, const Manifest& manifest, const KeyedPrompt& prompt,
           const PutPlan& plan, const Contents& common, std::atomic<uint64_t>& written_bytes,
           Reserve reserve);
  PutFiles(const PutFiles&) = delete;
  PutFiles& operator=(const PutFiles&) = delete;
  // Deletes the files that aren't kept.
  ~PutFiles();

  // In the plan's order.
  std::vector<PutFile>& files() { return files_; }
  uint64_t nominal_disk_bytes() const;
  void assign_ids(uint64_t first);

  Status write(std::span<const model::Piece> pieces, util::Bytes payload);
  // Fails unless every value has come.
  Status finish();

  void stop_counting() { written_bytes_ -= std::exchange(counted_bytes_, 0); }

  uint64_t exact_segments() const { return exact_segments_; }
  const EncodingCounts& encodings() const { return encodings_; }
  bool non_finite() const { return non_finite_; }

 private:
  struct Part {
    PutFile* file = nullptr;
    model::Piece piece;
    util::Bytes raw;
  };
  struct TensorPlace {
    std::span<PutFile> files;  // none if the put doesn't need the tensor
    uint64_t row_values = 0;
  };

  PutFile make_file(const FileGroup& group, Range tokens, const Contents& common) const;
  Status check(const model::Piece& piece) const;
  Result<std::vector<Part>> split(std::span<const model::Piece> pieces, util::Bytes payload) const;
  Status append(std::span<const Part> parts);
  Status check_tiling(PutFile& file) const;
  Status finish(PutFile& file, const File& opened);

  const DataDir& dir_;
  WriteBack& write_back_;
  const Manifest& manifest_;
  const KeyedPrompt& prompt_;
  Digest keyed_parent_;
  std::atomic<uint64_t>& written_bytes_;
  Reserve reserve_;
  std::vector<PutFile> files_;
  std::vector<TensorPlace> tensors_;

  // The file system lets one thread at a time extend a file, and makes the others spin.
  std::mutex write_mutex_;
  std::mutex mutex_;  // guards the files' progress, and the rest
  uint64_t counted_bytes_ = 0;
  uint64_t open_segments_ = 0;
  uint64_t exact_segments_ = 0;
  EncodingCounts encodings_;
  bool non_finite_ = false;
};

}  // namespace statecache::store
