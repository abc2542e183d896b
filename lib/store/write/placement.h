// Works out where finished files go in the tree, on the writer's own thread, since that may need the disk.
// The committer then applies the result, unless the tree has changed under it. For one thread.
//
// It is itself an ExtentSource, which shows the store as it will be. So a walk goes on through the extents
// that were placed before.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>

#include "store/read/prefix_matcher.h"
#include "store/space/access_log.h"

namespace statecache::store {

// A block file that is whole, and not yet in the tree.
struct FinishedFile {
  FileInfo info;
  FooterCache::FooterPtr footer;
  VolumeId volume = 0;
};

class Placement final : public ExtentSource {
 public:
  struct Group {
    ExtentPtr rows;
    bool is_new = false;
    std::vector<ExtentPtr> new_attachments;
  };

  // The new extents count as used at that time.
  Placement(ExtentSource& store, int64_t used_us) : store_(store), used_us_(used_us) {}

  // Follows the blocks, and notes that the placement rests on the extents that it meets.
  Status walk(std::span<const Block> blocks, Path& path);

  // Places the rows of a prompt from the token at `begin` on, where no extent has them. `blocks` include the
  // file's. The path, which reaches `begin` or is empty, is extended.
  Status add_rows(const FinishedFile& file, std::span<const Block> blocks, uint64_t begin,
                  const Digest& parent, Path& path);
  // Places those of a file's keyed blocks that aren't stored. `nodes` has each one's key.
  Status add_keyed_blocks(const FinishedFile& file, std::span<const Digest> nodes);
  // `path` reaches the file's last token. Nothing happens where it has it all: the first writer wins.
  void add_attachment(const FinishedFile& file, Path& path);
  // That node if it is stored, or else zeros.
  Result<Digest> parent_if_stored(const Digest& node);

  const std::vector<Group>& groups() const { return groups_; }
  // These must still be in the tree.
  const std::vector<ExtentPtr>& relied_on() const { return relied_on_; }
  // Whether that node of a new group may push out the extent that has it. That is so for an extent which a
  // lost parent has put beyond any lookup's reach, and never for one that a racing put has added.
  bool may_displace(const Extent& holder, size_t group, size_t node) const;

  std::optional<Access> access;  // for the evictor

  Result<NodeRef> find(const Digest& key) override;
  Attachments attachments_of(const Extent& extent) override;
  Result<FooterCache::FooterPtr> footer_of(const ExtentPtr& extent) override;

 private:
  struct KeyHash {
    size_t operator()(const Digest& key) const noexcept { return short_key(key); }
  };

  struct Displaced {
    ExtentPtr extent;
    size_t by_group = 0;
  };

  ExtentPtr add_extent(ExtentRecord record, const FinishedFile& file);
  Group& group_of(const ExtentPtr& rows);

  ExtentSource& store_;
  const int64_t used_us_;
  std::vector<Group> groups_;
  boost::unordered_flat_map<const Extent*, size_t> group_places_;
  boost::unordered_flat_map<Digest, NodeRef, KeyHash> new_nodes_;
  boost::unordered_flat_map<const Extent*, FooterCache::FooterPtr> new_footers_;
  std::vector<ExtentPtr> relied_on_;
  boost::unordered_flat_map<const Extent*, Displaced> displaced_;
};

}  // namespace statecache::store
