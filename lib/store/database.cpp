#include "store/database.h"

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
#include <mutex>

#include "store/files.h"
#include "util/fail.h"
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
  table.block_cache = rocksdb::NewLRUCache(2 * write_buffer_bytes, 2);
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
    : path_(std::move(path)), write_buffer_bytes_(write_buffer_bytes) {}

Database::~Database() = default;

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

Status Database::open() {
  const std::unique_lock lock(mutex_);
  return open_locked();
}

Status Database::open_for_reading() {
  const std::unique_lock lock(mutex_);
  SC_TRY(check(open_db(make_options(write_buffer_bytes_, false), path_, true, db_), "open"));
  return check_batches();
}

Status Database::check_batches() {
  const auto read = [&](std::string_view key) -> Result<uint64_t> {
    std::string value;
    const rocksdb::Status status = db_->Get({}, key, &value);
    SC_TRY(status.IsNotFound() ? Status() : check(status, "read"));
    uint64_t number = 0;
    std::memcpy(&number, value.data(), std::min(value.size(), sizeof number));
    return number;
  };
  SC_ASSIGN(batches_, read(kBatchNumberKey));
  SC_ASSIGN(const uint64_t found, read(kBatchSumKey));
  return found == batches_ ? Status()
                           : check(rocksdb::Status::Corruption("it has lost earlier writes"), "open");
}

Status Database::open_locked() {
  writable_ = false;
  db_.reset();
  Status status = check(open_db(make_options(write_buffer_bytes_, may_create_), path_, false, db_), "open");
  if (status) {
    status = check_batches();
  }
  if (status) {
    writable_ = true;
    may_create_ = false;
  } else if (!corrupt_) {
    db_.reset();
    // Its failure is no sign of corruption: a full disk may have kept the index from being created.
    open_db(make_options(write_buffer_bytes_, false), path_, true, db_).PermitUncheckedError();
  }
  return status;
}

Status Database::reset() {
  const std::unique_lock lock(mutex_);
  writable_ = false;
  db_.reset();
  // Without CURRENT, what a crash leaves of the rest is never mistaken for an index.
  SC_TRY(remove_file(path_ + "/CURRENT"));
  SC_TRY(make_directory(path_));
  SC_TRY(sync_directory(path_));
  Status removed;
  SC_TRY(list_directory(path_, [&](std::string_view name) {
    if (removed) {
      removed = remove_file(path_ + "/" + std::string(name));
    }
  }));
  SC_TRY(std::move(removed));
  SC_TRY(sync_directory(path_));
  corrupt_ = false;
  may_create_ = true;
  (void)open_locked();
  return {};
}

Result<std::optional<std::string>> Database::get(std::string_view key) const {
  const std::shared_lock lock(mutex_);
  if (!db_) {
    return closed();
  }
  std::string value;
  const rocksdb::Status status = db_->Get({}, key, &value);
  if (status.IsNotFound()) {
    return std::nullopt;
  }
  SC_TRY(check(status, "read"));
  return value;
}

Status Database::scan(std::string_view begin, std::string_view end,
                      const std::function<bool(std::string_view, std::string_view)>& visit) const {
  const std::shared_lock lock(mutex_);
  if (!db_) {
    return closed();
  }
  const rocksdb::Slice upper_bound(end);
  rocksdb::ReadOptions options;
  options.iterate_upper_bound = &upper_bound;
  const std::unique_ptr<rocksdb::Iterator> cursor(db_->NewIterator(options));
  cursor->Seek(begin);
  while (cursor->Valid() && visit(cursor->key().ToStringView(), cursor->value().ToStringView())) {
    cursor->Next();
  }
  return check(cursor->status(), "read");
}

Status Database::write(const Changes& changes, bool sync) {
  const std::shared_lock lock(mutex_);
  if (!writable_) {
    return closed();
  }
  rocksdb::WriteBatch batch;
  for (const auto& [key, value] : changes) {
    SC_TRY(check(value ? batch.Put(key, *value) : batch.Delete(key), "write"));
  }
  if (!changes.empty()) {
    const uint64_t one = 1;
    const uint64_t number = ++batches_;
    SC_TRY(check(batch.Put(kBatchNumberKey, bytes_of(number)), "write"));
    SC_TRY(check(batch.Merge(kBatchSumKey, bytes_of(one)), "write"));
  }
  rocksdb::WriteOptions options;
  options.sync = sync;  // SyncWAL() would abort after a failed append
  Status status = check(db_->Write(options, &batch), "write");
  if (!status) {
    writable_ = false;
  }
  return status;
}

void Database::compact() {
  const std::shared_lock lock(mutex_);
  if (writable_ && !check(db_->CompactRange({}, nullptr, nullptr), "compact")) {
    writable_ = false;
  }
}

}  // namespace statecache::store
