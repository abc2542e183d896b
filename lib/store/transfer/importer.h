// Blocks on their way into a store from another, as they are stored. Each gets a file of its own. Any call
// may wait for the disk.
#pragma once

#include "store/write/publisher.h"

namespace statecache::store {

// How much of a prompt a store has.
struct LocalPrefix {
  uint64_t row_tokens = 0;
  uint64_t hit_tokens = 0;
};

// Files that are being written for an Import. They are deleted unless they are placed. For one thread at a
// time.
class IncomingFiles {
 public:
  IncomingFiles(FileAllocator& allocator, const std::string& namespace_name,
                std::vector<BlockFooter> footers);

  Status reserve();
  // Takes the files' segments in order, cut anywhere. Fails with Damaged only for a fault in those bytes.
  Status write(util::Bytes bytes);
  const std::vector<BlockFooter>& footers() const { return footers_; }
  bool is_whole() const { return finished_.size() == footers_.size(); }

 private:
  friend class Import;

  Status take(util::Bytes& bytes);

  std::vector<BlockFooter> footers_;
  NewFiles new_files_;
  std::vector<FinishedFile> finished_;
  std::optional<VolumeFile> open_;
  std::vector<model::Segment> segments_;  // the open file's, by offset
  size_t next_segment_ = 0;
  std::vector<std::byte> partial_;  // the start of that segment
};

class Importer;

// Adds another store's blocks for one prompt, and keeps the prompt's extents from eviction meanwhile.
// Thread-safe.
class Import {
 public:
  Import(Importer& importer, ModelNamespace scope, Manifest manifest, const KeyedPrompt& prompt, KeyKind kind,
         uint64_t generation);
  // Tells the evictor of what was added.
  ~Import();

  LocalPrefix local_prefix(uint64_t max_tokens, uint32_t align);
  uint64_t row_tokens() { return walk_prompt().reach(); }
  // Reserves the space. Fails with Damaged unless the blocks belong to the prompt.
  Result<std::unique_ptr<IncomingFiles>> receive(std::vector<BlockFooter> footers);
  // Makes whole files visible, as far as they go on from what is stored. The first writer wins. Their time to
  // live counts from `last_used_us`, if that is earlier than now.
  Status place(IncomingFiles& files, int64_t last_used_us);

 private:
  struct Progress {
    Path path;
    std::vector<ExtentRefs> refs;
    std::optional<uint64_t> reused_tokens;  // set once something is placed
  };

  Status check(const BlockFooter& footer) const;
  Path walk_prompt();
  Status place_file(const FinishedFile& file, Placement& placement, Path& prompt_path) const;
  Status place_files(IncomingFiles& files, int64_t last_used_us);
  Status keep_shared_rows(const FinishedFile& window, Path& path, int64_t last_used_us);

  Importer& importer_;
  const ModelNamespace scope_;
  const Manifest manifest_;
  const KeyedPrompt& prompt_;
  const KeyKind kind_;
  const uint64_t generation_;
  util::Guarded<Progress> progress_;
};

// It owns no state. Thread-safe.
class Importer {
 public:
  // It borrows them all.
  Importer(const DataDir& dir, ManifestRegistry& manifests, const ExtentMap& map, StoredExtents& extents,
           RefTracker& refs, FileAllocator& allocator, Publisher& publisher, Committer& committer)
      : dir_(dir),
        manifests_(manifests),
        map_(map),
        extents_(extents),
        refs_(refs),
        allocator_(allocator),
        publisher_(publisher),
        committer_(committer) {}

  std::optional<Manifest> find_manifest(const Digest& id) { return manifests_.find_readable(id); }
  // Those of the keyed blocks that aren't stored, in order.
  std::vector<std::string> absent_blocks(const ModelNamespace& scope, std::span<const std::string> keys);
  // An import that is given this fails after any later clear of its model.
  uint64_t generation() const { return publisher_.generation(); }
  // It borrows the prompt. For a keyed block, one token of it is enough.
  std::unique_ptr<Import> begin(const ModelNamespace& scope, const Manifest& manifest,
                                const KeyedPrompt& prompt, KeyKind kind, uint64_t generation) {
    return std::make_unique<Import>(*this, scope, manifest, prompt, kind, generation);
  }

 private:
  friend class Import;

  const DataDir& dir_;
  ManifestRegistry& manifests_;
  const ExtentMap& map_;
  StoredExtents& extents_;
  RefTracker& refs_;
  FileAllocator& allocator_;
  Publisher& publisher_;
  Committer& committer_;
};

}  // namespace statecache::store
