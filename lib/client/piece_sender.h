// Cuts rows into pieces, and sends them in frames. For one thread at a time.
#pragma once

#include "client/layout.h"
#include "client/pool.h"
#include "client/scratch.h"

namespace statecache::client {

struct Source {
  uint32_t tensor = 0;
  Layout layout;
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

  // The rows lie in one block.
  Status add_rows(const Channel& channel, const Subject& subject, const Source& source, model::Range rows,
                  const Deadline& deadline);
  Status flush(const Channel& channel, const Deadline& deadline);

  // With those that wait for flush().
  uint64_t added_bytes() const { return added_bytes_; }

 private:
  const Manifest& manifest_;
  protocol::WriteBlocks frame_;
  Scratch payload_;
  uint64_t payload_bytes_ = 0;
  uint64_t added_bytes_ = 0;
};

}  // namespace statecache::client
