#include "cli/models/weights.h"

#include <algorithm>
#include <set>

#include "cli/files.h"
#include "cli/models/hf_config.h"
#include "cli/progress.h"
#include "manifest/json.h"
#include "model_files/file_digest.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr size_t kMaxIndexBytes = 64 << 20;  // also for the header of a safetensors file

// The shards that an index names.
Result<std::set<std::string>> shards_in(const std::string& index) {
  SC_ASSIGN(const std::string content, read_small_file(index, kMaxIndexBytes));
  const auto json = model::parse_json(content);
  if (!json) {
    return in_file(index, json.error());
  }
  const Json& map = member_of(*json, "weight_map");
  if (map.empty() ||
      !std::all_of(map.begin(), map.end(), [](const Json& name) { return name.is_string(); })) {
    return in_file(index, util::invalid("expected a weight_map from tensors to files"));
  }
  return std::set<std::string>(map.begin(), map.end());
}

Status check_holds_weights(const std::string& path) {
  SC_ASSIGN(const InputFile file, InputFile::open(path));
  constexpr std::string_view kPointer = "version https://git-lfs";
  std::string start(std::min<uint64_t>(file.size(), kPointer.size()), '\0');
  SC_TRY(file.read(0, std::as_writable_bytes(std::span(start))));
  // Its digest would name something other than the weights.
  if (start.empty() || start == kPointer) {
    return in_file(path, util::invalid("this is empty or a Git LFS pointer; download the weights"));
  }
  return {};
}

}  // namespace

Result<std::vector<std::string>> weight_files(const fs::path& folder) {
  const std::vector<std::string> names = names_in_folder(folder);
  const auto exists = [&](const std::string& name) { return std::ranges::binary_search(names, name); };
  std::set<std::string> chosen;
  for (const std::string whole : {"model.safetensors", "pytorch_model.bin"}) {
    if (chosen.empty() && exists(whole)) {
      chosen = {whole};
    } else if (chosen.empty() && exists(whole + ".index.json")) {
      SC_ASSIGN(chosen, shards_in(folder / (whole + ".index.json")));
    }
  }
  // Other engines take every such file.
  const bool takes_all = chosen.empty();
  for (const std::string& name : names) {
    if ((takes_all && name.ends_with(".safetensors")) || name.starts_with("adapter_model.") ||
        (!takes_all && name == "adapter_config.json")) {
      chosen.insert(name);
    }
  }
  if (chosen.empty()) {
    return util::invalid("'{}' has no model.safetensors, pytorch_model.bin or shards of one",
                         util::printable(folder.string()));
  }
  std::vector<std::string> paths;
  paths.reserve(chosen.size());
  for (const std::string& name : chosen) {
    paths.push_back(folder / name);
  }
  return paths;
}

std::optional<DType> dtype_of_weights(const std::string& path) {
  const auto file = InputFile::open(path);
  uint64_t bytes = 0;
  if (!file || !file->read(0, std::as_writable_bytes(std::span(&bytes, 1))) || bytes > kMaxIndexBytes) {
    return std::nullopt;
  }
  std::string text(bytes, '\0');
  const bool is_read = file->read(sizeof bytes, std::as_writable_bytes(std::span(text))).has_value();
  const auto header = model::parse_json(is_read ? text : "");
  std::set<std::string> dtypes;
  for (const Json& tensor : header ? *header : Json()) {
    dtypes.insert(word_of(member_of(tensor, "dtype")));
  }
  if (dtypes.contains("bf16") != dtypes.contains("f16")) {
    return dtypes.contains("bf16") ? DType::BF16 : DType::F16;
  }
  // Beside packed weights, f32 is only their scales.
  const auto is_plain = [](const std::string& name) {
    return name.empty() || name == "f32" || name == "i64";
  };
  return dtypes.contains("f32") && std::ranges::all_of(dtypes, is_plain) ? std::optional(DType::F32)
                                                                         : std::nullopt;
}

Result<std::string> weights_digest(const std::vector<std::string>& files) {
  for (const std::string& path : files) {
    SC_TRY(check_holds_weights(path));
  }
  Progress progress("hashing the weights", {}, Progress::Unit::Items);
  progress.total = files.size();
  std::vector<model_files::FileDigest> digests;
  for (const std::string& path : files) {
    SC_ASSIGN(model_files::FileDigest digest, model_files::digest_file(path));
    digests.push_back(std::move(digest));
    ++progress.done;
  }
  return model_files::joint_digest(digests);
}

}  // namespace statecache::cli
