#include "store/read/reader.h"

#include <numeric>
#include <set>

#include "manifest/limits.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// A batch that is unpacked lies in memory, so it ends sooner.
constexpr uint64_t kMaxUnpackedBatchBytes = 8 << 20;

// Collects the reads of one batch, within its limits.
class BatchBuilder {
 public:
  BatchBuilder(const DataDir& dir, FooterCache& footers, const Manifest& manifest, const ReadRequest& request)
      : dir_(dir),
        footers_(footers),
        manifest_(manifest),
        request_(request),
        is_wanted_(manifest.tensors().size()) {}

  Status note_tensors() {
    for (const uint32_t tensor : request_.tensors) {
      if (tensor >= is_wanted_.size()) {
        return util::invalid("the read has tensor number {}, and the manifest has {} tensors", tensor,
                             is_wanted_.size());
      }
      is_wanted_[tensor] = true;
      const TensorSpec& spec = manifest_.tensors()[tensor];
      wants_state_ |= spec.role == Role::State;
      if (spec.role != Role::State) {
        wanted_windows_.insert(spec.window);
      }
    }
    return {};
  }

  // Adds a hit's ranges from the cursor on, and sets batch().next if they don't all fit.
  Status add(std::span<const FileRange> ranges, model::ReadCursor at) {
    for (; at.file < ranges.size() && !batch_.next; at = {at.file + 1, 0}) {
      if (const FileRange& range = ranges[at.file]; is_wanted(range)) {
        culprit_ = &range;
        SC_TRY(add_range(range, at));
      }
    }
    return {};
  }

  // Adds all of a hit, or nothing if it doesn't fit or has a fault. Nothing more may be added after that.
  bool add_whole(std::span<const FileRange> ranges) {
    const size_t reads = batch_.reads.size();
    const size_t files = files_.size();
    if (add(ranges, {}) && !batch_.next) {
      return true;
    }
    batch_.reads.resize(reads);
    batch_.descriptor_of.resize(reads);
    files_.erase(files_.begin() + static_cast<ptrdiff_t>(files), files_.end());
    return false;
  }

  // Calls `visit` with each run of adjoining segments, until it fails.
  template <class Visit>
  Status for_each_run(const Visit& visit) {
    std::vector<std::vector<Range>> segments(files_.size());
    for (size_t read = 0; read < batch_.reads.size(); ++read) {
      for (const auto& [segment, rows] : batch_.reads[read].items) {
        segments[batch_.descriptor_of[read]].push_back({segment.offset, segment.offset + segment.bytes});
      }
    }
    for (size_t file = 0; file < files_.size(); ++file) {
      culprit_ = files_[file].range;
      std::vector<Range>& all = segments[file];
      std::ranges::sort(all, {}, &Range::begin);
      for (size_t i = 0; i < all.size(); ++i) {
        if (i + 1 < all.size() && all[i + 1].begin == all[i].end) {
          all[i + 1].begin = all[i].begin;
        } else {
          SC_TRY(visit(files_[file].file, all[i]));
        }
      }
    }
    return {};
  }

  // Makes it ready to be sent.
  Status prepare() {
    if (!request_.unpacks || !has_packed_) {
      return request_.warm ? for_each_run([](const VolumeFile& file, Range bytes) {
        return file.bring_into_cache(bytes.begin, bytes.size());
      })
                           : Status();
    }
    for (size_t read = 0; read < batch_.reads.size(); ++read) {
      const Opened& opened = files_[batch_.descriptor_of[read]];
      const Digest& key = batch_.reads[read].key;
      culprit_ = opened.range;
      for (auto& [segment, rows] : batch_.reads[read].items) {
        SC_ASSIGN(const std::string bytes, read_unpacked(opened.file, key, segment));
        segment.checksum = model::segment_checksum(key, segment, util::as_bytes(bytes));
        batch_.payload += bytes;
      }
    }
    files_.clear();
    return {};
  }

  ReadBatch& batch() { return batch_; }
  ReadBatch finish() {
    for (Opened& opened : files_) {
      batch_.descriptors.push_back(opened.file.take_descriptor());
    }
    return std::move(batch_);
  }
  // After a failure: the range whose file caused it, if one did.
  const FileRange* culprit() const { return culprit_; }

