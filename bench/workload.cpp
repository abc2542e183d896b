#include "bench/workload.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <random>

#include "codec/segment_codec.h"
#include "support/must.h"
#include "util/checksum.h"

namespace statecache::bench {
namespace {

using test::must;

constexpr uint64_t kHeads = 8;
constexpr uint64_t kHeadValues = 128;
constexpr uint64_t kBlockTokens = 256;
constexpr uint64_t kPageTokens = 16;
constexpr uint64_t kMemoryPageBytes = 4096;
constexpr uint64_t kTensorValues = kHeads * Workload::kTokens * kHeadValues;
constexpr uint64_t kTensorBytes = kTensorValues * sizeof(uint16_t);

// By Stored. The last is the setting that docs/quantization.md recommends.
constexpr std::string_view kStorage[] = {
    "{}", R"({"cache_type_k": "q8_0", "cache_type_v": "q8_0"})",
    R"({"cache_type_k": "q5_0", "cache_type_v": "q4_0", "transform": true})"};

// Gaussian values, with a few channels much larger than the rest, as real keys have. They are drawn from
// tables, since computing half a billion would take longer than the benchmark.
class Values {
 public:
  Values() : usual_(table(1)), large_(table(12)) {}

  void fill(util::MutableBytes bytes) {
    std::array<uint16_t, kHeadValues> head{};
    for (size_t offset = 0; offset < bytes.size(); offset += sizeof head) {
      for (size_t channel = 0; channel < head.size(); channel += 4) {
        const uint64_t bits = random_();
        head[channel] = (channel % 52 == 8 ? large_ : usual_)[static_cast<uint16_t>(bits)];
        head[channel + 1] = usual_[static_cast<uint16_t>(bits >> 16)];
        head[channel + 2] = usual_[static_cast<uint16_t>(bits >> 32)];
        head[channel + 3] = usual_[bits >> 48];
      }
      std::memcpy(&bytes[offset], head.data(), sizeof head);
    }
  }

 private:
  std::vector<uint16_t> table(float deviation) {
    std::normal_distribution<float> gaussian(0, deviation);
    std::vector<float> floats(1 << 16);
    for (float& value : floats) {
      value = gaussian(random_);
    }
    std::vector<uint16_t> halves(floats.size());
    codec::convert(DType::F32, floats.data(), floats.size(), DType::F16, halves.data());
    return halves;
  }

  std::mt19937_64 random_{1};
  std::vector<uint16_t> usual_;
  std::vector<uint16_t> large_;
};

// A head is whole groups, so the order of the axes doesn't change what q8_0 gives back.
void round_through_q8(util::Bytes values, util::MutableBytes output) {
  constexpr CacheQuantType kType = CacheQuantType::Q8_0;
  std::vector<std::byte> encoded(kType.row_bytes(kTensorValues));
  if (!codec::encode(kType, DType::F16, values.data(), {1, kTensorValues}, encoded.data())) {
    throw std::runtime_error("q8_0 can't hold the benchmark's values");
  }
  codec::decode(kType, encoded.data(), {1, kTensorValues}, DType::F16, output.data());
}

}  // namespace

Manifest Workload::manifest(Stored stored) {
  return must(Manifest::parse(fmt::format(
      R"({{"version": 1, "identity": {{"weights": "benchmark"}}, "block_tokens": {0}, "storage": {2}, "tensors": [
          {{"name": "layers.{{layer}}.key", "layers": 32, "role": "key", {1}}},
          {{"name": "layers.{{layer}}.value", "layers": 32, "role": "value", {1}}}]}})",
      kBlockTokens,
      fmt::format(R"("dtype": "f16", "shape": ["batch", {}, "prefix_tokens", {}])", kHeads, kHeadValues),
      kStorage[static_cast<size_t>(stored)])));
}

Workload::Workload() : pages_(kTokens / kPageTokens) {
  std::iota(pages_.begin(), pages_.end(), 0);
  std::ranges::shuffle(pages_, std::mt19937(1));
  const std::vector<int64_t> strides = {0, kTokens * kHeadValues, kHeadValues, 1};
  const Manifest exact = manifest(Stored::Exact);
  const Shape shape = exact.shape(0, kTokens);
  Values generator;
  for (const TensorSpec& spec : exact.tensors()) {
    Tensor& tensor = tensors_.emplace_back();
    util::MutableBytes memory = tensor.memory.get(2 * kTensorBytes + kMemoryPageBytes);
    memory = memory.subspan(-reinterpret_cast<uintptr_t>(memory.data()) % kMemoryPageBytes);
    const util::MutableBytes values = tensor.values = memory.first(kTensorBytes);
    const util::MutableBytes buffer = tensor.buffer = memory.subspan(kTensorBytes, kTensorBytes);
    generator.fill(values);
    round_through_q8(values, buffer);
    tensor.exact_checksum = util::checksum(values);
    tensor.q8_checksum = util::checksum(buffer);
    sources_.push_back({spec.name, values.data(), spec.dtype, shape, strides});
    buffers_.push_back({spec.name, buffer.data(), spec.dtype, shape, strides});
  }
}

void Workload::put(const Client& client, Stored stored, const Prompt& prompt, const PutOptions& options,
                   uint64_t first_token) const {
  std::vector<TensorSource> sources = sources_;
  for (TensorSource& source : sources) {
    source.data = static_cast<const uint16_t*>(source.data) + first_token * kHeadValues;
    source.shape[2] = prompt.length();
  }
  must(client.put(manifest(stored), prompt, sources, options));
}

