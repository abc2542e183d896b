// The prefixes that the bucket may lack, in a file of fixed slots. It survives a kill, and isn't synced:
// power loss may cost an upload. Thread-safe. A slot is written with no lock held, by the thread that has it.
#pragma once

#include <deque>
#include <set>

#include "store/requests.h"
#include "util/files.h"
#include "util/mutex.h"

namespace statecache::remote {

constexpr size_t kMaxQueuedUploads = 16384;

class UploadQueue {
 public:
  struct Item {
    store::PrefixRef prefix;
    uint32_t slot = 0;
    uint32_t failures = 0;
    uint64_t written_objects = 0;  // by all uploads, at its last failure
  };

  // A slot that fails its checksum is free.
  Status load(const std::string& path);

  // When it is full, the oldest makes room.
  void push(const store::PrefixRef& prefix);
  // Waits for one, which stays in the file until it is finished. Nothing once stopped.
  std::optional<Item> take();
  void finish(const Item& item, bool is_dropped);
  // Queues it again after a pause, unless it keeps failing while others raise `written_objects`.
  void retry(Item item, uint64_t written_objects);
  void stop();

  size_t size() const;  // with those that are taken
  uint64_t dropped() const;

 private:
  void write_slot(uint32_t slot, std::string_view bytes);
  void free_slot(uint32_t slot, bool is_dropped);

  util::File file_;  // constant once it is loaded
  mutable util::Mutex mutex_;
  util::CondVar pushed_;
  util::CondVar stopped_;
  std::deque<Item> waiting_ SC_GUARDED_BY(mutex_);
  std::set<uint32_t> free_slots_ SC_GUARDED_BY(mutex_);  // the lowest is used first, to keep the file small
  uint32_t slots_ SC_GUARDED_BY(mutex_) = 0;
  uint64_t last_sequence_ SC_GUARDED_BY(mutex_) = 0;
  uint64_t dropped_ SC_GUARDED_BY(mutex_) = 0;
  bool stopping_ SC_GUARDED_BY(mutex_) = false;
};

}  // namespace statecache::remote
