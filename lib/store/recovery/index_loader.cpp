#include "store/recovery/index_loader.h"

#include "store/requests.h"
#include "util/try.h"

namespace statecache::store {

Status IndexLoader::load(const Digest& key) {
  SC_ASSIGN(const ExtentGroup group, has_given_up() ? ExtentGroup() : index_.group_with(key));
  // Checked after the read, which may have met the new, empty index.
  if (has_given_up()) {
    return util::fail(ErrorCode::Busy, "the index is being rebuilt");
  }
  if (!group.empty()) {
    committer_.call([&](Catalog& catalog) { catalog.load(group); });
  }
  return {};
}

Status IndexLoader::scan() {
  while (true) {
    SC_TRY(check_running(is_stopping_));
    SC_ASSIGN(const std::vector<ExtentGroup> groups, index_.groups_after(scanned_to_));
    if (groups.empty()) {
      return {};
    }
    committer_.call([&](Catalog& catalog) { catalog.load_page(groups); });
    scanned_to_ = groups.back().front().node;
  }
}

Status IndexLoader::wait_until_loaded() {
  const auto deadline = std::chrono::steady_clock::now() + kMaxWait;
  while (is_loading()) {
    if (is_stopping_ || std::chrono::steady_clock::now() >= deadline) {
      return util::fail(ErrorCode::Busy, "the store is still reading its index; try again shortly");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return {};
}

}  // namespace statecache::store
