#include "store/write/puts.h"

#include <boost/unordered/unordered_flat_set.hpp>

#include "store/read/access.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// An extent can be removed between the walk and the reference to it. The put then walks again.
constexpr int kMaxWalks = 8;

// Within these limits no sum of a put's sizes overflows.
Status check_sizes(const Manifest& manifest, uint64_t tokens) {
  for (uint32_t tensor = 0; tensor < manifest.tensors().size(); ++tensor) {
    SC_TRY(model::row_values(manifest, tensor, tokens));
  }
  SC_ASSIGN(const PayloadSize size, manifest.size(tokens));
  if (size.stored_bytes >= uint64_t{1} << 62) {
    return util::invalid("at {} tokens the stored size overflows", tokens);
  }
  return {};
}

// A keyed block is one writer's, so it is never extended or cut.
Status check_block_length(const NodeRef& stored, uint64_t tokens) {
  if (stored && stored.tokens().end != tokens) {
    return util::invalid("the key is stored with {} tokens, and the put has {}", stored.tokens().end, tokens);
  }
  return {};
}

// To a writer, Damaged would blame the bytes that it gave.
Error unreadable(const Error& cause) {
  return util::fail(ErrorCode::Busy, "can't tell what is stored just now: {}", cause.message);
}

}  // namespace

// What a put of a prompt and a put of keyed blocks have in common.
class Puts::OpenPut : public Put {
 public:
  OpenPut(Puts& puts, const Caller& caller, const Manifest& manifest, const Terms& terms)
      : puts_(puts),
        set_(puts.publisher_.begin({caller.namespace_name, manifest.id()}, manifest,
                                   puts.publisher_.generation())),
        common_{.scope = set_.scope, .writer = caller.name, .generation = set_.generation, .terms = terms},
        blocks_per_extent_(blocks_per_extent(
            manifest,
            terms.time_to_live_ms > 0 ? 0 : extent_bytes(*puts.settings_.get(), caller.namespace_name))),
        packs_(caller.knows_packing && puts.settings_.get()->packs) {
    set_.salt_tag = terms.salt_tag;
  }

  const std::vector<uint64_t>& reused_tokens() const override { return reused_tokens_; }

  Status write(std::span<const model::Piece> pieces, std::span<const uint32_t> blocks,
               util::Bytes payload) override {
    return count_failure(writer_->write(pieces, blocks, payload));
  }

  Result<Committed> commit(bool sync) override {
    auto files = writer_->finish();
    if (!files) {
      return count_failure(files.error()).error();
    }
    files_ = *std::move(files);
    SC_TRY(puts_.publisher_.publish(set_, writer_->new_files(), util::now_us(),
                                    [this](Placement& placement) { return place(placement); }));
    if (sync) {
      SC_TRY(puts_.publisher_.sync(set_));
    }
    return report();
  }

 protected:
  // Other puts may have stored any of it since this one began. It sets prefixes_.
  virtual Status place(Placement& placement) = 0;

  // `first_node` is the first that it adds, or else its last.
  Status reserve(const Digest& first_node) {
    return count_failure(
        writer_->new_files().reserve(writer_->nominal_disk_bytes(), {.first_key = short_key(first_node)}));
  }

  Puts& puts_;
  WriteSet set_;
  const BlockMetadata common_;
  const uint32_t blocks_per_extent_;
  const bool packs_;
  std::vector<uint64_t> reused_tokens_;
  std::vector<PlannedFile> planned_;
  std::optional<PutWriter> writer_;
  std::vector<FinishedFile> files_;  // as in planned_
  std::vector<PrefixRef> prefixes_;

 private:
  Status count_failure(Status status) {
    const ErrorCode code = status ? ErrorCode::InvalidArgument : status.error().code;
    if (code == ErrorCode::NoSpace) {
      puts_.counters_.add(&Counters::refused_puts);
      return util::fail(code, "no room for the put: {}", status.error().message);
    }
    if (code == ErrorCode::Io) {
      puts_.counters_.add(&Counters::disk_errors);
    }
    return status;
  }

