#include <algorithm>
#include <array>
#include <memory>
#include <set>

#include "cli/files.h"
#include "cli/progress.h"
#include "cli/put_input.h"
#include "cli/request.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

constexpr Parameter kInputFlag = {"--input", "FILE", "The prompt's tensors, as safetensors", true};
constexpr Parameter kSyncFlag = {"--sync", "", "Return only once the state would survive power loss"};

Result<std::vector<InputTensor>> read_inputs(const InputFile& file, const Request& request) {
  SC_ASSIGN(const auto tensors, list_tensors(file));
  return check_put_input(request.manifest, request.prompt.length(), tensors);
}

// Holds one tensor at a time, and doesn't read those that the store has in full.
Status send_missing(const Request& request, const std::string& path, const InputFile& file,
                    std::vector<InputTensor> inputs, Put& put, Progress& progress) {
  std::set<std::string> missing;
  for (const MissingRows& rows : put.missing()) {
    missing.insert(rows.name);
  }
  std::erase_if(inputs, [&](const InputTensor& input) { return !missing.contains(input.tensor.name); });
  uint64_t largest_bytes = 0;
  for (const InputTensor& input : inputs) {
    progress.total += input.tensor.bytes;
    largest_bytes = std::max(largest_bytes, input.tensor.bytes);
  }
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(largest_bytes);
  for (const InputTensor& input : inputs) {
    const safetensors::Tensor& tensor = input.tensor;
    if (const Status read = file.read(tensor.offset, {buffer.get(), tensor.bytes}); !read) {
      return in_file(path, read.error());
    }
    const std::array<TensorSource, 1> source = {{{tensor.name, buffer.get(), tensor.dtype, tensor.shape}}};
    SC_TRY(put.write(source, request.time_left()));
    progress.done += tensor.bytes;
  }
  if (const Status unchanged = file.check_unchanged(); !unchanged) {
    return in_file(path, unchanged.error());
  }
  return {};
}

Report report_of(const PutResult& result) {
  std::string text = fmt::format(
      "stored {}: reused {}, sent {}, added {}\n", count_of(result.tokens, "token"), result.reused_tokens,
      util::format_bytes(result.sent_bytes), util::format_bytes(result.stored_bytes));
  if (result.exact_segments > 0) {
    text += fmt::format("{} stored exact, since the storage type can't hold the values\n",
                        count_of(result.exact_segments, "segment"));
  }
  return {.text = text,
          .json = succeeded()
                      .number("tokens", result.tokens)
                      .number("reused_tokens", result.reused_tokens)
                      .number("sent_bytes", result.sent_bytes)
                      .number("stored_bytes", result.stored_bytes)
                      .number("exact_segments", result.exact_segments)
                      .dump()};
}

Result<Report> run_put(const Arguments& arguments) {
  SC_ASSIGN(const Request request, load_request(arguments));
  const std::string path = arguments.text(kInputFlag.name);
  SC_ASSIGN(const InputFile file, InputFile::open(path));
  const auto inputs = read_inputs(file, request);
  if (!inputs) {
    return in_file(path, inputs.error());
  }

  std::vector<TensorOffer> offers;
  for (const InputTensor& input : *inputs) {
    offers.push_back({input.tensor.name, input.first_row});
  }
  const PutOptions options = {.sync = arguments.has(kSyncFlag.name), .timeout = request.time_left()};
  Progress progress("storing");
  SC_ASSIGN(Put put, request.client.begin_put(request.manifest, request.prompt, offers, options));
  SC_TRY(send_missing(request, path, file, *inputs, put, progress));
  SC_ASSIGN(const PutResult result, put.commit(request.time_left()));
  return report_of(result);
}

}  // namespace

Command put_command() {
  return {"put",
          "Store a prompt's state from a safetensors file",
          {kRequiredManifestFlag, kTokensFlag, kInputFlag, kSaltFlag, kSyncFlag},
          run_put};
}

}  // namespace statecache::cli
