// Cuts rows into pieces, and sends them in frames. For one thread at a time.
#pragma once

#include "client/layout.h"
#include "client/pool.h"
#include "client/scratch.h"

namespace statecache::client {

struct Source {
  uint32_t tensor = 0;
  Layout layout;

  uint64_t bytes_of(model::Range rows) const { return rows.size() * layout.row_bytes(); }
};

// Checked sources, in the manifest's order.
Result<std::vector<Source>> check_sources(const Manifest& manifest, uint64_t tokens,
                                          std::span<const TensorSource> views);

class PieceSender {
 public:
  // What the rows belong to.
  struct Subject {
    uint64_t tokens = 0;
    bool starts_prompt = true;      // row 0 is a prompt's first, and not only a keyed block's
    std::optional<uint32_t> block;  // its place in a batch
  };

  // It borrows the manifest.
  explicit PieceSender(const Manifest& manifest) : manifest_(manifest) {}

  // Before add_rows() is given about that many bytes. It picks their way: the ring, or the socket.
  Status start(const Channel& channel, uint64_t bytes, const Deadline& deadline);
  // The rows lie in one block.
  Status add_rows(const Channel& channel, const Subject& subject, const Source& source, model::Range rows,
                  const Deadline& deadline);
  // Sends what is left. The connection then takes other requests again.
  Status finish(const Channel& channel, const Deadline& deadline);

  // With those that aren't sent yet.
  uint64_t added_bytes() const { return added_bytes_; }

 private:
  Result<std::byte*> place_for(const Channel& channel, uint64_t bytes, const Deadline& deadline);
  Status flush(const Channel& channel, const Deadline& deadline);

  const Manifest& manifest_;
  bool may_have_ring_ = true;  // it asks once
  bool uses_ring_ = false;
  Scratch own_memory_;
  util::MutableBytes room_;  // for the payload of the next frame; empty until it has a piece
  protocol::WriteBlocks frame_;
  uint64_t payload_bytes_ = 0;
  uint64_t added_bytes_ = 0;
};

}  // namespace statecache::client
