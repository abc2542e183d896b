// Reads: what they want, how threads share them, and the way from a segment to a buffer.
#include <algorithm>

#include "client/layout.h"
#include "client/segment_reader.h"
#include "client/state.h"
#include "codec/codec.h"
#include "codec/transform.h"

namespace statecache {
namespace client {
namespace {

constexpr uint32_t kMaxThreads = 16;
constexpr uint64_t kMinThreadBytes = 256 << 10;   // less isn't worth starting a thread for
constexpr uint64_t kOrderedShareBytes = 1 << 20;  // with on_tensor, smaller tensors share a request
constexpr uint64_t kMinStreamingBytes = 8 << 20;  // a smaller read may stay in the processor's caches
constexpr uint64_t kDecodeChunkBytes = 64 << 10;

bool has_tensor(const Lease& lease, uint32_t part, uint32_t tensor) {
  const Manifest& manifest = lease.manifests[part];
  const uint64_t tokens = lease.match.tokens;
  if (tokens == 0 || tokens < manifest.tensors()[tensor].due_at_tokens) {
    return false;
  }
  return all_rows(manifest, tensor, tokens).empty() || std::ranges::count(lease.omitted[part], tensor) == 0;
}

// A checked read.
class ReadPlan {
 public:
  static Result<ReadPlan> make(const Lease& lease, const ReadOptions& options) {
    if (options.part >= lease.manifests.size()) {
      return util::invalid("part is {}, expected less than {}", options.part, lease.manifests.size());
    }
    if (options.threads == 0 || options.threads > kMaxThreads) {
      return util::invalid("threads is {}, expected 1 to {}", options.threads, kMaxThreads);
    }
    if (options.begin_token > options.end_token) {
      return util::invalid("begin_token is {}, expected at most end_token, {}", options.begin_token,
                           options.end_token);
    }
    if (lease.match.tokens == 0) {
      return util::invalid("the lookup was a miss, so there is nothing to read");
    }
    if (lease.released) {
      return util::fail(ErrorCode::LeaseGone, "the hit was released");
    }
    return ReadPlan(lease, options);
  }

  Result<Wanted> add(std::string_view name) {
    const Manifest& manifest = scope_.manifest;
    const uint64_t tokens = lease_.match.tokens;
    SC_ASSIGN(const uint32_t tensor, manifest.find_tensor(name));
    if (named_[tensor]) {
      return util::invalid("tensor {} is named twice", util::quote(name));
    }
    named_[tensor] = true;
    Wanted wanted{.tensor = tensor};
    if (!all_rows(manifest, tensor, tokens).empty()) {
      if (!has_tensor(lease_, part_, tensor)) {
        return util::invalid(
            "tensor {} isn't in this hit of {} tokens: it isn't due yet, or its writer left it out",
            util::quote(name), tokens);
      }
      const TensorSpec& spec = manifest.tensors()[tensor];
      wanted.rows = model::rows_of_hit(manifest, tensor, tokens);
      if (spec.role != Role::State) {
        wanted.rows = wanted.rows.clip(model::rows_of(spec, scope_.tokens));
      }
      SC_ASSIGN(wanted.row_values, model::row_values(manifest, tensor, tokens));
    }
    wanted_.push_back(wanted);
    total_bytes_ += bytes_of(wanted);
    return wanted;
  }

  // Cuts the tensors, in order, into runs of at least `share_bytes`. Each run is asked for as a whole.
  std::vector<model::Range> shares(uint64_t share_bytes) const {
    std::vector<model::Range> result;
    uint64_t bytes = 0;
    for (size_t index = 0; index < wanted_.size(); ++index) {
      if (result.empty() || (bytes >= share_bytes && !wanted_[index].rows.empty())) {
        result.push_back({index, index});
        bytes = 0;
      }
      ++result.back().end;
      bytes += bytes_of(wanted_[index]);
    }
    return result;
  }

  const ReadScope& scope() const { return scope_; }
  std::span<const Wanted> wanted() const { return wanted_; }
  uint64_t total_bytes() const { return total_bytes_; }

