#include "store/snapshot.h"

#include <filesystem>

#include "store/block_file.h"
#include "store/state_file.h"
#include "util/fail.h"
#include "util/text.h"

namespace statecache::store {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxTierFileBytes = 64 << 20;
constexpr size_t kWriteBufferBytes = 8 << 20;

// The store at one moment. Its files stay until they are copied.
class Moment {
 public:
  explicit Moment(Parts& parts) : parts_(parts), core_(parts.core) {}
  Moment(const Moment&) = delete;
  Moment& operator=(const Moment&) = delete;
  ~Moment() {
    const TreeLock lock(core_);
    for (const Item& item : items_) {
      core_.tree.release(*item.entry, false);
    }
  }

  Status capture() {
    // First, so that the copy never claims a fleet's clear that its blocks haven't been through.
    SC_ASSIGN(tier_, read_small_file(core_.dir.path_of(kTierFile), kMaxTierFileBytes));
    TreeLock lock(core_);
    SC_TRY(lock.wait_until_settled());
    core_.tree.for_each([&](Entry& entry) {
      const Entry* parent = entry.parent;
      items_.push_back({&entry, parent == nullptr ? Digest{} : parent->node,
                        parent == nullptr ? 0 : parent->file.id, entry.usage});
    });
    // Tails are copied first, so that puts can evict again soon.
    std::ranges::sort(items_, {}, [](const Item& item) { return item.entry->tokens.end; });
    for (const Item& item : items_) {
      core_.tree.hold(*item.entry, false);
    }
    total_bytes_ = core_.tree.totals().disk_bytes;
    manifests_ = core_.manifests.all();
    pins_ = parts_.pins.records();
    clears_ = core_.clears;
    return {};
  }

  Result<Totals> write(const std::string& path, const Progress& progress) {
    SC_ASSIGN(const DataDir dir, DataDir::open(path));
    ManifestRegistry registry(dir.manifests_path());
    for (const Manifest& manifest : manifests_) {
      SC_TRY(registry.add(manifest));
    }
    SC_TRY(save_state(dir.path_of(kClearsFile), clears_));
    SC_TRY(save_state(dir.path_of(kPinsFile), pins_));
    SC_TRY(tier_ ? replace_small_file(dir.path_of(kTierFile), *tier_) : Status());
    Index index(dir.index_path(), kWriteBufferBytes);
    SC_TRY(index.database().open());
    while (!items_.empty()) {
      SC_TRY(core_.check_running());
      SC_TRY(copy(items_.back(), dir, index));
      progress(copied_.disk_bytes, total_bytes_);
      const TreeLock lock(core_);
      core_.tree.release(*items_.back().entry, false);
      items_.pop_back();
    }
    index.stage_watermark(0, 0);
    index.seal();
    SC_TRY(index.flush(true));
    SC_TRY(dir.sync_file_system());
    return copied_;
  }

 private:
  struct Item {
    Entry* entry = nullptr;
    Digest parent{};
    uint64_t parent_file_id = 0;
    Usage usage;
  };

  // A damaged file is dropped here, and left out there.
  Status copy(const Item& item, const DataDir& dir, Index& index) {
    const Entry& entry = *item.entry;
    const auto file = BlockFile::open_verified(core_.dir, entry.file);
    if (!file) {
      if (!is_damage(file.error())) {
        return file.error();
      }
      drop_damaged(core_, entry.ref(), file.error());
      return {};
    }
    SC_TRY(file->file.copy_to(dir.block_path(entry.file.id), entry.file.bytes));
    const Footer& footer = file->footer;
    EntryRecord record{
        .contents = footer.contents, .node = entry.node, .file = entry.file, .usage = item.usage};
    record.contents.tokens = entry.tokens;
    if (entry.kind == EntryKind::Rows) {
      record.parent = item.parent;
      index.stage_run(entry.node, footer.block().run(entry.tokens));
    } else {
      record.owner_file_id = item.parent_file_id;
    }
    index.stage_entry(record);
    index.seal();
    add_to(copied_, entry, 1);
    return index.flush(false);
  }

  Parts& parts_;
  Core& core_;
  std::vector<Item> items_;
  std::vector<Manifest> manifests_;
  std::vector<PinRecord> pins_;
  Clears clears_;
  std::optional<std::string> tier_;
  uint64_t total_bytes_ = 0;
  Totals copied_;
};

Result<fs::path> check_target(const Core& core, const std::string& directory) {
  std::error_code error;
  if (!fs::path(directory).is_absolute()) {
    return util::invalid("the directory is {}, expected an absolute path", util::quote(directory));
  }
  fs::path target = fs::weakly_canonical(directory, error);
  target = target.has_filename() ? target : target.parent_path();
  const fs::path own = fs::weakly_canonical(core.dir.path(), error);
  if (std::ranges::mismatch(own, target).in1 == own.end()) {
    return util::invalid("{} lies within the store itself", util::quote(directory));
  }
  if (fs::exists(target, error) && (!fs::is_directory(target, error) || !fs::is_empty(target, error))) {
    return util::invalid("{} exists, and isn't an empty directory", util::quote(directory));
  }
  return target;
}

// FORMAT makes a directory a store, so it comes last.
Status move_into_place(const std::string& from, const std::string& to) {
  std::vector<std::string> names;
  SC_TRY(list_directory(from, [&](std::string_view name) { names.emplace_back(name); }));
  std::partition(names.begin(), names.end(), [](const std::string& name) { return name != kFormatFile; });
  for (const std::string& name : names) {
    SC_TRY(name == kFormatFile ? sync_directory(to) : Status());
    if (::rename((fs::path(from) / name).c_str(), (fs::path(to) / name).c_str()) != 0) {
      return file_error("move", fs::path(from) / name, errno);
    }
  }
  return sync_directory(to);
}

}  // namespace

Result<Totals> write_snapshot(Parts& parts, const std::string& directory, const Progress& progress) {
  SC_ASSIGN(const fs::path target, check_target(parts.core, directory));
  std::error_code error;
  fs::create_directories(target.parent_path(), error);
  SC_TRY(make_directory(target));
  // Creating it is what keeps two snapshots out of one directory.
  const fs::path partial = target / "incomplete";
  if (!fs::create_directory(partial, error)) {
    return file_error("create", partial, error ? error.value() : EEXIST);
  }
  Moment moment(parts);
  const Status captured = moment.capture();
  Result<Totals> copied = captured ? moment.write(partial, progress) : captured.error();
  if (const Status moved = copied ? move_into_place(partial, target) : Status(); !moved) {
    copied = moved.error();
  }
  fs::remove_all(partial, error);
  return copied;
}

}  // namespace statecache::store
