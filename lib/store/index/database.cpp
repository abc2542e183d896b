#include "store/index/database.h"

#include <rocksdb/cache.h>
#include <rocksdb/convenience.h>
#include <rocksdb/db.h>
#include <rocksdb/env.h>
#include <rocksdb/merge_operator.h>
#include <rocksdb/table.h>
#include <rocksdb/version.h>
#include <rocksdb/write_batch.h>

#include <array>
#include <cstdarg>
#include <cstring>
#include <thread>

#include "util/fail.h"
#include "util/files.h"
#include "util/log.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// With its MANIFEST cut short, RocksDB opens without the newest tables, and says nothing. So each batch sets
// the number of batches and also adds one to a sum, and the two differ if some in the middle are lost.
constexpr std::string_view kBatchNumberKey = "N";
constexpr std::string_view kBatchSumKey = "S";

std::string_view bytes_of(const uint64_t& number) {
  return util::as_text(std::as_bytes(std::span(&number, 1)));
}

// RocksDB's own log file aborts the process when the disk is full.
class ForwardingLogger final : public rocksdb::Logger {
 public:
  ForwardingLogger() : rocksdb::Logger(rocksdb::WARN_LEVEL) {}

  void Logv(const char* /*format*/, va_list /*arguments*/) override {}
  void Logv(rocksdb::InfoLogLevel level, const char* format, va_list arguments) override {
    if (level >= rocksdb::WARN_LEVEL && level != rocksdb::HEADER_LEVEL) {
      std::array<char, 512> line{};
      std::vsnprintf(line.data(), line.size(), format, arguments);
      log::debug("rocksdb: {}", util::printable(line.data()));
    }
  }
};

rocksdb::Options make_options(uint64_t write_buffer_bytes, bool may_create) {
  rocksdb::BlockBasedTableOptions table;
  table.format_version = 5;
  table.block_cache = rocksdb::NewLRUCache(write_buffer_bytes, 2);
  rocksdb::Options options;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  // Without it, the first write fails.
  rocksdb::MergeOperator::CreateFromString({}, "uint64add", &options.merge_operator).PermitUncheckedError();
  options.create_if_missing = may_create;
  options.info_log = std::make_shared<ForwardingLogger>();
  options.compression = rocksdb::kNoCompression;  // mostly hashes; and every build of RocksDB has it
  options.max_bgerror_resume_count = 0;           // a write after automatic recovery aborts
  options.allow_fallocate = false;                // preallocation would count against a small budget
  options.write_buffer_size = write_buffer_bytes;
  options.arena_block_size = 64 << 10;
  options.target_file_size_base = 2 * write_buffer_bytes;
  options.max_bytes_for_level_base = 4 * write_buffer_bytes;
  options.level_compaction_dynamic_level_bytes = true;
  options.max_manifest_file_size = write_buffer_bytes / 4;
  options.max_open_files = 256;
  options.skip_stats_update_on_db_open = true;
  options.stats_dump_period_sec = 0;
  options.stats_persist_period_sec = 0;
  return options;
}

rocksdb::Status open_db(const rocksdb::Options& options, const std::string& path, bool read_only,
                        std::unique_ptr<rocksdb::DB>& db) {
#if ROCKSDB_MAJOR >= 10
  return read_only ? rocksdb::DB::OpenForReadOnly(options, path, &db) : rocksdb::DB::Open(options, path, &db);
#else
  rocksdb::DB* opened = nullptr;
  rocksdb::Status status = read_only ? rocksdb::DB::OpenForReadOnly(options, path, &opened)
                                     : rocksdb::DB::Open(options, path, &opened);
  db.reset(opened);
  return status;
#endif
}

Error closed() {
  return util::fail(ErrorCode::Io, "the index is closed after a disk error");
}

}  // namespace

Database::Database(std::string path, uint64_t write_buffer_bytes)
    : write_buffer_bytes_(write_buffer_bytes), path_(std::move(path)) {}

Database::~Database() {
  close();
}

Status Database::check(const rocksdb::Status& status, std::string_view action) const {
  if (status.ok()) {
    return {};
  }
  const bool damaged = status.IsCorruption() || status.IsPathNotFound() || status.IsNotFound() ||
                       status.IsNotSupported() || status.IsInvalidArgument();
  if (damaged) {
    corrupt_ = true;
  }
  return util::fail(damaged              ? ErrorCode::Damaged
                    : status.IsNoSpace() ? ErrorCode::NoSpace
                                         : ErrorCode::Io,
                    "can't {} the index: {}", action, util::printable(status.ToString()));
}

void Database::publish(std::unique_ptr<rocksdb::DB> db) {
  if (db != nullptr) {
    is_open_ = true;
    db_.exchange({db.release(), [this](rocksdb::DB* last) {
                    delete last;
                    is_open_ = false;
                  }});
  }
}

