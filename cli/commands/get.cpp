#include <algorithm>
#include <filesystem>
#include <memory>

#include "cli/files.h"
#include "cli/progress.h"
#include "cli/request.h"
#include "cli/safetensors.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

constexpr Parameter kOutputFlag = {"--output", "FILE", "Where to write the tensors, as safetensors", true};

// Each damaged block that a read runs into can cost one lookup.
constexpr int kMaxLookups = 64;
// Tensors are read together up to this size; a larger one is read alone.
constexpr uint64_t kMaxReadBytes = 256 << 20;

struct Written {
  uint64_t tensors = 0;
  uint64_t bytes = 0;
};

// What the hit has, and the tensors that are empty at its length.
std::vector<safetensors::Tensor> tensors_of(const Manifest& manifest, const Hit& hit) {
  std::vector<safetensors::Tensor> tensors;
  for (uint32_t index = 0; index < manifest.tensors().size(); ++index) {
    const TensorSpec& spec = manifest.tensors()[index];
    const Shape shape = manifest.shape(index, hit.tokens());
    const bool is_empty = std::find(shape.begin(), shape.end(), 0) != shape.end();
    if (is_empty ? hit.tokens() >= spec.due_at_tokens : hit.has_tensor(spec.name)) {
      tensors.push_back({spec.name, spec.dtype, shape});
    }
  }
  return tensors;
}

Status copy_tensors(const Request& request, const Hit& hit, std::span<const safetensors::Tensor> tensors,
                    OutputFile& output) {
  uint64_t capacity = 0;
  uint64_t total = 0;
  for (const safetensors::Tensor& tensor : tensors) {
    total += tensor.bytes;
    capacity = std::max({capacity, tensor.bytes, std::min(total, kMaxReadBytes)});
  }
  Progress progress("fetching");
  progress.total = total;
  const auto memory = std::make_unique_for_overwrite<std::byte[]>(capacity);
  while (!tensors.empty()) {
    std::vector<TensorBuffer> buffers;
    uint64_t used = 0;
    for (; !tensors.empty() && used + tensors.front().bytes <= capacity; tensors = tensors.subspan(1)) {
      const safetensors::Tensor& tensor = tensors.front();
      if (tensor.bytes > 0) {
        buffers.push_back({tensor.name, memory.get() + used, tensor.dtype, tensor.shape});
        used += tensor.bytes;
      }
    }
    if (!buffers.empty()) {
      SC_TRY(hit.read(buffers, {.timeout = request.time_left()}));
      SC_TRY(output.append({memory.get(), used}));
      progress.done += used;
    }
  }
  return {};
}

Result<Written> write_hit(const Request& request, const Hit& hit, OutputFile& output) {
  std::vector<safetensors::Tensor> tensors = tensors_of(request.manifest, hit);
  SC_ASSIGN(const std::string header,
            safetensors::lay_out(tensors, {{"manifest", to_hex(request.manifest.id())},
                                           {"tokens", std::to_string(hit.tokens())}}));
  SC_TRY(output.append(util::as_bytes(header)));
  SC_TRY(copy_tensors(request, hit, tensors, output));
  SC_TRY(output.commit());
  return Written{tensors.size(),
                 tensors.empty() ? 0 : tensors.back().offset + tensors.back().bytes - header.size()};
}

// One lookup, and the read of its hit.
Result<Report> try_get(const Request& request, const std::string& path) {
  OutputFile output(path);
  SC_TRY(output.open());
  SC_ASSIGN(const Hit hit, request.client.lookup(request.manifest, request.prompt, request.lookup_options()));
  if (hit.tokens() == 0) {
    return report_of(request, hit.match());
  }
  SC_ASSIGN(const Written written, write_hit(request, hit, output));
  Report report = report_of(
      request, hit.match(),
      succeeded().text("output", path).number("tensors", written.tensors).number("raw_bytes", written.bytes));
  report.text += fmt::format("wrote {} ({}) to {}\n", count_of(written.tensors, "tensor"),
                             util::format_bytes(written.bytes), util::printable(path));
  return report;
}

Result<Report> run_get(const Arguments& arguments) {
  SC_ASSIGN(const Request request, load_request(arguments));
  const std::string path = arguments.text(kOutputFlag.name);
  for (const std::string_view flag : {kManifestFlag.name, kTokensFlag.name}) {
    if (std::error_code ignored; std::filesystem::equivalent(path, arguments.text(flag), ignored)) {
      return util::invalid("--output would overwrite the {} file, '{}'", flag, util::printable(path));
    }
  }
  for (int lookups = 1;; ++lookups) {
    Result<Report> report = try_get(request, path);
    if (report || lookups == kMaxLookups ||
        (report.error().code != ErrorCode::Damaged && report.error().code != ErrorCode::LeaseGone)) {
      return report;
    }
  }
}

}  // namespace

Command get_command() {
  return {"get",
          "Write the longest stored prefix of a prompt to a safetensors file",
          {kManifestFlag, kTokensFlag, kOutputFlag, kMaxTokensFlag, kSaltFlag},
          run_get};
}

}  // namespace statecache::cli
