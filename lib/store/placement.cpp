#include "store/placement.h"

#include "store/matcher.h"

namespace statecache::store {

Entry& place_node(PrefixTree& tree, EntryRecord record, const Block& block, uint64_t begin,
                  const Digest& parent) {
  record.contents.tokens.begin = begin;
  record.node = block.key_at(begin + 1);
  record.parent = parent;
  return tree.insert(record, block.run(record.contents.tokens));
}

Entry* place_attachment(PrefixTree& tree, EntryRecord record, const Path& path) {
  const Range tokens = record.contents.tokens;
  const bool is_stored = record.contents.kind == EntryKind::Checkpoint
                             ? checkpoint_at(path, tokens.end) != nullptr
                             : gaps_in(window_shares(path, record.contents.window, tokens), tokens).empty();
  if (is_stored) {
    return nullptr;
  }
  record.node = path.step_of(tokens.end - 1).node->node;
  return &tree.insert(record, {});
}

}  // namespace statecache::store
