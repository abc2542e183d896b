// RocksDB behind a few calls, so that one file compiles its headers and knows its traps. Any thread may read
// and compact. One thread at a time opens, resets and writes.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "statecache/error.h"
#include "util/mutex.h"

namespace rocksdb {
class DB;
class Status;
}  // namespace rocksdb

namespace statecache::store {

struct IndexChange {
  enum Kind : uint8_t { Put, Delete, DeleteUpToValue };

  Kind kind = Put;
  std::string key;
  std::string value;
};

// Corruption is reported as ErrorCode::Damaged.
class Database {
 public:
  // Returns whether to go on.
  using Visit = std::function<Result<bool>(std::string_view key, std::string_view value)>;

  Database(std::string path, uint64_t write_buffer_bytes);
  ~Database();

  // Opens it, or closes and opens it again. If only that fails, it is opened for reading.
  Status open();
  Status open_for_reading();
  // Closes it, deletes every file at that path, and opens an empty one there. If only the opening fails, it
  // is left unwritable.
  Status reset(std::string path);

  // False after a failed write, until open() succeeds.
  bool writable() const { return writable_; }
  // True once any call has met corruption, until reset().
  bool corrupt() const { return corrupt_; }

  Result<std::optional<std::string>> get(std::string_view key) const;
  // Visits the keys in [begin, end) in order.
  Status scan(std::string_view begin, std::string_view end, const Visit& visit) const;
  // Atomic. With `sync`, this and all earlier writes survive power loss.
  Status write(std::span<const IndexChange> changes, bool sync);
  // Gives back the room of what was deleted.
  void compact();

 private:
  // Null while it is closed.
  std::shared_ptr<rocksdb::DB> borrow() const { return db_.get(); }
  void publish(std::unique_ptr<rocksdb::DB> db);
  void close();
  Status check_batches(rocksdb::DB& db);
  Status check(const rocksdb::Status& status, std::string_view action) const;

  const uint64_t write_buffer_bytes_;
  util::Guarded<std::shared_ptr<rocksdb::DB>> db_;
  std::atomic<bool> is_open_ = false;  // until its last borrower has let go
  std::atomic<bool> writable_ = false;
  mutable std::atomic<bool> corrupt_ = false;
  // For the writing thread.
  std::string path_;
  uint64_t batches_ = 0;
  bool may_create_ = true;  // an index that vanishes later must not come back empty
};

}  // namespace statecache::store
