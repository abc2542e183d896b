#include "store/transfer/importer.h"

#include "manifest/enum_names.h"
#include "store/read/access.h"
#include "store/write/row_copier.h"
#include "util/try.h"

namespace statecache::store {
namespace {

constexpr uint64_t kMinPreallocatedBytes = 1 << 20;

std::vector<model::Segment> by_offset(std::vector<model::Segment> segments) {
  std::ranges::sort(segments, {}, &model::Segment::offset);
  return segments;
}

bool segments_adjoin(const BlockFooter& footer) {
  uint64_t offset = 0;
  return std::ranges::all_of(by_offset(footer.segments), [&](const model::Segment& segment) {
    return segment.bytes > 0 && segment.offset == std::exchange(offset, offset + segment.bytes);
  });
}

uint64_t disk_bytes_of(const BlockFooter& footer) {
  return util::disk_bytes_of(segment_bytes_of(footer) + footer_bytes_of(footer));
}

}  // namespace

IncomingFiles::IncomingFiles(FileAllocator& allocator, const std::string& namespace_name,
                             std::vector<BlockFooter> footers)
    : footers_(std::move(footers)), new_files_(allocator, namespace_name, footers_.size()) {
  for (size_t file = 0; file < footers_.size(); ++file) {
    footers_[file].file_id = new_files_.id_of(file);
  }
}

Status IncomingFiles::reserve() {
  uint64_t bytes = 0;
  for (const BlockFooter& footer : footers_) {
    bytes += disk_bytes_of(footer);
  }
  return new_files_.reserve(bytes, {});
}

Status IncomingFiles::write(util::Bytes bytes) {
  while (!is_whole()) {
    const BlockFooter& footer = footers_[finished_.size()];
    if (!open_) {
      SC_TRY(new_files_.place(finished_.size(), disk_bytes_of(footer)));
      SC_TRY(new_files_.claim(finished_.size(), disk_bytes_of(footer)));
      SC_ASSIGN(open_, new_files_.open(finished_.size()));
      if (const uint64_t size = segment_bytes_of(footer); size >= kMinPreallocatedBytes) {
        open_->preallocate(size);
      }
      segments_ = by_offset(footer.segments);
      next_segment_ = 0;
    }
    while (next_segment_ < segments_.size()) {
      if (bytes.empty()) {
        return {};
      }
      SC_TRY(take(bytes));
    }
    // The next sync takes it to the disk. Starting that now would slow the lookup that is waiting.
    Footer whole{.file_id = footer.file_id, .blocks = {footer}};
    SC_ASSIGN(const FileInfo info, finish_block_file(*open_, segment_bytes_of(footer), whole));
    finished_.push_back({info, std::make_shared<const Footer>(std::move(whole)), open_->volume().id()});
    open_.reset();
  }
  return bytes.empty() ? Status() : util::fail(ErrorCode::Damaged, "bytes follow its last segment");
}

// Takes what belongs to the next segment from the start of `bytes`.
Status IncomingFiles::take(util::Bytes& bytes) {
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
  if (model::segment_checksum(footers_[finished_.size()].metadata.end_key, segment, stored) !=
      segment.checksum) {
    return util::fail(ErrorCode::Damaged, "a segment fails its checksum");
  }
  SC_TRY(open_->write_at(segment.offset, util::as_text(stored)));
  partial_.clear();
  ++next_segment_;
  return {};
}

Import::Import(Importer& importer, ModelNamespace scope, Manifest manifest, const KeyedPrompt& prompt,
               KeyKind kind, uint64_t generation)
    : importer_(importer),
      scope_(std::move(scope)),
      manifest_(std::move(manifest)),
      prompt_(prompt),
      kind_(kind),
      generation_(generation) {}

Import::~Import() {
  const auto reused_tokens = progress_.with([](const Progress& progress) { return progress.reused_tokens; });
  if (const Path path = reused_tokens ? walk_prompt() : Path(); !path.empty()) {
    Access access = access_of_put(manifest_, path, *reused_tokens);
    // Nobody has used it yet, so its time to live goes on counting from its use elsewhere.
    for (Access::Use& use : access.uses) {
      use.is_hit = false;
    }
    importer_.committer_.call([&](Catalog& catalog) { catalog.evictor().note_put(catalog.tree(), access); });
  }
}

// Goes on from the last walk, or starts again if that has lost an extent.
Path Import::walk_prompt() {
  Path path = progress_.with([](const Progress& progress) { return progress.path; });
  if (path.has_lost_an_extent()) {
    path = {};
  }
  for (PathStep& step : path.steps) {
    step.snapshot = importer_.map_.attachments_of(*step.extent);
  }
  const size_t known_steps = path.steps.size();
  // After a failure it only fetches more than it had to. The next walk starts before the doubtful step.
  const bool is_certain = walk(importer_.extents_, prompt_.blocks(), path).has_value();
  ExtentRefs refs(importer_.refs_);
  refs.add_all(std::span(path.steps).subspan(known_steps));
  if (is_certain && !refs.extents().empty()) {
    progress_.with([&](Progress& progress) {
      progress.path = path;
      progress.refs.push_back(std::move(refs));
    });
  }
  return path;
}

LocalPrefix Import::local_prefix(uint64_t max_tokens, uint32_t align) {
  const Path path = walk_prompt();
  uint64_t hit = longest_hit(manifest_, path, max_tokens / align * align);
  while (hit % align != 0) {
    hit = longest_hit(manifest_, path, hit / align * align);
  }
  return {path.reach(), hit};
}

Status Import::check(const BlockFooter& footer) const {
  const BlockMetadata& metadata = footer.metadata;
  const uint64_t block_tokens = manifest_.block_tokens();
  SC_TRY(check_footer(footer, segment_bytes_of(footer)));
  if (metadata.scope != scope_ || footer.batch != manifest_.batch() ||
      footer.block_begin % block_tokens != 0 || footer.block_begin >= prompt_.length() ||
      metadata.tokens.end > footer.block_begin + block_tokens ||
      footer.parent_key != prompt_.block_of(footer.block_begin).parent_key() ||
      footer.block().key_at(metadata.tokens.end) != metadata.end_key) {
    return util::fail(ErrorCode::Damaged, "it holds another prompt's state");
  }
  const bool has_known_window = metadata.kind == ExtentKind::Window
                                    ? std::ranges::count(window_sizes(manifest_), metadata.window) > 0
                                    : metadata.window == 0;
  const auto is_tensor = [&](uint32_t tensor) { return tensor < manifest_.tensors().size(); };
  if (!has_known_window || !std::ranges::all_of(metadata.omitted, is_tensor) ||
      (metadata.kind != ExtentKind::Checkpoint && !metadata.omitted.empty()) ||
      !model::validate_name(metadata.writer) || !segments_adjoin(footer)) {
    return util::fail(ErrorCode::Damaged, "a footer contradicts the manifest, or itself");
  }
  return {};
}

Result<std::unique_ptr<IncomingFiles>> Import::receive(std::vector<BlockFooter> footers) {
  for (BlockFooter& footer : footers) {
    SC_TRY(check(footer));
    footer.metadata.generation = generation_;
  }
  SC_TRY(importer_.allocator_.prepare());
  auto files =
      std::make_unique<IncomingFiles>(importer_.allocator_, scope_.namespace_name, std::move(footers));
  SC_TRY(files->reserve());
  return files;
}

// It leaves the file out where the tree has it already, or lacks what comes before it.
Status Import::place_file(const FinishedFile& file, Placement& placement, Path& prompt_path) const {
  const BlockFooter& footer = file.footer->blocks.front();
  const Range tokens = footer.metadata.tokens;
  SC_TRY(placement.walk(prompt_.blocks(), prompt_path));
  if (prompt_path.reach() < footer.block_begin) {
    return {};
  }
  // The file's own tokens may part from the prompt's within the block.
  const Block block = footer.block();
  Path path;
  SC_TRY(placement.walk({&block, 1}, path));
  const uint64_t reach = std::max(path.reach(), footer.block_begin);
  if (footer.metadata.kind != ExtentKind::Rows) {
    if (reach == tokens.end) {
      placement.add_attachment(file, path);
    }
    return {};
  }
  // A keyed block is one writer's, so it is never extended.
  if (reach == tokens.end || reach < tokens.begin || (kind_ == KeyKind::Block && reach > 0)) {
    return {};
  }
  SC_ASSIGN(const Digest parent, !path.empty() ? path.last_key()
                                 : reach > 0   ? prompt_path.node_at(reach - 1).key()
                                               : placement.parent_if_stored(footer.keyed_parent));
  return placement.add_rows(file, {&block, 1}, reach, parent, path);
}

Status Import::place_files(IncomingFiles& files, int64_t last_used_us) {
  WriteSet set = importer_.publisher_.begin(scope_, manifest_, generation_);
  std::optional<uint64_t> reused_tokens;
  const auto place_all = [&](Placement& placement) -> Status {
    Path path = walk_prompt();
    reused_tokens = reused_tokens.value_or(path.reach());
    for (const FinishedFile& file : files.finished_) {
      SC_TRY(place_file(file, placement, path));
    }
    return {};
  };
  Status placed =
      importer_.publisher_.publish(set, files.new_files_, std::min(last_used_us, util::now_us()), place_all);
  if (!set.added.extents().empty()) {
    progress_.with([&](Progress& progress) {
      progress.reused_tokens = progress.reused_tokens ? progress.reused_tokens : reused_tokens;
      progress.refs.push_back(std::move(set.added));
    });
  }
  return placed;
}

// A window file may go on with the tokens of another prompt. It is then left out, or attached where this
// prompt can't see it. So the rows that the two prompts share get a file of their own.
Status Import::keep_shared_rows(const FinishedFile& window, Path& path, int64_t last_used_us) {
  const BlockFooter& source = window.footer->blocks.front();
  const uint64_t parting = prompt_.block_of(source.block_begin).follow(source.span, source.block_begin);
  const Range shared = source.metadata.tokens.clip({0, std::min(parting, path.reach())});
  if (has_window_rows(path, source.metadata.window, shared)) {
    return {};
  }
  SC_ASSIGN(const VolumeFile file, VolumeFile::open(importer_.dir_.volume(window.volume), window.info.id));
  SC_ASSIGN(const CopiedBlock head, head_of(manifest_, file, source, shared.end));
  SC_ASSIGN(const auto copy, receive({head.footer}));
  SC_TRY(copy->write(util::as_bytes(head.segments)));
  SC_TRY(place_files(*copy, last_used_us));
  path = walk_prompt();
  return {};
}

Status Import::place(IncomingFiles& files, int64_t last_used_us) {
  SC_TRY(place_files(files, last_used_us));
  const auto is_window = [](const FinishedFile& file) {
    return file.footer->blocks.front().metadata.kind == ExtentKind::Window;
  };
  if (kind_ == KeyKind::Block || std::ranges::none_of(files.finished_, is_window)) {
    return {};
  }
  Path path = walk_prompt();
  for (const FinishedFile& file : files.finished_) {
    Status kept = is_window(file) ? keep_shared_rows(file, path, last_used_us) : Status();
    // The bytes passed their checksums when they arrived, so damage here must not get their source deleted.
    if (!kept && is_damage(kept.error())) {
      log::warning("can't copy the window rows that prompts share: {}", kept.error().message);
    } else if (!kept) {
      return kept;
    }
  }
  return {};
}

std::vector<std::string> Importer::absent_blocks(const ModelNamespace& scope,
                                                 std::span<const std::string> keys) {
  const auto manifest = find_manifest(scope.manifest);
  std::vector<std::string> absent;
  for (const std::string& key : keys) {
    if (const auto found = manifest ? extents_.find(node_of_block(scope, *manifest, key)) : NodeRef();
        !found || !*found) {
      absent.push_back(key);
    }
  }
  return absent;
}

}  // namespace statecache::store
