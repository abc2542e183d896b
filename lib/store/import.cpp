// Import and Arrival, of exchange.h.
#include <fcntl.h>

#include "manifest/enum_names.h"
#include "store/budget.h"
#include "store/exchange.h"
#include "store/parts.h"
#include "store/placement.h"
#include "store/rating.h"
#include "store/writing.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::store {
namespace {

std::vector<model::Segment> by_offset(std::vector<model::Segment> segments) {
  std::ranges::sort(segments, {}, &model::Segment::offset);
  return segments;
}

bool segments_adjoin(const Footer& footer) {
  uint64_t offset = 0;
  return std::ranges::all_of(by_offset(footer.segments), [&](const model::Segment& segment) {
    return segment.bytes > 0 && segment.offset == std::exchange(offset, offset + segment.bytes);
  });
}

uint64_t index_bytes_of(const Footer& footer) {
  return kEntryRecordBytes + sizeof(uint32_t) * footer.run.tokens.size();
}

// To the caller, Damaged would blame the bytes that it gave.
Status as_local(const Status& status) {
  return status || status.error().code != ErrorCode::Damaged ? status
                                                             : Error{ErrorCode::Io, status.error().message};
}

}  // namespace

Arrival::Arrival(Parts& parts, const std::string& namespace_name, std::vector<Footer> footers,
                 uint64_t reserved_bytes)
    : parts_(parts),
      namespace_name_(namespace_name),
      footers_(std::move(footers)),
      kept_(footers_.size()),
      reserved_bytes_(reserved_bytes) {}

Arrival::~Arrival() {
  Core& core = parts_.core;
  core.written_bytes -= counted_bytes_;
  for (size_t i = 0; i < finished_.size() + (open_ ? 1 : 0); ++i) {
    if (!kept_[i]) {
      (void)remove_file(core.dir.block_path(footers_[i].file_id));  // or else at the next start
    }
  }
  if (reserved_bytes_ > 0) {
    const TreeLock lock(core);
    unreserve(core, namespace_name_, reserved_bytes_);
  }
}

Status Arrival::write(util::Bytes bytes) {
  while (!is_whole()) {
    const Footer& footer = footers_[finished_.size()];
    if (!open_) {
      auto file = File::open(parts_.core.dir.block_path(footer.file_id), O_WRONLY | O_CREAT | O_EXCL);
      SC_TRY(file ? Status() : as_local(file.error()));
      open_ = *std::move(file);
      segments_ = by_offset(footer.segments);
      next_segment_ = 0;
    }
    while (next_segment_ < segments_.size()) {
      if (bytes.empty()) {
        return {};
      }
      SC_TRY(take(bytes));
    }
    const auto info = finish_block_file(*open_, segment_bytes_of(footer), footer);
    SC_TRY(info ? Status() : as_local(info.error()));
    finished_.push_back(*info);
    open_.reset();
  }
  return bytes.empty() ? Status() : util::fail(ErrorCode::Damaged, "bytes follow its last segment");
}

// Takes what belongs to the next segment from the start of `bytes`.
Status Arrival::take(util::Bytes& bytes) {
  const model::Segment& segment = segments_[next_segment_];
  util::Bytes stored = bytes.first(std::min<size_t>(bytes.size(), segment.bytes - partial_.size()));
  bytes = bytes.subspan(stored.size());
  if (stored.size() < segment.bytes) {
    partial_.insert(partial_.end(), stored.begin(), stored.end());
    if (partial_.size() < segment.bytes) {
      return {};
    }
    stored = partial_;
  }
  if (model::segment_checksum(footers_[finished_.size()].contents.end_key, segment, stored) !=
      segment.checksum) {
    return util::fail(ErrorCode::Damaged, "a segment fails its checksum");
  }
  SC_TRY(as_local(open_->write_at(segment.offset, util::as_text(stored))));
  counted_bytes_ += segment.bytes;
  parts_.core.written_bytes += segment.bytes;
  partial_.clear();
  ++next_segment_;
  return {};
}

Import::Import(Parts& parts, ModelNamespace scope, Manifest manifest, const KeyedPrompt& prompt, KeyKind kind,
               uint64_t generation)
    : parts_(parts),
      scope_(std::move(scope)),
      manifest_(std::move(manifest)),
      prompt_(prompt),
      kind_(kind),
      generation_(generation) {}

Import::~Import() {
  Core& core = parts_.core;
  const TreeLock lock(core);
  if (reused_tokens_) {
    if (const Path path = core.tree.walk(prompt_); path.tail() != nullptr) {
      rate_put(core, manifest_, path, *reused_tokens_);
    }
  }
  for (Entry* entry : held_) {
    core.tree.release(*entry, false);
  }
}

void Import::hold(Entry& entry) {
  held_.push_back(&entry);
  parts_.core.tree.hold(entry, false);
}

// Goes on along the prompt, or starts again if the path has lost a node.
void Import::walk() {
  if (std::ranges::any_of(path_.steps,
                          [](const PathStep& step) { return step.node->state != EntryState::Live; })) {
    path_ = {};
  }
  const size_t known_steps = path_.steps.size();
  parts_.core.tree.walk_on(path_, prompt_);
  for (size_t i = known_steps; i < path_.steps.size(); ++i) {
    hold(*path_.steps[i].node);
  }
}

