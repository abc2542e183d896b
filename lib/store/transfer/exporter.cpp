#include "store/transfer/exporter.h"

#include "util/try.h"

namespace statecache::store {
namespace {

Error unless_merged(const Extent& extent, Error error) {
  return extent.refs.is_merged() ? Error{ErrorCode::Busy, "its file was merged into another"}
                                 : std::move(error);
}

}  // namespace

ExportedBlock ExportedBlock::of(BlockFooter stored) {
  ExportedBlock exported{std::move(stored)};
  std::vector<model::Segment*> by_offset;
  for (model::Segment& segment : exported.footer.segments) {
    by_offset.push_back(&segment);
  }
  std::ranges::sort(by_offset, {}, &model::Segment::offset);
  uint64_t offset = 0;
  for (model::Segment* segment : by_offset) {
    if (exported.runs.empty() || exported.runs.back().end != segment->offset) {
      exported.runs.push_back({segment->offset, segment->offset});
    }
    exported.runs.back().end += segment->bytes;
    segment->offset = std::exchange(offset, offset + segment->bytes);
  }
  return exported;
}

Result<std::optional<ExportPlan>> Exporter::plan(const PrefixRef& prefix) {
  SC_TRY(loader_.wait_until_loaded());
  SC_ASSIGN(const NodeRef last, extents_.find(prefix.node));
  if (!last) {
    return std::nullopt;
  }
  SC_ASSIGN(const auto manifest, manifests_.find(last.extent->model->scope.manifest));
  std::optional<Path> path;
  std::vector<FileRange> ranges;
  std::vector<ExportPlan::Part> parts;  // one for each range
  committer_.call([&](Catalog& catalog) {
    const ExtentTree& tree = catalog.tree();
    path = manifest ? tree.path_to(tree.map().find(prefix.node), prefix.tokens) : std::nullopt;
    ranges = path ? ranges_of(*manifest, *path, prefix.tokens) : ranges;
    for (const FileRange& range : ranges) {
      parts.push_back({{range.extent, range.first_node}, range.extent->tree.usage.last_used_us});
    }
  });
  if (!path) {
    return std::nullopt;
  }
  ExportPlan plan{.scope = last.extent->model->scope,
                  .manifest = *manifest,
                  .is_hit = longest_hit(*manifest, *path, prefix.tokens) == prefix.tokens};
  for (size_t i = 0; i < ranges.size(); ++i) {
    if (ranges[i].extent->kind == ExtentKind::Rows) {
      SC_TRY(add_rows(ranges[i], parts[i], prefix.is_keyed, plan));
    } else {
      plan.rest.push_back(parts[i]);
    }
  }
  return std::optional(std::move(plan));
}

// Adds a part for each block of the range.
Status Exporter::add_rows(const FileRange& range, ExportPlan::Part part, bool is_keyed, ExportPlan& plan) {
  const Extent& extent = *range.extent;
  const uint64_t block_tokens = plan.manifest.block_tokens();
  for (uint64_t begin = range.tokens.begin, end = 0; begin < range.tokens.end; begin = end) {
    end = std::min(range.tokens.end, (begin / block_tokens + 1) * block_tokens);
    part.node = range.node_at(begin);
    plan.last_rows = plan.rest.emplace_back(part);
    if (is_keyed || end % block_tokens != 0) {
      continue;
    }
    Digest end_key = extent.end_key;
    if (end < extent.tokens.end) {
      const auto block = extents_.stored_block(part.node);
      if (!block) {
        return unless_merged(extent, block.error());
      }
      end_key = (*block)->metadata.end_key;
    }
    plan.blocks.push_back({end_key, std::exchange(plan.rest, {})});
  }
  return {};
}

Result<ExportedBlock> Exporter::verify(const ExportPlan::Part& part) {
  const ExtentPtr& extent = part.node.extent;
  const auto check = [&]() -> Result<BlockFooter> {
    SC_ASSIGN(const auto block, extents_.stored_block(part.node));
    SC_ASSIGN(const VolumeFile file, open_block_file(dir_, *extent));
    SC_TRY(verify_block(file, *block));
    return *block;
  };
  auto checked = check();
  if (!checked) {
    if (is_damage(checked.error())) {
      extents_.drop_damaged(extent, checked.error());
    }
    return unless_merged(*extent, checked.error());
  }
  return ExportedBlock::of(*std::move(checked));
}

Result<VolumeFile> Exporter::open(const ExportPlan::Part& part) const {
  auto file = open_block_file(dir_, *part.node.extent);
  if (!file) {
    return unless_merged(*part.node.extent, file.error());
  }
  return file;
}

Result<BlockFooter> Exporter::footer_of(const ExportPlan::Part& part) {
  const auto block = extents_.stored_block(part.node);
  if (!block) {
    return unless_merged(*part.node.extent, block.error());
  }
  return **block;
}

Result<std::optional<BlockFooter>> Exporter::footer_of(const Digest& node) {
  SC_ASSIGN(const NodeRef found, extents_.find(node));
  if (!found) {
    return std::nullopt;
  }
  SC_ASSIGN(BlockFooter footer, footer_of(ExportPlan::Part{found}));
  return std::optional(std::move(footer));
}

bool Exporter::has(const NodeRef& part) const {
  const Extent& extent = *part.extent;
  if (extent.kind != ExtentKind::Rows) {
    return !extent.is_gone();
  }
  const auto now = extents_.find(part.key());
  return now && *now && now->extent->stored_us <= extent.stored_us;
}

}  // namespace statecache::store