void Workload::restore(const Client& client, const Prompt& prompt, const Restore& how, uint64_t first_token) {
  std::vector<TensorBuffer> buffers = buffers_;
  for (TensorBuffer& buffer : buffers) {
    buffer.data = static_cast<uint16_t*>(buffer.data) + first_token * kHeadValues;
    buffer.shape[2] = prompt.length();
    if (how.order != Order::HeadsFirst) {
      buffer.strides = {0, kHeadValues, kHeads * kHeadValues, 1};
    }
    if (how.order == Order::Paged) {
      buffer.paging = Paging{kPageTokens, kPageTokens * kHeads * kHeadValues, pages_};
    }
  }
  ReadOptions options{.threads = how.threads};
  if (how.is_by_layer) {
    options.on_tensor = [](size_t) {};
  }
  must(must(client.lookup(manifest(how.stored), prompt)).read(buffers, options));
}

void Workload::put_repeated(const Client& client, const Prompt& prompt) const {
  const std::vector<uint32_t> same_page(prompt.length() / kTokens);
  std::vector<TensorSource> sources = sources_;
  for (TensorSource& source : sources) {
    source.shape[2] = prompt.length();
    source.paging = Paging{kTokens, 0, same_page};
  }
  must(client.put(manifest(Stored::Exact), prompt, sources,
                  {.sync = true, .timeout = std::chrono::minutes(10)}));
}

void Workload::restore_repeated(const Client& client, const Prompt& prompt) {
  const Hit hit = must(client.lookup(manifest(Stored::Exact), prompt));
  for (uint64_t begin = 0; begin < prompt.length(); begin += kTokens) {
    must(hit.read(buffers_, {.begin_token = begin, .end_token = begin + kTokens, .threads = 2}));
  }
}

std::vector<util::MutableBytes> Workload::cut(util::MutableBytes Tensor::*memory,
                                              uint64_t piece_bytes) const {
  std::vector<util::MutableBytes> pieces;
  for (const Tensor& tensor : tensors_) {
    for (uint64_t offset = 0; offset < kTensorBytes; offset += piece_bytes) {
      pieces.push_back((tensor.*memory).subspan(offset, piece_bytes));
    }
  }
  return pieces;
}

std::vector<util::MutableBytes> Workload::values(uint64_t piece_bytes) const {
  return cut(&Tensor::values, piece_bytes);
}

std::vector<util::MutableBytes> Workload::buffers(uint64_t piece_bytes) const {
  return cut(&Tensor::buffer, piece_bytes);
}

void Workload::clear_buffers() {
  for (const TensorBuffer& buffer : buffers_) {
    std::memset(buffer.data, 0xff, kTensorBytes);
  }
}

void Workload::verify_buffers(Stored stored, Order order) const {
  constexpr uint64_t kRunBytes = kHeadValues * sizeof(uint16_t);
  std::vector<std::byte> reordered(order == Order::HeadsFirst ? 0 : kTensorBytes);
  for (size_t i = 0; i < tensors_.size(); ++i) {
    for (uint64_t run = 0; run < reordered.size() / kRunBytes; ++run) {
      const uint64_t token = run % kTokens;
      const uint64_t row =
          order == Order::Paged ? pages_[token / kPageTokens] * kPageTokens + token % kPageTokens : token;
      std::memcpy(&reordered[run * kRunBytes],
                  &tensors_[i].buffer[(row * kHeads + run / kTokens) * kRunBytes], kRunBytes);
    }
    if (stored == Stored::Transformed) {
      // Its bytes depend on how the rows were cut. q4_0 on Gaussian values has an error of 0.086.
      codec::ErrorSums sums;
      sums.add(DType::F16, tensors_[i].values.data(),
               reordered.empty() ? tensors_[i].buffer.data() : reordered.data(), kTensorValues);
      if (!(sums.error < sums.signal * 0.1 * 0.1)) {
        throw std::runtime_error(buffers_[i].name + " came back with too large an error");
      }
      continue;
    }
    const uint64_t expected = stored == Stored::Q8 ? tensors_[i].q8_checksum : tensors_[i].exact_checksum;
    if (util::checksum(reordered.empty() ? tensors_[i].buffer : reordered) != expected) {
      throw std::runtime_error(buffers_[i].name + " came back wrong");
    }
  }
}

Side Workload::memcpy_side() {
  const auto copy = [this] {
    constexpr uint64_t kHeadBytes = kTensorBytes / kHeads;
    constexpr uint64_t kRunBytes = kBlockTokens * kHeadValues * sizeof(uint16_t);
    for (uint64_t block_offset = 0; block_offset < kHeadBytes; block_offset += kRunBytes) {
      for (size_t i = 0; i < tensors_.size(); ++i) {
        for (uint64_t offset = block_offset; offset < kTensorBytes; offset += kHeadBytes) {
          std::memcpy(static_cast<std::byte*>(buffers_[i].data) + offset,
                      static_cast<const std::byte*>(sources_[i].data) + offset, kRunBytes);
        }
      }
    }
  };
  return {.label = "memcpy, 1 thread",
          .prepare = [this] { clear_buffers(); },
          .run = copy,
          .verify = [this] { verify_buffers(Stored::Exact); }};
}

}  // namespace statecache::bench
