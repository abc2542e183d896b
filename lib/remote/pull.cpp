#include "remote/pull.h"

#include "remote/parallel.h"
#include "util/clock.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

using peers::Deadline;

// Segments are received whole, which spares the store a copy, and few at a time, so that they stay in the
// CPU's cache.
constexpr uint64_t kFullChunkBytes = 256 << 10;
constexpr uint64_t kMaxChunkBytes = 8 << 20;

}  // namespace

Error Pull::blame(Error error) {
  const util::MutexLock lock(mutex_);
  peer_fault_ = peer_fault_.value_or(error);
  return error;
}

Status Pull::receive_files(client::Connection& connection, store::IncomingFiles& files,
                           const Deadline& deadline) {
  thread_local std::vector<std::byte> buffer;
  uint64_t due = 0;
  const auto receive_due = [&]() -> Status {
    while (due > 0) {
      const uint64_t bytes = std::min(due, kMaxChunkBytes);
      buffer.resize(std::max<size_t>(buffer.size(), bytes));
      const util::MutableBytes chunk = std::span(buffer).first(bytes);
      if (context_.is_stopping) {
        return util::fail(ErrorCode::Unavailable, "the daemon is stopping");
      }
      if (const Status received =
              connection.receive_payload(chunk, Deadline(std::min(deadline.left(), transfer_time_of(bytes))));
          !received) {
        return blame(received.error());
      }
      SC_TRY(files.write(chunk));
      context_.pulled_bytes += bytes;
      due -= bytes;
    }
    return {};
  };
  for (const store::BlockFooter& footer : files.footers()) {
    std::vector<model::Segment> segments = footer.segments;
    std::ranges::sort(segments, {}, &model::Segment::offset);
    for (const model::Segment& segment : segments) {
      if ((due += segment.bytes) >= kFullChunkBytes) {
        SC_TRY(receive_due());
      }
    }
  }
  SC_TRY(receive_due());
  return files.write({});  // ends any last files that have no segments
}

Result<Pull::Received> Pull::receive_batch(client::Connection& connection, uint32_t batch) {
  if (deadline_.passed()) {
    return blame(deadline_.error("pulling"));
  }
  // The peer reads the batch from its disk before it answers.
  const auto reply =
      connection.call(protocol::ReadExport{export_.id, batch}, Deadline(transfer_time_of(kMaxChunkBytes)));
  if (!reply) {
    return blame(reply.error());
  }
  const std::vector<uint32_t>& subjects = reply->subjects;
  auto footers = store::decode_blocks(util::as_bytes(reply->footers));
  if (!footers || footers->size() != subjects.size() || subjects.empty() ||
      subjects.size() > protocol::kMaxBatchFiles || std::ranges::max(subjects) >= destinations_.size()) {
    return blame(connection.reject("its blocks don't match the request"));
  }
  // Before any room is made for them.
  uint64_t bytes = 0;
  for (const store::BlockFooter& footer : *footers) {
    bytes += store::segment_bytes_of(footer);
  }
  if (bytes != connection.payload_left_bytes()) {
    return blame(connection.reject("its payload doesn't match its blocks"));
  }
  const Deadline deadline(transfer_time_of(connection.payload_left_bytes()));
  const int64_t now_us = util::now_us();
  Received received{.last_used_us = now_us - std::clamp<int64_t>(reply->idle_us, 0, now_us)};
  for (size_t next = 0; next < subjects.size();) {
    const uint32_t subject = subjects[next];
    std::vector<store::BlockFooter> own;
    while (next < subjects.size() && subjects[next] == subject) {
      own.push_back(std::move((*footers)[next++]));
    }
    SC_ASSIGN(auto files, destinations_[subject].import->receive(std::move(own)));
    SC_TRY(receive_files(connection, *files, deadline));
    received.files.emplace_back(&destinations_[subject], std::move(files));
  }
  return received;
}

// Each batch is placed as soon as those before it are, so that a lookup which can't wait gets a part.
Status Pull::place_in_turn(uint32_t batch, Result<Received> received) {
  {
    const util::MutexLock lock(mutex_);
    while (stopped_by_ && placed_batches_ < batch) {
      turn_.wait(mutex_);
    }
    SC_TRY(stopped_by_);
  }
  Status placed = received ? Status() : received.error();
  for (size_t i = 0; placed && i < received->files.size(); ++i) {
    const Destination& destination = *received->files[i].first;
    placed = context_.clears.unless_evicted_since(*destination.view, [&] {
      return destination.import->place(*received->files[i].second, received->last_used_us);
    });
  }
  {
    const util::MutexLock lock(mutex_);
    placed_batches_ += placed ? 1 : 0;
    stopped_by_ = placed;
  }
  turn_.notify_all();
  return placed;
}