 private:
  ReadPlan(const Lease& lease, const ReadOptions& options)
      : lease_(lease),
        part_(options.part),
        scope_{lease.id,
               lease.manifests[part_],
               {std::min(options.begin_token, lease.match.tokens),
                std::min(options.end_token, lease.match.tokens)},
               lease.pool->transfer_deadline(options.timeout)},
        named_(scope_.manifest.tensors().size()) {}

  uint64_t bytes_of(const Wanted& wanted) const {
    return wanted.rows.size() * wanted.row_values * size_of(scope_.manifest.tensors()[wanted.tensor].dtype);
  }

  const Lease& lease_;
  uint32_t part_;
  ReadScope scope_;
  std::vector<bool> named_;
  std::vector<Wanted> wanted_;
  uint64_t total_bytes_ = 0;
};

// Takes an index among the read's tensors, a verified segment, and memory of the calling thread's own.
using Consumer = std::function<void(size_t, const StoredSegment&, Scratch&)>;

// One read's threads. They take shares in order, and the first failure stops them.
class ReadTeam {
 public:
  ReadTeam(const ReadPlan& plan, const ReadOptions& options, const Consumer& consumer)
      : plan_(plan), on_tensor_(options.on_tensor), consumer_(consumer) {}

  Status run(const std::shared_ptr<Pool>& pool, uint64_t threads) {
    threads = std::clamp<uint64_t>(plan_.total_bytes() / kMinThreadBytes, 1, threads);
    shares_ = plan_.shares(on_tensor_ ? kOrderedShareBytes : plan_.total_bytes() / threads);
    done_.resize(shares_.size());
    const Deadline& deadline = plan_.scope().deadline;
    SC_ASSIGN(Channel own, Channel::borrow(pool, deadline));
    {
      std::vector<std::jthread> others;
      while (others.size() + 1 < std::min(threads, shares_.size())) {
        // One that gets no thread or no connection leaves its work to the rest.
        others.push_back(start_thread([&] {
          if (auto channel = without_exceptions([&] { return Channel::borrow(pool, deadline); })) {
            work(*std::move(channel));
          }
        }));
      }
      work(std::move(own));
    }
    return status_;
  }

 private:
  void work(Channel channel) {
    Status status = without_exceptions([&]() -> Status {
      SegmentReader reader(std::move(channel), plan_.scope());
      Scratch scratch;
      for (size_t share = next_share_++; share < shares_.size() && !failed_; share = next_share_++) {
        const model::Range tensors = shares_[share];
        SC_TRY(reader.read(plan_.wanted().subspan(tensors.begin, tensors.size()),
                           [&](size_t index, const StoredSegment& segment) {
                             consumer_(tensors.begin + index, segment, scratch);
                           }));
        announce(share);
      }
      return {};
    });
    const std::lock_guard lock(mutex_);
    if (!status && !failed_.exchange(true)) {
      status_ = std::move(status);
    }
  }

  // A share that finishes early waits for those before it.
  void announce(size_t share) {
    const std::lock_guard lock(mutex_);
    done_[share] = true;
    while (on_tensor_ && !failed_ && announced_ < shares_.size() && done_[announced_]) {
      // If a callback throws, its share stays unannounced, and so does every later one.
      done_[announced_] = false;
      for (size_t index = shares_[announced_].begin; index < shares_[announced_].end; ++index) {
        on_tensor_(index);
      }
      ++announced_;
    }
  }

  const ReadPlan& plan_;
  const std::function<void(size_t)>& on_tensor_;
  const Consumer& consumer_;
  std::vector<model::Range> shares_;
  std::atomic<size_t> next_share_ = 0;
  std::atomic<bool> failed_ = false;

