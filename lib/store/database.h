// RocksDB behind a few calls, so that one file compiles its headers and knows its traps. Thread-safe.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <shared_mutex>
#include <string>
#include <string_view>

#include "statecache/error.h"

namespace rocksdb {
class DB;
class Status;
}  // namespace rocksdb

namespace statecache::store {

// A value for each key, or nothing to delete it.
using Changes = std::map<std::string, std::optional<std::string>, std::less<>>;

// Corruption is reported as ErrorCode::Damaged.
class Database {
 public:
  Database(std::string path, uint64_t write_buffer_bytes);
  ~Database();

  // Opens it, or closes and opens it again. If only that fails, it is opened for reading.
  Status open();
  Status open_for_reading();
  // Deletes every file of it, and opens it empty. If only the opening fails, it is left unwritable.
  Status reset();

  // False after a failed write, until open() succeeds.
  bool writable() const { return writable_; }
  // True once any call has met corruption, until reset().
  bool corrupt() const { return corrupt_; }

  Result<std::optional<std::string>> get(std::string_view key) const;
  // Visits the keys in [begin, end) in order, while `visit` returns true.
  Status scan(std::string_view begin, std::string_view end,
              const std::function<bool(std::string_view key, std::string_view value)>& visit) const;
  // Atomic. With `sync`, this and all earlier writes survive power loss. Calls must not overlap.
  Status write(const Changes& changes, bool sync);
  // Gives back the room of what was deleted.
  void compact();

 private:
  Status open_locked();
  Status check_batches();
  Status check(const rocksdb::Status& status, std::string_view action) const;

  const std::string path_;
  const uint64_t write_buffer_bytes_;
  mutable std::shared_mutex mutex_;  // exclusive only to replace db_
  std::unique_ptr<rocksdb::DB> db_;
  std::atomic<uint64_t> batches_ = 0;
  bool may_create_ = true;  // an index that vanishes later must not come back empty
  std::atomic<bool> writable_ = false;
  mutable std::atomic<bool> corrupt_ = false;
};

}  // namespace statecache::store