Status Pull::move_batch(uint32_t batch) {
  ConnectionPtr connection;
  if (const util::MutexLock lock(mutex_); !idle_.empty()) {
    connection = std::move(idle_.back());
    idle_.pop_back();
  }
  // Whatever happens, the later batches must hear of it.
  Result<Received> received = client::without_exceptions([&]() -> Result<Received> {
    if (connection == nullptr) {
      auto connected = context_.holders.connect(source_, Deadline(transfer_time_of(0)));
      if (!connected) {
        return blame(connected.error());
      }
      connection = *std::move(connected);
    }
    return receive_batch(*connection, batch);
  });
  const ErrorCode code = received ? ErrorCode::Internal : received.error().code;
  if (code == ErrorCode::Damaged) {
    blame(received.error());
  }
  // The export is still needed: to report the damage, or to go on more slowly.
  if (connection != nullptr && (code == ErrorCode::Damaged || code == ErrorCode::NoSpace)) {
    (void)connection->skip_payload(Deadline(transfer_time_of(0)));
  }
  {
    const util::MutexLock lock(mutex_);
    damaged_batch_ = code == ErrorCode::Damaged ? batch : damaged_batch_;
    if (connection != nullptr) {
      idle_.insert(connection->is_reusable() ? idle_.end() : idle_.begin(), std::move(connection));
    }
  }
  return place_in_turn(batch, std::move(received));
}

Status Pull::move_batches(size_t width) {
  uint32_t first = 0;
  {
    const util::MutexLock lock(mutex_);
    first = placed_batches_;
    stopped_by_ = {};
  }
  return in_parallel(export_.batches - first, width,
                     [&](size_t i) { return move_batch(first + static_cast<uint32_t>(i)); });
}

void Pull::close() {
  std::vector<ConnectionPtr> connections;
  std::optional<uint32_t> damaged_batch;
  {
    const util::MutexLock lock(mutex_);
    connections.swap(idle_);
    damaged_batch = damaged_batch_;
  }
  for (ConnectionPtr& connection : connections) {
    if (connection.get() == opener_) {
      (void)connection->send(protocol::CloseExport{damaged_batch}, Deadline::now());
    }
    context_.holders.give_back(source_, std::move(connection));
  }
}

Result<Pull::Outcome> Pull::run(const protocol::OpenExport& request, std::chrono::milliseconds timeout) {
  peers::Holders& holders = context_.holders;
  const Deadline deadline(timeout);
  auto connection = holders.connect(source_, deadline);
  const auto opened = connection ? (*connection)->call(request, deadline) : connection.error();
  if (!opened || opened->batches == 0) {
    // A refusal that leaves the connection open is of the proof, which the next poll mends.
    const bool has_answered = connection && (*connection)->is_reusable();
    const ErrorCode code = opened ? ErrorCode::Refused : opened.error().code;
    if (!has_answered || (code != ErrorCode::Busy && code != ErrorCode::Refused)) {
      holders.note_failure(source_, opened.error());
      return Outcome::Failed;
    }
    holders.note_success(source_);
    holders.give_back(source_, *std::move(connection));
    return code == ErrorCode::Busy ? Outcome::Busy : Outcome::Nothing;
  }
  export_ = *opened;
  opener_ = connection->get();
  {
    const util::MutexLock lock(mutex_);
    idle_.push_back(*std::move(connection));
  }
  Status moved = move_batches(kPullWidth);
  // Later batches may have taken the room that an earlier one needed.
  if (!moved && moved.error().code == ErrorCode::NoSpace) {
    moved = move_batches(1);
  }
  close();
  std::optional<Error> fault;
  {
    const util::MutexLock lock(mutex_);
    fault = peer_fault_;
  }
  // Once this daemon has given up, the peer ends the export, and the reads that are left fail.
  if (fault && !moved && moved.error().code == fault->code) {
    holders.note_failure(source_, *fault);
    return Outcome::Failed;
  }
  holders.note_success(source_);
  if (!moved) {
    return moved.error();
  }
  return Outcome::Pulled;
}

}  // namespace statecache::remote
