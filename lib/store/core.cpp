#include "store/core.h"

#include "store/block_file.h"
#include "util/clock.h"
#include "util/fail.h"
#include "util/log.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// The index's log grows to this size, which counts against the capacity.
uint64_t write_buffer_bytes(const Settings& settings) {
  return std::clamp<uint64_t>(settings.capacity_bytes / 64, 256 << 10, 8 << 20);
}

size_t max_history(const Settings& settings) {
  return std::clamp<uint64_t>(settings.capacity_bytes / 4096, 1024, 262144);
}

}  // namespace

Core::Core(DataDir directory, const Settings& initial)
    : dir(std::move(directory)),
      index(dir.index_path(), write_buffer_bytes(initial)),
      manifests(dir.manifests_path()),
      settings(initial),
      tree(index, max_history(initial)) {
  tree.separate(settings.namespaces);
  tree.set_run_source([this](const Entry& node) -> Result<Run> {
    SC_ASSIGN(const BlockFile file, BlockFile::open(dir, node.file));
    return file.footer.block().run(node.tokens);
  });
}

Status Core::check_running() const {
  return stopping ? util::fail(ErrorCode::Busy, "the store is closing") : Status();
}

int64_t Core::now_us() {
  last_now_us_ = std::max(last_now_us_ + 1, util::now_us());
  return last_now_us_;
}

uint64_t Core::take_file_ids(uint64_t count) {
  const uint64_t first = std::max<uint64_t>(last_file_id + 1, now_us() * 1000);
  last_file_id = first + count;
  return first;
}

TreeLock::~TreeLock() {
  const bool changed = core_.index.seal();
  const std::vector<uint64_t> garbage = core_.tree.take_garbage();
  lock_.unlock();
  // A full disk must not stop the deletions that make room. The changes stay staged, and a file that
  // stays behind is deleted at the next start.
  if (changed) {
    (void)core_.index.flush(false);
  }
  for (const uint64_t file_id : garbage) {
    if (const Status removed = remove_file(core_.dir.block_path(file_id)); !removed) {
      log::warning("{}", removed.error().message);
    }
  }
}

Status TreeLock::wait_until_settled() {
  const auto settled = [&] { return !core_.loading && !core_.clearing; };
  core_.changed.wait_for(lock_, kMaxSettleWait, [&] { return settled() || core_.stopping; });
  if (!settled()) {
    return util::fail(ErrorCode::Busy, "the store is still {}; try again shortly",
                      core_.loading ? "reading its index" : "clearing");
  }
  return {};
}

bool drop_damaged(Core& core, const EntryRef& entry, const Error& cause) {
  {
    const TreeLock lock(core);
    Entry* found = core.tree.find(entry);
    if (found == nullptr) {
      return false;
    }
    core.tree.remove(*found, StopReason::Damaged);
    ++core.counters.damaged_files;
  }
  log::warning("dropped a damaged {} file: {}", to_string(entry.kind), cause.message);
  return true;
}

void note_write_failure(Core& core, const Error& cause) {
  bool is_news = false;
  {
    const TreeLock lock(core);
    ++core.counters.disk_errors;
    is_news = core.write_failure.empty();
    if (is_news) {
      core.write_failure = cause.message;
    }
  }
  if (is_news) {
    log::error("refusing puts until the disk takes writes again: {}", cause.message);
  }
}

}  // namespace statecache::store
