#include "store/index/manifest_registry.h"

#include "manifest/limits.h"
#include "store/index/keys.h"
#include "util/files.h"
#include "util/log.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {

class ManifestRegistry::FileTurn {
 public:
  FileTurn(ManifestRegistry& registry, const Digest& id) : registry_(registry), id_(id) {
    const util::MutexLock lock(registry_.mutex_);
    while (!registry_.files_in_use_.insert(id).second) {
      registry_.file_released_.wait(registry_.mutex_);
    }
  }
  FileTurn(const FileTurn&) = delete;
  FileTurn& operator=(const FileTurn&) = delete;
  ~FileTurn() {
    {
      const util::MutexLock lock(registry_.mutex_);
      registry_.files_in_use_.erase(id_);
    }
    registry_.file_released_.notify_all();
  }

 private:
  ManifestRegistry& registry_;
  const Digest id_;
};

std::string ManifestRegistry::path_of(const Digest& id) const {
  return directory_() + "/" + to_hex(id) + ".json";
}

Status ManifestRegistry::open() {
  std::map<Digest, Entry> entries;
  std::vector<std::string> strays;
  SC_TRY(util::list_directory(directory_(), [&](std::string_view name) {
    const std::string path = directory_() + "/" + std::string(name);
    if (const auto id = parse_digest(name.substr(0, name.find('.'))); id && path_of(*id) == path) {
      entries.try_emplace(*id);
    } else {
      strays.push_back(path);
    }
  }));
  for (const std::string& path : strays) {
    log::warning("removing the damaged manifest file {}", util::printable(path));
    (void)util::remove_file(path);
  }
  const util::MutexLock lock(mutex_);
  entries_ = std::move(entries);
  return {};
}

// For the holder of the file's turn.
Result<std::optional<Manifest>> ManifestRegistry::read(const Digest& id) {
  if (auto cached = find_cached(id); cached || !contains(id)) {
    return cached;
  }
  const std::string path = path_of(id);
  const auto content = util::read_small_file(path, model::kMaxManifestBytes);
  if (!content && content.error().code != ErrorCode::Damaged) {
    return content.error();
  }
  if (const auto manifest = Manifest::parse(content ? content->value_or("") : "");
      manifest && manifest->id() == id) {
    const util::MutexLock lock(mutex_);
    return entries_[id].manifest = *manifest;
  }
  log::warning("removing the damaged manifest file {}", util::printable(path));
  (void)util::remove_file(path);
  const util::MutexLock lock(mutex_);
  entries_.erase(id);
  return std::nullopt;
}

Result<std::optional<Manifest>> ManifestRegistry::find(const Digest& id) {
  if (auto cached = find_cached(id); cached || !contains(id)) {
    return cached;
  }
  const FileTurn turn(*this, id);
  return read(id);
}

std::optional<Manifest> ManifestRegistry::find_cached(const Digest& id) const {
  const util::MutexLock lock(mutex_);
  const auto found = entries_.find(id);
  return found == entries_.end() ? std::nullopt : found->second.manifest;
}

bool ManifestRegistry::contains(const Digest& id) const {
  const util::MutexLock lock(mutex_);
  return entries_.contains(id);
}

size_t ManifestRegistry::size() const {
  const util::MutexLock lock(mutex_);
  return entries_.size();
}

std::vector<Digest> ManifestRegistry::ids() const {
  const util::MutexLock lock(mutex_);
  std::vector<Digest> all;
  all.reserve(entries_.size());
  for (const auto& [id, entry] : entries_) {
    all.push_back(id);
  }
  return all;
}

std::optional<ManifestRegistry::Claim> ManifestRegistry::claim_if_cached(const Digest& id) {
  const util::MutexLock lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end() || !found->second.manifest) {
    return std::nullopt;
  }
  ++found->second.claims_made;
  return found->second.claim;
}

Result<ManifestRegistry::Claim> ManifestRegistry::add(const Manifest& manifest) {
  if (auto claim = claim_if_cached(manifest.id())) {
    return *std::move(claim);
  }
  const FileTurn turn(*this, manifest.id());
  SC_ASSIGN(const auto saved, read(manifest.id()));
  if (!saved) {
    SC_TRY(util::replace_small_file(path_of(manifest.id()), manifest.to_json()));
  }
  const util::MutexLock lock(mutex_);
  Entry& entry = entries_[manifest.id()];
  entry.manifest = saved.value_or(manifest);
  ++entry.claims_made;
  ++changes_;
  return entry.claim;
}

void ManifestRegistry::remove_unused(const std::function<std::set<Digest>()>& used) {
  // Claims are counted before `used` looks: one that had ended by then has its extents in the tree, and a
  // later one changes the count.
  std::map<Digest, std::pair<Claim, uint64_t>> unclaimed;
  {
    const util::MutexLock lock(mutex_);
    for (const auto& [id, entry] : entries_) {
      if (entry.claim.use_count() == 1) {
        unclaimed[id] = {entry.claim, entry.claims_made};
      }
    }
  }
  for (const Digest& id : used()) {
    unclaimed.erase(id);
  }
  for (const auto& [id, before] : unclaimed) {
    const FileTurn turn(*this, id);
    {
      const util::MutexLock lock(mutex_);
      const auto found = entries_.find(id);
      if (found == entries_.end() || std::pair(found->second.claim, found->second.claims_made) != before) {
        continue;
      }
      entries_.erase(found);
      ++changes_;
    }
    (void)util::remove_file(path_of(id));
  }
}

}  // namespace statecache::store
