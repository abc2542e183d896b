// 1 GiB of an 8B-class model's state: 32 layers, 8 KV heads of 128, f16, 8,192 tokens. It holds the values,
// and buffers to read them into: one for each tensor, heads before tokens, every page touched.
#pragma once

#include <cstdint>
#include <vector>

#include "bench/report.h"
#include "client/scratch.h"
#include "statecache/client.h"

namespace statecache::bench {

enum class Stored : uint8_t { Exact, Q8 };

class Workload {
 public:
  static constexpr uint64_t kTokens = 8192;
  static constexpr uint64_t kBytes = uint64_t{1} << 30;

  Workload();

  static Manifest manifest(Stored stored);
  static test::DaemonOptions daemon_options() { return {.arguments = {"--capacity", "8GiB"}}; }

  void put(const Client& client, Stored stored, const Prompt& prompt, const PutOptions& options = {}) const;
  // A lookup, and a read into the buffers.
  void restore(const Client& client, Stored stored, const Prompt& prompt, uint32_t threads);

  void clear_buffers();
  // Throws unless the buffers hold exactly what that storage makes of the values.
  void verify_buffers(Stored stored) const;

  // One thread's memcpy of the values into the buffers, in a read's order: block by block, and in each
  // a head's 64 KiB at a time.
  Side memcpy_side();

 private:
  struct Tensor {
    client::Scratch values;
    client::Scratch buffer;
    uint64_t exact_checksum = 0;
    uint64_t q8_checksum = 0;
  };

  std::vector<Tensor> tensors_;
  std::vector<TensorSource> sources_;
  std::vector<TensorBuffer> buffers_;
};

}  // namespace statecache::bench
