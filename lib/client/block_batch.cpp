#include "client/block_batch.h"

#include <unordered_set>

namespace statecache::client {
namespace {

// A batch is stored whole or not at all, so a deadline or a full store shouldn't cost much more than this.
constexpr uint64_t kMaxBatchBytes = 64 << 20;

bool is_complete(const Manifest& manifest, uint64_t tokens, std::span<const Source> sources) {
  if (sources.size() != manifest.tensors().size()) {
    return false;
  }
  for (uint32_t tensor = 0; tensor < sources.size(); ++tensor) {
    if (sources[tensor].tensor != tensor ||
        sources[tensor].layout.rows() != all_rows(manifest, tensor, tokens)) {
      return false;
    }
  }
  return true;
}

// False if the daemon might still take some of the blocks one by one. Any other error is passed on.
Result<bool> fall_back_or_fail(const Error& error) {
  if (error.code == ErrorCode::InvalidArgument || error.code == ErrorCode::NoSpace) {
    return false;
  }
  return error;
}

}  // namespace

BlockBatch::BlockBatch(const Manifest& manifest, std::span<const KeyedBlock> blocks) : manifest_(manifest) {
  const auto block_size = manifest.size(manifest.block_tokens());
  if (!model::can_batch_blocks(manifest) || !block_size) {
    return;
  }
  const size_t max_blocks = std::min(
      {blocks.size(), model::kMaxBlockKeys, kMaxBatchBytes / std::max<uint64_t>(block_size->raw_bytes, 1)});
  std::unordered_set<std::string_view> keys(max_blocks);
  for (const KeyedBlock& block : blocks.first(max_blocks)) {
    model::BlockName name{block.key, block.parent, block.tokens};
    if (!model::validate_block(name, manifest) || !keys.insert(block.key).second) {
      break;
    }
    auto sources = check_sources(manifest, block.tokens, block.sources);
    if (!sources || !is_complete(manifest, block.tokens, *sources)) {
      break;
    }
    names_.push_back(std::move(name));
    sources_.push_back(*std::move(sources));
  }
}

Status BlockBatch::send_rows(const Channel& channel, std::span<PutResult> results,
                             const Deadline& deadline) const {
  uint64_t bytes = 0;
  for (uint32_t block = 0; block < size(); ++block) {
    for (const Source& source : sources_[block]) {
      bytes += results[block].reused_tokens == 0 ? source.bytes_of(source.layout.rows()) : 0;
    }
  }
  PieceSender sender(manifest_);
  SC_TRY(sender.start(channel, bytes, deadline));
  for (uint32_t block = 0; block < size(); ++block) {
    const PieceSender::Subject subject{names_[block].tokens, names_[block].parent.empty(), block};
    const uint64_t before = sender.added_bytes();
    for (const Source& source : sources_[block]) {
      if (results[block].reused_tokens == 0 && !source.layout.rows().empty()) {
        SC_TRY(sender.add_rows(channel, subject, source, source.layout.rows(), deadline));
      }
    }
    results[block].sent_bytes = sender.added_bytes() - before;
  }
  return sender.finish(channel, deadline);
}

Result<bool> BlockBatch::put(const std::shared_ptr<Pool>& pool, const PutOptions& options,
                             const Deadline& deadline, std::vector<PutResult>& results) const {
  if (size() < 2) {
    return false;
  }
  SC_ASSIGN(Channel channel, Channel::borrow(pool, deadline, Use::Put));
  if (!channel->takes_block_batches()) {
    return false;
  }
  protocol::BeginBlocks begin{manifest_.id(), {}, names_};
  SC_ASSIGN(begin.terms, channel->terms_of(options));
  const auto plan = channel.call_with_manifest(begin, manifest_, deadline);
  if (!plan) {
    return fall_back_or_fail(plan.error());
  }
  if (plan->reused_tokens.size() != size()) {
    return channel->reject(
        fmt::format("the plan has {} blocks, expected {}", plan->reused_tokens.size(), size()));
  }
  std::vector<PutResult> own(size());
  for (size_t block = 0; block < size(); ++block) {
    own[block].tokens = names_[block].tokens;
    own[block].reused_tokens = plan->reused_tokens[block] == 0 ? 0 : names_[block].tokens;
  }
  if (const Status sent = without_exceptions([&] { return send_rows(channel, own, deadline); }); !sent) {
    channel->abort_put();
    return sent.error();
  }
  const auto committed = channel.call(protocol::CommitBlocks{options.sync}, deadline);
  if (!committed) {
    return fall_back_or_fail(committed.error());
  }
  if (committed->blocks.size() != size()) {
    return channel->reject(
        fmt::format("it committed {} blocks, expected {}", committed->blocks.size(), size()));
  }
  for (size_t block = 0; block < size(); ++block) {
    own[block].stored_bytes = committed->blocks[block].stored_bytes;
    own[block].exact_segments = committed->blocks[block].exact_segments;
  }
  results.insert(results.end(), own.begin(), own.end());
  return true;
}

}  // namespace statecache::client
