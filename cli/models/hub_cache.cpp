#include "cli/models/hub_cache.h"

#include <algorithm>
#include <vector>

#include "cli/files.h"
#include "protocol/address.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxRefBytes = 256;
constexpr std::string_view kFolderPrefix = "models--";

// In the order in which huggingface_hub looks.
fs::path cache_folder() {
  constexpr std::pair<const char*, const char*> kPlaces[] = {{"HF_HUB_CACHE", ""},
                                                             {"HUGGINGFACE_HUB_CACHE", ""},
                                                             {"HF_HOME", "/hub"},
                                                             {"XDG_CACHE_HOME", "/huggingface/hub"}};
  const std::string home = protocol::environment("HOME");
  for (const auto& [variable, below] : kPlaces) {
    if (const std::string place = protocol::environment(variable); !place.empty()) {
      return (place.starts_with("~/") ? home + place.substr(1) : place) + below;
    }
  }
  return home + "/.cache/huggingface/hub";
}

// "models--Qwen--Qwen3-8B" holds "Qwen/Qwen3-8B".
std::string repository_in(const std::string& folder) {
  std::string name = folder.substr(kFolderPrefix.size());
  const size_t dashes = name.find("--");
  return dashes == std::string::npos ? name : name.replace(dashes, 2, "/");
}

}  // namespace

Result<fs::path> find_in_hub_cache(const std::string& name) {
  const size_t at = std::min(name.find('@'), name.size());
  const std::string repository = name.substr(0, at);
  const fs::path cache = cache_folder();
  std::vector<std::string> others;
  for (const std::string& folder : names_in_folder(cache)) {
    if (!folder.starts_with(kFolderPrefix)) {
      continue;
    }
    if (repository_in(folder) == repository) {
      return snapshot_of(cache / folder, name.substr(std::min(at + 1, name.size())));
    }
    others.push_back(util::printable(repository_in(folder)));
  }
  const auto owned =
      std::ranges::find_if(others, [&](const auto& each) { return each.ends_with("/" + repository); });
  const std::vector<std::string_view> names(others.begin(), others.end());
  return util::invalid(
      "there is no file or folder '{}', and no such model in the Hugging Face cache at '{}'{}",
      util::printable(name), util::printable(cache.string()),
      util::suggestion(owned == others.end() ? repository : *owned, names));
}

Result<fs::path> snapshot_of(const fs::path& repository, const std::string& revision) {
  const std::vector<std::string> commits = names_in_folder(repository / "snapshots");
  const std::string wanted = revision.empty() ? "main" : revision;
  std::string commit = wanted;
  if (std::error_code ignored; fs::is_regular_file(repository / "refs" / wanted, ignored)) {
    SC_ASSIGN(commit, read_small_file(repository / "refs" / wanted, kMaxRefBytes));
    commit.erase(commit.find_last_not_of(" \r\n") + 1);
  } else if (revision.empty() && commits.size() == 1) {
    commit = commits.front();
  }
  if (std::ranges::count(commits, commit) == 0) {
    return util::invalid("'{}' has no snapshot of the revision {}{}", util::printable(repository.string()),
                         util::quote(wanted),
                         commits.empty() ? "" : "; name one, as in NAME@" + util::printable(commits.front()));
  }
  return repository / "snapshots" / commit;
}

}  // namespace statecache::cli
