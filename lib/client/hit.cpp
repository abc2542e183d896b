// Hits, and the calls that read them.
#include "client/fill.h"
#include "client/read_team.h"
#include "codec/packing.h"

namespace statecache {
namespace client {
namespace {

constexpr uint64_t kMinStreamingBytes = 8 << 20;  // a smaller read may stay in the processor's caches

Stores stores_for(uint64_t bytes) {
  return bytes >= kMinStreamingBytes ? Stores::Streaming : Stores::Cached;
}

// It borrows `stores`, which may be set until the read begins.
Result<PlannedRead> plan_filling(const Lease& lease, std::span<const TensorBuffer> buffers,
                                 const ReadOptions& options, const Stores& stores) {
  SC_ASSIGN(ReadPlan plan, ReadPlan::make(lease, options));
  const Manifest& manifest = plan.scope().manifest;
  std::vector<std::pair<Layout, DType>> targets;
  for (const TensorBuffer& buffer : buffers) {
    SC_ASSIGN(const Wanted wanted, plan.add(buffer.name));
    SC_ASSIGN(Layout layout,
              Layout::of_buffer(buffer, manifest, wanted.tensor, lease.match.tokens, wanted.rows));
    targets.emplace_back(std::move(layout), manifest.tensors()[wanted.tensor].dtype);
  }
  return PlannedRead{std::move(plan), [targets = std::move(targets), &stores](
                                          size_t index, const StoredSegment& segment, Scratch& scratch) {
                       fill(targets[index].first, segment, targets[index].second, stores, scratch);
                     }};
}

}  // namespace
}  // namespace client

Hit::Hit(std::unique_ptr<State> state) : state_(std::move(state)) {}
Hit::Hit(Hit&&) noexcept = default;

Hit& Hit::operator=(Hit&& other) noexcept {
  if (this != &other) {
    release();
    state_ = std::move(other.state_);
  }
  return *this;
}

Hit::~Hit() {
  release();
}

const Match& Hit::match() const {
  return state_->match;
}

const LeaseId& Hit::lease_id() const {
  return state_->id;
}

bool Hit::has_tensor(std::string_view name, uint32_t part) const {
  if (part >= state_->manifests.size()) {
    return false;
  }
  const auto tensor = state_->manifests[part].find_tensor(name);
  return tensor && client::has_tensor(*state_, part, *tensor);
}

void Hit::release() {
  if (state_ == nullptr || state_->released.exchange(true)) {
    return;
  }
  const auto token = std::move(state_->token);
  if (token == nullptr || state_->generation != client::process_generation()) {
    return;
  }
  if (state_->small_blocks != nullptr) {
    state_->small_blocks->release();
  } else {
    state_->pool->release_leases({&state_->id, 1});
  }
}

Status Hit::read(std::span<const TensorBuffer> buffers, const ReadOptions& options) const {
  using namespace client;
  return without_exceptions([&]() -> Status {
    const Deadline deadline = state_->pool->transfer_deadline(options.timeout);
    Stores stores{};
    SC_ASSIGN(const PlannedRead read, plan_filling(*state_, buffers, options, stores));
    stores = stores_for(read.plan.total_bytes());
    return read_hit(read, options.threads, options.on_tensor, deadline);
  });
}

Status Hit::read_stored(std::span<const std::string> tensors,
                        const std::function<void(const StoredSegment&)>& on_segment,
                        const ReadOptions& options) const {
  using namespace client;
  return without_exceptions([&]() -> Status {
    if (!on_segment) {
      return util::invalid("on_segment is empty, expected a function");
    }
    SC_ASSIGN(ReadPlan plan, ReadPlan::make(*state_, options));
    for (const std::string& name : tensors) {
      SC_TRY(plan.add(name));
    }
    const Consumer consumer = [&](size_t, StoredSegment segment, Scratch& scratch) {
      if (segment.is_packed && !options.packed) {
        const size_t count = segment.rows * segment.values;
        const util::MutableBytes plain = scratch.get(count * size_of(DType::BF16));
        codec::PackedValues::parse(segment.bytes, count).value().unpack(0, count, plain.data());
        segment.bytes = plain;
        segment.is_packed = false;
      }
      on_segment(segment);
    };
    return read_hit({std::move(plan), consumer}, 1, options.on_tensor,
                    state_->pool->transfer_deadline(options.timeout));
  });
}

Status Client::read_blocks(std::span<const BlockBuffers> blocks, const BlockReadOptions& options) const {
  using namespace client;
  return without_exceptions([&]() -> Status {
    const Deadline deadline = state_->pool->transfer_deadline(options.timeout);
    const ReadOptions whole{.threads = options.threads};
    Stores stores{};
    std::vector<PlannedRead> reads;
    reads.reserve(blocks.size());
    uint64_t bytes = 0;
    for (const auto& [hit, buffers] : blocks) {
      if (hit == nullptr || hit->state_ == nullptr || hit->state_->pool != state_->pool) {
        return util::invalid("block {} has no hit of this client", reads.size());
      }
      auto read = plan_filling(*hit->state_, buffers, whole, stores);
      if (!read) {
        return util::fail(read.error().code, "block {}: {}", reads.size(), read.error().message);
      }
      bytes += read->plan.total_bytes();
      reads.push_back(*std::move(read));
    }
    stores = stores_for(bytes);
    return read_hits(reads, options.threads, deadline);
  });
}

}  // namespace statecache
