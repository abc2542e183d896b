#include "store/fsck.h"

#include "manifest/limits.h"
#include "store/block_file.h"
#include "store/control.h"
#include "store/index.h"
#include "store/state_file.h"
#include "util/fail.h"
#include "util/text.h"

namespace statecache::store {
namespace {

class Checker {
 public:
  explicit Checker(const DataDir& dir) : dir_(dir) {}

  Status run() {
    if (const Status known = dir_.check_version(); !known) {
      SC_TRY(note(known.error()));
    }
    SC_TRY(check_small_files());
    SC_TRY(note(dir_.list_blocks([&](uint64_t file_id) { unclaimed_.insert(file_id); })));
    const Status indexed = check_index();
    index_is_damaged = !indexed;
    SC_TRY(note(indexed));
    if (indexed) {
      findings.leftover_files = unclaimed_.size();
      return {};
    }
    for (const uint64_t file_id : unclaimed_) {
      const auto file = BlockFile::open_unindexed(dir_, file_id);
      SC_TRY(count(file ? file->verify_segments() : file.error(), file ? file->info.bytes : 0));
    }
    return {};
  }

  Findings findings;
  bool index_is_damaged = false;
  std::vector<std::string> damaged_small_files;

 private:
  // Passes on a failure that says nothing about the store.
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
    for (const std::string_view name : {kClearsFile, kDemandFile, kHistoryFile, kPinsFile}) {
      const std::string path = dir_.path_of(name);
      SC_ASSIGN(const auto content, read_state(path));
      SC_TRY(content || ::access(path.c_str(), F_OK) != 0 ? Status() : note_small_file(path));
    }
    SC_ASSIGN(clears_, load_state<Clears>(dir_.path_of(kClearsFile)));
    std::vector<std::string> names;
    SC_TRY(note(
        list_directory(dir_.manifests_path(), [&](std::string_view name) { names.emplace_back(name); })));
    for (const std::string& name : names) {
      const std::string path = dir_.manifests_path() + "/" + name;
      const auto content = read_small_file(path, model::kMaxManifestBytes);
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
    Index index(dir_.index_path(), 1 << 20);
    SC_TRY(index.database().open_for_reading());
    SC_ASSIGN(const auto watermark, index.watermark());
    SC_ASSIGN(const uint64_t witness, load_state<uint64_t>(dir_.path_of(kWitnessFile)));
    if (!watermark || *watermark < witness) {
      return util::fail(ErrorCode::Damaged, "the index is incomplete, or has lost synced writes");
    }
    SC_TRY(index.journal_after(*watermark));
    for (GroupPages pages(index);;) {
      SC_ASSIGN(const auto groups, pages.next());
      if (groups.empty()) {
        return {};
      }
      for (const EntryGroup& group : groups) {
        if (group.front().contents.kind == EntryKind::Rows) {
          SC_TRY(index.run(group.front().node));
        }
        for (const EntryRecord& record : group) {
          if (!clears_.voids(record.contents.scope, record.contents.generation)) {
            unclaimed_.erase(record.file.id);
            SC_TRY(count(verify_block_file(dir_, record.file), record.file.bytes));
          }
        }
      }
    }
  }

  const DataDir& dir_;
  Clears clears_;
  std::set<uint64_t> unclaimed_;
};

}  // namespace

Result<Findings> check_store(const std::string& path) {
  SC_ASSIGN(const DataDir dir, DataDir::open_existing(path));
  Checker checker(dir);
  SC_TRY(checker.run());
  return checker.findings;
}

Result<Findings> repair_store(const std::string& path) {
  Findings findings;
  {
    SC_ASSIGN(const DataDir dir, DataDir::open_existing(path));
    Checker checker(dir);
    SC_TRY(checker.run());
    findings = checker.findings;
    for (const std::string& damaged : checker.damaged_small_files) {
      SC_TRY(remove_file(damaged));
    }
    SC_TRY(checker.index_is_damaged ? Database(dir.index_path(), 1 << 20).reset() : Status());
  }
  const Settings keep_all{.capacity_bytes = uint64_t{1} << 60, .min_free_bytes = 0};
  SC_ASSIGN(const auto store, Store::open({.data_dir = path, .settings = keep_all, .background = false}));
  Control control(*store);
  if (findings.blocks.damaged_files > 0) {
    SC_TRY(control.verify([](uint64_t, uint64_t) {}));
  }
  store->maintain();
  SC_TRY(control.flush());
  return findings;
}

}  // namespace statecache::store
