// Stores what an engine computes for a request, behind the engine.
//
// A CaptureQueue may be shared between threads and used on both sides of a fork; a child starts with an
// empty one. A Capture is for one thread at a time, in the process that opened it, and may outlive its queue.
// Only open() and drain() wait, for the daemon or for anything else.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "statecache/capture_shape.h"
#include "statecache/client.h"

namespace statecache {

struct CaptureQueueOptions {
  uint64_t max_bytes = uint64_t{4} << 30;  // of copies, in open captures and queued puts together
  uint32_t max_puts = 256;                 // queued or running
};

struct CaptureStats {
  uint64_t admitted = 0;
  uint64_t refused = 0;  // by the daemon, or because it gave no answer
  uint64_t stored_puts = 0;
  uint64_t dropped_puts = 0;  // the queue was full
  uint64_t failed_puts = 0;
  uint64_t queued_puts = 0;  // now, the running one included
  uint64_t held_bytes = 0;   // now
  std::string last_error;    // of a refusal, a drop or a failure

  bool operator==(const CaptureStats&) const = default;
};

struct CaptureOptions {
  // The prefix that the store has, such as a hit's. Its rows are never copied or put, so a lossy restore
  // isn't quantized again.
  uint64_t stored_tokens = 0;
  Timeout timeout;                            // for admission
  std::chrono::milliseconds time_to_live{0};  // as in PutOptions
};

// One request. Destroying it discards what wasn't committed.
class Capture {
 public:
  Capture(Capture&&) noexcept;
  Capture& operator=(Capture&&) noexcept;
  ~Capture();

  // Checks and copies the tensors as they stand with `tokens` computed; their memory is free on return. Up to
  // prompt_tokens that is the prefill or a chunk of it, and prompt_tokens + p is decode step p.
  //
  // Every tensor with rows needs a source that ends with the last of them. It may start anywhere up to the
  // first row that is new since the previous step, or for a window up to the first row of the window. The
  // state tensors come together or not at all. A step that fails its check changes nothing.
  Status step(uint64_t tokens, std::span<const TensorSource> sources);

  // Queues a put of `committed`: the prompt or its start, and the generated tokens that are final. Later
  // rows, such as those of rejected speculative tokens, are discarded, and the next step goes on from here.
  // The put has a checkpoint if the latest step gave state at this length. False means that it was dropped.
  Result<bool> commit(const Prompt& committed);

 private:
  friend class CaptureQueue;
  struct State;
  explicit Capture(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// Runs puts in order on a thread of its own. They go on after it is destroyed, but not after the process
// ends: call drain() first.
class CaptureQueue {
 public:
  explicit CaptureQueue(Client client, CaptureQueueOptions options = {});

  // A request that the store wouldn't take gives ErrorCode::Refused, with the reason.
  Result<Capture> open(const Manifest& manifest, const CaptureRequestShape& request,
                       const CaptureOptions& options = {}) const;

  // Waits until no put is queued or running. False if the time ran out first.
  bool drain(std::chrono::milliseconds timeout) const;

  CaptureStats stats() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace statecache
