#include "remote/bucket/ends.h"

#include "store/read/prefix_matcher.h"
#include "util/try.h"

namespace statecache::remote {

Result<std::string> name_of_end(store::Exporter& store, const Folder& folder, const store::ExportPlan& plan,
                                uint64_t tokens) {
  const uint32_t block_tokens = plan.manifest.block_tokens();
  const uint64_t blocks = tokens / block_tokens;
  if (tokens % block_tokens == 0) {
    const Digest& key = plan.blocks[blocks - 1].end_key;
    return folder.ends(key) + End{"", tokens, key}.name();
  }
  // A block's last rows have all of its tokens.
  SC_ASSIGN(const store::BlockFooter footer,
            store.footer_of(blocks < plan.blocks.size() ? plan.blocks[blocks].rows.back() : plan.last_rows));
  const store::Block block = footer.block();
  return folder.ends(block.parent_key()) +
         End{steps_of(block, block_tokens, tokens), tokens, block.key_at(tokens)}.name();
}

bool is_replaceable(const Manifest& manifest, uint64_t reused_tokens, uint64_t tokens) {
  // One end in each stride stays. It repeats no more than the stride has added.
  const uint64_t block_tokens = manifest.block_tokens();
  const std::vector<uint32_t> windows = store::window_sizes(manifest);
  const uint64_t widest = windows.empty() ? 1 : windows.back();
  const uint64_t stride = (widest + block_tokens - 1) / block_tokens * block_tokens;
  const bool is_short_turn =
      reused_tokens < tokens && reused_tokens / stride == tokens / stride && 2 * reused_tokens > tokens;

  // An end that is mostly its checkpoint repeats little.
  const auto least = manifest.size(1);
  const auto most = manifest.size(stride);
  return is_short_turn && least && most && least->stored_bytes < most->stored_bytes / 2;
}

}  // namespace statecache::remote
