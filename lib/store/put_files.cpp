#include "store/put_files.h"

#include <fcntl.h>

#include "codec/layout.h"
#include "codec/segment_codec.h"
#include "manifest/stored_size.h"
#include "store/block_file.h"
#include "store/budget.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

constexpr uint64_t kNominalSegmentBytes = 32 << 10;

uint64_t last_token_of(const TensorSpec& tensor, uint64_t row) {
  return (row + 1) * tensor.shape[model::token_axis(tensor)].n() - 1;
}

}  // namespace

PutFiles::PutFiles(const DataDir& dir, WriteBack& write_back, const Manifest& manifest,
                   const KeyedPrompt& prompt, const PutPlan& plan, const Contents& common,
                   std::atomic<uint64_t>& written_bytes, Reserve reserve)
    : dir_(dir),
      write_back_(write_back),
      manifest_(manifest),
      prompt_(prompt),
      keyed_parent_(plan.keyed_parent),
      written_bytes_(written_bytes),
      reserve_(std::move(reserve)),
      tensors_(manifest.tensors().size()) {
  size_t count = 0;
  for (const FileGroup& group : plan.groups) {
    count += group.files.size();
  }
  files_.reserve(count);
  for (const FileGroup& group : plan.groups) {
    const std::span<PutFile> files(files_.data() + files_.size(), group.files.size());
    for (const uint32_t tensor : group.tensors) {
      tensors_[tensor] = {files, *model::row_values(manifest, tensor, prompt.length())};
    }
    for (const Range tokens : group.files) {
      files_.push_back(make_file(group, tokens, common));
    }
  }
}

PutFile PutFiles::make_file(const FileGroup& group, Range tokens, const Contents& common) const {
  const Block& block = prompt_.block_of(tokens.begin);
  PutFile file{.group = &group, .contents = common};
  file.contents.kind = group.kind;
  file.contents.tokens = tokens;
  file.contents.end_key = block.key_at(tokens.end);
  file.contents.window = group.window;
  file.contents.omitted = group.omitted;
  uint64_t stored_bytes = 0;
  for (const uint32_t tensor : group.tensors) {
    const TensorSpec& spec = manifest_.tensors()[tensor];
    const Range range = rows_in_file(spec, tokens);
    const uint64_t rows = range.size();
    stored_bytes += range.contains({0, 1}) ? model::first_row_bytes(spec, tensors_[tensor].row_values) : 0;
    file.unclaimed_bytes += rows * tensors_[tensor].row_values * size_of(spec.dtype);
    stored_bytes += model::nominal_bytes(spec, manifest_.block_tokens(), rows, tensors_[tensor].row_values);
  }
  file.info.raw_bytes = file.unclaimed_bytes;
  file.footer_base_bytes =
      kEntryRecordBytes + sizeof(uint32_t) * block.batch() * (tokens.end - block.range().begin);
  const uint64_t segments = group.tensors.size() + stored_bytes / kNominalSegmentBytes;
  file.reserved_bytes = disk_bytes_of(stored_bytes + file.footer_base_bytes + segments * kSegmentRecordBytes);
  return file;
}

PutFiles::~PutFiles() {
  stop_counting();
  for (const PutFile& file : files_) {
    if (file.created && !file.kept) {
      (void)remove_file(dir_.block_path(file.info.id));  // or else at the next start
    }
  }
}

uint64_t PutFiles::nominal_disk_bytes() const {
  uint64_t bytes = 0;
  for (const PutFile& file : files_) {
    bytes += file.reserved_bytes;
  }
  return bytes;
}

void PutFiles::assign_ids(uint64_t first) {
  for (PutFile& file : files_) {
    file.info.id = first++;
  }
}

