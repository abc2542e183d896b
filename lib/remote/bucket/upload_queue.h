// The prefixes that the bucket may lack, in a file of fixed slots. It survives a kill, and isn't synced:
// power loss may cost an upload. Thread-safe. A slot is written with no lock held, by the thread that has it.
#pragma once

#include <deque>
#include <set>

#include "store/requests.h"
#include "util/files.h"
#include "util/mutex.h"

namespace statecache::remote {

constexpr size_t kMaxQueuedUploads = 131072;
constexpr size_t kMaxUploadBatch = 96;  // keyed blocks that are taken at once

class UploadQueue {
 public:
  struct Item {
    store::PrefixRef prefix;
    uint32_t reused_tokens = 0;  // of a prompt's put
    bool is_renewal = false;     // for a hit
    uint32_t slot = 0;
    uint32_t failures = 0;
    uint64_t written_objects = 0;  // by all uploads, at its last failure
  };

  // A slot that fails its checksum is free.
  Status load(const std::string& path);

  // When it is full, the oldest make room.
  void push(std::span<const store::PrefixRef> prefixes, uint64_t reused_tokens = 0);
  // It touches only memory, so a restart loses the renewal.
  void push_renewal(const store::PrefixRef& prefix);
  // Waits for a prompt, or for the keyed blocks that come next. They stay in the file until they are finished
  // or dropped. None once stopped. Meanwhile it logs the drops.
  std::vector<Item> take();
  void finish(const Item& item);
  void drop(const Item& item, std::string reason);
  // Queues them again after a pause, but for those that keep failing while others raise `written_objects`.
  void retry(std::vector<Item> items, uint64_t written_objects, const std::string& reason);
  void stop();

  size_t size() const;  // with those that are taken
  uint64_t dropped() const;

 private:
  void write_slot(uint32_t slot, std::string_view bytes);
  uint32_t take_slot() SC_REQUIRES(mutex_);
  void log_drops(bool is_last);

  util::File file_;  // constant once it is loaded
  mutable util::Mutex mutex_;
  util::CondVar pushed_;
  util::CondVar stopped_;
  std::deque<Item> waiting_ SC_GUARDED_BY(mutex_);
  std::set<uint32_t> free_slots_ SC_GUARDED_BY(mutex_);  // the lowest is used first, to keep the file small
  uint32_t slots_ SC_GUARDED_BY(mutex_) = 0;
  uint64_t last_sequence_ SC_GUARDED_BY(mutex_) = 0;
  uint64_t dropped_ SC_GUARDED_BY(mutex_) = 0;
  uint64_t logged_drops_ SC_GUARDED_BY(mutex_) = 0;
  std::string drop_reason_ SC_GUARDED_BY(mutex_);  // of the last
  std::chrono::steady_clock::time_point next_log_ SC_GUARDED_BY(mutex_);
  bool stopping_ SC_GUARDED_BY(mutex_) = false;
};

}  // namespace statecache::remote
