// What an operator does to a running store. Thread-safe. Any call may take long, and most wait for the index
// to be loaded.
#pragma once

#include <functional>

#include "store/clears.h"
#include "store/store.h"

namespace statecache::store {

constexpr size_t kMinIdDigits = 4;

struct ModelInfo {
  ModelNamespace key;
  std::optional<Manifest> manifest;  // nothing if its file was lost
  Totals totals;
};

struct PinInfo {
  Digest id{};
  uint64_t tokens = 0;
  int64_t expires_us = 0;  // since 1970; 0 for never
};

// A block in which a stored prompt ends, or that has a checkpoint or a pin.
struct PrefixInfo {
  Digest id{};
  ModelNamespace scope;
  uint64_t tokens = 0;
  std::vector<uint64_t> checkpoints;  // the lengths, within the block
  std::vector<PinInfo> pins;
  std::string writer;
  int64_t last_used_us = 0;
  uint32_t uses = 0;
};

struct ListRequest {
  ModelFilter filter;
  bool pinned_only = false;
  std::optional<Digest> after;
  size_t limit = 100;
};

struct ListPage {
  std::vector<PrefixInfo> prefixes;  // by id
  std::optional<Digest> next;        // the next request's `after`; nothing at the end
};

struct Removed {
  uint64_t files = 0;
  uint64_t disk_bytes = 0;
};

// One token of a prompt, and so every prompt that goes through it. Unlike a node, it means the same in every
// store, however puts have cut the block there. It shows no token.
struct Cut {
  ModelNamespace scope;
  uint64_t tokens = 0;  // the length of the prefix that ends with that token
  Digest key{};         // of that prefix
  Digest block_node{};  // the node of the first token of its block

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

// Picks files by who stored them, and when, in microseconds since 1970. It must not call the store.
using FileFilter =
    std::function<bool(const ModelNamespace& scope, const std::string& writer, int64_t stored_us)>;

// Told how many bytes of how many are done.
using Progress = std::function<void(uint64_t done, uint64_t total)>;

class Control {
 public:
  // It borrows the store.
  explicit Control(Store& store) : parts_(*store.parts_) {}

  std::vector<ModelInfo> scopes();
  Result<ListPage> list(const ListRequest& request);

  // Each takes the first kMinIdDigits or more hex digits of an id, if only one has them.
  Result<Digest> find_manifest(std::string_view digits);
  Result<Digest> find_prefix(std::string_view digits);

  Result<PinInfo> pin(const Digest& prefix, uint64_t max_tokens,
                      std::optional<std::chrono::milliseconds> life);
  Result<size_t> unpin(const Digest& prefix);

  // Removes a block, all that goes on from it, and the blocks above it that serve nothing else. It refuses
  // what is pinned.
  Result<Removed> evict(const Digest& prefix);
  // Removes what a writer stored, and all that builds on it, pinned or not.
  Result<Removed> evict_writer(const std::string& writer);
  // The nodes that evict() would remove with all that goes on from them, from `prefix` upwards.
  Result<std::vector<NodeSpan>> eviction_path(const Digest& prefix);
  // These remove what matches and all that builds on it, pinned or not.
  Result<Removed> evict_from(const Cut& cut, int64_t stored_before_us);
  Result<Removed> evict_matching(const FileFilter& filter);
  // Final once it returns. Leases that were taken before stay readable.
  Result<Removed> clear(const ModelFilter& filter);

  // Checks every file, and drops those that are damaged.
  Result<Verified> verify(const Progress& progress);
  Status flush();
  // Copies the store as it is at one moment into a directory that is missing or empty.
  Result<Totals> snapshot(const std::string& directory, const Progress& progress);

  // Returns once what a lower capacity displaces is gone. It refuses one that the pins wouldn't fit.
  Status configure(const Settings& settings);
  // Makes long calls give up, and puts stop waiting.
  void interrupt();

 private:
  Parts& parts_;
};

}  // namespace statecache::store
