#include "client/piece_sender.h"

#include <algorithm>

#include "manifest/stored_size.h"

namespace statecache::client {
namespace {

// A piece becomes a segment, which a reader holds in its L2 cache from the read to the scatter.
constexpr uint64_t kFrameBytes = 512 << 10;  // holds the largest piece
constexpr size_t kMaxFramePieces = 1024;
// Less than this gains too little from the ring to pay for its last answer.
constexpr uint64_t kMinRingBytes = 1 << 20;

}  // namespace

Result<std::vector<Source>> check_sources(const Manifest& manifest, uint64_t tokens,
                                          std::span<const TensorSource> views) {
  std::vector<Source> sources;
  for (const TensorSource& view : views) {
    SC_ASSIGN(const uint32_t tensor, manifest.find_tensor(view.name));
    SC_ASSIGN(Layout layout, Layout::of_source(view, manifest, tensor, tokens));
    sources.push_back({tensor, std::move(layout)});
  }
  std::ranges::sort(sources, {}, &Source::tensor);
  return sources;
}

Status PieceSender::start(const Channel& channel, uint64_t bytes, const Deadline& deadline) {
  uses_ring_ = false;
  if (bytes >= kMinRingBytes && may_have_ring_) {
    SC_ASSIGN(uses_ring_, channel->open_ring(deadline));
    may_have_ring_ = uses_ring_;
  }
  return {};
}

Result<std::byte*> PieceSender::place_for(const Channel& channel, uint64_t bytes, const Deadline& deadline) {
  if (payload_bytes_ + bytes > room_.size() || frame_.pieces.size() == kMaxFramePieces) {
    SC_TRY(flush(channel, deadline));
    SC_ASSIGN(room_, uses_ring_ ? channel->next_slot(deadline) : own_memory_.get(kFrameBytes));
  }
  added_bytes_ += bytes;
  return room_.data() + std::exchange(payload_bytes_, payload_bytes_ + bytes);
}

Status PieceSender::add_rows(const Channel& channel, const Subject& subject, const Source& source,
                             model::Range rows, const Deadline& deadline) {
  const TensorSpec& spec = manifest_.tensors()[source.tensor];
  if (subject.starts_prompt && model::keeps_first_row(spec) && rows.begin == 0 && rows.end > 1) {
    SC_TRY(add_rows(channel, subject, source, {0, 1}, deadline));
    rows.begin = 1;
  }
  const uint64_t piece_values = model::piece_values(spec);
  SC_ASSIGN(const uint64_t row_values, model::row_values(manifest_, source.tensor, subject.tokens));
  const uint64_t step = std::max<uint64_t>(piece_values / row_values, 1);
  for (uint64_t row = rows.begin; row < rows.end; row += step) {
    for (uint64_t value = 0; value < row_values; value += piece_values) {
      const Region region{{row, std::min(row + step, rows.end)},
                          {value, std::min(value + piece_values, row_values)}};
      const uint64_t bytes = region.rows.size() * region.values.size() * size_of(source.layout.dtype());
      SC_ASSIGN(std::byte* const place, place_for(channel, bytes, deadline));
      source.layout.gather(region, place);
      frame_.pieces.push_back({.tensor = source.tensor,
                               .first_row = static_cast<uint32_t>(region.rows.begin),
                               .rows = static_cast<uint32_t>(region.rows.size()),
                               .first_value = region.values.begin,
                               .values = static_cast<uint32_t>(region.values.size())});
      if (subject.block) {
        frame_.blocks.push_back(*subject.block);
      }
    }
  }
  return {};
}

Status PieceSender::flush(const Channel& channel, const Deadline& deadline) {
  if (frame_.pieces.empty()) {
    return {};
  }
  SC_TRY(deadline.check("sending a put"));
  const util::Bytes payload = std::exchange(room_, {}).first(std::exchange(payload_bytes_, 0));
  protocol::WriteBlocks frame = std::exchange(frame_, {});
  if (uses_ring_) {
    return channel->send_slot(
        {std::move(frame.pieces), std::move(frame.blocks), static_cast<uint32_t>(payload.size())}, deadline);
  }
  frame.payload_checksum = util::checksum(payload);
  if (frame.blocks.empty()) {
    return channel->send(protocol::Write{std::move(frame.pieces), frame.payload_checksum}, deadline, payload);
  }
  return channel->send(frame, deadline, payload);
}

Status PieceSender::finish(const Channel& channel, const Deadline& deadline) {
  SC_TRY(flush(channel, deadline));
  return channel->finish_slots(deadline);
}

}  // namespace statecache::client
