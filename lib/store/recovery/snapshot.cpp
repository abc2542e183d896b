#include "store/recovery/snapshot.h"

#include <fcntl.h>

#include <filesystem>

#include "store/disk/state_file.h"
#include "util/text.h"

namespace statecache::store {
namespace {

namespace fs = std::filesystem;

constexpr size_t kWriteBufferBytes = 8 << 20;

// The store at one moment. Its files stay until they are copied.
struct Moment {
  ExtentRefs extents;
  std::vector<ExtentRecord> records;  // as in `extents`
  std::vector<PinRecord> pins;
  Clears clears;
  uint64_t last_file_id = 0;
  uint64_t disk_bytes = 0;
};

Moment capture(Catalog& catalog, RefTracker& refs) {
  std::vector<ExtentPtr> extents;
  for (size_t shard = 0; shard < ExtentMap::kShards; ++shard) {
    std::ranges::move(catalog.tree().map().extents_in(shard), std::back_inserter(extents));
  }
  // They are copied from the back, so tails are free for puts to evict again soon.
  std::ranges::sort(extents, {}, [](const ExtentPtr& extent) { return extent->tokens.end; });
  Moment moment{ExtentRefs(refs),         {},
                catalog.pins().records(), catalog.clears(),
                catalog.last_file_id(),   catalog.tree().totals().disk_bytes};
  for (const ExtentPtr& extent : extents) {
    moment.extents.add(extent);
    moment.records.push_back(extent->record());
  }
  return moment;
}

Result<fs::path> check_target(const DataDir& own_dir, const std::string& directory) {
  std::error_code error;
  if (!fs::path(directory).is_absolute()) {
    return util::invalid("the directory is {}, expected an absolute path", util::quote(directory));
  }
  fs::path target = fs::weakly_canonical(directory, error);
  target = target.has_filename() ? target : target.parent_path();
  for (const std::unique_ptr<Volume>& volume : own_dir.volumes()) {
    const fs::path own =
        volume->is_usable() ? fs::weakly_canonical(volume->path(), error) : fs::path(volume->path());
    if (std::ranges::mismatch(own, target).in1 == own.end()) {
      return util::invalid("{} lies within the store itself", util::quote(directory));
    }
  }
  if (fs::exists(target, error) && (!fs::is_directory(target, error) || !fs::is_empty(target, error))) {
    return util::invalid("{} exists, and isn't an empty directory", util::quote(directory));
  }
  return target;
}

// FORMAT makes a directory a store, so it comes last.
Status move_into_place(const std::string& from, const std::string& to) {
  std::vector<std::string> names;
  SC_TRY(util::list_directory(from, [&](std::string_view name) { names.emplace_back(name); }));
  std::partition(names.begin(), names.end(), [](const std::string& name) { return name != kFormatFile; });
  for (const std::string& name : names) {
    if (name == kFormatFile) {
      SC_TRY(util::sync_directory(to));
    }
    if (::rename((fs::path(from) / name).c_str(), (fs::path(to) / name).c_str()) != 0) {
      return util::file_error("move", fs::path(from) / name, errno);
    }
  }
  return util::sync_directory(to);
}

}  // namespace

Result<Totals> Snapshotter::copy_to(const std::string& path, const Progress& progress) {
  // First, so that the copy never claims a fleet's clear that its blocks haven't been through.
  const auto tier = tier_file_.latest().content;
  Moment moment = committer_.call([&](Catalog& catalog) { return capture(catalog, refs_); });

  SC_ASSIGN(const auto copy, DataDir::open({{path}}, false));
  const DataDir& target = *copy;
  std::map<ModelNamespace, ModelRecord> models;
  ManifestRegistry manifests([&] { return target.manifests_path(); });
  for (const ExtentRecord& record : moment.records) {
    const ModelNamespace& scope = record.metadata.scope;
    if (models.try_emplace(scope, ModelRecord{.scope = scope, .generation = moment.clears.generation})
            .second) {
      SC_ASSIGN(const auto manifest, manifests_.find(scope.manifest));
      if (manifest) {
        SC_TRY(manifests.add(*manifest));
      }
    }
  }
  SC_TRY(save_state(target.path_of(kClearsFile), moment.clears));
  SC_TRY(save_state(target.path_of(kPinsFile), moment.pins));
  if (tier) {
    SC_TRY(util::replace_small_file(target.path_of(kTierFile), *tier));
  }

  Database database(target.index_path(), kWriteBufferBytes);
  SC_TRY(database.open());
  IndexBatch batch;
  Totals copied;
  for (; !moment.records.empty(); moment.records.pop_back(), moment.extents.release_last(1)) {
    SC_TRY(check_running(is_stopping_));
    const ExtentPtr& extent = moment.extents.extents().back();
    const auto file = BlockFile::open_verified(dir_, *extent);
    if (!file && !is_damage(file.error())) {
      return file.error();
    }
    // A damaged file is dropped here, and left out there.
    if (!file) {
      committer_.drop_damaged(extent, file.error());
      continue;
    }
    SC_ASSIGN(const VolumeFile written,
              VolumeFile::open_for_writing(target.home(), extent->file.id, O_CREAT | O_EXCL));
    SC_TRY(file->file.copy_to(written, extent->file.bytes));
    moment.records.back().volume = target.home().id();
    batch.add_extent(moment.records.back());
    SC_TRY(database.write(batch.changes(), false));
    batch.clear();
    models[extent->model->scope].totals += extent->totals();
    copied += extent->totals();
    progress(copied.disk_bytes, moment.disk_bytes);
  }
  for (const auto& [scope, model] : models) {
    batch.set_model(model);
  }
  batch.set_high_water_marks({moment.last_file_id, moment.clears.generation});
  batch.set_watermark(0, 0);
  SC_TRY(database.write(batch.changes(), true));
  SC_TRY(target.home().sync_file_system());
  return copied;
}

Result<Totals> Snapshotter::write(const std::string& directory, const Progress& progress) {
  SC_ASSIGN(const fs::path target, check_target(dir_, directory));
  std::error_code error;
  fs::create_directories(target.parent_path(), error);
  SC_TRY(util::make_directory(target));
  // Creating it is what keeps two snapshots out of one directory.
  const fs::path partial = target / "incomplete";
  if (!fs::create_directory(partial, error)) {
    return util::file_error("create", partial, error ? error.value() : EEXIST);
  }
  Result<Totals> copied = copy_to(partial, progress);
  if (const Status moved = copied ? move_into_place(partial, target) : Status(); !moved) {
    copied = moved.error();
  }
  fs::remove_all(partial, error);
  return copied;
}

}  // namespace statecache::store