// RocksDB locks its directory, so a read that is under way has to end before it can be opened again.
void Database::close() {
  writable_ = false;
  db_.exchange(nullptr);
  while (is_open_) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

Status Database::open_for_reading() {
  std::unique_ptr<rocksdb::DB> db;
  SC_TRY(check(open_db(make_options(write_buffer_bytes_, false), path_, true, db), "open"));
  SC_TRY(check_batches(*db));
  publish(std::move(db));
  return {};
}

Status Database::check_batches(rocksdb::DB& db) {
  const auto read = [&](std::string_view key) -> Result<uint64_t> {
    std::string value;
    if (const rocksdb::Status status = db.Get({}, key, &value); !status.IsNotFound()) {
      SC_TRY(check(status, "read"));
    }
    uint64_t number = 0;
    std::memcpy(&number, value.data(), std::min(value.size(), sizeof number));
    return number;
  };
  SC_ASSIGN(batches_, read(kBatchNumberKey));
  SC_ASSIGN(const uint64_t found, read(kBatchSumKey));
  return found == batches_ ? Status()
                           : check(rocksdb::Status::Corruption("it has lost earlier writes"), "open");
}

Status Database::open() {
  close();
  std::unique_ptr<rocksdb::DB> db;
  Status status = check(open_db(make_options(write_buffer_bytes_, may_create_), path_, false, db), "open");
  if (status) {
    status = check_batches(*db);
  }
  if (status) {
    may_create_ = false;
  } else if (!corrupt_) {
    db.reset();
    // Its failure is no sign of corruption: a full disk may have kept the index from being created.
    open_db(make_options(write_buffer_bytes_, false), path_, true, db).PermitUncheckedError();
  }
  publish(std::move(db));
  writable_ = status.has_value();
  return status;
}

Status Database::reset(std::string path) {
  close();
  path_ = std::move(path);
  // Without CURRENT, what a crash leaves of the rest is never mistaken for an index.
  SC_TRY(util::remove_file(path_ + "/CURRENT"));
  SC_TRY(util::make_directory(path_));
  SC_TRY(util::sync_directory(path_));
  Status removed;
  SC_TRY(util::list_directory(path_, [&](std::string_view name) {
    if (removed) {
      removed = util::remove_file(path_ + "/" + std::string(name));
    }
  }));
  SC_TRY(std::move(removed));
  SC_TRY(util::sync_directory(path_));
  corrupt_ = false;
  may_create_ = true;
  (void)open();
  return {};
}

Result<std::optional<std::string>> Database::get(std::string_view key) const {
  const auto db = borrow();
  if (db == nullptr) {
    return closed();
  }
  std::string value;
  const rocksdb::Status status = db->Get({}, key, &value);
  if (status.IsNotFound()) {
    return std::nullopt;
  }
  SC_TRY(check(status, "read"));
  return value;
}

Status Database::scan(std::string_view begin, std::string_view end, const Visit& visit) const {
  const auto db = borrow();
  if (db == nullptr) {
    return closed();
  }
  const rocksdb::Slice upper_bound(end);
  rocksdb::ReadOptions options;
  options.iterate_upper_bound = &upper_bound;
  options.fill_cache = false;  // what is scanned is read once
  const std::unique_ptr<rocksdb::Iterator> cursor(db->NewIterator(options));
  for (cursor->Seek(begin); cursor->Valid(); cursor->Next()) {
    SC_ASSIGN(const bool goes_on, visit(cursor->key().ToStringView(), cursor->value().ToStringView()));
    if (!goes_on) {
      break;
    }
  }
  return check(cursor->status(), "read");
}

Status Database::write(std::span<const IndexChange> changes, bool sync) {
  if (!writable_) {
    return closed();
  }
  rocksdb::WriteBatch batch;
  for (const auto& [kind, key, value] : changes) {
    SC_TRY(check(kind == IndexChange::Put      ? batch.Put(key, value)
                 : kind == IndexChange::Delete ? batch.Delete(key)
                                               : batch.DeleteRange(key, value),
                 "write"));
  }
  if (!changes.empty()) {
    const uint64_t one = 1;
    const uint64_t number = ++batches_;
    SC_TRY(check(batch.Put(kBatchNumberKey, bytes_of(number)), "write"));
    SC_TRY(check(batch.Merge(kBatchSumKey, bytes_of(one)), "write"));
  }
  rocksdb::WriteOptions options;
  options.sync = sync;  // SyncWAL() would abort after a failed append
  Status status = check(borrow()->Write(options, &batch), "write");
  if (!status) {
    writable_ = false;
  }
  return status;
}

void Database::compact() {
  if (const auto db = borrow();
      db != nullptr && writable_ && !check(db->CompactRange({}, nullptr, nullptr), "compact")) {
    writable_ = false;
  }
}

}  // namespace statecache::store
