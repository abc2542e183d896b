// What an operator removes: a prefix, a writer's state, or whole models. Thread-safe. The operator waits
// until the removal would survive power loss. Nobody else does, since the committer gets the work in small
// steps.
#pragma once

#include "store/admin/pin_keeper.h"
#include "store/recovery/index_loader.h"
#include "store/write/extent_copier.h"

namespace statecache::store {

// One token of a prompt, and so every prompt that goes through it. Unlike a node, it means the same in every
// store, however puts have cut the block there. It shows no token.
struct Cut {
  ModelNamespace scope;
  uint64_t tokens = 0;  // the length of the prefix that ends with that token
  Digest key{};         // of that prefix
  Digest block_node{};  // the node of the first token of its block

  // A cut without a key is a tail. It names the one prompt, if there is only one, that goes through
  // `block_node` and ends within `tokens`: an earlier turn of an evicted chat.
  bool is_tail() const { return key == Digest{}; }
  // Whether the token is among the block's.
  bool lies_in(const Block& block) const {
    return block.range().begin < tokens && tokens <= block.range().end && block.key_at(tokens) == key;
  }

  auto operator<=>(const Cut&) const = default;
  template <class Archive>
  void serialize(Archive& archive) {
    archive(scope, tokens, key, block_node);
  }
};

struct NodeSpan {
  Cut first;  // its first token, which many other prompts may share
  Cut last;   // a prompt that goes through this one has all of the node
};

// Picks files by their constant fields.
using FileFilter = std::function<bool(const ExtentPtr&)>;

// For each mark of a salt, the time before which its state goes, in microseconds since 1970.
using SaltMarks = std::map<uint64_t, int64_t>;

// The marks that a block answers to. 0 stands for none.
std::array<uint64_t, 3> salt_marks_of(const BlockFooter& block);

// What becomes of the nodes before an evicted one that serve no other prompt.
enum class NodesAbove : bool { Stay, Go };

class Remover {
 public:
  // It borrows them all.
  Remover(const DataDir& dir, const ExtentMap& map, RemovalHistory& history, ManifestRegistry& manifests,
          StoredExtents& extents, IndexLoader& loader, Committer& committer, FileDeleter& deleter,
          ExtentCopier& copier, PinKeeper& pins)
      : dir_(dir),
        map_(map),
        history_(history),
        manifests_(manifests),
        extents_(extents),
        loader_(loader),
        committer_(committer),
        deleter_(deleter),
        copier_(copier),
        pins_(pins) {}

  // Removes a node, all that goes on from it, and the nodes above it that serve nothing else. It refuses what
  // is pinned.
  Result<Removed> evict(const Digest& prefix);
  // The nodes that evict() would remove with all that goes on from them, from `prefix` upwards.
  Result<std::vector<NodeSpan>> eviction_path(const Digest& prefix);

  // These remove what matches and all that builds on it, pinned or not.
  Result<Removed> evict_writer(const std::string& writer);
  Result<Removed> evict_from(const Cut& cut, int64_t stored_before_us, NodesAbove above = NodesAbove::Stay);
  Result<Removed> evict_matching(const FileFilter& filter, StopReason reason = StopReason::Evicted);
  Result<Removed> evict_salts(const SaltMarks& marks);

  // What names a user's state in every store, without showing the salt: the tag that puts give it, and for
  // state from before there were tags, the roots of its prompts under the manifests that this store has.
  Result<std::vector<uint64_t>> marks_of_salt(std::string_view salt,
                                              const std::optional<std::string>& namespace_name);

  // Final once it returns. Leases that were taken before stay readable.
  Result<Removed> clear(const ModelFilter& filter);
  // Writes the list of clears to the home.
  Status save_clears();

 private:
  enum class Pinned : bool { Stays, Goes };

  Result<std::vector<NodeRef>> nodes_to_evict(const Digest& prefix);
  Result<Removed> evict_tail(const Cut& tail, int64_t stored_before_us);
  Removed remove_subtrees(std::span<const ExtentPtr> tops, StopReason reason = StopReason::Evicted);
  Result<Removed> remove_from(const Digest& key, Pinned pinned);
  Status make_durable();

  const DataDir& dir_;
  const ExtentMap& map_;
  RemovalHistory& history_;
  ManifestRegistry& manifests_;
  StoredExtents& extents_;
  IndexLoader& loader_;
  Committer& committer_;
  FileDeleter& deleter_;
  ExtentCopier& copier_;
  PinKeeper& pins_;
  util::WorkerThread clears_writer_;  // so that an older list never replaces a newer one
};

// Forgets the manifests that nothing is stored under.
void remove_unused_manifests(ManifestRegistry& manifests, const ExtentMap& map);

}  // namespace statecache::store
