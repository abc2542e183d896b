#include "store/put.h"

#include "store/budget.h"
#include "store/placement.h"
#include "store/put_files.h"
#include "store/rating.h"
#include "store/writing.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// Within these limits no sum of a put's sizes overflows.
Status check_sizes(const Manifest& manifest, uint64_t tokens) {
  for (uint32_t tensor = 0; tensor < manifest.tensors().size(); ++tensor) {
    SC_TRY(model::row_values(manifest, tensor, tokens));
  }
  SC_ASSIGN(const PayloadSize size, manifest.size(tokens));
  return size.stored_bytes < uint64_t{1} << 62
             ? Status()
             : util::invalid("at {} tokens the stored size overflows", tokens);
}

Error too_large(const Core& core, const std::string& namespace_name, uint64_t tokens, uint64_t bytes,
                uint64_t largest, uint64_t fitting) {
  if (const Quotas& tenants = core.settings.namespaces; !tenants.empty()) {
    const auto own = tenants.find(namespace_name);
    const bool is_quota = own != tenants.end() && own->second.quota_bytes == largest;
    return util::fail(ErrorCode::NoSpace, "{} tokens need {}, more than the namespace{}; {} tokens would fit",
                      tokens, util::format_bytes(bytes),
                      is_quota ? "'s quota of " + util::format_bytes(largest) : " has room for", fitting);
  }
  return util::fail(
      ErrorCode::NoSpace,
      "{} tokens need {}, and the store has room for {} (its capacity is {}); {} tokens would fit", tokens,
      util::format_bytes(bytes), util::format_bytes(largest),
      util::format_bytes(core.settings.capacity_bytes), fitting);
}

class StorePut final : public Put {
 public:
  StorePut(Core& core, Syncer& syncer, const Caller& caller, const Manifest& manifest, Prompt prompt,
           std::optional<model::BlockName> block)
      : core_(core),
        syncer_(syncer),
        manifest_(manifest),
        common_{.scope = {caller.namespace_name, manifest.id()}, .writer = caller.name},
        prompt_(std::move(prompt)),
        block_(std::move(block)),
        keyed_(common_.scope, manifest, prompt_, block_ ? KeyKind::Block : KeyKind::Prefix) {}

  ~StorePut() override {
    files_.reset();
    const TreeLock lock(core_);
    unreserve(core_, namespace_name(), reserved_bytes_);
    for (Entry* entry : held_) {
      core_.tree.release(*entry, false);
    }
  }

  Status begin(std::span<const model::Offer> offers) {
    {
      TreeLock lock(core_);
      SC_TRY(lock.wait_until_settled());
      SC_TRY(check_writable(core_));
      common_.generation = core_.clears.generation;
      const Path path = core_.tree.walk(keyed_);
      SC_TRY(check_block_length(path));
      SC_ASSIGN(plan_, plan_put(manifest_, keyed_.length(), path, offers));
      for (Entry* entry : plan_.reused) {
        hold(*entry);
      }
      if (block_ && !block_->parent.empty()) {
        plan_.keyed_parent = node_of_block(common_.scope, manifest_, block_->parent);
        // Otherwise the room for a block could be made by evicting the one before it.
        if (Entry* parent = core_.tree.find(plan_.keyed_parent)) {
          hold(*parent);
        }
      }
    }
    files_.emplace(core_.dir, syncer_.write_back(), manifest_, keyed_, plan_, common_, core_.written_bytes,
                   [this](uint64_t bytes) {
                     const DiskSpace disk = space_of(core_);
                     const TreeLock lock(core_);
                     return take_space(disk, bytes);
                   });
    const uint64_t new_bytes = files_->nominal_disk_bytes();
    if (new_bytes == 0) {
      return {};
    }
    const DiskSpace disk = space_of(core_);
    const TreeLock lock(core_);
    files_->assign_ids(core_.take_file_ids(files_->files().size()));
    uint64_t all_bytes = new_bytes;
    for (const Entry* entry : held_) {
      all_bytes += disk_bytes_of(entry->file.bytes);
    }
    if (const uint64_t largest = largest_prefix_bytes(core_, disk, namespace_name());
        all_bytes > largest && check_room(core_, disk, namespace_name(), 0)) {
      ++core_.counters.refused_puts;
      const uint64_t room =
          core_.settings.namespaces.empty() ? largest : disclosed_room_bytes(core_, disk, namespace_name());
      return too_large(core_, namespace_name(), keyed_.length(), all_bytes, largest,
                       fitting_tokens(manifest_, keyed_.length() - 1, room, plan_.has_early_window_rows));
    }
    return take_space(disk, new_bytes);
  }

