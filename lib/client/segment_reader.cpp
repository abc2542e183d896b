#include "client/segment_reader.h"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>

namespace statecache::client {

using protocol::Delivery;

Status SegmentReader::read(const HitRead& hit) {
  Progress progress(hit);
  protocol::Read request{.lease = hit.scope->lease,
                         .manifest = hit.scope->manifest.id(),
                         .tokens = hit.scope->tokens,
                         .tensors = progress.checker.tensors()};
  for (bool more = !request.tensors.empty(); more;) {
    SC_ASSIGN(const protocol::ReadBatch batch, read_batch(request, {&progress, 1}));
    more = batch.next.has_value();
    request.cursor = batch.next.value_or(model::ReadCursor{});
  }
  return blame_daemon(progress.checker.check_complete());
}

Status SegmentReader::read_whole(std::span<const HitRead> hits) {
  while (!hits.empty()) {
    SC_ASSIGN(const size_t count, read_some_whole(hits));
    // It is too large for a batch, or has a fault that this will name.
    if (count == 0) {
      SC_TRY(read(hits.front()));
    }
    hits = hits.subspan(std::max<size_t>(count, 1));
  }
  return {};
}

Result<size_t> SegmentReader::read_some_whole(std::span<const HitRead> hits) {
  protocol::ReadBlocks request{.manifest = hits.front().scope->manifest.id(),
                               .tensors = Progress(hits.front()).checker.tensors()};
  std::vector<Progress> alike;
  for (const HitRead& hit : hits) {
    Progress progress(hit);
    if (hit.scope->manifest.id() != request.manifest || progress.checker.tensors() != request.tensors) {
      break;
    }
    alike.push_back(std::move(progress));
    request.leases.push_back(hit.scope->lease);
  }
  if (alike.size() < 2 || !channel_->takes_block_batches()) {
    return size_t{0};
  }
  SC_ASSIGN(const protocol::BlockReads batch, read_batch(std::move(request), alike));
  for (const Progress& progress : std::span(alike).first(batch.blocks)) {
    SC_TRY(blame_daemon(progress.checker.check_complete()));
  }
  return size_t{batch.blocks};
}

// Tries each delivery in turn, from the fastest to the one that always works, and keeps what each achieved.
template <class Request>
Result<typename Request::Reply> SegmentReader::read_batch(Request request, std::span<Progress> hits) {
  request.delivery = !channel_->passes_descriptors() || out_of_descriptors_ ? Delivery::Inline
                     : channel_->has_nowait()                               ? Delivery::Descriptors
                                                                            : Delivery::WarmDescriptors;
  size_t items_done = 0;
  while (true) {
    SC_TRY(deadline_.check("reading"));
    PassedFds passed;
    auto batch = channel_.call(request, deadline_, &passed);
    const bool daemon_is_short = !batch && batch.error().code == ErrorCode::Busy && channel_->is_reusable();
    if (request.delivery != Delivery::Inline && (passed.truncated || daemon_is_short)) {
      out_of_descriptors_ = true;
      request.delivery = Delivery::Inline;
      continue;
    }
    if (!batch) {
      return batch;
    }
    SC_ASSIGN(std::vector<Entry> entries, entries_of(*batch, hits));
    SC_TRY(check_batch(entries, passed));
    if (request.delivery == Delivery::Inline && !passed.fds.empty()) {
      return channel_->reject("it passes descriptors, expected a payload");
    }
    SC_ASSIGN(const Outcome outcome, take_items(entries, passed, request.delivery, items_done));
    if (outcome == Outcome::Complete) {
      return batch;
    }
    request.delivery =
        request.delivery == Delivery::Descriptors ? Delivery::WarmDescriptors : Delivery::Inline;
  }
}

Result<std::vector<SegmentReader::Entry>> SegmentReader::entries_of(const protocol::ReadBatch& batch,
                                                                    std::span<Progress> hits) {
  std::vector<Entry> entries;
  entries.reserve(batch.files.size());
  for (const model::FileRead& file : batch.files) {
    entries.push_back({&file, hits.data()});
  }
  return entries;
}

Result<std::vector<SegmentReader::Entry>> SegmentReader::entries_of(const protocol::BlockReads& batch,
                                                                    std::span<Progress> hits) {
  if (batch.blocks > hits.size() || batch.block_of.size() != batch.files.size() ||
      std::ranges::any_of(batch.block_of, [&](uint32_t block) { return block >= batch.blocks; })) {
    return channel_->reject("its reads don't belong to the hits that were asked for");
  }
  std::vector<Entry> entries;
  entries.reserve(batch.files.size());
  for (const model::FileRead& file : batch.files) {
    entries.push_back({&file, &hits[batch.block_of[entries.size()]]});
  }
  return entries;
}

// It also gives each entry its descriptor.
Status SegmentReader::check_batch(std::span<Entry> entries, const PassedFds& passed) {
  uint64_t bytes = 0;
  size_t files = 0;
  const model::FileRead* previous = nullptr;
  for (Entry& entry : entries) {
    const bool is_shared =
        channel_->shares_descriptors() && previous != nullptr && previous->file_id == entry.file->file_id;
    entry.descriptor = is_shared ? files - 1 : files++;
    previous = entry.file;
    for (const model::FileRead::Item& item : entry.file->items) {
      SC_TRY(blame_daemon(entry.progress->checker.check(item)));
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

Result<SegmentReader::Outcome> SegmentReader::take_items(std::span<const Entry> entries,
                                                         const PassedFds& passed, Delivery delivery,
                                                         size_t& items_done) {
  size_t position = 0;
  for (const Entry& entry : entries) {
    const model::FileRead& file = *entry.file;
    for (const model::FileRead::Item& item : file.items) {
      SC_TRY(deadline_.check("reading"));
      const bool is_new = position++ >= items_done;
      const util::MutableBytes stored = stored_.get(item.segment.bytes);
      if (passed.fds.empty()) {
        SC_TRY(channel_->receive_payload(stored, deadline_));
      } else if (is_new &&
                 !read_resident(passed.fds[entry.descriptor].get(), item.segment.offset, stored, delivery)) {
        return Outcome::AskAgain;
      }
      if (!is_new) {
        continue;
      }
      if (model::segment_checksum(file.key, item.segment, stored) != item.segment.checksum) {
        return report_damage(entry, item.segment);
      }
      SC_TRY(blame_daemon(entry.progress->checker.deliver(item, stored, entry.progress->hit.sink)));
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

Error SegmentReader::report_damage(const Entry& entry, const model::Segment& segment) {
  // The read has failed whatever comes of the report.
  if (channel_->skip_payload(deadline_)) {
    (void)channel_.call(protocol::ReportDamage{entry.progress->hit.scope->lease, entry.file->file_id},
                        deadline_);
  }
  return util::fail(ErrorCode::Damaged, "the stored bytes of {} failed their checksum",
                    entry.progress->checker.describe(segment.piece));
}

}  // namespace statecache::client
