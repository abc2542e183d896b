// Puts: the plan, and the way from a source to Write frames.
#include <algorithm>

#include "client/block_batch.h"
#include "client/range_set.h"
#include "client/state.h"

namespace statecache {
namespace client {
namespace {

using model::Range;

// One put, from BeginPut to Commit or Abort.
class Upload {
 public:
  Upload(std::shared_ptr<Pool> pool, const Manifest& manifest, uint64_t tokens, PutOptions options)
      : pool_(std::move(pool)),
        manifest_(manifest),
        options_(std::move(options)),
        tensors_(manifest.tensors().size()) {
    result_.tokens = subject_.tokens = tokens;
  }
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;
  ~Upload() { abandon(); }

  const Pool& pool() const { return *pool_; }
  const Manifest& manifest() const { return manifest_; }
  uint64_t tokens() const { return result_.tokens; }
  const std::vector<MissingRows>& missing() const { return missing_; }

  // `request` has the prompt or the keyed block.
  Status begin(protocol::BeginPut request, std::span<const model::Offer> offers, const Deadline& deadline) {
    request.manifest = manifest_.id();
    subject_.starts_prompt = !request.block || request.block->parent.empty();
    for (const model::Offer& offer : offers) {
      SC_TRY(note_offer(offer));
      if (!all_rows(manifest_, offer.tensor, tokens()).empty()) {
        request.offers.push_back(offer);
      }
    }
    SC_ASSIGN(Channel channel, Channel::borrow(pool_, deadline, Use::Put));
    SC_ASSIGN(request.terms, channel->terms_of(options_));
    SC_ASSIGN(const protocol::PutPlan plan, channel.call_with_manifest(request, manifest_, deadline));
    channel_.emplace(std::move(channel));
    return take_plan(plan);
  }

  // Runs one call of the public Put. After a failure, or a commit, every further one fails.
  template <class Function>
  auto step(const Function& function) -> decltype(function()) {
    if (generation_ != process_generation()) {
      return util::fail(ErrorCode::LeaseGone, "the put belongs to the process that began it");
    }
    if (failure_) {
      return *failure_;
    }
    if (!channel_) {
      return util::fail(ErrorCode::LeaseGone, "the put is committed already");
    }
    auto result = without_exceptions(function);
    if (!result) {
      abandon();
      failure_ = result.error();
    }
    return result;
  }

  Status write(std::span<const Source> sources, const Deadline& deadline) {
    std::vector<Run> runs;
    for (const Source& source : sources) {
      SC_TRY(claim_rows(source, runs));
    }
    uint64_t bytes = 0;
    for (const Run& run : runs) {
      bytes += run.source->bytes_of(run.rows);
    }
    SC_TRY(sender_.start(*channel_, bytes, deadline));
    // Block by block, so that the daemon fills one file after another.
    const auto is_sent = [](const Run& run) { return run.rows.empty(); };
    for (; !runs.empty(); std::erase_if(runs, is_sent)) {
      uint64_t block = UINT64_MAX;
      for (const Run& run : runs) {
        block = std::min(block, next_block(run));
      }
      for (Run& run : runs) {
        if (next_block(run) == block) {
          const Range rows = run.rows.clip(rows_in_block(run, block));
          SC_TRY(sender_.add_rows(*channel_, subject_, *run.source, rows, deadline));
          run.rows.begin = rows.end;
        }
      }
    }
    return sender_.finish(*channel_, deadline);
  }

  Result<PutResult> commit(const Deadline& deadline) {
    for (uint32_t tensor = 0; tensor < tensors_.size(); ++tensor) {
      for (const Range missing : tensors_[tensor].missing) {
        if (const auto gaps = tensors_[tensor].sent.gaps(missing); !gaps.empty()) {
          return util::invalid("tensor {}: rows {} to {} are missing and were never written", name_of(tensor),
                               gaps.front().begin, gaps.front().end);
        }
      }
    }
    // Commit ends the put, whatever the answer.
    Channel channel = std::move(*channel_);
    channel_.reset();
    SC_ASSIGN(const protocol::Committed committed, channel.call(protocol::Commit{options_.sync}, deadline));
    result_.sent_bytes = sender_.added_bytes();
    result_.stored_bytes = committed.stored_bytes;
    result_.exact_segments = committed.exact_segments;
    return result_;
  }

 private:
  struct TensorState {
    std::optional<Range> offered;
    std::vector<Range> missing;
    RangeSet sent;
  };
  struct Run {
    const Source* source = nullptr;
    Range rows;
  };

