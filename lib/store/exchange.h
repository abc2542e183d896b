// Block files on their way out of a store and into another, as they are stored. Any call may wait for the
// disk.
#pragma once

#include "store/block_file.h"
#include "store/entry.h"
#include "store/store.h"

namespace statecache::store {

// The files that a stored prefix needs. Nothing holds them, so any may be gone by the time it is opened.
struct Outline {
  struct Part {
    EntryRef entry;
    FileInfo file;
    int64_t last_used_us = 0;
  };
  struct WholeBlock {
    Digest end_key{};
    std::vector<Part> rows;
  };

  ModelNamespace scope;
  Manifest manifest;
  std::vector<WholeBlock> blocks;  // none for a keyed block
  std::vector<Part> rest;          // the rows after those, the last window rows and the checkpoint
  bool is_hit = false;             // a lookup would find all of it
  Part last_node;
};

// How much of a prompt a store has.
struct Holding {
  uint64_t row_tokens = 0;
  uint64_t hit_tokens = 0;
};

class Import;

// Files that are being written for an Import, which must outlive them. They are deleted unless they are
// placed. For one thread at a time.
class Arrival {
 public:
  Arrival(const Arrival&) = delete;
  Arrival& operator=(const Arrival&) = delete;
  ~Arrival();

  // Takes the files' segments in order, cut anywhere. Fails with Damaged only for a fault in those bytes.
  Status write(util::Bytes bytes);
  const std::vector<Footer>& footers() const { return footers_; }
  bool is_whole() const { return finished_.size() == footers_.size(); }

 private:
  friend class Import;
  Arrival(Parts& parts, const std::string& namespace_name, std::vector<Footer> footers,
          uint64_t reserved_bytes);

  Status take(util::Bytes& bytes);

  Parts& parts_;
  const std::string& namespace_name_;
  std::vector<Footer> footers_;
  std::vector<FileInfo> finished_;
  std::vector<bool> kept_;
  uint64_t reserved_bytes_;
  uint64_t counted_bytes_ = 0;
  std::optional<File> open_;
  std::vector<model::Segment> segments_;  // the open file's, by offset
  size_t next_segment_ = 0;
  std::vector<std::byte> partial_;  // the start of that segment
};

// Adds another store's files for one prompt, and keeps the prompt's entries from eviction meanwhile.
// Thread-safe.
class Import {
 public:
  Import(const Import&) = delete;
  Import& operator=(const Import&) = delete;
  ~Import();

  Holding holding(uint64_t max_tokens, uint32_t align);
  uint64_t row_tokens();
  // Reserves the space. Fails with Damaged unless the files belong to the prompt's blocks.
  Result<std::unique_ptr<Arrival>> receive(std::vector<Footer> footers);
  // Makes a whole arrival visible, as far as it goes on from what is stored. The first writer wins.
  // Its time to live counts from `last_used_us`, if that is earlier than now.
  Status place(Arrival& arrival, int64_t last_used_us);

 private:
  friend class Exchange;
  Import(Parts& parts, ModelNamespace scope, Manifest manifest, const KeyedPrompt& prompt, KeyKind kind,
         uint64_t generation);

  Status check(const Footer& footer) const;
  void walk();
  void hold(Entry& entry);
  Entry* place_file(const Footer& footer, const FileInfo& file, int64_t last_used_us);

  Parts& parts_;
  const ModelNamespace scope_;
  const Manifest manifest_;
  const KeyedPrompt& prompt_;
  const KeyKind kind_;
  const uint64_t generation_;
  // Under the tree's lock.
  Path path_;
  std::vector<Entry*> held_;
  std::optional<uint64_t> reused_tokens_;  // set once something is placed
};

// Thread-safe. It borrows the store.
class Exchange {
 public:
  explicit Exchange(Store& store) : parts_(*store.parts_) {}

  // Nothing if some of its rows are gone.
  Result<std::optional<Outline>> outline(const PrefixRef& prefix);
  // Checks all of the file, and drops it if it is damaged.
  Result<Footer> verify(const Outline::Part& part);
  Result<File> open(const FileInfo& file) const;

  bool has(const EntryRef& entry);
  // Zero for never.
  std::chrono::milliseconds time_to_live();

  std::optional<Manifest> find_manifest(const Digest& id) const;
  // Those of the keyed blocks that aren't stored, in order.
  std::vector<std::string> absent_blocks(const ModelNamespace& scope, std::span<const std::string> keys);
  // An import that is given this fails after any later clear of its scope.
  Result<uint64_t> generation();
  // It borrows the prompt. For a keyed block, one token of it is enough.
  std::unique_ptr<Import> begin_import(const ModelNamespace& scope, const Manifest& manifest,
                                       const KeyedPrompt& prompt, KeyKind kind, uint64_t generation);

  // For a small file of the caller's own, beside the index.
  std::string path_of(std::string_view name) const;

 private:
  Parts& parts_;
};

// The bytes before a file's footer.
uint64_t segment_bytes_of(const Footer& footer);

}  // namespace statecache::store
