#include "store/disk/block_file.h"

#include <fcntl.h>

#include "codec/packing.h"
#include "manifest/limits.h"
#include "util/checksum.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

constexpr uint32_t kBlockMagic = 0x4b424353;  // "SCBK"
constexpr uint64_t kMaxFooterBytes = 128 << 20;

struct Trailer {
  uint64_t footer_bytes = 0;
  uint64_t footer_checksum = 0;
  uint32_t version = Footer::kVersion;
  uint32_t magic = kBlockMagic;

  bool operator==(const Trailer&) const = default;
};
static_assert(sizeof(Trailer) == 24);

Error damaged(const VolumeFile& file, std::string_view what) {
  return util::fail(ErrorCode::Damaged, "{}: {}", util::printable(file.path()), what);
}

Error contradiction() {
  return util::fail(ErrorCode::Damaged, "its footer contradicts itself");
}

FileInfo describe(const Footer& footer, uint64_t segment_bytes, const Trailer& trailer) {
  FileInfo info{footer.file_id, segment_bytes + trailer.footer_bytes + sizeof trailer, trailer.footer_bytes,
                trailer.footer_checksum, segment_bytes};
  for (const BlockFooter& block : footer.blocks) {
    info.raw_bytes += block.raw_bytes;
  }
  return info;
}

Result<BlockFile> read_footer(VolumeFile file, uint64_t file_id, uint64_t file_bytes, Trailer trailer) {
  if (trailer.footer_bytes > kMaxFooterBytes || trailer.footer_bytes + sizeof trailer > file_bytes) {
    return damaged(file, "its footer's size is impossible");
  }
  std::vector<std::byte> tail(trailer.footer_bytes + sizeof trailer);
  const uint64_t segment_bytes = file_bytes - tail.size();
  SC_TRY(file.read_at(segment_bytes, tail));
  const util::Bytes footer_bytes = util::Bytes(tail).first(trailer.footer_bytes);
  Trailer found;
  std::memcpy(&found, tail.data() + trailer.footer_bytes, sizeof found);
  trailer.version = static_cast<uint32_t>(tail.front());  // the footer's own, which its checksum covers
  if (found != trailer || util::checksum(footer_bytes) != trailer.footer_checksum) {
    return damaged(file, "its footer fails its checksum");
  }
  auto footer = parse_footer(footer_bytes, segment_bytes);
  if (!footer) {
    return damaged(file, footer.error().message);
  }
  if (footer->file_id != file_id) {
    return damaged(file, "it holds another file's contents");
  }
  const FileInfo info = describe(*footer, segment_bytes, trailer);
  return BlockFile{std::move(file), info, *std::move(footer)};
}

// Whether `next` may follow `block` in a file.
bool may_follow(Chaining chaining, const BlockFooter& block, const BlockFooter& next) {
  const BlockMetadata& before = block.metadata;
  if (before.kind != ExtentKind::Rows || next.metadata.kind != ExtentKind::Rows ||
      next.metadata.scope != before.scope) {
    return false;
  }
  const uint64_t begin = chaining == Chaining::Prefix ? before.tokens.end : 0;
  return next.block_begin == begin && next.metadata.tokens.begin == begin &&
         (chaining != Chaining::Prefix || next.parent_key == before.end_key);
}

}  // namespace

uint64_t footer_bytes_of(const BlockMetadata& metadata, uint64_t token_ids) {
  constexpr uint64_t kFixedBytes = 256;
  return kFixedBytes + (metadata.terms == Terms() ? 0 : 2 * sizeof(Terms)) +
         metadata.scope.namespace_name.size() + metadata.writer.size() +
         sizeof(uint32_t) * (token_ids + metadata.omitted.size());
}

uint64_t footer_bytes_of(const BlockFooter& block) {
  return footer_bytes_of(block.metadata, block.span.tokens.size()) +
         kSegmentFooterBytes * block.segments.size();
}

Result<FileInfo> finish_block_file(const VolumeFile& file, uint64_t offset, const Footer& footer) {
  std::string bytes = encode_record(footer);
  if (bytes.size() > kMaxFooterBytes) {
    return util::invalid("a block's footer would take {} bytes, and the limit is {}", bytes.size(),
                         kMaxFooterBytes);
  }
  const Trailer trailer{bytes.size(), util::checksum(util::as_bytes(bytes))};
  bytes += util::as_text(std::as_bytes(std::span(&trailer, 1)));
  SC_TRY(file.write_at(offset, bytes));
  return describe(footer, offset, trailer);
}

Result<VolumeFile> open_block_file(const DataDir& dir, const Extent& extent) {
  while (true) {
    const VolumeId volume = extent.volume;
    auto file = VolumeFile::open(dir.volume(volume), extent.file.id);
    if (file || extent.volume == volume) {
      return file;
    }
  }
}

