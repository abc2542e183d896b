// What the store writes down, in the index and in block files. docs/store-format.md specifies it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "eviction/rank.h"
#include "store/index/keys.h"
#include "store/stats.h"
#include "tensor/segment.h"
#include "util/bytes.h"
#include "util/trailing.h"

namespace statecache::store {

constexpr size_t kMaxExtentBlocks = 256;
constexpr size_t kMaxExtentNodes = 1024;  // merged turns keep their nodes, so a block may have many

enum class ExtentKind : uint8_t {
  Rows = 0,        // append-only rows: a part of the prefix tree
  Window = 1,      // the rows of the tensors with one window size, within one block
  Checkpoint = 2,  // the state tensors at one prefix length
};

std::string_view to_string(ExtentKind kind);

// How the blocks of one file relate.
enum class Chaining : uint8_t {
  Prefix = 0,        // consecutive tokens of one prompt, or a single keyed block
  LinkedBlocks = 1,  // keyed blocks, each the parent of the next
  LooseBlocks = 2,   // keyed blocks without parents
};

// Tokens within one block that one put added. Its key is that of the prefix which ends with its first token.
struct Node {
  Digest key{};
  uint32_t end : 24 = 0;   // the length of the prefix that ends with its last token
  uint32_t block : 8 = 0;  // its place in the file's footer

  template <class Archive>
  void save(Archive& archive) const {
    archive(key, static_cast<uint32_t>(end), static_cast<uint8_t>(block));
  }
  template <class Archive>
  void load(Archive& archive) {
    uint32_t end_token = 0;
    uint8_t place = 0;
    archive(key, end_token, place);
    end = end_token;
    block = place;
  }
};
static_assert(sizeof(Node) == 36);

// Names one extent for good, since file ids are never used again.
struct ExtentId {
  Digest node{};  // its first node, or that of the extent that it is attached to
  ExtentKind kind = ExtentKind::Rows;
  uint64_t file_id = 0;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(node, kind, file_id);
  }
};

// Names a directory of block files. It is random, so an emptied or replaced one never passes for the old. The
// only directory of a store that never had more is 0.
using VolumeId = uint32_t;
constexpr VolumeId kMemoryVolumeBit = 1U << 31U;

constexpr bool is_memory(VolumeId volume) {
  return (volume & kMemoryVolumeBit) != 0;
}

struct FileInfo {
  uint64_t id = 0;
  uint64_t bytes = 0;
  uint64_t footer_bytes = 0;
  uint64_t footer_checksum = 0;  // so the index vouches for this very file
  uint64_t stored_bytes = 0;     // tensor payload, after quantization
  uint64_t raw_bytes = 0;        // and before

  template <class Archive>
  void serialize(Archive& archive) {
    archive(id, bytes, footer_bytes, footer_checksum, stored_bytes, raw_bytes);
  }
};

// A file's id is the time at which its put began, in nanoseconds since 1970.
constexpr int64_t microseconds_of(uint64_t file_id) {
  return static_cast<int64_t>(file_id / 1000);
}

struct Usage {
  int64_t last_used_us = 0;  // since 1970
  uint32_t uses = 0;
  eviction::EvictionRank rank;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(last_used_us, uses, rank);
  }
};

// What a put asked for its state, beyond storing it.
struct Terms {
  uint64_t salt_tag = 0;         // of its user's salt; 0 for none
  uint64_t time_to_live_ms = 0;  // 0: that of its namespace

  bool operator==(const Terms&) const = default;
  template <class Archive>
  void serialize(Archive& archive) {
    archive(salt_tag, time_to_live_ms);
  }
};

// What a block or an extent holds, and who wrote it.
struct BlockMetadata {
  ExtentKind kind = ExtentKind::Rows;
  ModelNamespace scope;
  Range tokens;      // a checkpoint's are the last one of its prefix
  Digest end_key{};  // of the prefix that ends with those tokens
  uint32_t window = 0;
  std::vector<uint32_t> omitted;  // optional tensors that a checkpoint lacks
  std::string writer;
  uint64_t generation = 0;  // the count of clears when its put began
  Terms terms;              // written at the end of the record that has this

  template <class Archive>
  void serialize(Archive& archive) {
    archive(kind, scope, tokens, end_key, window, omitted, writer, generation);
  }
};

// An extent's tokens may start later here than in its file: of two puts that raced, the second keeps only
// what the first lacks.
struct ExtentRecord {
  static constexpr char kVersion = 2;

  BlockMetadata metadata;
  Digest node{};               // as in ExtentId
  Digest parent{};             // the node that its first one goes on from; zeros for none
  uint64_t owner_file_id = 0;  // for an attachment, its extent's file, so that it never outlives that
  FileInfo file;
  Usage usage;
  // Version 1 ends here.
  int64_t stored_us = 0;  // when its oldest block was put; a copy keeps that
  Chaining chaining = Chaining::Prefix;
  std::vector<Node> nodes;  // none for an attachment
  VolumeId volume = 0;

  ExtentId id() const { return {node, metadata.kind, file.id}; }

