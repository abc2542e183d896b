// Collects the prefixes that lookups and puts use, and writes a use log of their objects now and then, on a
// thread of its own. A log that fails is lost, which only makes `gc` choose worse. Thread-safe.
#pragma once

#include "remote/bucket/shared_objects.h"
#include "remote/bucket/use_log.h"
#include "util/worker_thread.h"

namespace statecache::remote {

class UseRecorder {
 public:
  // It borrows both.
  UseRecorder(SharedObjects& shared, store::Exporter& store) : shared_(shared), store_(store) {}
  ~UseRecorder() { is_stopping_ = true; }

  void start(std::chrono::milliseconds interval);

  // For the prefixes of one request, in its order. It touches only memory.
  void note(std::span<const store::PrefixRef> prefixes);
  // Writes what was noted, and waits for that.
  Status flush();

 private:
  struct Note {
    store::PrefixRef prefix;
    int64_t used_us = 0;
    uint32_t place = 0;  // in its request, which is all that orders keyed blocks without parents
  };
  using Uses = std::unordered_map<uint64_t, Use>;  // by id

  Status write_log();
  // These keep the uses that are there already, so the latest note must come first.
  Status add_prompt(const Note& note, Uses& uses);
  Status add_keyed_block(const Note& note, Uses& uses);

  SharedObjects& shared_;
  store::Exporter& store_;
  util::Guarded<std::unordered_map<uint64_t, Note>> notes_;  // by a hash of the prefix
  std::atomic<bool> is_stopping_ = false;
  util::WorkerThread thread_;  // last, so that it ends first
};

}  // namespace statecache::remote