  Committed report() {
    Committed committed{std::move(prefixes_), std::vector<model::PutSize>(reused_tokens_.size()),
                        writer_->has_non_finite()};
    Counters own{.encodings = writer_->encodings()};
    for (const ExtentPtr& extent : set_.added.extents()) {
      const size_t file = extent->file.id - writer_->new_files().id_of(0);
      for (size_t node = 0; node < std::max<size_t>(extent->nodes.size(), 1); ++node) {
        const size_t block = extent->nodes.empty() ? 0 : extent->nodes[node].block;
        const BlockFooter& footer = files_[file].footer->blocks[block];
        model::PutSize& size = committed.sizes[planned_[file].blocks[block].subject];
        size.stored_bytes += segment_bytes_of(footer);
        size.exact_segments += writer_->exact_segments(file, block);
        own.put_raw_bytes += footer.raw_bytes;
      }
    }
    puts_.counters_.with([&](Counters& counters) {
      for (const model::PutSize& size : committed.sizes) {
        ++counters.puts;
        counters.put_stored_bytes += size.stored_bytes;
        counters.exact_segments += size.exact_segments;
      }
      counters.put_raw_bytes += own.put_raw_bytes;
      counters.encodings.add(own.encodings);
    });
    return committed;
  }
};

// A prompt, or one keyed block.
class Puts::PromptPut final : public OpenPut {
 public:
  PromptPut(Puts& puts, const Caller& caller, const Manifest& manifest, Prompt prompt,
            const std::optional<model::BlockName>& block, const Terms& terms)
      : OpenPut(puts, caller, manifest, terms),
        prompt_(std::move(prompt)),
        is_keyed_(block.has_value()),
        keyed_(set_.scope, manifest, prompt_, is_keyed_ ? KeyKind::Block : KeyKind::Prefix),
        keyed_parent_(block && !block->parent.empty() ? node_of_block(set_.scope, manifest, block->parent)
                                                      : Digest{}) {}

  Status begin(std::span<const model::Offer> offers) {
    SC_TRY(plan(offers));
    reused_tokens_ = {plan_.reused_tokens};
    // Otherwise the room for a block could be made by evicting the one before it.
    if (const auto parent = keyed_parent_ == Digest{} ? NodeRef() : puts_.extents_.find(keyed_parent_);
        parent && *parent) {
      set_.reused.add(parent->extent);
    }
    plan_files();
    writer_.emplace(puts_.allocator_, set_.manifest, common_, planned_, 1, keyed_.length(), packs_);
    if (planned_.empty()) {
      return {};
    }
    SC_TRY(check_it_can_fit());
    const uint64_t first_new =
        std::min(plan_.reused_tokens, keyed_.block_of(keyed_.length() - 1).range().begin);
    return reserve(keyed_.block_of(first_new).key_at(first_new + 1));
  }

  const std::vector<model::TensorRows>& missing() const override { return plan_.missing; }

 private:
  Status check_length(const Path& path) const {
    return is_keyed_ && !path.empty() ? check_block_length(path.steps.front().last_node(), keyed_.length())
                                      : Status();
  }

  Status plan(std::span<const model::Offer> offers) {
    for (int walks = 0; walks < kMaxWalks; ++walks) {
      Path path;
      if (const Status walked = walk(puts_.extents_, keyed_.blocks(), path); !walked) {
        return unreadable(walked.error());
      }
      SC_TRY(check_length(path));
      SC_ASSIGN(plan_, plan_put(set_.manifest, keyed_.length(), path, offers));
      if (set_.reused.add_all(plan_.reused)) {
        return {};
      }
      set_.reused.release_last(set_.reused.extents().size());
      std::this_thread::yield();
    }
    return util::fail(ErrorCode::Busy, "the prefix is being evicted; put it again");
  }

  // Windows and checkpoints are evicted one by one, so each of their blocks has a file of its own.
  void plan_files() {
    const uint64_t extent_tokens = uint64_t{blocks_per_extent_} * set_.manifest.block_tokens();
    for (const TensorGroup& group : plan_.groups) {
      for (const Range tokens : group.blocks) {
        if (planned_.empty() || group.kind != ExtentKind::Rows || tokens.begin % extent_tokens == 0) {
          planned_.emplace_back();
        }
        planned_.back().blocks.push_back({&group, &keyed_.block_of(tokens.begin), tokens, keyed_parent_});
      }
    }
  }

