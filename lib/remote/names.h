// The names of the bucket's objects. docs/store-format.md specifies them. Plain values.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "store/index/clears.h"

namespace statecache::remote {

constexpr std::string_view kClearsName = "clears";
constexpr std::string_view kDataFolder = "data/";

// An end's name has a short hash of the prefix at each eighth of its last block. So a listing shows which
// end goes furthest with a prompt, and shows no token.
constexpr size_t kSteps = 8;
constexpr size_t kStepDigits = 4;

// The prefix's length at that step, from 1, of the block that starts at `begin`.
uint64_t step_length(uint64_t begin, uint32_t block_tokens, size_t step);
// The hashes of the steps up to that length.
std::string steps_of(const store::Block& block, uint32_t block_tokens, uint64_t length);

// Where a put ended.
struct End {
  std::string steps;
  uint64_t tokens = 0;
  Digest key{};

  std::string name() const;
  static std::optional<End> parse(std::string_view name);
};

// So that a bundle's name is within the 255 bytes that servers on a file system allow.
constexpr size_t kMaxBundleBlocks = 24;

// The first 40 bits of a keyed block's node.
uint64_t tag_of(const Digest& node);

struct BundleName {
  uint64_t time_ms = 0;  // since 1970
  std::vector<uint64_t> tags;

  std::string text() const;
  static std::optional<BundleName> parse(std::string_view text);
};

struct Place;

// Holds one scope's objects, from one clear to the next.
class Folder {
 public:
  Folder(const store::ModelNamespace& scope, int64_t generation);
  explicit Folder(const Place& place);

  const std::string& path() const { return path_; }
  std::string manifest() const { return path_ + "manifest"; }
  std::string block(const Digest& end_key) const { return path_ + "b/" + to_hex(end_key); }
  // For the ends that lie within a block's length after the prefix with that key.
  std::string ends(const Digest& base_key) const { return path_ + "c/" + to_hex(base_key) + "/"; }
  std::string keyed_block(const Digest& node) const { return path_ + "k/" + to_hex(node); }
  std::string bundles() const { return path_ + "kb/"; }

 private:
  std::string path_;
};

// The name itself where it is plain, so that bucket policies and lifecycle rules can use it.
std::string folder_of_namespace(std::string_view name);

// What the names of all objects in those scopes start with.
std::string common_prefix(const store::ModelFilter& filter);

// What an object's name says.
struct Place {
  std::string folder;
  std::string namespace_folder;
  Digest manifest{};
  int64_t generation = 0;
  bool is_manifest = false;
  bool is_end = false;
  bool is_bundle = false;
  Digest key{};                // a block's own; for an end, that of its whole blocks
  std::vector<uint64_t> tags;  // of the keyed blocks that it holds

  // Nothing for a name that we never give.
  static std::optional<Place> parse(std::string_view name);
};

}  // namespace statecache::remote
