// What the store writes down, in the index and in block files. docs/store-format.md specifies it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "eviction/rank.h"
#include "store/keys.h"
#include "tensor/segment.h"
#include "util/bytes.h"

namespace statecache::store {

enum class EntryKind : uint8_t {
  Rows = 0,        // a node of the prefix tree: tokens within one block, and their append-only rows
  Window = 1,      // the rows of the tensors with one window size, for some of a node's tokens
  Checkpoint = 2,  // the state tensors at one prefix length
};

std::string_view to_string(EntryKind kind);

// Names one entry for good, since file ids are never used again.
struct EntryRef {
  Digest node{};  // the entry's node, or the node that it is attached to
  EntryKind kind = EntryKind::Rows;
  uint64_t file_id = 0;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(node, kind, file_id);
  }
};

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

struct Usage {
  int64_t last_used_us = 0;  // since 1970
  uint32_t uses = 0;
  eviction::EvictionRank standing;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(last_used_us, uses, standing);
  }
};

// What a block file holds, and who wrote it.
struct Contents {
  EntryKind kind = EntryKind::Rows;
  ModelNamespace scope;
  Range tokens;      // a checkpoint's are the last one of its prefix
  Digest end_key{};  // of the prefix that ends with those tokens
  uint32_t window = 0;
  std::vector<uint32_t> omitted;  // optional tensors that a checkpoint lacks
  std::string writer;
  uint64_t generation = 0;  // the count of clears when its put began

  template <class Archive>
  void serialize(Archive& archive) {
    archive(kind, scope, tokens, end_key, window, omitted, writer, generation);
  }
};

// A node's tokens may start later here than in its file: of two puts that raced, the second keeps only
// what the first lacks.
struct EntryRecord {
  Contents contents;
  Digest node{};
  Digest parent{};             // a node's parent node; zeros for none
  uint64_t owner_file_id = 0;  // an attachment's node's file, so that it never outlives that node
  FileInfo file;
  Usage usage;

  EntryRef ref() const { return {node, contents.kind, file.id}; }

  template <class Archive>
  void serialize(Archive& archive) {
    archive(contents, node, parent, owner_file_id, file, usage);
  }
};

// The entries of a put whose files may not have reached the disk yet.
struct JournalRecord {
  uint64_t sequence = 0;
  std::vector<EntryRef> entries;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(sequence, entries);
  }
};

// Ends a block file, and holds all that is needed to index it again.
struct Footer {
  uint64_t file_id = 0;
  Contents contents;
  Digest parent_key{};  // of the prefix before the block
  uint64_t block_begin = 0;
  uint32_t batch = 1;
  Run run;  // from the block's start to the end of the contents
  uint64_t raw_bytes = 0;
  std::vector<model::Segment> segments;
  Digest keyed_parent{};  // the node of a keyed block's parent; zeros for none

  // It borrows the run.
  Block block() const { return {parent_key, block_begin, batch, run.tokens, run.marks}; }

  template <class Archive>
  void serialize(Archive& archive) {
    archive(file_id, contents, parent_key, block_begin, batch, run, raw_bytes, segments, keyed_parent);
  }
};

struct PinRecord {
  Digest node{};  // the one that the prefix ends in
  uint64_t tokens = 0;
  int64_t expires_us = 0;  // since 1970; 0 for never
  Digest end_key{};        // that node's. After racing puts, a rebuilt index may start the node elsewhere.

  template <class Archive>
  void serialize(Archive& archive) {
    archive(node, tokens, expires_us, end_key);
  }
};

// A version byte, then the record. Defined for each type that the store writes. Decoding fails with Damaged.
template <class Record>
std::string encode_record(const Record& record);
template <class Record>
Result<Record> decode_record(util::Bytes bytes);

}  // namespace statecache::store