  // Whether the prefix would fit if nothing else were stored.
  Status check_it_can_fit() const {
    const std::string& name = set_.scope.namespace_name;
    uint64_t bytes = writer_->nominal_disk_bytes();
    for (const ExtentPtr& extent : set_.reused.extents()) {
      bytes += extent->disk_bytes();
    }
    const Room room = puts_.budget_.room_of(name);
    if (bytes <= room.largest_bytes || !puts_.budget_.check_room(name, 0)) {
      return {};
    }
    puts_.counters_.add(&Counters::refused_puts);
    const uint64_t told =
        puts_.settings_.get()->namespaces.empty() ? room.largest_bytes : room.disclosed_bytes;
    return puts_.too_large(
        name, keyed_.length(), bytes, room,
        fitting_tokens(set_.manifest, keyed_.length() - 1, told, plan_.has_early_window_rows));
  }

  Status place(Placement& placement) override {
    Path path;
    SC_TRY(placement.walk(keyed_.blocks(), path));
    SC_TRY(check_length(path));
    for (size_t file = 0; file < files_.size(); ++file) {
      const std::vector<PlannedBlock>& blocks = planned_[file].blocks;
      const bool is_rows = blocks.front().group->kind == ExtentKind::Rows;
      if (path.reach() < (is_rows ? blocks.front().tokens.begin : blocks.back().tokens.end)) {
        break;
      }
      if (!is_rows) {
        placement.add_attachment(files_[file], path);
      } else if (path.reach() < blocks.back().tokens.end) {
        SC_ASSIGN(const Digest parent,
                  path.empty() ? placement.parent_if_stored(keyed_parent_) : path.last_key());
        SC_TRY(placement.add_rows(files_[file], keyed_.blocks(), path.reach(), parent, path));
        SC_TRY(placement.walk(keyed_.blocks(), path));
      }
    }
    if (path.reach() < keyed_.length()) {
      return util::fail(ErrorCode::LeaseGone, "a part of the prefix can't be read any more; put it again");
    }
    prefixes_ = {{path.last_key(), keyed_.length(), is_keyed_}};
    Access& access = placement.access.emplace(access_of_put(set_.manifest, path, plan_.reused_tokens));
    access.namespace_name = set_.scope.namespace_name;
    if (is_keyed_) {
      access.manifest = set_.manifest;
      access.cells = {
          {access.keys.front(), static_cast<uint32_t>(keyed_.length()), 0, plan_.reused_tokens == 0, true}};
    } else {
      add_cells(access, set_.manifest, keyed_, false);
    }
    return {};
  }

  const Prompt prompt_;
  const bool is_keyed_;
  const KeyedPrompt keyed_;
  const Digest keyed_parent_;
  PutPlan plan_;
};

// Keyed blocks that hold only append-only rows. Consecutive ones share a file if each is the parent of the
// next, or if none has a parent.
class Puts::BatchPut final : public OpenPut {
 public:
  using OpenPut::OpenPut;

  Status begin(std::span<const model::BlockName> names) {
    const Manifest& manifest = set_.manifest;
    const uint64_t longest = std::ranges::max_element(names, {}, &model::BlockName::tokens)->tokens;
    SC_TRY(check_sizes(manifest, longest));
    zeros_.resize(longest * manifest.batch());
    for (uint32_t tensor = 0; tensor < manifest.tensors().size(); ++tensor) {
      rows_.tensors.push_back(tensor);
    }
    blocks_.reserve(names.size());
    boost::unordered_flat_set<std::string_view> distinct(names.size());
    for (const model::BlockName& name : names) {
      if (!distinct.insert(name.key).second) {
        return util::invalid("a key is in the batch twice");
      }
      blocks_.emplace_back(root_key(KeyKind::Block, set_.scope, name.key), 0, manifest.batch(),
                           std::span(zeros_).first(name.tokens * manifest.batch()),
                           std::span<const MediaMark>());
      prefixes_.push_back({blocks_.back().key_at(1), name.tokens, true});
    }
    for (uint32_t subject = 0; subject < names.size(); ++subject) {
      SC_ASSIGN(const bool is_stored, reuse(prefixes_[subject]));
      reused_tokens_.push_back(is_stored ? names[subject].tokens : 0);
      if (!is_stored) {
        SC_TRY(plan_block(names, subject));
      }
    }
    writer_.emplace(puts_.allocator_, manifest, common_, planned_, names.size(), longest, packs_);
    return planned_.empty() ? Status() : reserve(prefixes_[planned_.front().blocks.front().subject].node);
  }

