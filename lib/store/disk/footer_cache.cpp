#include "store/disk/footer_cache.h"

#include "util/try.h"

namespace statecache::store {

FooterCache::FooterPtr FooterCache::find(uint64_t file_id) {
  const util::MutexLock lock(mutex_);
  const auto found = by_file_id_.find(file_id);
  if (found == by_file_id_.end()) {
    return nullptr;
  }
  newest_first_.splice(newest_first_.begin(), newest_first_, found->second);
  return found->second->footer;
}

void FooterCache::forget(uint64_t file_id) {
  std::list<Entry> dropped;  // freed after the lock is released
  const util::MutexLock lock(mutex_);
  if (const auto found = by_file_id_.extract(file_id)) {
    bytes_ -= found.mapped()->bytes;
    dropped.splice(dropped.end(), newest_first_, found.mapped());
  }
}

Result<FooterCache::FooterPtr> FooterCache::get(const Extent& extent) {
  const FileInfo& file = extent.file;
  if (FooterPtr cached = find(file.id)) {
    return cached;
  }
  SC_ASSIGN(BlockFile opened, BlockFile::open(dir_, extent));
  FooterPtr footer = std::make_shared<const Footer>(std::move(opened.footer));
  std::list<Entry> dropped;  // freed after the lock is released
  const util::MutexLock lock(mutex_);
  if (!by_file_id_.contains(file.id)) {
    newest_first_.push_front({footer, file.footer_bytes});
    by_file_id_[file.id] = newest_first_.begin();
    bytes_ += file.footer_bytes;
  }
  while (bytes_ > kMaxBytes) {
    bytes_ -= newest_first_.back().bytes;
    by_file_id_.erase(newest_first_.back().footer->file_id);
    dropped.splice(dropped.end(), newest_first_, std::prev(newest_first_.end()));
  }
  return footer;
}

}  // namespace statecache::store
