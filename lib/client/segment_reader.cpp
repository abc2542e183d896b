#include "client/segment_reader.h"

#include <sys/uio.h>
#include <unistd.h>

namespace statecache::client {

using protocol::Delivery;

Status SegmentReader::read(std::span<const Wanted> wanted, const Sink& sink) {
  checker_.emplace(scope_.manifest, wanted);
  protocol::Read request{.lease = scope_.lease,
                         .manifest = scope_.manifest.id(),
                         .tokens = scope_.tokens,
                         .tensors = checker_->tensors()};
  for (bool more = !request.tensors.empty(); more;) {
    SC_ASSIGN(const auto next, read_batch(request, sink));
    more = next.has_value();
    request.cursor = next.value_or(model::ReadCursor{});
  }
  return blame_daemon(checker_->check_complete());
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
  size_t files = 0;
  for (size_t index = 0; index < batch.files.size(); ++index) {
    files += shares_descriptor(batch, index) ? 0 : 1;
    for (const model::FileRead::Item& item : batch.files[index].items) {
      SC_TRY(blame_daemon(checker_->check(item)));
      bytes += item.segment.bytes;
    }
  }
  if (!passed.fds.empty() && passed.fds.size() != files) {
    return channel_->reject(fmt::format("it has {} descriptors for {} files", passed.fds.size(), files));
  }
  const uint64_t expected = passed.fds.empty() ? bytes : 0;
  if (channel_->payload_left_bytes() != expected) {
    return channel_->reject(
        fmt::format("its payload has {} bytes, expected {}", channel_->payload_left_bytes(), expected));
  }
  return {};
}

Status SegmentReader::blame_daemon(Status status) {
  if (!status) {
    channel_->give_up();
  }
  return status;
}

// Whether that block is read through the same descriptor as the one before it.
bool SegmentReader::shares_descriptor(const protocol::ReadBatch& batch, size_t index) const {
  return channel_->shares_descriptors() && index > 0 &&
         batch.files[index].file_id == batch.files[index - 1].file_id;
}

Result<SegmentReader::Outcome> SegmentReader::take_items(const protocol::ReadBatch& batch,
                                                         const PassedFds& passed, Delivery delivery,
                                                         size_t& items_done, const Sink& sink) {
  size_t position = 0;
  size_t files = 0;
  for (size_t index = 0; index < batch.files.size(); ++index) {
    const model::FileRead& file = batch.files[index];
    files += shares_descriptor(batch, index) ? 0 : 1;
    for (const model::FileRead::Item& item : file.items) {
      SC_TRY(scope_.deadline.check("reading"));
      const bool is_new = position++ >= items_done;
      const util::MutableBytes stored = stored_.get(item.segment.bytes);
      if (passed.fds.empty()) {
        SC_TRY(channel_->receive_payload(stored, scope_.deadline));
      } else if (is_new &&
                 !read_resident(passed.fds[files - 1].get(), item.segment.offset, stored, delivery)) {
        return Outcome::AskAgain;
      }
      if (!is_new) {
        continue;
      }
      if (model::segment_checksum(file.key, item.segment, stored) != item.segment.checksum) {
        return report_damage(file, item.segment);
      }
      SC_TRY(blame_daemon(checker_->deliver(item, stored, sink)));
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

Error SegmentReader::report_damage(const model::FileRead& file, const model::Segment& segment) {
  // The read has failed whatever comes of the report.
  if (channel_->skip_payload(scope_.deadline)) {
    (void)channel_.call(protocol::ReportDamage{scope_.lease, file.file_id}, scope_.deadline);
  }
  return util::fail(ErrorCode::Damaged, "the stored bytes of {} failed their checksum",
                    checker_->describe(segment.piece));
}

}  // namespace statecache::client
