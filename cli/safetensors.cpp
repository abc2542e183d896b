#include "cli/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <tuple>

#include "manifest/json.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli::safetensors {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kMetadata = "__metadata__";
constexpr uint64_t kMaxFileBytes = uint64_t{1} << 62;

// In the order of DType.
constexpr std::array<std::string_view, 8> kDTypeNames = {"F64", "F32", "F16", "BF16",
                                                         "I32", "U32", "I64", "U8"};
static_assert(static_cast<size_t>(DType::U8) == kDTypeNames.size() - 1);

Result<DType> read_dtype(const Json& entry) {
  const auto field = entry.find("dtype");
  if (field == entry.end() || !field->is_string()) {
    return util::invalid("'dtype' is missing or isn't a string");
  }
  const auto& name = field->get_ref<const std::string&>();
  if (name.starts_with("F8_")) {
    return DType::U8;
  }
  const auto* found = std::find(kDTypeNames.begin(), kDTypeNames.end(), name);
  if (found == kDTypeNames.end()) {
    return util::invalid(
        "dtype {} can't be stored; expected F64, F32, F16, BF16, I32, U32, I64, U8 or an F8 type",
        util::quote(name));
  }
  return static_cast<DType>(found - kDTypeNames.begin());
}

Result<std::vector<uint64_t>> read_numbers(const Json& entry, const char* name, size_t max_count) {
  const auto field = entry.find(name);
  if (field == entry.end() || !field->is_array() || field->size() > max_count ||
      !std::all_of(field->begin(), field->end(),
                   [](const Json& item) { return item.is_number_unsigned(); })) {
    return util::invalid("'{}' is missing or isn't a list of up to {} whole numbers", name, max_count);
  }
  return field->get<std::vector<uint64_t>>();
}

Result<uint64_t> bytes_of(DType dtype, const Shape& shape) {
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) {
    return 0;
  }
  uint64_t bytes = size_of(dtype);
  for (const uint64_t extent : shape) {
    if (extent > kMaxFileBytes / bytes) {
      return util::invalid("the size of shape {} overflows", format_shape(shape));
    }
    bytes *= extent;
  }
  return bytes;
}

// Its offset counts from the end of the header.
Result<Tensor> read_tensor(const std::string& name, const Json& entry) {
  Tensor tensor = {name};
  SC_ASSIGN(tensor.dtype, read_dtype(entry));
  SC_ASSIGN(tensor.shape, read_numbers(entry, "shape", kMaxRank));
  SC_ASSIGN(tensor.bytes, bytes_of(tensor.dtype, tensor.shape));
  SC_ASSIGN(const auto offsets, read_numbers(entry, "data_offsets", 2));
  if (offsets.size() != 2 || offsets[1] < offsets[0] || offsets[1] - offsets[0] != tensor.bytes) {
    return util::invalid("'data_offsets' is {}; expected a span of {} bytes for {} {}", format_shape(offsets),
                         tensor.bytes, to_string(tensor.dtype), format_shape(tensor.shape));
  }
  tensor.offset = offsets[0];
  return tensor;
}

// Sorts the tensors, and makes their offsets count from the start of the file.
Status place(std::vector<Tensor>& tensors, uint64_t data_start, uint64_t file_bytes) {
  std::sort(tensors.begin(), tensors.end(), [](const Tensor& a, const Tensor& b) {
    return std::tie(a.offset, a.bytes, a.name) < std::tie(b.offset, b.bytes, b.name);
  });
  uint64_t end = data_start;
  for (Tensor& tensor : tensors) {
    if (tensor.offset != end - data_start) {
      return util::invalid(
          "tensor {} starts at data offset {}; expected {}, since tensors neither overlap nor leave gaps",
          util::quote(tensor.name), tensor.offset, end - data_start);
    }
    if (tensor.bytes > file_bytes - end) {
      return util::invalid("the file is cut off: it has {} bytes, and tensor {} ends at byte {}", file_bytes,
                           util::quote(tensor.name), end + tensor.bytes);
    }
    tensor.offset = end;
    end += tensor.bytes;
  }
  if (end != file_bytes) {
    return util::invalid("the file has {} bytes, but its last tensor ends at byte {}", file_bytes, end);
  }
  return {};
}

}  // namespace

Result<size_t> header_end(util::Bytes start, uint64_t file_bytes) {
  if (start.size() < kLengthBytes || file_bytes < kLengthBytes) {
    return util::invalid("the file is cut off, or isn't safetensors: it has only {} bytes", file_bytes);
  }
  uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length > kMaxHeaderBytes) {
    return util::invalid("the file isn't safetensors, or its header passes the limit of {}",
                         util::format_bytes(kMaxHeaderBytes));
  }
  if (length > file_bytes - kLengthBytes) {
    return util::invalid("the file is cut off: it has {} bytes, and its header ends at byte {}", file_bytes,
                         kLengthBytes + length);
  }
  return kLengthBytes + length;
}

Result<std::vector<Tensor>> parse(util::Bytes start, uint64_t file_bytes) {
  SC_ASSIGN(const size_t data_start, header_end(start, file_bytes));
  const auto header = model::parse_json(util::as_text(start).substr(kLengthBytes, data_start - kLengthBytes));
  if (!header || !header->is_object()) {
    return util::invalid("the safetensors header is invalid: {}",
                         header ? "expected a JSON object" : header.error().message);
  }
  std::vector<Tensor> tensors;
  for (const auto& [name, entry] : header->get_ref<const Json::object_t&>()) {
    if (name == kMetadata) {
      continue;
    }
    auto tensor = read_tensor(name, entry);
    if (!tensor) {
      return util::invalid("tensor {}: {}", util::quote(name), tensor.error().message);
    }
    tensors.push_back(*std::move(tensor));
  }
  SC_TRY(place(tensors, data_start, file_bytes));
  return tensors;
}

Result<std::string> lay_out(std::span<Tensor> tensors, const std::map<std::string, std::string>& metadata) {
  std::stable_sort(tensors.begin(), tensors.end(),
                   [](const Tensor& a, const Tensor& b) { return size_of(a.dtype) > size_of(b.dtype); });
  Json header = {{kMetadata, metadata}};
  uint64_t end = 0;
  for (Tensor& tensor : tensors) {
    SC_ASSIGN(tensor.bytes, bytes_of(tensor.dtype, tensor.shape));
    if (header.contains(tensor.name) || tensor.bytes > kMaxFileBytes - end) {
      return util::invalid(
          "safetensors can't hold tensor {}: its name is taken, or the file would be too large",
          util::quote(tensor.name));
    }
    tensor.offset = end;
    end += tensor.bytes;
    header[tensor.name] = {{"dtype", kDTypeNames[static_cast<size_t>(tensor.dtype)]},
                           {"shape", tensor.shape},
                           {"data_offsets", {tensor.offset, end}}};
  }

  std::string start = std::string(kLengthBytes, '\0') + header.dump();
  start.append((sizeof(double) - start.size() % sizeof(double)) % sizeof(double), ' ');
  const uint64_t length = start.size() - kLengthBytes;
  std::memcpy(start.data(), &length, kLengthBytes);
  for (Tensor& tensor : tensors) {
    tensor.offset += start.size();
  }
  return start;
}

std::string format_shape(const Shape& shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

}  // namespace statecache::cli::safetensors