  std::mutex mutex_;
  std::vector<bool> done_;
  size_t announced_ = 0;
  Status status_;
};

Status run_read(const Lease& lease, const ReadPlan& plan, const ReadOptions& options,
                const Consumer& consumer, uint64_t threads) {
  if (lease.small_blocks != nullptr) {
    SegmentChecker checker(plan.scope().manifest, plan.wanted());
    Scratch scratch;
    const auto sink = [&](size_t index, const StoredSegment& segment) { consumer(index, segment, scratch); };
    SC_ASSIGN(const bool is_whole, lease.small_blocks->read(lease.small_block, checker, sink));
    if (is_whole) {
      for (size_t index = 0; options.on_tensor && index < plan.wanted().size(); ++index) {
        options.on_tensor(index);
      }
      return {};
    }
  }
  return ReadTeam(plan, options, consumer).run(lease.pool, threads);
}

// The dtype of a segment's bytes, unless they are quantized groups.
std::optional<DType> plain_dtype(const StoredSegment& segment, DType manifest_dtype) {
  if (!segment.type) {
    return manifest_dtype;
  }
  switch (*segment.type) {
    case CacheQuantType::F32:
      return DType::F32;
    case CacheQuantType::F16:
      return DType::F16;
    case CacheQuantType::BF16:
      return DType::BF16;
    default:
      return std::nullopt;
  }
}

void fill(const Layout& layout, const StoredSegment& segment, DType manifest_dtype, Stores stores,
          Scratch& scratch) {
  const model::Range values{segment.first_value, segment.first_value + segment.values};
  const uint64_t end_row = segment.first_row + segment.rows;
  if (plain_dtype(segment, manifest_dtype) == layout.dtype()) {
    layout.scatter({{segment.first_row, end_row}, values}, segment.bytes.data(), stores);
    return;
  }
  // A few rows at a time, so that the decoded values stay in the cache until they are scattered.
  const uint64_t stored_row_bytes = segment.bytes.size() / segment.rows;
  const uint64_t row_bytes = segment.values * size_of(layout.dtype());
  const uint64_t step = std::clamp<uint64_t>(kDecodeChunkBytes / row_bytes, 1, segment.rows);
  std::byte* decoded = scratch.get(step * row_bytes).data();
  std::optional<codec::ChannelTransform> transform;
  if (segment.transform != Transform::None) {
    transform.emplace(segment.values, segment.parameters);
  }
  for (uint64_t row = segment.first_row; row < end_row; row += step) {
    const uint64_t rows = std::min(step, end_row - row);
    const std::byte* stored = segment.bytes.data() + (row - segment.first_row) * stored_row_bytes;
    if (transform) {
      transform->decode(*segment.type, stored, rows, layout.dtype(), decoded);
    } else if (segment.type) {
      codec::decode(*segment.type, stored, {rows, segment.values}, layout.dtype(), decoded);
    } else {
      codec::convert(manifest_dtype, stored, rows * segment.values, layout.dtype(), decoded);
    }
    layout.scatter({{row, row + rows}, values}, decoded, stores);
  }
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
    SC_ASSIGN(ReadPlan plan, ReadPlan::make(*state_, options));
    const Manifest& manifest = plan.scope().manifest;
    std::vector<Layout> layouts;
    for (const TensorBuffer& buffer : buffers) {
      SC_ASSIGN(const Wanted wanted, plan.add(buffer.name));
      SC_ASSIGN(layouts.emplace_back(),
                Layout::of_buffer(buffer, manifest, wanted.tensor, tokens(), wanted.rows));
    }
    const Stores stores = plan.total_bytes() >= kMinStreamingBytes ? Stores::Streaming : Stores::Cached;
    const Consumer consumer = [&](size_t index, const StoredSegment& segment, Scratch& scratch) {
      fill(layouts[index], segment, manifest.tensors()[plan.wanted()[index].tensor].dtype, stores, scratch);
    };
    return run_read(*state_, plan, options, consumer, options.threads);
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
    const Consumer consumer = [&](size_t, const StoredSegment& segment, Scratch&) { on_segment(segment); };
    return run_read(*state_, plan, options, consumer, 1);
  });
}

}  // namespace statecache
