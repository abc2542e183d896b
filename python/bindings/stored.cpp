// The native module's part for stored bytes that something else decodes, such as a GPU.
#include <algorithm>
#include <cstring>

#include "statecache/decode.h"
#include "support.h"

namespace statecache::python {
namespace {

constexpr int kPackedType = CacheQuantType::kCount;

// One row of the table that follows the segments. gpu/_layout.py names the same fields.
struct SegmentEntry {
  int64_t tensor = 0;  // among the names that were asked for
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t first_value = 0;
  int64_t values = 0;
  int64_t type = 0;  // a CacheQuantType's number, -1 for exact, or kPackedType
  int64_t transform = 0;
  int64_t offset = 0;  // of the rows; the parameters end there
};

constexpr size_t kAlignment = 16;

// Collects segments in memory that the caller keeps alive. For one thread.
class Collector {
 public:
  Collector(std::span<std::byte> memory, const std::vector<std::string>& names)
      : memory_(memory), names_(names) {}

  void add(const StoredSegment& segment) {
    const size_t offset = place(segment.parameters, segment.bytes);
    entries_.push_back({std::ranges::find(names_, segment.tensor) - names_.begin(),
                        static_cast<int64_t>(segment.first_row), static_cast<int64_t>(segment.rows),
                        static_cast<int64_t>(segment.first_value), static_cast<int64_t>(segment.values),
                        segment.type        ? segment.type->to_u8()
                        : segment.is_packed ? kPackedType
                                            : -1,
                        static_cast<int64_t>(segment.transform), static_cast<int64_t>(offset)});
  }

  // Gives the table's offset and its number of rows.
  Result<std::tuple<size_t, size_t>> finish() {
    const size_t offset = place({}, std::as_bytes(std::span(entries_)));
    if (used_ > memory_.size()) {
      return Error{ErrorCode::Internal, "the stored bytes need " + std::to_string(used_) +
                                            " bytes, and there are " + std::to_string(memory_.size())};
    }
    return std::tuple(offset, entries_.size());
  }

 private:
  // Gives the offset of `body`, which is aligned and follows `head` at once.
  size_t place(std::span<const std::byte> head, std::span<const std::byte> body) {
    const size_t offset = (used_ + head.size() + kAlignment - 1) / kAlignment * kAlignment;
    used_ = offset + body.size();
    if (used_ <= memory_.size()) {
      std::ranges::copy(head, memory_.data() + offset - head.size());
      std::ranges::copy(body, memory_.data() + offset);
    }
    return offset;
  }

  std::span<std::byte> memory_;
  const std::vector<std::string>& names_;
  std::vector<SegmentEntry> entries_;
  size_t used_ = 0;
};

std::tuple<size_t, size_t> collect_stored(const Hit& hit, const std::vector<std::string>& names,
                                          const nb::tuple& fields, uintptr_t address, size_t bytes) {
  ReadOptions options = to_read_options(fields);
  options.packed = true;
  Collector collector({reinterpret_cast<std::byte*>(address), bytes}, names);
  const auto add = [&](const StoredSegment& segment) { collector.add(segment); };
  unwrap(without_gil([&] { return hit.read_stored(names, add, options); }));
  return unwrap(collector.finish());
}

std::span<const std::byte> span_of(const nb::bytes& bytes) {
  return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
}

// Takes (rows, values, type, transform), with the last two as in the table.
nb::bytes decode(const std::tuple<uint32_t, uint16_t, int, uint8_t>& fields, const nb::bytes& stored,
                 const nb::bytes& parameters, const std::string& manifest_dtype, const std::string& dtype) {
  const auto [rows, values, type, transform] = fields;
  StoredSegment segment{.rows = rows,
                        .values = values,
                        .bytes = span_of(stored),
                        .transform = static_cast<Transform>(transform),
                        .parameters = span_of(parameters),
                        .is_packed = type == kPackedType};
  if (type >= 0 && !segment.is_packed) {
    segment.type = unwrap(CacheQuantType::from_u8(static_cast<uint8_t>(type)));
  }
  const DType to = unwrap(parse_dtype(dtype));
  std::vector<std::byte> output(segment.rows * segment.values * size_of(to));
  unwrap(decode_stored(segment, unwrap(parse_dtype(manifest_dtype)), to, output));
  return nb::bytes(output.data(), output.size());
}

}  // namespace

void bind_stored(nb::module_& module) {
  module.def("collect_stored", collect_stored);
  module.def("decode_stored", decode);
}

}  // namespace statecache::python