 private:
  struct Opened {
    const FileRange* range = nullptr;
    VolumeFile file;
  };

  bool is_wanted(const FileRange& range) const {
    const Extent& extent = *range.extent;
    if (extent.kind == ExtentKind::Checkpoint) {
      return wants_state_;
    }
    return extent.file.stored_bytes > 0 && wanted_windows_.contains(extent.window) &&
           !range.tokens.clip(request_.tokens).empty();
  }

  bool is_full() const {
    return segments_ == kMaxBatchSegments ||
           bytes_ >= (request_.unpacks && has_packed_ ? kMaxUnpackedBatchBytes : kMaxBatchBytes);
  }

  bool can_share_descriptor(const FileRange& range) const {
    return request_.shares_descriptors && !files_.empty() && files_.back().range->extent == range.extent;
  }

  // A cursor counts a file's segments across its blocks, from the first block that the read takes.
  Status add_range(const FileRange& range, model::ReadCursor at) {
    if (is_full() || (files_.size() == kMaxBatchFiles && !can_share_descriptor(range))) {
      batch_.next = at;
      return {};
    }
    SC_ASSIGN(const auto footer, footers_.get(*range.extent));
    const bool is_rows = range.extent->kind == ExtentKind::Rows;
    const Range tokens = is_rows ? range.tokens.clip(request_.tokens) : range.tokens;
    SC_ASSIGN(const BlockFooter* first,
              block_of(*footer, is_rows ? range.node_at(tokens.begin) : NodeRef{range.extent}));
    SC_ASSIGN(const BlockFooter* last,
              block_of(*footer, is_rows ? range.node_at(tokens.end - 1) : NodeRef{range.extent}));
    uint32_t segments_before = 0;
    for (const BlockFooter* block = first; block <= last && !batch_.next; ++block) {
      SC_TRY(add_block(range, *block, at, segments_before));
      segments_before += block->segments.size();
    }
    return {};
  }

  Status add_block(const FileRange& range, const BlockFooter& block, model::ReadCursor at,
                   uint32_t segments_before) {
    model::FileRead read{.file_id = range.extent->file.id, .key = block.metadata.end_key};
    const bool has_descriptor = files_.size() < kMaxBatchFiles || can_share_descriptor(range);
    const Range tokens = range.tokens.clip(request_.tokens);
    for (uint32_t i = at.segment - std::min(at.segment, segments_before); i < block.segments.size(); ++i) {
      const model::Segment& segment = block.segments[i];
      if (segment.piece.tensor >= is_wanted_.size() || !is_wanted_[segment.piece.tensor]) {
        continue;
      }
      const TensorSpec& spec = manifest_.tensors()[segment.piece.tensor];
      const Range rows = segment.piece.row_range().clip(
          spec.role == Role::State ? Range{0, 1} : model::rows_of(spec, tokens));
      if (rows.empty()) {
        continue;
      }
      if (is_full() || !has_descriptor) {
        batch_.next = {at.file, segments_before + i};
        break;
      }
      read.items.push_back({segment, rows});
      ++segments_;
      bytes_ += segment.bytes;
      has_packed_ |= segment.is_packed();
    }
    if (read.items.empty()) {
      return {};
    }
    if (!can_share_descriptor(range)) {
      SC_ASSIGN(VolumeFile file, open_block_file(dir_, *range.extent));
      files_.push_back({&range, std::move(file)});
    }
    batch_.reads.push_back(std::move(read));
    batch_.descriptor_of.push_back(static_cast<uint32_t>(files_.size() - 1));
    return {};
  }

  const DataDir& dir_;
  FooterCache& footers_;
  const Manifest& manifest_;
  const ReadRequest& request_;
  std::vector<bool> is_wanted_;
  std::set<uint32_t> wanted_windows_;  // 0 stands for append-only rows
  bool wants_state_ = false;
  bool has_packed_ = false;
  ReadBatch batch_;
  std::vector<Opened> files_;
  const FileRange* culprit_ = nullptr;
  size_t segments_ = 0;
  uint64_t bytes_ = 0;
};

