#include <fmt/core.h>

#include <algorithm>

#include "cli/request.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

std::string describe(const TensorStorage& storage) {
  return fmt::format(
      "{}{}{}", storage.type ? to_string(*storage.type) : "exact",
      storage.max_error > 0 ? fmt::format(" or wider, within an error of {}", storage.max_error) : "",
      storage.transform ? ", transformed" : "");
}

// Such as "32 key: f16, stored q8_0". Tensors that differ only in name and shape count together.
std::string summarize_tensors(const Manifest& manifest) {
  std::map<std::string, uint64_t> counts;
  for (const TensorSpec& tensor : manifest.tensors()) {
    ++counts[fmt::format("{}: {}, stored {}{}", to_string(tensor.role), to_string(tensor.dtype),
                         describe(tensor.storage),
                         tensor.window > 0 ? fmt::format(", window {}", tensor.window) : "")];
  }
  std::string text;
  for (const auto& [kind, count] : counts) {
    text += fmt::format("{:>6} {}\n", count, kind);
  }
  return text;
}

Result<Report> run_check(const Arguments& arguments) {
  SC_ASSIGN(const Manifest manifest, find_manifest(arguments, arguments.text("manifest")));
  const std::string id = to_hex(manifest.id());
  const std::string label = manifest.label().empty() ? "" : ": " + util::printable(manifest.label());
  return Report{
      .text = fmt::format("valid{}\nid {}\nbatch {}, {} a block, {}:\n{}", label, id, manifest.batch(),
                          count_of(manifest.block_tokens(), "token"),
                          count_of(manifest.tensors().size(), "tensor"), summarize_tensors(manifest)),
      .json = succeeded()
                  .text("id", id)
                  .text("label", manifest.label())
                  .number("batch", manifest.batch())
                  .number("block_tokens", manifest.block_tokens())
                  .number("tensors", manifest.tensors().size())
                  .dump(),
  };
}

}  // namespace

Command manifest_check_command() {
  return {"manifest check",
          "Validate a manifest and print its id",
          {{"manifest", "FILE", "The manifest, as JSON", true}},
          run_check};
}

}  // namespace statecache::cli