uint64_t segment_bytes_of(const BlockFooter& block) {
  uint64_t bytes = 0;
  for (const model::Segment& segment : block.segments) {
    bytes += segment.bytes;
  }
  return bytes;
}

Status check_footer(const BlockFooter& block, uint64_t segment_bytes) {
  const Range tokens = block.metadata.tokens;
  const bool tokens_agree = block.batch > 0 && !tokens.empty() && tokens.end <= model::kMaxPromptTokens &&
                            block.block_begin <= tokens.begin &&
                            block.span.tokens.size() == (tokens.end - block.block_begin) * block.batch &&
                            std::ranges::is_sorted(block.span.marks, {}, &MediaMark::position);
  const bool segments_fit = std::ranges::all_of(block.segments, [&](const model::Segment& segment) {
    return segment.bytes <= kMaxSegmentBytes && segment.bytes <= segment_bytes &&
           segment.offset <= segment_bytes - segment.bytes;
  });
  if (block.metadata.kind > ExtentKind::Checkpoint || !tokens_agree || !segments_fit) {
    return contradiction();
  }
  return {};
}

Result<Footer> parse_footer(util::Bytes bytes, uint64_t segment_bytes) {
  SC_ASSIGN(Footer footer, decode_footer(bytes));
  const std::vector<BlockFooter>& blocks = footer.blocks;
  if (blocks.empty() || blocks.size() > kMaxExtentBlocks || footer.chaining > Chaining::LooseBlocks) {
    return contradiction();
  }
  for (size_t i = 0; i < blocks.size(); ++i) {
    SC_TRY(check_footer(blocks[i], segment_bytes));
    if (i > 0 && !may_follow(footer.chaining, blocks[i - 1], blocks[i])) {
      return contradiction();
    }
  }
  return footer;
}

Result<BlockFile> BlockFile::open(const DataDir& dir, const Extent& extent) {
  SC_ASSIGN(VolumeFile file, open_block_file(dir, extent));
  const FileInfo& expected = extent.file;
  return read_footer(std::move(file), expected.id, expected.bytes,
                     {expected.footer_bytes, expected.footer_checksum});
}

Result<BlockFile> BlockFile::open_verified(const DataDir& dir, const Extent& extent) {
  SC_ASSIGN(BlockFile file, open(dir, extent));
  SC_TRY(file.verify_segments());
  return file;
}

Result<BlockFile> BlockFile::open_unindexed(const Volume& volume, uint64_t file_id) {
  SC_ASSIGN(VolumeFile file, VolumeFile::open(volume, file_id));
  SC_ASSIGN(const uint64_t size, file.size());
  Trailer trailer;
  if (size < sizeof trailer) {
    return damaged(file, "it has no trailer");
  }
  SC_TRY(file.read_at(size - sizeof trailer, std::as_writable_bytes(std::span(&trailer, 1))));
  return read_footer(std::move(file), file_id, size, {trailer.footer_bytes, trailer.footer_checksum});
}

Status BlockFile::verify_segments() const {
  for (const BlockFooter& block : footer.blocks) {
    SC_TRY(verify_block(file, block));
  }
  return {};
}

Status read_segment(const VolumeFile& file, const Digest& key, const model::Segment& segment,
                    util::MutableBytes output) {
  SC_TRY(file.read_at(segment.offset, output));
  if (model::segment_checksum(key, segment, output) != segment.checksum) {
    return damaged(file, fmt::format("the segment at byte {} fails its checksum", segment.offset));
  }
  return {};
}

Result<std::string> read_unpacked(const VolumeFile& file, const Digest& key, model::Segment& segment) {
  std::string stored(segment.bytes, '\0');
  SC_TRY(read_segment(file, key, segment, std::as_writable_bytes(std::span(stored))));
  if (!segment.is_packed()) {
    return stored;
  }
  const size_t count = segment.piece.value_count();
  const auto packed = codec::PackedValues::parse(util::as_bytes(stored), count);
  if (!packed) {
    return damaged(file, fmt::format("the segment at byte {} isn't packed as it should be", segment.offset));
  }
  std::string values(count * size_of(DType::BF16), '\0');
  packed->unpack(0, count, std::as_writable_bytes(std::span(values)).data());
  segment.encoding = model::Segment::kExact;
  segment.bytes = static_cast<uint32_t>(values.size());
  return values;
}

Status verify_block(const VolumeFile& file, const BlockFooter& block) {
  std::vector<std::byte> buffer;
  for (const model::Segment& segment : block.segments) {
    buffer.resize(std::max<size_t>(buffer.size(), segment.bytes));
    SC_TRY(read_segment(file, block.metadata.end_key, segment, std::span(buffer).first(segment.bytes)));
  }
  return {};
}

Status verify_block_file(const DataDir& dir, const Extent& extent) {
  SC_TRY(BlockFile::open_verified(dir, extent));
  return {};
}

}  // namespace statecache::store