  uint64_t reused_tokens() const override { return plan_.reused_tokens; }
  const std::vector<model::TensorRows>& missing() const override { return plan_.missing; }

  Status write(std::span<const model::Piece> pieces, util::Bytes payload) override {
    return count_disk_error(files_->write(pieces, payload));
  }

  Result<Committed> commit(bool sync) override {
    SC_TRY(count_disk_error(files_->finish()));
    const auto claim = claim_manifest(core_, common_.scope, manifest_);
    SC_TRY(claim ? Status() : count_disk_error(claim.error()));
    Committed committed{.exact_segments = files_->exact_segments(), .non_finite = files_->non_finite()};
    {
      const TreeLock lock(core_);
      SC_TRY(check_writable(core_));
      SC_TRY(check_intact());
      SC_TRY(place(committed));
    }
    // From here on a failure leaves the put in place, since others may have built on it already.
    if (const Status saved = core_.index.flush(false); !saved) {
      note_write_failure(core_, saved.error());
      return saved.error();
    }
    SC_TRY(sync ? syncer_.sync(false) : Status());
    const TreeLock lock(core_);
    SC_TRY(sync ? check_intact() : Status());  // an earlier sync may have failed on these very files
    ++core_.counters.puts;
    core_.counters.put_raw_bytes += raw_bytes_;
    core_.counters.put_stored_bytes += committed.stored_bytes;
    core_.counters.exact_segments += committed.exact_segments;
    core_.counters.encodings.add(files_->encodings());
    return committed;
  }

 private:
  const std::string& namespace_name() const { return common_.scope.namespace_name; }

  void hold(Entry& entry) {
    held_.push_back(&entry);
    core_.tree.hold(entry, false);
  }

  // A keyed block is one writer's, so it is never extended or cut.
  Status check_block_length(const Path& path) const {
    if (block_ && path.tail() != nullptr && path.tail()->tokens.end != keyed_.length()) {
      return util::invalid("the key is stored with {} tokens, and the put has {}", path.tail()->tokens.end,
                           keyed_.length());
    }
    return {};
  }

  Status take_space(const DiskSpace& disk, uint64_t bytes) {
    if (const Status reserved = reserve(core_, disk, namespace_name(), bytes); !reserved) {
      ++core_.counters.refused_puts;
      return util::fail(ErrorCode::NoSpace, "no room for the put: {}", reserved.error().message);
    }
    reserved_bytes_ += bytes;
    return {};
  }

  Status count_disk_error(Status status) {
    if (status || status.error().code == ErrorCode::InvalidArgument ||
        status.error().code == ErrorCode::Busy) {
      return status;
    }
    if (status.error().code == ErrorCode::Damaged) {
      (void)core_.dir.create_layout();  // someone has deleted a directory, and the next put needn't fail too
    }
    const TreeLock lock(core_);
    ++core_.counters.disk_errors;
    // To a writer, Damaged would mean stored bytes.
    return status.error().code == ErrorCode::Damaged ? Error{ErrorCode::Io, status.error().message} : status;
  }

  Status check_intact() const {
    if (core_.clears.voids(common_.scope, common_.generation)) {
      return util::fail(ErrorCode::Refused, "an operator cleared this state while the put was in flight");
    }
    if (std::ranges::any_of(held_, [](const Entry* entry) { return entry->state != EntryState::Live; })) {
      return util::fail(ErrorCode::LeaseGone,
                        "a part of the prefix was removed while the put was in flight; put it again");
    }
    return {};
  }

