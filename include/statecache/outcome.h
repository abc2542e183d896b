// What an engine made of one request, for `statecache report`. A plain value.
#pragma once

#include <cstdint>

namespace statecache {

struct Outcome {
  uint64_t request = 0;  // as in its lookup's options; 0 if it had none
  uint64_t prompt_tokens = 0;
  uint64_t engine_cached_tokens = 0;  // the first ones, which the engine's own cache had
  uint64_t restored_tokens = 0;       // those after them that came from statecache
  double restore_seconds = 0;
  // A prefill that the engine has timed, if any. The daemon works out the model's rate from these.
  uint64_t prefill_tokens = 0;
  double prefill_seconds = 0;

  bool operator==(const Outcome&) const = default;
};

}  // namespace statecache