  const std::vector<model::TensorRows>& missing() const override { return nothing_; }

 private:
  Result<NodeRef> find(const Digest& node) {
    auto found = puts_.extents_.find(node);
    return found ? found : unreadable(found.error());
  }

  // Keeps the block from eviction, if it is stored.
  Result<bool> reuse(const PrefixRef& block) {
    SC_ASSIGN(const NodeRef stored, find(block.node));
    SC_TRY(check_block_length(stored, block.tokens));
    return stored && set_.reused.add(stored.extent);
  }

  Status plan_block(std::span<const model::BlockName> names, uint32_t subject) {
    const model::BlockName& name = names[subject];
    const bool follows = subject > 0 && name.parent == names[subject - 1].key;
    Digest parent = follows ? prefixes_[subject - 1].node : Digest{};
    if (!follows && !name.parent.empty()) {
      parent = node_of_block(set_.scope, set_.manifest, name.parent);
      SC_ASSIGN(const NodeRef stored, find(parent));
      if (stored) {
        set_.reused.add(stored.extent);
      }
    }
    PlannedFile* file =
        planned_.empty() || planned_.back().blocks.size() == blocks_per_extent_ ? nullptr : &planned_.back();
    const bool is_linked = file != nullptr && follows && file->blocks.back().subject + 1 == subject;
    const bool is_loose =
        file != nullptr && name.parent.empty() && file->blocks.back().keyed_parent == Digest{};
    const Chaining chaining = is_linked ? Chaining::LinkedBlocks : Chaining::LooseBlocks;
    if ((is_linked || is_loose) && (file->blocks.size() == 1 || file->chaining == chaining)) {
      file->chaining = chaining;
    } else {
      file = &planned_.emplace_back();
    }
    file->blocks.push_back({&rows_, &blocks_[subject], {0, name.tokens}, parent, subject});
    return {};
  }

  Status place(Placement& placement) override {
    for (size_t file = 0; file < files_.size(); ++file) {
      std::vector<Digest> nodes;
      for (const PlannedBlock& block : planned_[file].blocks) {
        nodes.push_back(prefixes_[block.subject].node);
      }
      SC_TRY(placement.add_keyed_blocks(files_[file], nodes));
    }
    Access& access = placement.access.emplace(
        Access{.namespace_name = set_.scope.namespace_name, .manifest = set_.manifest});
    for (size_t subject = 0; subject < prefixes_.size(); ++subject) {
      const PrefixRef& block = prefixes_[subject];
      SC_ASSIGN(const NodeRef stored, placement.find(block.node));
      SC_TRY(check_block_length(stored, block.tokens));
      access.stored += reused_tokens_[subject] > 0 && access.stored == subject ? 1 : 0;
      add_keyed_block(access, block.node, stored, {}, reused_tokens_[subject] == 0);
    }
    return {};
  }

  TensorGroup rows_;
  std::vector<uint32_t> zeros_;
  std::vector<Block> blocks_;
  const std::vector<model::TensorRows> nothing_{};
};

Error Puts::too_large(const std::string& namespace_name, uint64_t tokens, uint64_t bytes, const Room& room,
                      uint64_t fitting) const {
  const auto settings = settings_.get();
  if (const auto& tenants = settings->namespaces; !tenants.empty()) {
    const auto own = tenants.find(namespace_name);
    std::string limit = "the namespace has room for";
    if (own != tenants.end() && own->second.quota_bytes == room.largest_bytes) {
      limit = "the namespace's quota of " + util::format_bytes(room.largest_bytes);
    } else if (room.is_all_reserved) {
      limit += fmt::format(", since {}", kAllSpaceIsReserved);
    }
    return util::fail(ErrorCode::NoSpace, "{} tokens need {}, more than {}; {} tokens would fit", tokens,
                      util::format_bytes(bytes), limit, fitting);
  }
  return util::fail(
      ErrorCode::NoSpace,
      "{} tokens need {}, and the store has room for {} (its capacity is {}); {} tokens would fit", tokens,
      util::format_bytes(bytes), util::format_bytes(room.largest_bytes),
      util::format_bytes(settings->capacity_bytes), fitting);
}

