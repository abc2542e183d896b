#include "store/fsck.h"

#include "manifest/limits.h"
#include "store/disk/block_file.h"
#include "store/disk/state_file.h"
#include "store/index/clears.h"
#include "store/index/index_reader.h"
#include "store/recovery/file_listing.h"
#include "store/store.h"
#include "store/write/syncer.h"
#include "util/fail.h"
#include "util/text.h"

namespace statecache::store {
namespace {

class Checker {
 public:
  explicit Checker(const DataDir& dir) : dir_(dir) {}

  Status run() {
    for (const std::unique_ptr<Volume>& volume : dir_.volumes()) {
      if (const auto known = volume->version(); !known) {
        SC_TRY(note(known.error()));
      }
      const auto file_ids = volume->list_blocks();
      if (!file_ids) {
        SC_TRY(note(file_ids.error()));
        continue;
      }
      for (const uint64_t id : *file_ids) {
        unclaimed_.insert({id, volume->id()});
      }
    }
    SC_TRY(check_small_files());
    const Status indexed = check_index();
    index_is_damaged = !indexed;
    SC_TRY(note(indexed));
    if (indexed) {
      findings.leftover_files = unclaimed_.size();
      return {};
    }
    for (const auto& [id, volume] : unclaimed_) {
      const auto file = BlockFile::open_unindexed(dir_.volume(volume), id);
      SC_TRY(count(file ? file->verify_segments() : file.error(), file ? file->info.bytes : 0));
    }
    return {};
  }

  Findings findings;
  bool index_is_damaged = false;
  std::vector<std::string> damaged_small_files;

 private:
  // Records damage as a fault, and returns any other failure.
  Status note(const Status& status) {
    if (status || !is_damage(status.error())) {
      return status;
    }
    if (findings.fault_count++ < kMaxListedFaults) {
      findings.faults.push_back(status.error().message);
    }
    return {};
  }

  Status count(const Status& whole, uint64_t bytes) {
    ++findings.blocks.files;
    findings.blocks.bytes += bytes;
    findings.blocks.damaged_files += whole ? 0 : 1;
    return note(whole);
  }

  Status note_small_file(const std::string& path) {
    damaged_small_files.push_back(path);
    return note(util::fail(ErrorCode::Damaged, "{} is damaged", util::printable(path)));
  }

  Status check_small_files() {
    for (const std::string_view name : {kClearsFile, kPolicyFile, kHistoryFile, kPinsFile}) {
      const std::string path = dir_.path_of(name);
      SC_ASSIGN(const auto content, read_state(path));
      SC_TRY(content || ::access(path.c_str(), F_OK) != 0 ? Status() : note_small_file(path));
    }
    SC_ASSIGN(clears_, load_state<Clears>(dir_.path_of(kClearsFile)));
    std::vector<std::string> names;
    SC_TRY(note(util::list_directory(dir_.manifests_path(),
                                     [&](std::string_view name) { names.emplace_back(name); })));
    for (const std::string& name : names) {
      const std::string path = dir_.manifests_path() + "/" + name;
      const auto content = util::read_small_file(path, model::kMaxManifestBytes);
      if (!content && content.error().code != ErrorCode::Damaged) {
        return content.error();
      }
      const auto manifest = Manifest::parse(content ? content->value_or("") : "");
      SC_TRY(!name.ends_with(".json") || (manifest && name == to_hex(manifest->id()) + ".json")
                 ? Status()
                 : note_small_file(path));
    }
    return {};
  }

  Status check_index() {
    Database database(dir_.index_path(), 1 << 20);
    SC_TRY(database.open_for_reading());
    const IndexReader index(database);
    SC_ASSIGN(const auto watermark, index.watermark());
    SC_ASSIGN(const uint64_t synced_sequence, read_synced_sequence(dir_));
    if (!watermark || *watermark < synced_sequence) {
      return util::fail(ErrorCode::Damaged, "the index is incomplete, or has lost synced writes");
    }
    SC_TRY(index.journal_after(*watermark));
    SC_TRY(index.high_water_marks());
    SC_TRY(index.models());
    for (std::optional<Digest> after;;) {
      SC_ASSIGN(const auto groups, index.groups_after(after));
      if (groups.empty()) {
        return {};
      }
      for (const ExtentGroup& group : groups) {
        for (const ExtentRecord& record : group) {
          if (!clears_.voids(record.metadata.scope, record.metadata.generation,
                             record.metadata.terms.salt_tag) &&
              dir_.place_of(record.volume) < dir_.volumes().size()) {
            unclaimed_.erase({record.file.id, record.volume});
            SC_TRY(count(verify_block_file(dir_, Extent(record)), record.file.bytes));
          }
        }
      }
      after = groups.back().front().node;
    }
  }

  const DataDir& dir_;
  Clears clears_;
  std::set<ListedFile> unclaimed_;
};

}  // namespace

Result<Findings> check_store(const Directories& directories, bool has_memory) {
  SC_ASSIGN(const auto dir, DataDir::open_existing(directories, has_memory));
  Checker checker(*dir);
  SC_TRY(checker.run());
  return checker.findings;
}

Result<Findings> repair_store(const Directories& directories, bool has_memory) {
  Findings findings;
  {
    SC_ASSIGN(const auto dir, DataDir::open_existing(directories, has_memory));
    Checker checker(*dir);
    SC_TRY(checker.run());
    findings = checker.findings;
    for (const std::string& damaged : checker.damaged_small_files) {
      SC_TRY(util::remove_file(damaged));
    }
    SC_TRY(checker.index_is_damaged ? Database(dir->index_path(), 1 << 20).reset(dir->index_path())
                                    : Status());
  }
  constexpr uint64_t kAmple = uint64_t{1} << 60;
  const Settings keep_all{.capacity_bytes = kAmple,
                          .memory_bytes = has_memory ? kAmple : 0,
                          .memory_save_time = {},
                          .min_free_bytes = 0};
  SC_ASSIGN(const auto store,
            Store::open({.directories = directories, .settings = keep_all, .loads_all = true}));
  if (findings.blocks.damaged_files > 0) {
    SC_TRY(store->verify([](uint64_t, uint64_t) {}));
  }
  // A flush would empty a memory tier onto the disks.
  if (!has_memory) {
    SC_TRY(store->flush());
  }
  return findings;
}

}  // namespace statecache::store
