#include "store/transfer/hit_export.h"

#include "store/transfer/exporter.h"
#include "util/clock.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// Small enough that a hit of a few blocks is spread over several connections.
constexpr uint64_t kFullBatchBytes = 4 << 20;

}  // namespace

void HitExport::add_parts(uint32_t subject, const LeasePart& hit, uint64_t from) {
  const uint64_t block_tokens = hit.manifest.block_tokens();
  for (const FileRange& range : hit.ranges) {
    const Extent& extent = *range.extent;
    if (extent.kind != ExtentKind::Rows) {
      parts_.push_back({subject, {range.extent, range.first_node}, UINT64_MAX, extent.file.stored_bytes});
      continue;
    }
    const uint64_t block_bytes = extent.file.stored_bytes / (extent.nodes.back().block + 1U);
    for (uint64_t begin = std::max(range.tokens.begin, from), end = 0; begin < range.tokens.end;
         begin = end) {
      end = std::min(range.tokens.end, (begin / block_tokens + 1) * block_tokens);
      parts_.push_back({subject, range.node_at(begin), end, block_bytes});
    }
  }
}

void HitExport::cut_into_batches() {
  uint64_t bytes = 0;
  for (size_t part = 0, first = 0; part < parts_.size();) {
    bytes += parts_[part++].bytes;
    if (bytes >= kFullBatchBytes || part - first == kMaxBatchFiles || part == parts_.size()) {
      batch_ends_.push_back(first = part);
      bytes = 0;
    }
  }
}

std::span<const HitExport::Part> HitExport::parts_of(size_t batch) const {
  return std::span(parts_).first(batch_ends_[batch]).subspan(batch == 0 ? 0 : batch_ends_[batch - 1]);
}

Result<std::vector<HitExport::Block>> HitExport::open(size_t batch) const {
  if (batch >= batches()) {
    return util::invalid("the request is for batch {}, and there are {}", batch, batches());
  }
  std::vector<Block> blocks;
  for (const Part& part : parts_of(batch)) {
    SC_ASSIGN(const auto stored, extents_.stored_block(part.node));
    SC_ASSIGN(VolumeFile file, open_block_file(dir_, *part.node.extent));
    ExportedBlock exported = ExportedBlock::of(*stored);
    for (const Range run : exported.runs) {
      SC_TRY(file.bring_into_cache(run.begin, run.size()));
    }
    blocks.push_back({part.subject, part.idle_us, std::move(exported.footer), file.take_descriptor(),
                      std::move(exported.runs)});
  }
  return blocks;
}

void HitExport::verify(size_t batch) const {
  const Extent* last = nullptr;
  for (const Part& part : batch < batches() ? parts_of(batch) : std::span<const Part>()) {
    const ExtentPtr& extent = part.node.extent;
    if (std::exchange(last, extent.get()) == extent.get()) {
      continue;
    }
    if (const Status sound = verify_block_file(dir_, *extent); !sound && is_damage(sound.error())) {
      extents_.drop_damaged(extent, sound.error());
    }
  }
}

Result<HitExport> HitExporter::of_prompt(const Caller& caller, const LookupRequest& request,
                                         std::span<const uint64_t> held_tokens) {
  if (held_tokens.size() != request.manifests.size()) {
    return util::invalid("the request has {} manifests, and lengths for {}", request.manifests.size(),
                         held_tokens.size());
  }
  SC_ASSIGN(std::vector<LeasePtr> leases, lookups_.peek(caller, request));
  HitExport hit(dir_, extents_, std::move(leases));
  for (const LeasePtr& lease : hit.leases_) {
    hit.tokens_ = lease->match.tokens;
    for (uint32_t manifest = 0; manifest < lease->parts.size(); ++manifest) {
      hit.add_parts(manifest, lease->parts[manifest], held_tokens[manifest]);
    }
  }
  // The manifests grow in step, so that a lookup which can't wait for all gets a hit.
  std::ranges::stable_sort(hit.parts_, {}, &HitExport::Part::end);
  return finish(std::move(hit));
}

Result<HitExport> HitExporter::of_blocks(const Caller& caller, const BlockLookupRequest& request) {
  SC_ASSIGN(std::vector<LeasePtr> leases, lookups_.peek(caller, request));
  HitExport hit(dir_, extents_, std::move(leases));
  const ModelNamespace scope{caller.namespace_name, request.manifest};
  auto lease = hit.leases_.begin();
  for (uint32_t key = 0; key < request.keys.size() && lease != hit.leases_.end(); ++key) {
    const LeasePart& part = (*lease)->parts.front();
    if (node_of_block(scope, part.manifest, request.keys[key]) == (*lease)->match.prefix_id) {
      hit.add_parts(key, part, 0);
      ++lease;
    }
  }
  return finish(std::move(hit));
}

HitExport HitExporter::finish(HitExport hit) {
  hit.cut_into_batches();
  const auto expires = [settings = settings_.get()](const HitExport::Part& part) {
    const Extent& extent = *part.node.extent;
    return extent.terms.time_to_live_ms > 0 ||
           time_to_live_in(*settings, extent.model->scope.namespace_name).count() > 0;
  };
  if (std::ranges::any_of(hit.parts_, expires)) {
    committer_.call([&, now_us = util::now_us()](Catalog&) {
      for (HitExport::Part& part : hit.parts_) {
        part.idle_us = now_us - part.node.extent->tree.usage.last_used_us;
      }
    });
  }
  return hit;
}

}  // namespace statecache::store