  std::string name_of(uint32_t tensor) const { return util::quote(manifest_.tensors()[tensor].name); }

  Status note_offer(const model::Offer& offer) {
    TensorState& state = tensors_[offer.tensor];
    if (state.offered) {
      return util::invalid("tensor {} is given twice", name_of(offer.tensor));
    }
    const uint64_t rows = all_rows(manifest_, offer.tensor, tokens()).end;
    const uint64_t last_start = manifest_.tensors()[offer.tensor].role == Role::State ? 0 : rows;
    if (offer.first_row > last_start) {
      return util::invalid("tensor {}: first_row is {}, expected at most {}", name_of(offer.tensor),
                           offer.first_row, last_start);
    }
    state.offered = Range{offer.first_row, rows};
    SC_TRY(model::row_values(manifest_, offer.tensor, tokens()));
    return {};
  }

  Status take_plan(const protocol::PutPlan& plan) {
    const Channel& channel = *channel_;
    if (plan.reused_tokens > tokens()) {
      return channel->reject(fmt::format("the plan reuses {} tokens of {}", plan.reused_tokens, tokens()));
    }
    result_.reused_tokens = plan.reused_tokens;
    for (const auto& [tensor, rows] : plan.missing) {
      if (tensor >= tensors_.size() || !tensors_[tensor].offered) {
        return channel->reject(fmt::format("the plan has tensor number {}, which wasn't offered", tensor));
      }
      TensorState& state = tensors_[tensor];
      if (rows.empty() || !state.offered->contains(rows) ||
          (!state.missing.empty() && rows.begin < state.missing.back().end)) {
        return channel->reject(
            fmt::format("the plan has rows {} to {} of tensor {}, expected new ones within {} to {}",
                        rows.begin, rows.end, name_of(tensor), state.offered->begin, state.offered->end));
      }
      state.missing.push_back(rows);
      missing_.push_back({manifest_.tensors()[tensor].name, rows.begin, rows.end});
    }
    return {};
  }

  // Adds the source's rows that are missing and that nothing before it supplied.
  Status claim_rows(const Source& source, std::vector<Run>& runs) {
    TensorState& state = tensors_[source.tensor];
    if (!state.offered && !source.layout.rows().empty()) {
      return util::invalid("tensor {} wasn't offered when the put began", name_of(source.tensor));
    }
    for (const Range missing : state.missing) {
      for (const Range rows : state.sent.gaps(missing.clip(source.layout.rows()))) {
        state.sent.insert(rows);
        runs.push_back({&source, rows});
      }
    }
    return {};
  }

  // State comes after every block.
  uint64_t next_block(const Run& run) const {
    const TensorSpec& spec = manifest_.tensors()[run.source->tensor];
    if (spec.role == Role::State) {
      return UINT64_MAX;
    }
    const uint64_t token = (run.rows.begin + 1) * spec.shape[model::token_axis(spec)].n() - 1;
    return token / manifest_.block_tokens();
  }

  Range rows_in_block(const Run& run, uint64_t block) const {
    const TensorSpec& spec = manifest_.tensors()[run.source->tensor];
    const uint64_t size = manifest_.block_tokens();
    return spec.role == Role::State ? run.rows : model::rows_of(spec, {block * size, (block + 1) * size});
  }

  // In a forked child the connection is closed already.
  void abandon() {
    if (channel_) {
      (*channel_)->abort_put();
      channel_.reset();
    }
  }