Result<std::unique_ptr<Put>> Puts::begin(const Caller& caller, const Manifest& manifest, PutSubject subject,
                                         std::span<const model::Offer> offers, const Terms& terms) {
  std::optional<model::BlockName> block;
  if (const auto* name = std::get_if<model::BlockName>(&subject)) {
    SC_TRY(model::validate_block(*name, manifest));
    block = *name;
  }
  Prompt prompt = block ? prompt_of_block(block->key, block->tokens) : std::get<Prompt>(std::move(subject));
  SC_TRY(model::validate_prompt(prompt, manifest.batch()));
  if (prompt.length() == 0) {
    return util::invalid("the prompt is empty, expected at least one token to store");
  }
  SC_TRY(check_sizes(manifest, prompt.length()));
  const uint64_t blocks = (prompt.length() + manifest.block_tokens() - 1) / manifest.block_tokens();
  if (const uint64_t files = blocks * (1 + window_sizes(manifest).size()); files > kMaxPutFiles) {
    return util::invalid("the put could take {} files, and the limit is {}; raise block_tokens", files,
                         kMaxPutFiles);
  }
  SC_TRY(allocator_.prepare());
  auto put = std::make_unique<PromptPut>(*this, caller, manifest, std::move(prompt), block, terms);
  SC_TRY(put->begin(offers));
  return std::unique_ptr<Put>(std::move(put));
}

Result<std::unique_ptr<Put>> Puts::begin_blocks(const Caller& caller, const Manifest& manifest,
                                                std::span<const model::BlockName> blocks,
                                                const Terms& terms) {
  if (blocks.empty() || blocks.size() > model::kMaxBlockKeys) {
    return util::invalid("the batch has {} blocks, expected 1 to {}", blocks.size(), model::kMaxBlockKeys);
  }
  if (!model::can_batch_blocks(manifest)) {
    return util::invalid("a batch can hold neither windows nor state; put such blocks one by one");
  }
  uint64_t token_ids = 0;
  for (const model::BlockName& block : blocks) {
    SC_TRY(model::validate_block(block, manifest));
    token_ids += block.tokens * manifest.batch();
  }
  if (token_ids > model::kMaxPromptTokens) {
    return util::invalid("the batch has {} tokens; the limit is {}", token_ids, model::kMaxPromptTokens);
  }
  SC_ASSIGN(const PayloadSize size, manifest.size(manifest.block_tokens()));
  if (size.stored_bytes >= (uint64_t{1} << 62) / blocks.size()) {
    return util::invalid("the stored size of {} such blocks overflows", blocks.size());
  }
  SC_TRY(allocator_.prepare());
  auto put = std::make_unique<BatchPut>(*this, caller, manifest, terms);
  SC_TRY(put->begin(blocks));
  return std::unique_ptr<Put>(std::move(put));
}

Result<Admission> Puts::admit(const Caller& caller, const Manifest& manifest,
                              const CaptureRequestShape& request) {
  SC_ASSIGN(const PayloadSize size, manifest.peak_size(request));
  const uint64_t tokens = request.prompt_tokens + request.max_predictions - 1;
  if (const uint64_t max_tokens = model::kMaxPromptTokens / manifest.batch(); tokens > max_tokens) {
    return Admission{.size = size,
                     .reason = fmt::format("it reaches {} tokens, and the limit is {}", tokens, max_tokens)};
  }
  const std::string& name = caller.namespace_name;
  Admission admission{.size = size};
  const auto check = [&]() -> Status {
    SC_TRY(check_sizes(manifest, tokens));
    SC_TRY(allocator_.check_disk());
    SC_TRY(budget_.check_room(name, 0));
    const uint64_t bytes = prefix_disk_bytes(manifest, tokens, size.stored_bytes);
    const Room room = budget_.room_of(name);
    Status fits = budget_.check_room(name, bytes);
    admission.fitting_tokens =
        fits ? tokens : fitting_tokens(manifest, tokens - 1, room.disclosed_bytes, false);
    return bytes > room.largest_bytes ? too_large(name, tokens, bytes, room, admission.fitting_tokens) : fits;
  };
  const Status taken = check();
  admission.admitted = taken.has_value();
  admission.reason = taken ? "" : taken.error().message;
  return admission;
}

}  // namespace statecache::store
