#include "store/recovery/file_listing.h"

#include <algorithm>

#include "util/log.h"
#include "util/try.h"

namespace statecache::store {

Result<FileListing> FileListing::of(const DataDir& dir) {
  std::vector<std::pair<std::shared_ptr<std::vector<uint64_t>>, std::future<Status>>> jobs;
  for (const std::unique_ptr<Volume>& volume : dir.volumes()) {
    const auto ids = std::make_shared<std::vector<uint64_t>>();
    jobs.emplace_back(ids, volume->start([ids, &listed = *volume]() -> Status {
      // It tries twice, since a rebuild gives up all the files of a disk that it can't list.
      auto first = listed.list_blocks();
      SC_ASSIGN(*ids, first ? std::move(first) : listed.list_blocks());
      return {};
    }));
  }
  FileListing listing;
  for (size_t place = 0; place < jobs.size(); ++place) {
    const Volume& volume = *dir.volumes()[place];
    if (const Status listed = volume.await(jobs[place].second); listed) {
      for (const uint64_t id : *jobs[place].first) {
        listing.files.push_back({id, volume.id()});
      }
    } else if (!dir.has_several() || (listed.error().code == ErrorCode::Busy && volume.is_usable())) {
      return listed.error();
    } else {
      log::warning("a disk's files can't be listed: {}", listed.error().message);
      listing.unlisted.insert(volume.id());
    }
  }
  std::ranges::sort(listing.files);
  return listing;
}

Status remove_listed(const DataDir& dir, const ListedFile& file) {
  const Volume& volume = dir.volume(file.volume);
  return volume.call([&] { return util::remove_file(volume.block_path(file.id)); }, kMaxSyncTime);
}

}  // namespace statecache::store