  // Other puts may have stored any of it since this one began.
  Status place(Committed& committed) {
    JournalRecord put;
    PrefixTree& tree = core_.tree;
    const int64_t now_us = core_.now_us();
    uint64_t disk_bytes = 0;
    Path path = tree.walk(keyed_);
    SC_TRY(check_block_length(path));
    if (path.reach() < plan_.reused_tokens) {
      return util::fail(ErrorCode::LeaseGone, "a part of the prefix can't be read any more; put it again");
    }
    files_->stop_counting();
    for (PutFile& file : files_->files()) {
      const EntryRecord record{.contents = file.contents, .file = file.info, .usage = {now_us, 1}};
      const Range tokens = file.contents.tokens;
      Entry* entry = nullptr;
      if (file.contents.kind != EntryKind::Rows) {
        entry = place_attachment(tree, record, path);
      } else if (path.reach() < tokens.end) {
        const Block& block = keyed_.block_of(tokens.begin);
        const Digest parent = path.tail() == nullptr ? tree.keyed_parent(block.key_at(1), plan_.keyed_parent)
                                                     : path.tail()->node;
        entry = &place_node(tree, record, block, path.reach(), parent);
        tree.walk_on(path, keyed_);
      }
      if (entry != nullptr) {
        file.kept = true;
        hold(*entry);
        put.entries.push_back(entry->ref());
        disk_bytes += disk_bytes_of(file.info.bytes);
        raw_bytes_ += file.info.raw_bytes;
        committed.stored_bytes += file.info.stored_bytes;
        core_.overhead_bytes += file.footer_base_bytes;  // the index's growth, until it is measured
      }
    }
    for (const Share& share : shares_of(manifest_, path, keyed_.length())) {
      if (share.entry->usage.last_used_us != now_us) {
        hold(*share.entry);
        tree.touch(*share.entry, now_us);
      }
    }
    rate_put(core_, manifest_, path, plan_.reused_tokens);
    committed.prefix = {path.tail()->node, keyed_.length(), block_.has_value()};
    const uint64_t settled_bytes = std::min(reserved_bytes_, disk_bytes);
    reserved_bytes_ -= settled_bytes;
    unreserve(core_, namespace_name(), settled_bytes);
    if (!put.entries.empty()) {
      syncer_.add(std::move(put), disk_bytes);
    }
    return {};
  }

  Core& core_;
  Syncer& syncer_;
  const Manifest manifest_;
  Contents common_;
  const Prompt prompt_;
  const std::optional<model::BlockName> block_;
  const KeyedPrompt keyed_;
  PutPlan plan_;
  std::optional<PutFiles> files_;
  std::vector<Entry*> held_;
  uint64_t reserved_bytes_ = 0;  // under the tree's lock
  uint64_t raw_bytes_ = 0;
};

}  // namespace

Result<std::unique_ptr<Put>> begin_put(Core& core, Syncer& syncer, const Caller& caller,
                                       const Manifest& manifest, PutSubject subject,
                                       std::span<const model::Offer> offers) {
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
  SC_TRY(prepare_to_write(core, syncer));
  auto put = std::make_unique<StorePut>(core, syncer, caller, manifest, std::move(prompt), std::move(block));
  SC_TRY(put->begin(offers));
  return std::unique_ptr<Put>(std::move(put));
}

Admission admit(Core& core, const Caller& caller, const Manifest& manifest, uint64_t tokens,
                PayloadSize size) {
  const DiskSpace disk = space_of(core);
  const uint64_t bytes = prefix_disk_bytes(manifest, tokens, size.stored_bytes);
  const TreeLock lock(core);
  const uint64_t largest = largest_prefix_bytes(core, disk, caller.namespace_name);
  const uint64_t room = disclosed_room_bytes(core, disk, caller.namespace_name);
  Admission admission{.size = size};
  Status taken = check_sizes(manifest, tokens);
  if (taken) {
    taken = check_writable(core);
  }
  if (taken) {
    taken = check_room(core, disk, caller.namespace_name, 0);
  }
  if (taken) {
    taken = check_room(core, disk, caller.namespace_name, bytes);
    admission.fitting_tokens = taken ? tokens : fitting_tokens(manifest, tokens - 1, room, false);
    if (bytes > largest) {
      taken = too_large(core, caller.namespace_name, tokens, bytes, largest, admission.fitting_tokens);
    }
  }
  admission.admitted = taken.has_value();
  admission.reason = taken ? "" : taken.error().message;
  return admission;
}

}  // namespace statecache::store
