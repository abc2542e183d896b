#include "store/block_file.h"

#include <fcntl.h>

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
  uint32_t version = kFormatVersion;
  uint32_t magic = kBlockMagic;

  bool operator==(const Trailer&) const = default;
};
static_assert(sizeof(Trailer) == 24);

Error damaged(const File& file, std::string_view what) {
  return util::fail(ErrorCode::Damaged, "{}: {}", util::printable(file.path), what);
}

// A wrong owner or mode says nothing about a file's bytes, and an operator can put it right.
Result<File> open_to_read(std::string path) {
  util::UniqueFd fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (fd) {
    return File{std::move(fd), std::move(path)};
  }
  const int number = errno;
  Error error = file_error("open", path, number);
  if (number == EACCES || number == EPERM) {
    error.code = ErrorCode::Busy;
  }
  return error;
}

FileInfo describe(const Footer& footer, uint64_t segment_bytes, const Trailer& trailer) {
  return {footer.file_id,       segment_bytes + trailer.footer_bytes + sizeof trailer,
          trailer.footer_bytes, trailer.footer_checksum,
          segment_bytes,        footer.raw_bytes};
}

Result<BlockFile> read_footer(File file, uint64_t file_id, uint64_t file_bytes, const Trailer& trailer) {
  if (trailer.footer_bytes > kMaxFooterBytes || trailer.footer_bytes + sizeof trailer > file_bytes) {
    return damaged(file, "its footer's size is impossible");
  }
  std::vector<std::byte> tail(trailer.footer_bytes + sizeof trailer);
  const uint64_t segment_bytes = file_bytes - tail.size();
  SC_TRY(file.read_at(segment_bytes, tail));
  const util::Bytes footer_bytes = util::Bytes(tail).first(trailer.footer_bytes);
  Trailer found;
  std::memcpy(&found, tail.data() + trailer.footer_bytes, sizeof found);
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

}  // namespace

Result<FileInfo> finish_block_file(const File& file, uint64_t offset, const Footer& footer) {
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

Status check_footer(const Footer& footer, uint64_t segment_bytes) {
  const Range tokens = footer.contents.tokens;
  const bool tokens_agree = footer.batch > 0 && !tokens.empty() && tokens.end <= model::kMaxPromptTokens &&
                            footer.block_begin <= tokens.begin &&
                            footer.run.tokens.size() == (tokens.end - footer.block_begin) * footer.batch &&
                            std::ranges::is_sorted(footer.run.marks, {}, &MediaMark::position);
  const bool segments_fit = std::ranges::all_of(footer.segments, [&](const model::Segment& segment) {
    return segment.bytes <= kMaxSegmentBytes && segment.bytes <= segment_bytes &&
           segment.offset <= segment_bytes - segment.bytes;
  });
  if (footer.contents.kind > EntryKind::Checkpoint || !tokens_agree || !segments_fit) {
    return util::fail(ErrorCode::Damaged, "its footer contradicts itself");
  }
  return {};
}

Result<Footer> parse_footer(util::Bytes bytes, uint64_t segment_bytes) {
  SC_ASSIGN(Footer footer, decode_record<Footer>(bytes));
  SC_TRY(check_footer(footer, segment_bytes));
  return footer;
}

Result<BlockFile> BlockFile::open(const DataDir& dir, const FileInfo& expected) {
  SC_ASSIGN(File file, open_to_read(dir.block_path(expected.id)));
  return read_footer(std::move(file), expected.id, expected.bytes,
                     {expected.footer_bytes, expected.footer_checksum});
}

Result<BlockFile> BlockFile::open_verified(const DataDir& dir, const FileInfo& expected) {
  SC_ASSIGN(BlockFile file, open(dir, expected));
  SC_TRY(file.verify_segments());
  return file;
}

Result<BlockFile> BlockFile::open_unindexed(const DataDir& dir, uint64_t file_id) {
  SC_ASSIGN(File file, open_to_read(dir.block_path(file_id)));
  SC_ASSIGN(const uint64_t size, file.size());
  Trailer trailer;
  if (size < sizeof trailer) {
    return damaged(file, "it has no trailer");
  }
  SC_TRY(file.read_at(size - sizeof trailer, std::as_writable_bytes(std::span(&trailer, 1))));
  return read_footer(std::move(file), file_id, size, {trailer.footer_bytes, trailer.footer_checksum});
}

Status BlockFile::verify_segments() const {
  std::vector<std::byte> buffer;
  for (const model::Segment& segment : footer.segments) {
    buffer.resize(std::max<size_t>(buffer.size(), segment.bytes));
    const util::MutableBytes bytes = std::span(buffer).first(segment.bytes);
    SC_TRY(file.read_at(segment.offset, bytes));
    if (model::segment_checksum(footer.contents.end_key, segment, bytes) != segment.checksum) {
      return damaged(file, fmt::format("the segment at byte {} fails its checksum", segment.offset));
    }
  }
  return {};
}

Status verify_block_file(const DataDir& dir, const FileInfo& expected) {
  SC_TRY(BlockFile::open_verified(dir, expected));
  return {};
}

}  // namespace statecache::store
