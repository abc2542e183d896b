#include "store/index/extent.h"

#include <algorithm>

#include "util/files.h"

namespace statecache::store {

Extent::Extent(ExtentRecord record)
    : kind(record.metadata.kind),
      chaining(record.chaining),
      window(record.metadata.window),
      volume(record.volume),
      tokens(record.metadata.tokens),
      end_key(record.metadata.end_key),
      file(record.file),
      generation(record.metadata.generation),
      stored_us(record.stored_us),
      writer(std::move(record.metadata.writer)),
      terms(record.metadata.terms),
      omitted(std::move(record.metadata.omitted)),
      nodes(std::move(record.nodes)) {
  tree.parent_key = record.parent;
  tree.usage = record.usage;
}

uint32_t Extent::node_at(uint64_t position) const {
  const auto after =
      std::ranges::upper_bound(nodes, position, {}, [](const Node& each) -> uint64_t { return each.end; });
  return static_cast<uint32_t>(after - nodes.begin());
}

uint64_t Extent::disk_bytes() const {
  return util::disk_bytes_of(file.bytes);
}

Totals Extent::totals() const {
  Totals totals{.extents = kind == ExtentKind::Rows ? 1U : 0U,
                .blocks = nodes.size(),
                .windows = kind == ExtentKind::Window ? 1U : 0U,
                .checkpoints = kind == ExtentKind::Checkpoint ? 1U : 0U,
                .stored_bytes = file.stored_bytes,
                .raw_bytes = file.raw_bytes,
                .disk_bytes = disk_bytes()};
  for (uint32_t index = 0; index < nodes.size(); ++index) {
    totals.tokens += tokens_of(index).size();
  }
  return totals;
}

const Extent& Extent::top() const {
  const Extent* above = this;
  while (above->tree.parent != nullptr) {
    above = above->tree.parent;
  }
  return *above;
}

ExtentRecord Extent::record() const {
  return {.metadata = {kind, model->scope, tokens, end_key, window, omitted, writer, generation, terms},
          .node = id().node,
          .parent = tree.parent_key,
          .owner_file_id = kind == ExtentKind::Rows ? 0 : tree.parent->file.id,
          .file = file,
          .usage = tree.usage,
          .stored_us = stored_us,
          .chaining = chaining,
          .nodes = nodes,
          .volume = volume};
}

ExtentRecord record_of_file(const Footer& footer, const FileInfo& file, VolumeId volume) {
  const uint64_t oldest = std::ranges::min_element(footer.blocks, {}, &BlockFooter::file_id)->file_id;
  ExtentRecord record{.metadata = footer.blocks.back().metadata,
                      .file = file,
                      .stored_us = microseconds_of(oldest),
                      .chaining = footer.chaining,
                      .volume = volume};
  record.metadata.tokens.begin = footer.blocks.front().metadata.tokens.begin;
  return record;
}

}  // namespace statecache::store
