#include "store/write/put_writer.h"

#include "codec/layout.h"
#include "codec/segment_codec.h"
#include "manifest/stored_size.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

constexpr uint64_t kNominalSegmentBytes = 32 << 10;
// A put that comes layer by layer may have more unfinished files than a process has descriptors.
constexpr uint64_t kMaxOpenDescriptors = 2;

uint64_t last_token_of(const TensorSpec& tensor, uint64_t row) {
  return (row + 1) * tensor.shape[model::token_axis(tensor)].n() - 1;
}

}  // namespace

PutWriter::PutWriter(FileAllocator& allocator, const Manifest& manifest, const BlockMetadata& common,
                     std::span<const PlannedFile> plan, size_t subjects, uint64_t tokens, bool packs)
    : manifest_(manifest),
      common_(common),
      packs_(packs),
      new_files_(allocator, common.scope.namespace_name, plan.size()),
      subject_blocks_(subjects) {
  for (uint32_t tensor = 0; tensor < manifest.tensors().size(); ++tensor) {
    row_values_.push_back(*model::row_values(manifest, tensor, tokens));
  }
  for (const PlannedFile& planned : plan) {
    add_file(planned);
  }
}

void PutWriter::add_file(const PlannedFile& planned) {
  OpenFile& file = files_.emplace_back();
  file.chaining = planned.chaining;
  file.first_block = blocks_.size();
  file.block_count = planned.blocks.size();
  uint64_t raw_bytes = 0;
  uint64_t stored_bytes = 0;
  uint64_t footer_bytes = 0;
  uint64_t segments = 0;
  for (const PlannedBlock& block : planned.blocks) {
    Range& places = subject_blocks_[block.subject];
    places = {places.empty() ? blocks_.size() : places.begin, blocks_.size() + 1};
    blocks_.push_back({block, files_.size() - 1, block.block->key_at(block.tokens.end)});
    for (const uint32_t tensor : block.group->tensors) {
      const TensorSpec& spec = manifest_.tensors()[tensor];
      const Range rows = rows_in_block(spec, block.tokens);
      blocks_.back().raw_bytes += rows.size() * row_values_[tensor] * size_of(spec.dtype);
      stored_bytes += model::nominal_bytes(spec, manifest_.block_tokens(), rows.size(), row_values_[tensor]) +
                      (rows.contains({0, 1}) ? model::first_row_bytes(spec, row_values_[tensor]) : 0);
    }
    raw_bytes += blocks_.back().raw_bytes;
    segments += block.group->tensors.size();
    const uint64_t token_ids = block.block->batch() * (block.tokens.end - block.block->range().begin);
    footer_bytes += footer_bytes_of(common_, token_ids + block.group->omitted.size());
  }
  segments += stored_bytes / kNominalSegmentBytes;
  file.nominal_bytes = util::disk_bytes_of(stored_bytes + footer_bytes + segments * kSegmentFooterBytes);
  nominal_disk_bytes_ += file.nominal_bytes;
  footer_bytes_.push_back(footer_bytes);
  const std::lock_guard lock(file.mutex);
  file.missing_raw_bytes = raw_bytes;
}

// Those that hold the tensor, in order. None if the put doesn't need it.
std::span<PutWriter::OpenBlock> PutWriter::blocks_of(uint32_t subject, uint32_t tensor) {
  const TensorSpec& spec = manifest_.tensors()[tensor];
  const ExtentKind kind = spec.role == Role::State ? ExtentKind::Checkpoint
                          : spec.window > 0        ? ExtentKind::Window
                                                   : ExtentKind::Rows;
  const Range places = subject_blocks_[subject];
  const std::span all = std::span(blocks_).subspan(places.begin, places.size());
  // Groups come in this order.
  const auto order = [](const OpenBlock& block) { return std::pair(block.group->kind, block.group->window); };
  const std::span found(std::ranges::lower_bound(all, std::pair(kind, spec.window), {}, order),
                        std::ranges::upper_bound(all, std::pair(kind, spec.window), {}, order));
  return !found.empty() && std::ranges::binary_search(found.front().group->tensors, tensor) ? found
                                                                                            : found.first(0);
}

