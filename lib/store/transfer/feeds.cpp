#include "store/transfer/feeds.h"

#include "manifest/limits.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// A batch ends with the block that takes it past either.
constexpr size_t kFeedBatchChanges = 1024;
constexpr uint64_t kFeedBatchBytes = 1 << 20;

uint64_t size_of(const Change& change) {
  uint64_t bytes = change.token_ids.size() * sizeof(uint32_t) + change.note.size();
  for (const MediaMark& mark : change.marks) {
    bytes += sizeof mark + mark.digest.size();
  }
  return bytes;
}

void copy_tokens(const BlockFooter& block, Change& change) {
  TokenSpan span = block.block().span({change.begin_token, change.end_token});
  change.token_ids = std::move(span.tokens);
  change.marks = std::move(span.marks);
}

// Empty if it is too large, or isn't in whole exact rows.
Result<std::string> read_note(const VolumeFile& file, const BlockFooter& block, uint32_t tensor, Range rows) {
  std::string note;
  std::string bytes;
  for (const model::Segment& segment : block.segments) {
    const Range own = segment.piece.row_range();
    const Range wanted = own.clip(rows);
    if (segment.piece.tensor != tensor || wanted.empty()) {
      continue;
    }
    const uint64_t row_bytes = segment.bytes / own.size();
    if (segment.encoding != model::Segment::kExact || row_bytes * rows.size() > kMaxNoteBytes ||
        segment.piece.first_value != 0 || (!note.empty() && note.size() != row_bytes * rows.size())) {
      return std::string();
    }
    bytes.resize(segment.bytes);
    SC_TRY(read_segment(file, block.metadata.end_key, segment, std::as_writable_bytes(std::span(bytes))));
    note.resize(row_bytes * rows.size());
    const uint64_t count = wanted.size() * row_bytes;
    note.replace((wanted.begin - rows.begin) * row_bytes, count, bytes,
                 (wanted.begin - own.begin) * row_bytes, count);
  }
  return note;
}

}  // namespace

class Feeds::OpenFeed final : public Feed {
 public:
  OpenFeed(Feeds& feeds, std::vector<ModelNamespace> scopes, std::string salt)
      : feeds_(feeds),
        reader_(std::make_shared<ChangeLog::Reader>(std::move(scopes))),
        salt_(std::move(salt)) {}

  const std::shared_ptr<ChangeLog::Reader>& reader() const { return reader_; }

  Result<FeedBatch> read() override {
    FeedBatch batch;
    if (feeds_.loader_.is_loading()) {
      if (!std::exchange(has_waited_for_index_, true)) {
        batch.changes.push_back({.kind = ChangeKind::Reset});
      }
      return batch;
    }
    if (entries_.empty()) {
      take_step(batch);
    }
    for (uint64_t bytes = 0;
         !entries_.empty() && batch.changes.size() < kFeedBatchChanges && bytes < kFeedBatchBytes;) {
      const ChangeLog::Entry& entry = entries_.front();
      SC_ASSIGN(std::optional<Change> change, entry.is_removal ? removal(entry) : describe(entry));
      if (change) {
        bytes += size_of(*change);
        batch.changes.push_back(*std::move(change));
      }
      if (++next_node_ == entry.extent->nodes.size()) {
        entries_.pop_front();
        next_node_ = 0;
      }
    }
    batch.is_current = entries_.empty() && !has_more_;
    return batch;
  }

 private:
  void take_step(FeedBatch& batch) {
    ChangeLog::Step step = feeds_.committer_.call([&](Catalog& catalog) {
      return ChangeLog::take(*reader_, catalog.tree().models(), feeds_.map_, kNodesPerStep);
    });
    if (step.is_restart) {
      batch.changes.push_back({.kind = ChangeKind::Reset});
    }
    entries_.assign(step.entries.begin(), step.entries.end());
    has_more_ = step.has_more;
  }

  // Nothing if it has been stored again, which a later entry tells.
  Result<std::optional<Change>> removal(const ChangeLog::Entry& entry) const {
    const Digest& id = entry.extent->nodes[next_node_].key;
    if (feeds_.map_.find(id)) {
      return std::nullopt;
    }
    return std::optional(Change{.kind = ChangeKind::Removed, .part = entry.part, .id = id});
  }

  // Keeps the node's file while `refs` lasts, or that of the copy that it was merged into.
  NodeRef hold(NodeRef node, ExtentRefs& refs) const {
    while (node && !refs.add(node.extent)) {
      const NodeRef copy = node.extent->refs.is_merged() ? feeds_.map_.find(node.key()) : NodeRef();
      node = copy.extent == node.extent ? NodeRef() : copy;
    }
    return node;
  }