  std::shared_ptr<Pool> pool_;
  Manifest manifest_;
  PutOptions options_;
  PieceSender::Subject subject_;
  uint64_t generation_ = process_generation();
  std::optional<Channel> channel_;  // while the daemon has the put open
  std::optional<Error> failure_;
  std::vector<TensorState> tensors_;
  std::vector<MissingRows> missing_;
  PutResult result_;
  PieceSender sender_{manifest_};
};

Result<Prompt> prompt_to_store(const Manifest& manifest, const Prompt& given) {
  SC_ASSIGN(Prompt prompt, stored_prompt({&manifest, 1}, given));
  if (prompt.length() == 0) {
    return util::invalid("the prompt is empty, expected at least one token to store");
  }
  SC_TRY(manifest.size(prompt.length()));
  return prompt;
}

// A put in one call.
Result<PutResult> put_whole(Upload& upload, protocol::BeginPut subject, std::span<const TensorSource> sources,
                            const Deadline& deadline) {
  const Manifest& manifest = upload.manifest();
  SC_ASSIGN(const auto checked, check_sources(manifest, upload.tokens(), sources));
  std::vector<model::Offer> offers;
  for (const auto& [tensor, layout] : checked) {
    const uint64_t end_row = all_rows(manifest, tensor, upload.tokens()).end;
    if (layout.rows().end != end_row) {
      return util::invalid("tensor {}: its rows end at {}, expected {} for a prompt of {} tokens",
                           util::quote(manifest.tensors()[tensor].name), layout.rows().end, end_row,
                           upload.tokens());
    }
    offers.push_back({tensor, layout.rows().begin});
  }
  SC_TRY(upload.begin(std::move(subject), offers, deadline));
  SC_TRY(upload.write(checked, deadline));
  return upload.commit(deadline);
}

}  // namespace
}  // namespace client

struct Put::State : client::Upload {
  using Upload::Upload;
};

Put::Put(std::unique_ptr<State> state) : state_(std::move(state)) {}
Put::Put(Put&&) noexcept = default;
Put& Put::operator=(Put&&) noexcept = default;
Put::~Put() = default;

const std::vector<MissingRows>& Put::missing() const {
  return state_->missing();
}

Status Put::write(std::span<const TensorSource> sources, Timeout timeout) {
  return state_->step([&]() -> Status {
    const client::Deadline deadline = state_->pool().transfer_deadline(timeout);
    SC_ASSIGN(const auto checked, client::check_sources(state_->manifest(), state_->tokens(), sources));
    return state_->write(checked, deadline);
  });
}

Result<PutResult> Put::commit(Timeout timeout) {
  return state_->step([&] { return state_->commit(state_->pool().transfer_deadline(timeout)); });
}

Result<Put> Client::begin_put(const Manifest& manifest, const Prompt& prompt,
                              std::span<const TensorOffer> offers, const PutOptions& options) const {
  return client::without_exceptions([&]() -> Result<Put> {
    const client::Deadline deadline = state_->pool->transfer_deadline(options.timeout);
    SC_ASSIGN(Prompt stored, client::prompt_to_store(manifest, prompt));
    std::vector<model::Offer> numbered;
    for (const TensorOffer& offer : offers) {
      SC_ASSIGN(const uint32_t tensor, manifest.find_tensor(offer.name));
      numbered.push_back({tensor, offer.first_row});
    }
    auto upload = std::make_unique<Put::State>(state_->pool, manifest, stored.length(), options);
    SC_TRY(upload->begin({.prompt = std::move(stored)}, numbered, deadline));
    return Put(std::move(upload));
  });
}

Result<PutResult> Client::put(const Manifest& manifest, const Prompt& prompt,
                              std::span<const TensorSource> sources, const PutOptions& options) const {
  return client::without_exceptions([&]() -> Result<PutResult> {
    const client::Deadline deadline = state_->pool->transfer_deadline(options.timeout);
    SC_ASSIGN(Prompt stored, client::prompt_to_store(manifest, prompt));
    client::Upload upload(state_->pool, manifest, stored.length(), options);
    return client::put_whole(upload, {.prompt = std::move(stored)}, sources, deadline);
  });
}

Result<std::vector<PutResult>> Client::put_blocks(const Manifest& manifest,
                                                  std::span<const KeyedBlock> blocks,
                                                  const PutOptions& options) const {
  return client::without_exceptions([&]() -> Result<std::vector<PutResult>> {
    const client::Deadline deadline = state_->pool->transfer_deadline(options.timeout);
    std::vector<PutResult> results;
    results.reserve(blocks.size());
    while (results.size() < blocks.size()) {
      const client::BlockBatch batch(manifest, blocks.subspan(results.size()));
      SC_ASSIGN(const bool is_stored, batch.put(state_->pool, options, deadline, results));
      // One by one, as many are stored as can be, and the error is that of the first that can't.
      for (size_t left = is_stored ? 0 : std::max<size_t>(batch.size(), 1); left > 0; --left) {
        const KeyedBlock& block = blocks[results.size()];
        const model::BlockName name{block.key, block.parent, block.tokens};
        SC_TRY(model::validate_block(name, manifest));
        SC_TRY(manifest.size(block.tokens));
        client::Upload upload(state_->pool, manifest, block.tokens, options);
        SC_ASSIGN(results.emplace_back(),
                  client::put_whole(upload, {.block = name}, block.sources, deadline));
      }
    }
    return results;
  });
}

}  // namespace statecache