Status PutWriter::check(const model::Piece& piece, std::span<const OpenBlock> blocks) const {
  const TensorSpec& spec = manifest_.tensors()[piece.tensor];
  const uint64_t row_values = row_values_[piece.tensor];
  if (blocks.empty()) {
    return util::invalid("tensor {} is written, but isn't missing", util::quote(spec.name));
  }
  const bool in_row =
      piece.values > 0 && piece.first_value < row_values && piece.values <= row_values - piece.first_value;
  const bool on_groups =
      piece.first_value % codec::kGroupValues == 0 &&
      (piece.values % codec::kGroupValues == 0 || piece.first_value + piece.values == row_values);
  if (piece.rows == 0 || !in_row || !on_groups || (piece.rows > 1 && piece.values != row_values)) {
    return util::invalid(
        "tensor {}: a piece has {} rows of {} values from value {}, expected whole rows of {} or whole "
        "groups of one",
        util::quote(spec.name), piece.rows, piece.values, piece.first_value, row_values);
  }
  const Range rows = piece.row_range();
  const uint64_t end_row = rows_in_block(spec, blocks.back().tokens).end;
  const uint64_t block_tokens = manifest_.block_tokens();
  if (rows.end > end_row ||
      (spec.role != Role::State &&
       last_token_of(spec, rows.begin) / block_tokens != last_token_of(spec, rows.end - 1) / block_tokens)) {
    return util::invalid("tensor {}: a piece has rows {} to {}, expected some of one block, below {}",
                         util::quote(spec.name), rows.begin, rows.end, end_row);
  }
  return {};
}

Result<std::vector<PutWriter::Part>> PutWriter::split(std::span<const model::Piece> pieces,
                                                      std::span<const uint32_t> subjects,
                                                      util::Bytes payload) {
  std::vector<Part> parts;
  parts.reserve(pieces.size());
  for (size_t i = 0; i < pieces.size(); ++i) {
    model::Piece piece = pieces[i];
    const uint32_t subject = subjects.empty() ? 0 : subjects[i];
    if (piece.tensor >= row_values_.size()) {
      return util::invalid("a piece has tensor number {}, and the manifest has {} tensors", piece.tensor,
                           row_values_.size());
    }
    if (subject >= subject_blocks_.size()) {
      return util::invalid("a piece has block number {}, and the put has {} blocks", subject,
                           subject_blocks_.size());
    }
    const std::span<OpenBlock> blocks = blocks_of(subject, piece.tensor);
    SC_TRY(check(piece, blocks));
    const TensorSpec& spec = manifest_.tensors()[piece.tensor];
    const uint64_t row_bytes = uint64_t{piece.values} * size_of(spec.dtype);
    if (piece.rows > std::min<uint64_t>(payload.size(), model::kMaxPieceBytes) / row_bytes) {
      return util::invalid(
          "tensor {}: a piece of {} rows of {} bytes passes the payload's end or the limit of {}",
          util::quote(spec.name), piece.rows, row_bytes, model::kMaxPieceBytes);
    }
    // A block's window rows may be spread over several files.
    for (Range rows = piece.row_range(); !rows.empty(); rows.begin += piece.rows) {
      const auto rows_of = [&](const OpenBlock& block) { return rows_in_block(spec, block.tokens); };
      const auto block = std::ranges::upper_bound(blocks, rows.begin, {},
                                                  [&](const OpenBlock& each) { return rows_of(each).end; });
      if (block == blocks.end() || rows_of(*block).begin > rows.begin) {
        return util::invalid("tensor {}: row {} is written, but isn't missing", util::quote(spec.name),
                             rows.begin);
      }
      piece.first_row = static_cast<uint32_t>(rows.begin);
      piece.rows = static_cast<uint32_t>(rows.clip(rows_of(*block)).size());
      parts.push_back({&*block, piece, payload.first(piece.rows * row_bytes)});
      payload = payload.subspan(piece.rows * row_bytes);
    }
  }
  if (!payload.empty()) {
    return util::invalid("a write's payload has {} bytes more than its pieces", payload.size());
  }
  return parts;
}

