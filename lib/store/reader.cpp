#include "store/reader.h"

#include "store/block_file.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::store {
namespace {

struct Opened {
  const LeasePart::Source* source = nullptr;
  File file;
};

// The runs of bytes that the items cover.
std::vector<Range> extents_of(const model::FileRead& read) {
  std::vector<Range> all;
  all.reserve(read.items.size());
  for (const auto& item : read.items) {
    all.push_back({item.segment.offset, item.segment.offset + item.segment.bytes});
  }
  std::ranges::sort(all, {}, &Range::begin);
  std::vector<Range> joined;
  for (const Range extent : all) {
    if (!joined.empty() && joined.back().end == extent.begin) {
      joined.back().end = extent.end;
    } else {
      joined.push_back(extent);
    }
  }
  return joined;
}

class BatchBuilder {
 public:
  BatchBuilder(const LeasePart& part, const ReadRequest& request)
      : part_(part), request_(request), wanted_(part.manifest.tensors().size()) {}

  Result<ReadBatch> build(const DataDir& dir, const LeasePart::Source*& culprit) {
    SC_TRY(note_tensors());
    for (model::ReadCursor at = request_.cursor; at.file < part_.sources.size() && !batch_.next;
         at = {at.file + 1, 0}) {
      const LeasePart::Source& source = part_.sources[at.file];
      if (!is_wanted(source)) {
        continue;
      }
      if (opened_.size() == kMaxBatchFiles || is_full()) {
        batch_.next = at;
        break;
      }
      culprit = &source;
      SC_ASSIGN(BlockFile file, BlockFile::open(dir, source.file));
      add(source, std::move(file), at);
    }
    for (size_t i = 0; request_.warm && i < opened_.size(); ++i) {
      for (const Range extent : extents_of(batch_.files[i])) {
        culprit = opened_[i].source;
        SC_TRY(opened_[i].file.bring_into_cache(extent.begin, extent.size()));
      }
    }
    for (Opened& opened : opened_) {
      batch_.descriptors.push_back(std::move(opened.file.fd));
    }
    return std::move(batch_);
  }

 private:
  Status note_tensors() {
    for (const uint32_t tensor : request_.tensors) {
      if (tensor >= wanted_.size()) {
        return util::invalid("the read has tensor number {}, and the manifest has {} tensors", tensor,
                             wanted_.size());
      }
      wanted_[tensor] = true;
      const TensorSpec& spec = part_.manifest.tensors()[tensor];
      wants_state_ |= spec.role == Role::State;
      if (spec.role != Role::State) {
        wanted_windows_.insert(spec.window);
      }
    }
    return {};
  }

  bool is_wanted(const LeasePart::Source& source) const {
    if (source.entry.kind == EntryKind::Checkpoint) {
      return wants_state_;
    }
    return source.file.stored_bytes > 0 && wanted_windows_.contains(source.window) &&
           !source.tokens.clip(request_.tokens).empty();
  }

  bool is_full() const { return segments_ == kMaxBatchSegments || bytes_ >= kMaxBatchBytes; }

  void add(const LeasePart::Source& source, BlockFile file, model::ReadCursor at) {
    model::FileRead read{.file_id = source.file.id, .key = file.footer.contents.end_key};
    const Range tokens = source.tokens.clip(request_.tokens);
    for (; at.segment < file.footer.segments.size(); ++at.segment) {
      const model::Segment& segment = file.footer.segments[at.segment];
      if (segment.piece.tensor >= wanted_.size() || !wanted_[segment.piece.tensor]) {
        continue;
      }
      const TensorSpec& spec = part_.manifest.tensors()[segment.piece.tensor];
      const Range rows = segment.piece.row_range().clip(
          spec.role == Role::State ? Range{0, 1} : model::rows_of(spec, tokens));
      if (rows.empty()) {
        continue;
      }
      if (is_full()) {
        batch_.next = at;
        break;
      }
      read.items.push_back({segment, rows});
      ++segments_;
      bytes_ += segment.bytes;
    }
    if (!read.items.empty()) {
      batch_.files.push_back(std::move(read));
      opened_.push_back({&source, std::move(file.file)});
    }
  }

  const LeasePart& part_;
  const ReadRequest& request_;
  std::vector<bool> wanted_;
  std::set<uint32_t> wanted_windows_;  // 0 stands for append-only rows
  bool wants_state_ = false;
  ReadBatch batch_;
  std::vector<Opened> opened_;
  size_t segments_ = 0;
  uint64_t bytes_ = 0;
};

}  // namespace

Result<ReadBatch> read_batch(const DataDir& dir, const LeasePart& part, const ReadRequest& request,
                             const LeasePart::Source*& culprit) {
  return BatchBuilder(part, request).build(dir, culprit);
}

}  // namespace statecache::store