Status PutFiles::check(const model::Piece& piece) const {
  if (piece.tensor >= tensors_.size()) {
    return util::invalid("a piece has tensor number {}, and the manifest has {} tensors", piece.tensor,
                         tensors_.size());
  }
  const TensorSpec& spec = manifest_.tensors()[piece.tensor];
  const uint64_t row_values = tensors_[piece.tensor].row_values;
  if (tensors_[piece.tensor].files.empty()) {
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
  const uint64_t all_rows = rows_in_file(spec, {0, prompt_.length()}).end;
  const uint64_t block_tokens = manifest_.block_tokens();
  if (rows.end > all_rows ||
      (spec.role != Role::State &&
       last_token_of(spec, rows.begin) / block_tokens != last_token_of(spec, rows.end - 1) / block_tokens)) {
    return util::invalid("tensor {}: a piece has rows {} to {}, expected some of one block, below {}",
                         util::quote(spec.name), rows.begin, rows.end, all_rows);
  }
  return {};
}

Result<std::vector<PutFiles::Part>> PutFiles::split(std::span<const model::Piece> pieces,
                                                    util::Bytes payload) const {
  std::vector<Part> parts;
  for (model::Piece piece : pieces) {
    SC_TRY(check(piece));
    const TensorSpec& spec = manifest_.tensors()[piece.tensor];
    const uint64_t row_bytes = uint64_t{piece.values} * size_of(spec.dtype);
    if (piece.rows > std::min<uint64_t>(payload.size(), model::kMaxPieceBytes) / row_bytes) {
      return util::invalid(
          "tensor {}: a piece of {} rows of {} bytes passes the payload's end or the limit of {}",
          util::quote(spec.name), piece.rows, row_bytes, model::kMaxPieceBytes);
    }
    // A block's window rows may be spread over several files.
    const std::span<PutFile> files = tensors_[piece.tensor].files;
    for (Range rows = piece.row_range(); !rows.empty(); rows.begin += piece.rows) {
      const auto rows_of = [&](const PutFile& file) { return rows_in_file(spec, file.contents.tokens); };
      const auto file = std::ranges::upper_bound(files, rows.begin, {},
                                                 [&](const PutFile& each) { return rows_of(each).end; });
      if (file == files.end() || rows_of(*file).begin > rows.begin) {
        return util::invalid("tensor {}: row {} is written, but isn't missing", util::quote(spec.name),
                             rows.begin);
      }
      piece.first_row = static_cast<uint32_t>(rows.begin);
      piece.rows = static_cast<uint32_t>(rows.clip(rows_of(*file)).size());
      parts.push_back({&*file, piece, payload.first(piece.rows * row_bytes)});
      payload = payload.subspan(piece.rows * row_bytes);
    }
  }
  if (!payload.empty()) {
    return util::invalid("a write's payload has {} bytes more than its pieces", payload.size());
  }
  return parts;
}

Status PutFiles::write(std::span<const model::Piece> pieces, util::Bytes payload) {
  if (pieces.size() > kMaxWritePieces) {
    return util::invalid("a write has {} pieces, and the limit is {}", pieces.size(), kMaxWritePieces);
  }
  SC_ASSIGN(const std::vector<Part> parts, split(pieces, payload));
  for (auto first = parts.begin(); first != parts.end();) {
    const auto last =
        std::find_if(first, parts.end(), [&](const Part& part) { return part.file != first->file; });
    SC_TRY(append({first, last}));
    first = last;
  }
  return {};
}

// The parts belong to one file.
Status PutFiles::append(std::span<const Part> parts) {
  PutFile& file = *parts.front().file;
  uint64_t raw_bytes = 0;
  uint64_t nominal_bytes = 0;
  for (const Part& part : parts) {
    const TensorSpec& spec = manifest_.tensors()[part.piece.tensor];
    const uint64_t bytes =
        codec::most_encoded_bytes(spec.storage, spec.dtype, {part.piece.rows, part.piece.values});
    if (bytes > kMaxSegmentBytes) {
      return util::invalid(
          "tensor {}: a piece would take {} bytes once padded and encoded, and the limit is {}",
          util::quote(spec.name), bytes, kMaxSegmentBytes);
    }
    raw_bytes += part.raw.size();
    nominal_bytes += bytes;
  }
  thread_local SegmentEncoder encoder;
  encoder.reset(nominal_bytes);
  std::vector<EncodedSegment> encoded;
  std::vector<iovec> vectors;
  for (const Part& part : parts) {
    encoded.push_back(
        encoder.encode(manifest_.tensors()[part.piece.tensor], file.contents.end_key, part.piece, part.raw));
    vectors.push_back({const_cast<std::byte*>(encoded.back().stored.data()), encoded.back().stored.size()});
  }

  std::unique_lock lock(mutex_);
  if (raw_bytes > file.unclaimed_bytes) {
    return util::invalid("some values of tokens {} to {} are written twice", file.contents.tokens.begin,
                         file.contents.tokens.end);
  }
  if ((open_segments_ += parts.size()) > kMaxOpenSegments) {
    return util::invalid(
        "the put has more than {} pieces in unfinished blocks; write larger ones, or block by block",
        kMaxOpenSegments);
  }
  // Opened for each write, since a put may have more unfinished files than a process has descriptors.
  SC_ASSIGN(const File opened,
            File::open(dir_.block_path(file.info.id), O_WRONLY | (file.created ? 0 : O_CREAT | O_EXCL)));
  file.created = true;
  file.unclaimed_bytes -= raw_bytes;
  const uint64_t offset = file.end_offset;
  for (EncodedSegment& each : encoded) {
    each.segment.offset = std::exchange(file.end_offset, file.end_offset + each.segment.bytes);
    file.segments.push_back(each.segment);
    exact_segments_ += each.fell_back ? 1 : 0;
    encodings_.add(each.counts());
    non_finite_ |= each.non_finite;
  }
  const uint64_t needed =
      disk_bytes_of(file.end_offset + file.footer_base_bytes + file.segments.size() * kSegmentRecordBytes);
  if (needed > file.reserved_bytes) {
    SC_TRY(reserve_(needed - file.reserved_bytes));
    file.reserved_bytes = needed;
  }
  ++file.writers;
  const uint64_t bytes = file.end_offset - offset;
  lock.unlock();

  {
    const std::lock_guard one_writer(write_mutex_);
    SC_TRY(opened.write_at(offset, vectors));
  }

  lock.lock();
  counted_bytes_ += bytes;
  written_bytes_ += bytes;
  if (--file.writers > 0 || file.unclaimed_bytes > 0) {
    return {};
  }
  open_segments_ -= file.segments.size();
  lock.unlock();
  return finish(file, opened);
}

// The segments must give each value of the file once.
Status PutFiles::check_tiling(PutFile& file) const {
  std::ranges::sort(file.segments, {}, [](const model::Segment& segment) {
    return std::tuple(segment.piece.tensor, segment.piece.first_row, segment.piece.first_value);
  });
  auto segment = file.segments.begin();
  for (const uint32_t tensor : file.group->tensors) {
    const TensorSpec& spec = manifest_.tensors()[tensor];
    const uint64_t row_values = tensors_[tensor].row_values;
    const Range rows = rows_in_file(spec, file.contents.tokens);
    uint64_t next = rows.begin * row_values;
    for (; segment != file.segments.end() && segment->piece.tensor == tensor; ++segment) {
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

Status PutFiles::finish(PutFile& file, const File& opened) {
  SC_TRY(check_tiling(file));
  const Block& block = prompt_.block_of(file.contents.tokens.begin);
  const Footer footer{.file_id = file.info.id,
                      .contents = file.contents,
                      .parent_key = block.parent_key(),
                      .block_begin = block.range().begin,
                      .batch = block.batch(),
                      .run = block.run({block.range().begin, file.contents.tokens.end}),
                      .raw_bytes = file.info.raw_bytes,
                      .segments = std::exchange(file.segments, {}),
                      .keyed_parent = keyed_parent_};
  SC_ASSIGN(const FileInfo info, finish_block_file(opened, file.end_offset, footer));
  write_back_.start(info);
  const std::lock_guard lock(mutex_);
  file.info = info;
  file.finished = true;
  return {};
}

Status PutFiles::finish() {
  for (PutFile& file : files_) {
    if (file.finished) {
      continue;
    }
    // Only a file without rows is whole by now.
    SC_TRY(check_tiling(file));
    SC_ASSIGN(const File opened, File::open(dir_.block_path(file.info.id), O_WRONLY | O_CREAT | O_EXCL));
    file.created = true;
    SC_TRY(finish(file, opened));
  }
  return {};
}

}  // namespace statecache::store