Status PutWriter::write(std::span<const model::Piece> pieces, std::span<const uint32_t> subjects,
                        util::Bytes payload) {
  if (pieces.size() > kMaxWritePieces) {
    return util::invalid("a write has {} pieces, and the limit is {}", pieces.size(), kMaxWritePieces);
  }
  if (!subjects.empty() && subjects.size() != pieces.size()) {
    return util::invalid("a write has {} block numbers for {} pieces", subjects.size(), pieces.size());
  }
  SC_ASSIGN(const std::vector<Part> parts, split(pieces, subjects, payload));
  for (auto first = parts.begin(); first != parts.end();) {
    const auto last = std::find_if(first, parts.end(),
                                   [&](const Part& part) { return part.block->file != first->block->file; });
    SC_TRY(append({first, last}));
    first = last;
  }
  return {};
}

// The parts belong to one file.
Status PutWriter::append(std::span<const Part> parts) {
  uint64_t most_bytes = 0;
  for (const Part& part : parts) {
    const TensorSpec& spec = manifest_.tensors()[part.piece.tensor];
    const uint64_t bytes =
        codec::most_encoded_bytes(spec.storage, spec.dtype, {part.piece.rows, part.piece.values});
    if (bytes > kMaxSegmentBytes) {
      return util::invalid(
          "tensor {}: a piece would take {} bytes once padded and encoded, and the limit is {}",
          util::quote(spec.name), bytes, kMaxSegmentBytes);
    }
    most_bytes += packs_ && can_pack(spec) ? part.raw.size() : bytes;
  }
  if ((open_segments_ += parts.size()) > kMaxOpenSegments) {
    return util::invalid(
        "the put has more than {} pieces in unfinished blocks; write larger ones, or block by block",
        kMaxOpenSegments);
  }
  thread_local SegmentEncoder encoder;
  encoder.reset(most_bytes);
  std::vector<EncodedSegment> encoded;
  encoded.reserve(parts.size());
  uint64_t bytes = 0;
  for (const Part& part : parts) {
    const OpenBlock& block = *part.block;
    encoded.push_back(
        encoder.encode(manifest_.tensors()[part.piece.tensor], block.end_key, part.piece, part.raw, packs_));
    bytes += encoded.back().stored.size() + kSegmentFooterBytes;
  }
  const size_t index = parts.front().block->file;
  SC_TRY(claim(index, bytes));
  SC_ASSIGN(const bool is_whole, write_segments(parts, encoded));
  return is_whole ? finish_file(index) : Status();
}

// A file's first bytes claim the room of its footer too.
Status PutWriter::claim(size_t index, uint64_t more_bytes) {
  OpenFile& file = files_[index];
  std::call_once(file.placing, [&] { file.placed = new_files_.place(index, file.nominal_bytes); });
  SC_TRY(file.placed);
  const uint64_t before = file.expected_bytes.fetch_add(more_bytes);
  const uint64_t claimed = before == 0 ? 0 : util::disk_bytes_of(footer_bytes_[index] + before);
  const uint64_t needed = util::disk_bytes_of(footer_bytes_[index] + before + more_bytes);
  return needed == claimed ? Status() : new_files_.claim(index, needed - claimed);
}

// Returns whether the file now has all of its values.
Result<bool> PutWriter::write_segments(std::span<const Part> parts, std::span<EncodedSegment> encoded) {
  uint64_t raw_bytes = 0;
  std::vector<iovec> vectors;
  for (size_t i = 0; i < parts.size(); ++i) {
    raw_bytes += parts[i].raw.size();
    auto* stored = const_cast<std::byte*>(encoded[i].stored.data());
    if (vectors.empty() ||
        static_cast<std::byte*>(vectors.back().iov_base) + vectors.back().iov_len != stored) {
      vectors.push_back({stored, 0});
    }
    vectors.back().iov_len += encoded[i].stored.size();
  }

  const size_t index = parts.front().block->file;
  OpenFile& file = files_[index];
  const std::lock_guard lock(file.mutex);
  if (raw_bytes > file.missing_raw_bytes) {
    return util::invalid("some values of tokens {} to {} are written twice",
                         blocks_[file.first_block].tokens.begin,
                         blocks_[file.first_block + file.block_count - 1].tokens.end);
  }
  if (!file.descriptor) {
    SC_ASSIGN(file.descriptor, new_files_.open(index));
    ++open_descriptors_;
  }
  SC_TRY(file.descriptor->write_at(file.end_offset, vectors));
  for (size_t i = 0; i < parts.size(); ++i) {
    model::Segment& segment = encoded[i].segment;
    segment.offset = std::exchange(file.end_offset, file.end_offset + segment.bytes);
    parts[i].block->segments.push_back(segment);
    parts[i].block->exact_segments += encoded[i].fell_back ? 1 : 0;
    encoded[i].count_in(file.encodings);
    file.has_non_finite |= encoded[i].non_finite;
  }
  file.missing_raw_bytes -= raw_bytes;
  if (file.missing_raw_bytes > 0 && open_descriptors_ > kMaxOpenDescriptors) {
    file.descriptor.reset();
    --open_descriptors_;
  }
  return file.missing_raw_bytes == 0;
}

