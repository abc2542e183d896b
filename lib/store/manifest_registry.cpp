#include "store/manifest_registry.h"

#include "manifest/limits.h"
#include "store/files.h"
#include "util/log.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {

std::string ManifestRegistry::path_of(const Digest& id) const {
  return directory_ + "/" + to_hex(id) + ".json";
}

Status ManifestRegistry::load() {
  std::vector<std::string> paths;
  SC_TRY(list_directory(
      directory_, [&](std::string_view name) { paths.push_back(directory_ + "/" + std::string(name)); }));
  const std::lock_guard lock(mutex_);
  for (const std::string& path : paths) {
    const auto content = read_small_file(path, model::kMaxManifestBytes);
    if (!content && content.error().code != ErrorCode::Damaged) {
      return content.error();
    }
    const auto manifest = Manifest::parse(content ? content->value_or("") : "");
    if (manifest && path_of(manifest->id()) == path) {
      manifests_.emplace(manifest->id(), std::make_shared<const Manifest>(*manifest));
    } else {
      log::warning("removing the damaged manifest file {}", util::printable(path));
      (void)remove_file(path);
    }
  }
  return {};
}

std::optional<Manifest> ManifestRegistry::find(const Digest& id) const {
  const std::lock_guard lock(mutex_);
  const auto found = manifests_.find(id);
  return found == manifests_.end() ? std::nullopt : std::optional(*found->second);
}

std::vector<Manifest> ManifestRegistry::all() const {
  const std::lock_guard lock(mutex_);
  std::vector<Manifest> manifests;
  manifests.reserve(manifests_.size());
  for (const auto& [id, manifest] : manifests_) {
    manifests.push_back(*manifest);
  }
  return manifests;
}

size_t ManifestRegistry::size() const {
  const std::lock_guard lock(mutex_);
  return manifests_.size();
}

Result<ManifestRegistry::Claim> ManifestRegistry::add(const Manifest& manifest) {
  const std::lock_guard change_lock(change_mutex_);
  if (const auto found = manifests_.find(manifest.id()); found != manifests_.end()) {
    return found->second;
  }
  SC_TRY(replace_small_file(path_of(manifest.id()), manifest.to_json()));
  const std::lock_guard lock(mutex_);
  return manifests_.emplace(manifest.id(), std::make_shared<const Manifest>(manifest)).first->second;
}

void ManifestRegistry::remove_unused(const std::function<std::set<Digest>()>& used) {
  const std::lock_guard change_lock(change_mutex_);
  // Claims are counted first: one that ends later has put its entries in the tree before `used` looks.
  std::set<Digest> unused;
  for (const auto& [id, manifest] : manifests_) {
    if (manifest.use_count() == 1) {
      unused.insert(id);
    }
  }
  for (const Digest& id : used()) {
    unused.erase(id);
  }
  for (const Digest& id : unused) {
    (void)remove_file(path_of(id));
    const std::lock_guard lock(mutex_);
    manifests_.erase(id);
  }
}

}  // namespace statecache::store
