#include "client/segment_reader.h"

#include <sys/uio.h>
#include <unistd.h>

#include "manifest/stored_size.h"

namespace statecache::client {
namespace {

using model::Range;
using protocol::Delivery;

constexpr uint64_t kGroupValues = 32;
constexpr uint64_t kMaxSegmentBytes = 4 * model::kMaxPieceBytes;  // padding and wider types add to a piece

}  // namespace

Status SegmentReader::read(std::span<const Wanted> wanted, const Sink& sink) {
  protocol::Read request{.lease = scope_.lease, .manifest = scope_.manifest.id(), .tokens = scope_.tokens};
  progress_.clear();
  for (size_t index = 0; index < wanted.size(); ++index) {
    if (!wanted[index].rows.empty()) {
      request.tensors.push_back(wanted[index].tensor);
      progress_[wanted[index].tensor] = {.index = index, .wanted = wanted[index]};
    }
  }
  std::ranges::sort(request.tensors);
  for (bool more = !request.tensors.empty(); more;) {
    SC_ASSIGN(const auto next, read_batch(request, sink));
    more = next.has_value();
    request.cursor = next.value_or(model::ReadCursor{});
  }
  for (const auto& [tensor, progress] : progress_) {
    const auto& [_, rows, row_values] = progress.wanted;
    const auto gaps = progress.values.gaps({rows.begin * row_values, rows.end * row_values});
    if (!gaps.empty()) {
      return channel_->reject(fmt::format("it lacks values of row {} of tensor {}",
                                          gaps.front().begin / row_values,
                                          util::quote(scope_.manifest.tensors()[tensor].name)));
    }
  }
  return {};
}

// Tries each delivery in turn, from the fastest to the one that always works, and keeps what each achieved.
Result<std::optional<model::ReadCursor>> SegmentReader::read_batch(protocol::Read request, const Sink& sink) {
  request.delivery = !channel_->passes_descriptors() || out_of_descriptors_ ? Delivery::Inline
                     : channel_->has_nowait()                               ? Delivery::Descriptors
                                                                            : Delivery::WarmDescriptors;
  size_t items_done = 0;
  while (true) {
    SC_TRY(scope_.deadline.check("reading"));
    PassedFds passed;
    auto batch = channel_.call(request, scope_.deadline, &passed);
    const bool daemon_is_short = !batch && batch.error().code == ErrorCode::Busy && channel_->is_reusable();
    if (request.delivery != Delivery::Inline && (passed.truncated || daemon_is_short)) {
      out_of_descriptors_ = true;
      request.delivery = Delivery::Inline;
      continue;
    }
    if (!batch) {
      return batch.error();
    }
    SC_TRY(check_batch(*batch, passed));
    if (request.delivery == Delivery::Inline && !passed.fds.empty()) {
      return channel_->reject("it passes descriptors, expected a payload");
    }
    SC_ASSIGN(const Outcome outcome, take_items(*batch, passed, request.delivery, items_done, sink));
    if (outcome == Outcome::Complete) {
      return batch->next;
    }
    request.delivery =
        request.delivery == Delivery::Descriptors ? Delivery::WarmDescriptors : Delivery::Inline;
  }
}

Status SegmentReader::check_batch(const protocol::ReadBatch& batch, const PassedFds& passed) {
  uint64_t bytes = 0;
  for (const model::FileRead& file : batch.files) {
    for (const model::FileRead::Item& item : file.items) {
      SC_TRY(check_item(item));
      bytes += item.segment.bytes;
    }
  }
  if (!passed.fds.empty() && passed.fds.size() != batch.files.size()) {
    return channel_->reject(
        fmt::format("it has {} descriptors for {} files", passed.fds.size(), batch.files.size()));
  }
  const uint64_t expected = passed.fds.empty() ? bytes : 0;
  if (channel_->payload_left_bytes() != expected) {
    return channel_->reject(
        fmt::format("its payload has {} bytes, expected {}", channel_->payload_left_bytes(), expected));
  }
  return {};
}

Status SegmentReader::check_item(const model::FileRead::Item& item) {
  const model::Segment& segment = item.segment;
  const model::Piece& piece = segment.piece;
  const auto found = progress_.find(piece.tensor);
  if (found == progress_.end()) {
    return channel_->reject(fmt::format("it has tensor number {}, which wasn't asked for", piece.tensor));
  }
  const Wanted& wanted = found->second.wanted;
  const DType dtype = scope_.manifest.tensors()[piece.tensor].dtype;
  const auto reject = [&](std::string_view fault) {
    return channel_->reject(fmt::format("the segment of {} {}", describe(piece), fault));
  };
  if (item.rows.empty() || !piece.row_range().contains(item.rows) || !wanted.rows.contains(item.rows)) {
    return reject(fmt::format("gives rows {} to {}, expected some of its own within {} to {}",
                              item.rows.begin, item.rows.end, wanted.rows.begin, wanted.rows.end));
  }
  const bool in_row = piece.values > 0 && piece.first_value < wanted.row_values &&
                      piece.values <= wanted.row_values - piece.first_value;
  if (!in_row || piece.first_value % kGroupValues != 0 ||
      (piece.rows > 1 && piece.values != wanted.row_values)) {
    return reject(fmt::format("has {} values from {}, which don't fit a row of {}", piece.values,
                              piece.first_value, wanted.row_values));
  }
  if (segment.encoding != model::Segment::kExact && (!segment.type() || !is_float(dtype))) {
    return reject(fmt::format("has encoding {}, which {} can't have", segment.encoding, to_string(dtype)));
  }
  if (uint64_t{piece.rows} * piece.values > model::kMaxPieceBytes / size_of(dtype) ||
      segment.bytes > kMaxSegmentBytes || segment.offset > INT64_MAX - kMaxSegmentBytes) {
    return reject("is too large");
  }
  const uint64_t expected = model::parameter_bytes(segment.transform(), piece.values) +
                            piece.rows * model::row_bytes(dtype, segment.type(), piece.values);
  if (segment.bytes != expected) {
    return reject(fmt::format("has {} bytes, expected {}", segment.bytes, expected));
  }
  return {};
}

Result<SegmentReader::Outcome> SegmentReader::take_items(const protocol::ReadBatch& batch,
                                                         const PassedFds& passed, Delivery delivery,
                                                         size_t& items_done, const Sink& sink) {
  size_t position = 0;
  for (size_t index = 0; index < batch.files.size(); ++index) {
    const model::FileRead& file = batch.files[index];
    for (const model::FileRead::Item& item : file.items) {
      SC_TRY(scope_.deadline.check("reading"));
      const bool is_new = position++ >= items_done;
      const util::MutableBytes stored = stored_.get(item.segment.bytes);
      if (passed.fds.empty()) {
        SC_TRY(channel_->receive_payload(stored, scope_.deadline));
      } else if (is_new && !read_resident(passed.fds[index].get(), item.segment.offset, stored, delivery)) {
        return Outcome::AskAgain;
      }
      if (!is_new) {
        continue;
      }
      if (model::segment_checksum(file.key, item.segment, stored) != item.segment.checksum) {
        return report_damage(file, item.segment);
      }
      SC_TRY(deliver(item, stored, sink));
      ++items_done;
    }
  }
  return Outcome::Complete;
}

// Never waits for the disk: that is the daemon's job, since no deadline can end such a wait.
bool SegmentReader::read_resident(int fd, uint64_t offset, util::MutableBytes bytes, Delivery delivery) {
  const iovec part{bytes.data(), bytes.size()};
  while (channel_->has_nowait() || delivery == Delivery::WarmDescriptors) {
    const bool nowait = channel_->has_nowait();
    const ssize_t count = nowait ? ::preadv2(fd, &part, 1, static_cast<off_t>(offset), RWF_NOWAIT)
                                 : ::pread(fd, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count >= 0) {
      return static_cast<size_t>(count) == bytes.size();
    }
    if (nowait && (errno == EOPNOTSUPP || errno == ENOSYS || errno == EINVAL)) {
      channel_->note_no_nowait();
    } else if (errno != EINTR) {
      break;
    }
  }
  return false;
}

Status SegmentReader::deliver(const model::FileRead::Item& item, util::Bytes stored, const Sink& sink) {
  const model::Piece& piece = item.segment.piece;
  Progress& progress = progress_.at(piece.tensor);
  const uint64_t first = item.rows.begin * progress.wanted.row_values + piece.first_value;
  if (!progress.values.insert({first, first + item.rows.size() * piece.values})) {
    return channel_->reject(fmt::format("it gives values of {} twice", describe(piece)));
  }
  const util::Bytes parameters = stored.first(model::parameter_bytes(item.segment.transform(), piece.values));
  stored = stored.subspan(parameters.size());
  const size_t row_bytes = stored.size() / piece.rows;
  sink(progress.index, {.tensor = scope_.manifest.tensors()[piece.tensor].name,
                        .first_row = item.rows.begin,
                        .rows = item.rows.size(),
                        .first_value = piece.first_value,
                        .values = piece.values,
                        .type = item.segment.type(),
                        .bytes = stored.subspan((item.rows.begin - piece.first_row) * row_bytes,
                                                item.rows.size() * row_bytes),
                        .transform = item.segment.transform(),
                        .parameters = parameters});
  return {};
}

Error SegmentReader::report_damage(const model::FileRead& file, const model::Segment& segment) {
  // The read has failed whatever comes of the report.
  if (channel_->skip_payload(scope_.deadline)) {
    (void)channel_.call(protocol::ReportDamage{scope_.lease, file.file_id}, scope_.deadline);
  }
  return util::fail(ErrorCode::Damaged, "the stored bytes of {} failed their checksum",
                    describe(segment.piece));
}

std::string SegmentReader::describe(const model::Piece& piece) const {
  const Range rows = piece.row_range();
  return fmt::format("tensor {}, rows {} to {},", util::quote(scope_.manifest.tensors()[piece.tensor].name),
                     rows.begin, rows.end);
}

}  // namespace statecache::client
