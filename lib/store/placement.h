// Finds a finished file its place in the tree. For the holder of the tree's lock.
#pragma once

#include "store/prefix_tree.h"

namespace statecache::store {

// Each takes the record's contents, file and usage, and fills in the rest.

// The node takes the file's tokens from `begin` on, where no node has them yet.
Entry& place_node(PrefixTree& tree, EntryRecord record, const Block& block, uint64_t begin,
                  const Digest& parent);
// `path` reaches the file's last token. Null where the tree has it all already: the first writer wins.
Entry* place_attachment(PrefixTree& tree, EntryRecord record, const Path& path);

}  // namespace statecache::store
