// What stands behind the public handles.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "client/pool.h"
#include "client/small_blocks.h"
#include "statecache/client.h"

namespace statecache {

struct Client::State {
  std::shared_ptr<client::Pool> pool;
};

namespace client {

// What a Hit knows. Only `released` changes, so reads may share it.
struct Lease {
  std::shared_ptr<Pool> pool;
  std::vector<Manifest> manifests;
  std::vector<std::vector<uint32_t>> omitted;  // for each manifest
  Match match;
  LeaseId id{};
  std::shared_ptr<const void> token;  // of the connection that took the lease; null if another owns it
  std::shared_ptr<SmallBlocks> small_blocks;  // null unless its bytes came with the lookup
  size_t small_block = 0;
  uint64_t generation = process_generation();
  std::atomic<bool> released = false;
};

// The prompt as the store knows it, once it is checked against each manifest.
Result<Prompt> stored_prompt(std::span<const Manifest> manifests, const Prompt& prompt);

}  // namespace client

struct Hit::State : client::Lease {};

}  // namespace statecache
