// 1 GiB of an 8B-class model's state: 32 layers, 8 KV heads of 128, f16, 8,192 tokens. It holds the values,
// and buffers to read them into: one for each tensor, heads before tokens, every page touched.
#pragma once

#include <cstdint>
#include <vector>

#include "bench/report.h"
#include "client/scratch.h"
#include "statecache/client.h"

namespace statecache::bench {

enum class Stored : uint8_t { Exact, Q8, Transformed };

// How a read's buffers are laid out.
enum class Order : uint8_t { HeadsFirst, TokensFirst, Paged };

struct Restore {
  Stored stored = Stored::Exact;
  Order order = Order::HeadsFirst;
  uint32_t threads = 2;
  bool is_by_layer = false;  // each tensor is reported as it completes
};

class Workload {
 public:
  static constexpr uint64_t kTokens = 8192;
  static constexpr uint64_t kBytes = uint64_t{1} << 30;

  Workload();

  static Manifest manifest(Stored stored);
  static test::DaemonOptions daemon_options() { return {.tcp = true, .arguments = {"--capacity", "8GiB"}}; }

  // A prompt may be shorter than the values. It then has those from `first_token` on.
  void put(const Client& client, Stored stored, const Prompt& prompt, const PutOptions& options = {},
           uint64_t first_token = 0) const;
  // A lookup, and a read into the buffers.
  void restore(const Client& client, const Prompt& prompt, const Restore& how, uint64_t first_token = 0);
  // For a prompt that has the values several times over. The put is synced.
  void put_repeated(const Client& client, const Prompt& prompt) const;
  void restore_repeated(const Client& client, const Prompt& prompt);

  // The memory in pieces of that size, each aligned to a page.
  std::vector<util::MutableBytes> values(uint64_t piece_bytes) const;
  std::vector<util::MutableBytes> buffers(uint64_t piece_bytes) const;

  void clear_buffers();
  // Throws unless the buffers hold what that storage makes of the values.
  void verify_buffers(Stored stored, Order order = Order::HeadsFirst) const;

  // One thread's memcpy of the values into the buffers, in a read's order: block by block, and in each
  // a head's 64 KiB at a time.
  Side memcpy_side();

 private:
  struct Tensor {
    client::Scratch memory;
    util::MutableBytes values;
    util::MutableBytes buffer;
    uint64_t exact_checksum = 0;
    uint64_t q8_checksum = 0;
  };

  std::vector<util::MutableBytes> cut(util::MutableBytes Tensor::*memory, uint64_t piece_bytes) const;

  std::vector<Tensor> tensors_;
  std::vector<uint32_t> pages_;  // shuffled
  std::vector<TensorSource> sources_;
  std::vector<TensorBuffer> buffers_;
};

}  // namespace statecache::bench
