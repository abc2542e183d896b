#include "remote/bucket/bundle_index.h"

#include "util/clock.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

constexpr size_t kMaxListedBundles = 2 * kMaxFolderBundles;  // writers that race go past their limit
constexpr size_t kMaxKnownBundles = 4 * kMaxFolderBundles;   // about 100 MB of memory
constexpr size_t kMaxKnownFolders = 4096;
constexpr size_t kMaxCopies = 4;
// A bundle is named before it is uploaded, so it may appear after those with later names.
constexpr std::chrono::seconds kSettleTime{10};
// A whole listing finds those that took longer still, and shows which were deleted.
constexpr std::chrono::hours kWholeListingInterval{1};

}  // namespace

void BundleIndex::Listing::add(const std::string& name) {
  const auto bundle = BundleName::parse(name);
  if (!bundle || names.size() >= kMaxListedBundles) {
    return;
  }
  if (const auto [stored, is_new] = names.insert(name); is_new) {
    for (const uint64_t tag : bundle->tags) {
      by_tag.emplace(tag, &*stored);
    }
  }
}

Result<std::vector<std::string>> BundleIndex::list(const Folder& folder, const std::string& after) {
  const std::string prefix = folder.bundles();
  std::vector<std::string> names;
  s3::Page page;
  for (size_t pages = 0; pages * s3::kMaxPageObjects < kMaxListedBundles; ++pages) {
    SC_ASSIGN(page, bucket_.list(prefix, s3::kMaxPageObjects, page.next,
                                 after.empty() || pages > 0 ? "" : prefix + after));
    for (const s3::Object& object : page.objects) {
      names.push_back(object.key.substr(prefix.size()));
    }
    if (page.next.empty()) {
      break;
    }
  }
  return names;
}

Status BundleIndex::refresh(const Folder& folder, Clock::time_point since) {
  const auto turn = turns_.claim(folder.path());
  const Clock::time_point begun_at = Clock::now();
  std::string after;
  bool is_whole = true;
  {
    const util::MutexLock lock(mutex_);
    if (const auto found = listings_.find(folder.path()); found != listings_.end()) {
      if (found->second.begun_at >= since) {
        return {};
      }
      is_whole = found->second.whole_begun_at < begun_at - kWholeListingInterval;
      after = is_whole ? "" : found->second.settled;
    }
  }
  SC_ASSIGN(const std::vector<std::string> names, list(folder, after));

  const util::MutexLock lock(mutex_);
  make_room(folder);
  Listing& listing = listings_[folder.path()];
  if (is_whole) {
    listing = {.whole_begun_at = begun_at};
  }
  listing.begun_at = begun_at;
  for (const std::string& name : names) {
    listing.add(name);
  }
  if (listing.newest.empty() || begun_at >= listing.newest_at + kSettleTime) {
    listing.settled = std::exchange(listing.newest, listing.names.empty() ? "" : *listing.names.rbegin());
    listing.newest_at = Clock::now();
  }
  return {};
}

void BundleIndex::make_room(const Folder& kept) {
  size_t bundles = 0;
  for (const auto& [path, listing] : listings_) {
    bundles += listing.names.size();
  }
  if (bundles > kMaxKnownBundles || listings_.size() > kMaxKnownFolders) {
    std::erase_if(listings_, [&](const auto& entry) { return entry.first != kept.path(); });
  }
}

std::vector<std::string> BundleIndex::find(const Folder& folder, const Digest& node) const {
  std::vector<std::string> names;
  const util::MutexLock lock(mutex_);
  if (const auto listing = listings_.find(folder.path()); listing != listings_.end()) {
    for (auto [each, end] = listing->second.by_tag.equal_range(tag_of(node)); each != end; ++each) {
      names.push_back(folder.bundles() + *each->second);
    }
  }
  std::ranges::sort(names, std::greater());
  names.resize(std::min(names.size(), kMaxCopies));
  return names;
}

bool BundleIndex::is_full(const Folder& folder) const {
  const util::MutexLock lock(mutex_);
  const auto listing = listings_.find(folder.path());
  return listing != listings_.end() && listing->second.names.size() >= kMaxFolderBundles;
}

std::string BundleIndex::new_name(const Folder& folder, std::span<const Digest> nodes) const {
  BundleName name{.time_ms = static_cast<uint64_t>(util::now_us() / 1000)};
  std::ranges::transform(nodes, std::back_inserter(name.tags), tag_of);
  const util::MutexLock lock(mutex_);
  if (const auto listing = listings_.find(folder.path());
      listing != listings_.end() && !listing->second.names.empty()) {
    const BundleName newest = BundleName::parse(*listing->second.names.rbegin()).value_or(BundleName());
    name.time_ms = std::max(name.time_ms, newest.time_ms + 1);
  }
  return folder.bundles() + name.text();
}

void BundleIndex::add(const Folder& folder, const std::string& name) {
  const util::MutexLock lock(mutex_);
  if (const auto listing = listings_.find(folder.path()); listing != listings_.end()) {
    listing->second.add(name.substr(folder.bundles().size()));
  }
}

void BundleIndex::remove(const Folder& folder, const std::string& name) {
  const std::string own_name = name.substr(folder.bundles().size());
  const BundleName bundle = BundleName::parse(own_name).value_or(BundleName());
  const util::MutexLock lock(mutex_);
  const auto found = listings_.find(folder.path());
  if (found == listings_.end()) {
    return;
  }
  Listing& listing = found->second;
  for (const uint64_t tag : bundle.tags) {
    for (auto [each, end] = listing.by_tag.equal_range(tag); each != end;) {
      each = *each->second == own_name ? listing.by_tag.erase(each) : std::next(each);
    }
  }
  listing.names.erase(own_name);
}

}  // namespace statecache::remote