Holding Import::holding(uint64_t max_tokens, uint32_t align) {
  const TreeLock lock(parts_.core);
  walk();
  uint64_t hit = longest_hit(manifest_, path_, max_tokens / align * align);
  while (hit % align != 0) {
    hit = longest_hit(manifest_, path_, hit / align * align);
  }
  return {path_.reach(), hit};
}

uint64_t Import::row_tokens() {
  const TreeLock lock(parts_.core);
  walk();
  return path_.reach();
}

Status Import::check(const Footer& footer) const {
  const Contents& contents = footer.contents;
  const uint64_t block_tokens = manifest_.block_tokens();
  SC_TRY(check_footer(footer, segment_bytes_of(footer)));
  if (contents.scope != scope_ || footer.batch != manifest_.batch() ||
      footer.block_begin % block_tokens != 0 || footer.block_begin >= prompt_.length() ||
      contents.tokens.end > footer.block_begin + block_tokens ||
      footer.parent_key != prompt_.block_of(footer.block_begin).parent_key() ||
      footer.block().key_at(contents.tokens.end) != contents.end_key) {
    return util::fail(ErrorCode::Damaged, "it holds another prompt's state");
  }
  const bool has_known_window = contents.kind == EntryKind::Window
                                    ? std::ranges::count(window_sizes(manifest_), contents.window) > 0
                                    : contents.window == 0;
  const auto is_tensor = [&](uint32_t tensor) { return tensor < manifest_.tensors().size(); };
  if (!has_known_window || !std::ranges::all_of(contents.omitted, is_tensor) ||
      !model::validate_name(contents.writer) || !segments_adjoin(footer)) {
    return util::fail(ErrorCode::Damaged, "a footer contradicts the manifest, or itself");
  }
  return {};
}

Result<std::unique_ptr<Arrival>> Import::receive(std::vector<Footer> footers) {
  Core& core = parts_.core;
  uint64_t bytes = 0;
  for (const Footer& footer : footers) {
    SC_TRY(check(footer));
    bytes += disk_bytes_of(segment_bytes_of(footer) + index_bytes_of(footer) +
                           footer.segments.size() * kSegmentRecordBytes);
  }
  SC_TRY(as_local(prepare_to_write(core, parts_.syncer)));
  const DiskSpace disk = space_of(core);
  const TreeLock lock(core);
  SC_TRY(check_writable(core));
  SC_TRY(reserve(core, disk, scope_.namespace_name, bytes));
  uint64_t file_id = core.take_file_ids(footers.size());
  for (Footer& footer : footers) {
    footer.file_id = file_id++;
    footer.contents.generation = generation_;
  }
  return std::unique_ptr<Arrival>(new Arrival(parts_, scope_.namespace_name, std::move(footers), bytes));
}

// Null where the tree has it already, or lacks what comes before it.
Entry* Import::place_file(const Footer& footer, const FileInfo& file, int64_t last_used_us) {
  PrefixTree& tree = parts_.core.tree;
  const Block block = footer.block();
  const Range tokens = footer.contents.tokens;
  if (path_.reach() < footer.block_begin) {
    return nullptr;
  }
  // The file's own tokens may part from the prompt's within the block.
  Path path;
  if (footer.block_begin > 0) {
    path.steps.push_back(path_.step_of(footer.block_begin - 1));
  }
  const bool is_covered = tree.extend(path, block);
  const Usage usage{std::min(last_used_us, parts_.core.now_us()), 1};
  const EntryRecord record{.contents = footer.contents, .file = file, .usage = usage};
  if (footer.contents.kind != EntryKind::Rows) {
    return is_covered ? place_attachment(tree, record, path) : nullptr;
  }
  // A keyed block is one writer's, so it is never extended.
  if (is_covered || path.reach() < tokens.begin || (kind_ == KeyKind::Block && path.reach() > 0)) {
    return nullptr;
  }
  const Digest parent =
      path.tail() == nullptr ? tree.keyed_parent(block.key_at(1), footer.keyed_parent) : path.tail()->node;
  return &place_node(tree, record, block, path.reach(), parent);
}

Status Import::place(Arrival& arrival, int64_t last_used_us) {
  Core& core = parts_.core;
  const auto claim = claim_manifest(core, scope_, manifest_);
  SC_TRY(claim ? Status() : as_local(claim.error()));
  const TreeLock lock(core);
  SC_TRY(check_writable(core));
  if (core.clears.voids(scope_, generation_)) {
    return util::fail(ErrorCode::Refused, "an operator cleared this state while it was being fetched");
  }
  walk();
  const uint64_t reach = path_.reach();
  JournalRecord journal;
  uint64_t disk_bytes = 0;
  for (size_t i = 0; i < arrival.finished_.size(); ++i) {
    const FileInfo& file = arrival.finished_[i];
    if (Entry* entry = place_file(arrival.footers_[i], file, last_used_us)) {
      arrival.kept_[i] = true;
      hold(*entry);
      journal.entries.push_back(entry->ref());
      disk_bytes += disk_bytes_of(file.bytes);
      core.overhead_bytes += index_bytes_of(arrival.footers_[i]);  // until it is measured
      walk();
    }
  }
  core.written_bytes -= std::exchange(arrival.counted_bytes_, 0);
  unreserve(core, scope_.namespace_name, std::exchange(arrival.reserved_bytes_, 0));
  if (!journal.entries.empty()) {
    reused_tokens_ = reused_tokens_.value_or(reach);
    parts_.syncer.add(std::move(journal), disk_bytes);
  }
  return {};
}

}  // namespace statecache::store
