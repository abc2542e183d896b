#include "remote/bucket/outgoing_object.h"

#include <algorithm>
#include <cstring>

#include "remote/bucket/object_body.h"
#include "remote/envelope.h"
#include "remote/s3/bucket.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::remote {

Result<OutgoingObject> OutgoingObject::of_blocks(store::Exporter& store, const std::string& name,
                                                 std::span<const store::ExportPlan::Part> parts) {
  std::vector<store::BlockFooter> footers;
  OutgoingObject segments(store);
  for (const store::ExportPlan::Part& part : parts) {
    SC_ASSIGN(store::ExportedBlock block, store.verify(part));
    footers.push_back(std::move(block.footer));
    for (const store::Range run : block.runs) {
      segments.append(part, run);
    }
  }
  const std::vector<store::Range> planes = code_planes_of(footers);
  OutgoingObject object(store);
  const uint32_t version = planes.empty() && !store::has_terms(footers) ? kObjectVersion : kPackedVersion;
  object.append(seal(name, store::encode_blocks(std::move(footers)), version));
  if (object.bytes() > kMaxEnvelopeBytes || object.bytes() + segments.bytes() > s3::kMaxObjectBytes) {
    return util::fail(ErrorCode::NoSpace, "a block or checkpoint of {} is too large for one object",
                      util::format_bytes(segments.bytes()));
  }
  uint64_t done = 0;
  std::vector<std::byte> codes;
  for (const store::Range plane : planes) {
    object.append(segments, {std::exchange(done, plane.end), plane.begin});
    codes.resize(plane.size());
    SC_TRY(segments.read(plane.begin, codes));
    SC_ASSIGN(std::string frame, compress_codes(codes));
    object.append(std::move(frame));
  }
  object.append(segments, {done, segments.bytes()});
  return object;
}

void OutgoingObject::append(std::string text) {
  pieces_.push_back({{bytes(), bytes() + text.size()}, std::move(text)});
}

void OutgoingObject::append(const store::ExportPlan::Part& part, store::Range in_file) {
  if (!in_file.empty()) {
    pieces_.push_back({{bytes(), bytes() + in_file.size()}, {}, &part, in_file.begin});
  }
}

// All of the other's pieces lie in files.
void OutgoingObject::append(const OutgoingObject& other, store::Range wanted) {
  for (const Piece& piece : other.pieces_in(wanted)) {
    const store::Range taken = wanted.clip(piece.in_object);
    const uint64_t begin = piece.file_offset + taken.begin - piece.in_object.begin;
    append(*piece.part, {begin, begin + taken.size()});
  }
}

std::span<const OutgoingObject::Piece> OutgoingObject::pieces_in(store::Range wanted) const {
  const auto first = std::ranges::upper_bound(pieces_, wanted.begin, {},
                                              [](const Piece& each) { return each.in_object.end; });
  return {first, std::find_if(first, pieces_.end(),
                              [&](const Piece& each) { return each.in_object.begin >= wanted.end; })};
}

Status OutgoingObject::read(uint64_t offset, util::MutableBytes output) const {
  const store::Range wanted{offset, offset + output.size()};
  for (const Piece& piece : pieces_in(wanted)) {
    const store::Range taken = wanted.clip(piece.in_object);
    const uint64_t skipped = taken.begin - piece.in_object.begin;
    const util::MutableBytes target = output.subspan(taken.begin - offset, taken.size());
    if (piece.part == nullptr) {
      std::memcpy(target.data(), piece.text.data() + skipped, target.size());
    } else {
      SC_ASSIGN(const store::VolumeFile file, store_->open(*piece.part));
      SC_TRY(file.read_at(piece.file_offset + skipped, target));
    }
  }
  return {};
}

}  // namespace statecache::remote