  template <class Archive>
  void serialize(Archive& archive) {
    archive(metadata, node, parent, owner_file_id, file, usage, stored_us, chaining, nodes, volume,
            util::Trailing{metadata.terms});
  }
};

// An extent's record, then those of its attachments.
using ExtentGroup = std::vector<ExtentRecord>;

// What a model holds in a namespace, so that a start needn't add up its extents.
struct ModelRecord {
  ModelNamespace scope;
  Totals totals;
  uint64_t generation = 0;  // when it was written: a later clear voids it
  int64_t last_used_us = 0;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(scope, totals, generation, last_used_us);
  }
};

// Numbers that must never fall.
struct HighWaterMarks {
  uint64_t file_id = 0;
  uint64_t generation = 0;

  bool operator==(const HighWaterMarks&) const = default;
  template <class Archive>
  void serialize(Archive& archive) {
    archive(file_id, generation);
  }
};

// The extents of a put whose files may not have reached the disk yet.
struct JournalRecord {
  uint64_t sequence = 0;
  std::vector<ExtentId> extents;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(sequence, extents);
  }
};

// All that is needed to read one block and to index it again. Objects in a bucket hold these too.
struct BlockFooter {
  uint64_t file_id = 0;  // of the file that it was first written to
  BlockMetadata metadata;
  Digest parent_key{};  // of the prefix before the block
  uint64_t block_begin = 0;
  uint32_t batch = 1;
  TokenSpan span;  // from the block's start to the end of its tokens
  uint64_t raw_bytes = 0;
  std::vector<model::Segment> segments;
  Digest keyed_parent{};  // the node of a keyed block's parent; zeros for none

  // It borrows the span.
  Block block() const { return {parent_key, block_begin, batch, span.tokens, span.marks}; }

  template <class Archive>
  void serialize(Archive& archive) {
    archive(file_id, metadata, parent_key, block_begin, batch, span, raw_bytes, segments, keyed_parent);
  }
};

inline bool has_terms(std::span<const BlockFooter> blocks) {
  return std::ranges::any_of(blocks,
                             [](const BlockFooter& block) { return block.metadata.terms != Terms(); });
}

// The blocks, and then their terms if any has some. Nothing may follow.
template <class Archive>
void serialize_blocks(Archive& archive, std::vector<BlockFooter>& blocks) {
  archive(blocks);
  std::vector<Terms> terms(has_terms(blocks) ? blocks.size() : 0);
  for (size_t block = 0; block < terms.size(); ++block) {
    terms[block] = blocks[block].metadata.terms;
  }
  archive(util::Trailing{terms});
  if constexpr (Archive::is_loading::value) {
    for (size_t block = 0; block < std::min(terms.size(), blocks.size()); ++block) {
      blocks[block].metadata.terms = terms[block];
    }
  }
}

// Ends a block file. In version 1 it was a single BlockFooter.
struct Footer {
  static constexpr char kVersion = 2;

  uint64_t file_id = 0;
  Chaining chaining = Chaining::Prefix;
  std::vector<BlockFooter> blocks;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(file_id, chaining);
    serialize_blocks(archive, blocks);
  }
};

struct PinRecord {
  Digest node{};  // the one that the prefix ends in
  uint64_t tokens = 0;
  int64_t expires_us = 0;  // since 1970; 0 for never
  Digest end_key{};        // of that node's extent, in which a rebuilt index may cut the nodes differently

  template <class Archive>
  void serialize(Archive& archive) {
    archive(node, tokens, expires_us, end_key);
  }
};

// Ties a directory to its store. A store in one directory needs none.
struct VolumeLabel {
  struct Disk {
    VolumeId volume = 0;
    bool is_lost = false;
    std::string path;  // empty for the only disk, and for one that drains, whose place a new one may take

    bool operator==(const Disk&) const = default;

    template <class Archive>
    void serialize(Archive& archive) {
      archive(volume, is_lost, path);
    }
  };

  uint64_t store_id = 0;
  VolumeId volume = 0;
  VolumeId home = 0;   // the disk with the index
  uint64_t epoch = 0;  // rises whenever the home or the fields below change
  std::vector<Disk> disks;
  std::string memory_dir;  // empty without a memory tier

  bool operator==(const VolumeLabel&) const = default;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(store_id, volume, home, epoch, disks, memory_dir);
  }
};

// What is left of disk_write_budget.
struct WriteBalance {
  int64_t bytes = 0;
  int64_t time_us = 0;  // since 1970; 0 if none was saved

  template <class Archive>
  void serialize(Archive& archive) {
    archive(bytes, time_us);
  }
};

// A version byte, then the record. Defined for each type that the store writes. Decoding fails with Damaged.
template <class Record>
std::string encode_record(const Record& record);
template <class Record>
Result<Record> decode_record(util::Bytes bytes);

// These read version 1 too.
Result<ExtentRecord> decode_extent_record(util::Bytes bytes);
Result<Footer> decode_footer(util::Bytes bytes);

// Blocks as they travel to a bucket or a peer, with no version byte.
std::string encode_blocks(std::vector<BlockFooter> blocks);
Result<std::vector<BlockFooter>> decode_blocks(util::Bytes bytes);

}  // namespace statecache::store
