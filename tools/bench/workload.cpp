#include "bench/workload.h"

#include <fmt/core.h>

#include <array>
#include <cstring>
#include <random>

#include "codec/codec.h"
#include "support/must.h"
#include "util/checksum.h"

namespace statecache::bench {
namespace {

using test::must;

constexpr uint64_t kHeads = 8;
constexpr uint64_t kHeadValues = 128;
constexpr uint64_t kBlockTokens = 256;
constexpr uint64_t kTensorValues = kHeads * Workload::kTokens * kHeadValues;
constexpr uint64_t kTensorBytes = kTensorValues * sizeof(uint16_t);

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
      R"({{"version": 1, "identity": {{"weights": "benchmark"}}, "block_tokens": {0}, "tensors": [
          {{"name": "layers.{{layer}}.key", "layers": 32, "role": "key", {1}}},
          {{"name": "layers.{{layer}}.value", "layers": 32, "role": "value", {1}}}]}})",
      kBlockTokens,
      fmt::format(R"("dtype": "f16", "store": "{}", "shape": ["batch", {}, "prefix_tokens", {}])",
                  stored == Stored::Q8 ? "q8_0" : "exact", kHeads, kHeadValues))));
}

Workload::Workload() {
  const Manifest exact = manifest(Stored::Exact);
  const Shape shape = exact.shape(0, kTokens);
  Values generator;
  for (const TensorSpec& spec : exact.tensors()) {
    Tensor& tensor = tensors_.emplace_back();
    const util::MutableBytes values = tensor.values.get(kTensorBytes);
    const util::MutableBytes buffer = tensor.buffer.get(kTensorBytes);
    generator.fill(values);
    round_through_q8(values, buffer);
    tensor.exact_checksum = util::checksum(values);
    tensor.q8_checksum = util::checksum(buffer);
    sources_.push_back({spec.name, values.data(), spec.dtype, shape});
    buffers_.push_back({spec.name, buffer.data(), spec.dtype, shape});
  }
}

void Workload::put(const Client& client, Stored stored, const Prompt& prompt,
                   const PutOptions& options) const {
  must(client.put(manifest(stored), prompt, sources_, options));
}

void Workload::restore(const Client& client, Stored stored, const Prompt& prompt, uint32_t threads) {
  must(must(client.lookup(manifest(stored), prompt)).read(buffers_, {.threads = threads}));
}

void Workload::clear_buffers() {
  for (const TensorBuffer& buffer : buffers_) {
    std::memset(buffer.data, 0xff, kTensorBytes);
  }
}

void Workload::verify_buffers(Stored stored) const {
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const uint64_t expected = stored == Stored::Q8 ? tensors_[i].q8_checksum : tensors_[i].exact_checksum;
    if (util::checksum({static_cast<const std::byte*>(buffers_[i].data), kTensorBytes}) != expected) {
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