  // The store keeps no salt, only the key that a prompt's chain starts from.
  Result<bool> has_own_salt(const Digest& root) {
    if (last_root_ != root) {
      ExtentRefs refs(feeds_.refs_);
      const NodeRef node = hold(feeds_.map_.find(root), refs);
      if (!node) {
        return false;
      }
      SC_ASSIGN(const auto block, feeds_.extents_.stored_block(node));
      last_root_ = root;
      is_last_root_own_ = block->parent_key == root_key(KeyKind::Prefix, node.extent->model->scope, salt_);
    }
    return is_last_root_own_;
  }

  // Nothing if it is gone already, which a later entry tells.
  Result<std::optional<Change>> describe(const ChangeLog::Entry& entry) {
    ExtentRefs refs(feeds_.refs_);
    const NodeRef node = hold({entry.extent, next_node_}, refs);
    if (!node) {
      return std::nullopt;
    }
    const bool follows = next_node_ > 0 && entry.extent->chaining != Chaining::LooseBlocks;
    Change change{.kind = ChangeKind::Stored,
                  .part = entry.part,
                  .id = node.key(),
                  .parent = follows ? entry.extent->nodes[next_node_ - 1].key : entry.parent,
                  .begin_token = node.tokens().begin,
                  .end_token = node.tokens().end};
    if (const Status read = read_contents(node, entry.root, change); !read) {
      if (!is_damage(read.error())) {
        return read.error();
      }
      feeds_.extents_.drop_damaged(node.extent, read.error());
      return std::nullopt;
    }
    return std::optional(std::move(change));
  }

  Status read_contents(const NodeRef& node, const Digest& root, Change& change) {
    // A root's damage has removed the root, and is no fault of this extent.
    const Result<bool> is_own = node.extent->is_batch() ? Result<bool>(false) : has_own_salt(root);
    if (!is_own && !is_damage(is_own.error())) {
      return is_own.error();
    }
    const bool gives_tokens = is_own && *is_own;
    const auto manifest = feeds_.manifests_.find(node.extent->model->scope.manifest);
    if (!manifest) {
      return util::fail(ErrorCode::Busy, "can't read the manifest just now: {}", manifest.error().message);
    }
    const auto note = *manifest ? note_tensor_of(**manifest) : std::nullopt;
    if (!gives_tokens && !note) {
      return {};
    }
    SC_ASSIGN(const auto block, feeds_.extents_.stored_block(node));
    if (gives_tokens) {
      copy_tokens(*block, change);
    }
    if (note) {
      SC_ASSIGN(const VolumeFile file, open_block_file(feeds_.dir_, *node.extent));
      SC_ASSIGN(change.note, read_note(file, *block, *note, node.tokens()));
    }
    return {};
  }

  // Remembered, since Manifest::find_tensor() looks for the nearest name after each miss.
  std::optional<uint32_t> note_tensor_of(const Manifest& manifest) {
    const auto [known, is_new] = note_tensors_.try_emplace(manifest.id());
    if (is_new) {
      const auto tensor = manifest.find_tensor(kNoteTensor);
      known->second = tensor ? std::optional(*tensor) : std::nullopt;
    }
    return known->second;
  }

  Feeds& feeds_;
  const std::shared_ptr<ChangeLog::Reader> reader_;
  const std::string salt_;
  bool has_waited_for_index_ = false;
  std::deque<ChangeLog::Entry> entries_;
  uint32_t next_node_ = 0;  // of the first entry
  bool has_more_ = false;
  std::optional<Digest> last_root_;
  bool is_last_root_own_ = false;
  std::map<Digest, std::optional<uint32_t>> note_tensors_;
};

Result<std::unique_ptr<Feed>> Feeds::open(const Caller& caller, std::span<const Digest> manifests,
                                          std::string salt) {
  if (manifests.empty() || manifests.size() > model::kMaxLookupManifests) {
    return util::invalid("the feed has {} manifests, expected 1 to {}", manifests.size(),
                         model::kMaxLookupManifests);
  }
  if (salt.size() > model::kMaxSaltBytes) {
    return util::invalid("the salt has {} bytes; the limit is {}", salt.size(), model::kMaxSaltBytes);
  }
  std::vector<ModelNamespace> scopes;
  for (const Digest& id : manifests) {
    scopes.push_back({caller.namespace_name, id});
  }
  auto feed = std::make_unique<OpenFeed>(*this, std::move(scopes), std::move(salt));
  const auto settings = settings_.get();
  SC_TRY(committer_.call([&](Catalog& catalog) -> Status {
    ChangeLog& changes = catalog.tree().changes();
    if (const auto [all, own] = changes.count_readers(caller.namespace_name);
        is_at_limit(*settings, own, all, kMaxFeeds)) {
      return util::fail(ErrorCode::Busy, "there is room for {} feeds", kMaxFeeds);
    }
    changes.add_reader(feed->reader());
    return {};
  }));
  return std::unique_ptr<Feed>(std::move(feed));
}

}  // namespace statecache::store