// The segments must give each value of the block once.
Status PutWriter::check_tiling(OpenBlock& block) const {
  std::ranges::sort(block.segments, {}, [](const model::Segment& segment) {
    return std::tuple(segment.piece.tensor, segment.piece.first_row, segment.piece.first_value);
  });
  auto segment = block.segments.begin();
  for (const uint32_t tensor : block.group->tensors) {
    const TensorSpec& spec = manifest_.tensors()[tensor];
    const uint64_t row_values = row_values_[tensor];
    const Range rows = rows_in_block(spec, block.tokens);
    uint64_t next = rows.begin * row_values;
    for (; segment != block.segments.end() && segment->piece.tensor == tensor; ++segment) {
      const model::Piece& piece = segment->piece;
      const uint64_t first = piece.first_row * row_values + piece.first_value;
      if (first < next) {
        return util::invalid("tensor {}: row {} is written twice", util::quote(spec.name), piece.first_row);
      }
      if (first > next) {
        break;
      }
      next += uint64_t{piece.rows} * piece.values;
    }
    if (next != rows.end * row_values) {
      return util::invalid("tensor {}: row {} is missing and was never written", util::quote(spec.name),
                           next / row_values);
    }
  }
  return {};
}

// No more can be written to the file, so its blocks need no lock.
Status PutWriter::finish_file(size_t index) {
  OpenFile& file = files_[index];
  Footer footer{.file_id = new_files_.id_of(index), .chaining = file.chaining};
  footer.blocks.reserve(file.block_count);
  for (OpenBlock& open : std::span(blocks_).subspan(file.first_block, file.block_count)) {
    SC_TRY(check_tiling(open));
    open_segments_ -= open.segments.size();
    const Block& block = *open.block;
    footer.blocks.push_back(
        {.file_id = footer.file_id,
         .metadata = {open.group->kind, common_.scope, open.tokens, open.end_key, open.group->window,
                      open.group->omitted, common_.writer, common_.generation, common_.terms},
         .parent_key = block.parent_key(),
         .block_begin = block.range().begin,
         .batch = block.batch(),
         .span = block.span({block.range().begin, open.tokens.end}),
         .raw_bytes = open.raw_bytes,
         .segments = std::move(open.segments),
         .keyed_parent = open.keyed_parent});
  }
  std::optional<VolumeFile> descriptor;
  uint64_t end_offset = 0;
  {
    const std::lock_guard lock(file.mutex);
    descriptor.swap(file.descriptor);
    end_offset = file.end_offset;
  }
  if (descriptor) {
    --open_descriptors_;
  } else {
    // It has no rows, but the index is rebuilt from the files, so its nodes need one.
    SC_TRY(claim(index, 0));
    SC_ASSIGN(descriptor, new_files_.open(index));
  }
  SC_ASSIGN(file.finished, new_files_.finish(*descriptor, end_offset, std::move(footer)));
  return {};
}

Result<std::vector<FinishedFile>> PutWriter::finish() {
  std::vector<FinishedFile> finished;
  for (size_t index = 0; index < files_.size(); ++index) {
    if (!files_[index].finished) {
      SC_TRY(finish_file(index));
    }
    finished.push_back(*files_[index].finished);
  }
  return finished;
}

EncodingCounts PutWriter::encodings() const {
  EncodingCounts all;
  for (const OpenFile& file : files_) {
    const std::lock_guard lock(file.mutex);
    all.add(file.encodings);
  }
  return all;
}

bool PutWriter::has_non_finite() const {
  return std::ranges::any_of(files_, [](const OpenFile& file) {
    const std::lock_guard lock(file.mutex);
    return file.has_non_finite;
  });
}

}  // namespace statecache::store