bool is_small(const LeasePart& part) {
  uint64_t bytes = 0;
  for (const FileRange& range : part.ranges) {
    bytes += range.extent->file.stored_bytes / std::max<size_t>(range.extent->nodes.size(), 1);
  }
  return bytes <= kMaxSmallBlockBytes;
}

}  // namespace

Result<ReadBatch> Reader::read(const LeasePart& part, const ReadRequest& request) {
  BatchBuilder builder(dir_, footers_, part.manifest, request);
  SC_TRY(builder.note_tensors());
  Status built = builder.add(part.ranges, request.cursor);
  if (built) {
    built = builder.prepare();
  }
  if (built) {
    count_bytes(builder.batch());
    return builder.finish();
  }
  return note_failure(built.error(), builder.culprit());
}

Error Reader::note_failure(const Error& error, const FileRange* culprit) {
  if (!is_damage(error)) {
    counters_.add(&Counters::disk_errors);
    return error;
  }
  drop_damaged_(culprit->extent, error);
  return util::fail(ErrorCode::Damaged, "the stored state of tokens {} to {} is damaged, and was dropped",
                    culprit->tokens.begin, culprit->tokens.end);
}

Result<WholeBlocks> Reader::read_blocks(std::span<const LeasePart* const> parts, ReadRequest request) {
  WholeBlocks whole;
  if (parts.empty()) {
    return whole;
  }
  request.tokens = {0, model::kMaxPromptTokens};
  request.shares_descriptors = true;
  BatchBuilder builder(dir_, footers_, parts.front()->manifest, request);
  SC_TRY(builder.note_tensors());
  while (whole.blocks < parts.size() && builder.add_whole(parts[whole.blocks]->ranges)) {
    whole.block_of.resize(builder.batch().reads.size(), whole.blocks++);
  }
  if (const Status ready = builder.prepare(); !ready) {
    return note_failure(ready.error(), builder.culprit());
  }
  count_bytes(builder.batch());
  whole.batch = builder.finish();
  return whole;
}

WholeBlocks Reader::read_small_blocks(std::span<const LeasePtr> leases) {
  const auto first = std::ranges::find_if(leases, [](const LeasePtr& lease) { return lease != nullptr; });
  if (first == leases.end()) {
    return {};
  }
  const Manifest& manifest = (*first)->parts.front().manifest;
  ReadRequest request{.tokens = {0, manifest.block_tokens()}, .shares_descriptors = true};
  request.tensors.resize(manifest.tensors().size());
  std::iota(request.tensors.begin(), request.tensors.end(), 0);
  BatchBuilder builder(dir_, footers_, manifest, request);
  ReadBatch& batch = builder.batch();
  WholeBlocks small;
  bool takes_more = builder.note_tensors().has_value();
  for (uint32_t block = 0; takes_more && block < leases.size(); ++block) {
    if (leases[block] != nullptr && is_small(leases[block]->parts.front())) {
      takes_more = builder.add_whole(leases[block]->parts.front().ranges);
      small.block_of.resize(batch.reads.size(), block);
    }
  }
  const auto check_resident = [](const VolumeFile& file, Range bytes) {
    return file.is_resident(bytes.begin, bytes.size()) ? Status() : Error{ErrorCode::Busy};
  };
  if (!builder.for_each_run(check_resident)) {
    return {};
  }
  count_bytes(batch);
  small.batch = builder.finish();
  return small;
}

void Reader::count_bytes(const ReadBatch& batch) {
  uint64_t bytes = 0;
  for (const model::FileRead& read : batch.reads) {
    for (const auto& item : read.items) {
      bytes += item.segment.bytes;
    }
  }
  counters_.add(&Counters::read_bytes, bytes);
}

Status Reader::report_damage(const Lease& lease, uint64_t file_id) {
  const std::vector<ExtentPtr>& extents = lease.refs.extents();
  const auto suspect =
      std::ranges::find(extents, file_id, [](const ExtentPtr& extent) { return extent->file.id; });
  if (suspect == extents.end()) {
    return util::invalid("the lease has no file {:016x}", file_id);
  }
  Status whole = verify_block_file(dir_, **suspect);
  if (whole || !is_damage(whole.error())) {
    return whole;
  }
  drop_damaged_(*suspect, whole.error());
  return {};
}

}  // namespace statecache::store
