#include "cli/models/model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>

#include "cli/files.h"
#include "cli/models/gguf_cache.h"
#include "cli/models/hf_cache.h"
#include "cli/models/hub_cache.h"
#include "cli/models/weights.h"
#include "manifest/limits.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxListed = 4;

fs::file_type type_of(const fs::path& path) {
  std::error_code ignored;
  return fs::status(path, ignored).type();
}

// A blob in a cache has no suffix. A pipe can't be read twice, so it is taken for a config.
bool is_gguf(const std::string& path) {
  if (type_of(path) != fs::file_type::regular) {
    return false;
  }
  std::string magic(4, '\0');
  std::ifstream(path, std::ios::binary).read(magic.data(), std::ssize(magic));
  return magic == "GGUF" || path.ends_with(".gguf");
}

// Not a projector, nor a later part of a split model.
bool starts_a_gguf_model(const std::string& name) {
  const size_t of = name.rfind("-of-");
  return name.ends_with(".gguf") && name.find("mmproj") == std::string::npos &&
         (of == std::string::npos || name.substr(0, of).ends_with("-00001"));
}

Result<std::string> model_file_in(const fs::path& folder) {
  std::vector<std::string> ggufs = names_in_folder(folder);
  std::erase_if(ggufs, [](const std::string& name) { return !starts_a_gguf_model(name); });
  // Repositories of GGUF files often carry the config of the model that they were made from.
  if (type_of(folder / "config.json") == fs::file_type::regular && (ggufs.empty() || weight_files(folder))) {
    return (folder / "config.json").string();
  }
  if (ggufs.size() == 1) {
    return (folder / ggufs.front()).string();
  }
  if (ggufs.empty()) {
    return in_file(folder.string(), util::invalid("the folder has no config.json and no GGUF file"));
  }
  const std::span listed(ggufs.data(), std::min(ggufs.size(), kMaxListed));
  return in_file(folder.string(),
                 util::invalid("the folder has {} GGUF models, so name one: {}{}", ggufs.size(),
                               util::printable(fmt::format("{}", fmt::join(listed, ", "))),
                               ggufs.size() > kMaxListed ? " and more" : ""));
}

// A file or a folder of that name comes before the cache.
Result<std::string> model_file_of(const std::string& name) {
  fs::path place = name;
  const bool is_path = name == "-" || name.starts_with('/') || name.starts_with('.') ||
                       name.ends_with(".json") || name.ends_with(".gguf");
  if (!is_path && type_of(place) == fs::file_type::not_found) {
    SC_ASSIGN(place, find_in_hub_cache(name));
  } else if (type_of(place / "snapshots") == fs::file_type::directory &&
             type_of(place / "config.json") == fs::file_type::not_found) {
    SC_ASSIGN(place, snapshot_of(place, ""));
  }
  if (type_of(place) == fs::file_type::directory) {
    return model_file_in(place);
  }
  if (name.ends_with(".safetensors") || name.ends_with(".bin")) {
    return is_gguf(name) ? Result<std::string>(name)
                         : in_file(name, util::invalid("a weights file doesn't describe the cache's shape; "
                                                       "name the model's folder instead"));
  }
  return name;
}

Result<Model> load_gguf(const std::string& path, std::optional<DType> dtype) {
  SC_ASSIGN(const model_files::Gguf gguf, model_files::read_gguf(path));
  auto layout = gguf_cache_layout(gguf.metadata);
  if (!layout) {
    return in_file(path, layout.error());
  }
  layout->dtype = dtype ? dtype : layout->dtype;
  return Model{.path = path, .layout = *std::move(layout), .gguf_files = gguf.files};
}

Result<Model> load_config(const std::string& path, std::optional<DType> dtype) {
  SC_ASSIGN(const std::string content, read_small_file(path, model::kMaxManifestBytes));
  auto layout = hf_cache_layout(content, dtype);
  if (!layout) {
    return in_file(path, layout.error());
  }
  Model model = {.path = path, .layout = *std::move(layout)};
  // A config under another name needn't belong to the weights beside it.
  if (const fs::path file = path; file.filename() == "config.json") {
    model.folder = file.has_parent_path() ? file.parent_path() : ".";
  }
  if (!model.layout.dtype && !model.folder.empty()) {
    if (const auto files = weight_files(model.folder)) {
      model.layout.dtype = dtype_of_weights(files->back());
    }
  }
  return model;
}

}  // namespace

Result<std::string> Model::digest() const {
  if (!gguf_files.empty()) {
    return weights_digest(gguf_files);
  }
  if (folder.empty()) {
    return util::invalid("a config on its own has no weights to take a digest of");
  }
  SC_ASSIGN(const std::vector<std::string> files, weight_files(folder));
  return weights_digest(files);
}

Result<Model> load_model(const Arguments& arguments) {
  std::optional<DType> dtype;
  if (arguments.has(kDtypeFlag.name)) {
    SC_ASSIGN(dtype, parse_hf_dtype(kDtypeFlag.name, arguments.text(kDtypeFlag.name)));
  }
  SC_ASSIGN(const std::string path, model_file_of(arguments.text(kModelArgument)));
  return is_gguf(path) ? load_gguf(path, dtype) : load_config(path, dtype);
}

}  // namespace statecache::cli
