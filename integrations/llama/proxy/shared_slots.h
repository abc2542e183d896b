// The free slots of a replica, held for a request of which the server picks some slots itself. As soon as the
// server shows which, the others are released. For one thread; it starts one of its own.
#pragma once

#include <thread>

#include "llama/proxy/job.h"
#include "llama/proxy/slot_saver.h"

namespace statecache::proxy {

class SharedSlots {
 public:
  // `wanted` is the number of them that the server will take.
  SharedSlots(Pool::Claims claims, const Job& job, size_t wanted)
      : claims_(std::move(claims)), job_(job), wanted_(wanted) {}
  SharedSlots(const SharedSlots&) = delete;
  SharedSlots& operator=(const SharedSlots&) = delete;
  // Releases the rest, so the request must have ended.
  ~SharedSlots();

  // Saves what the slots hold, and erases what the request mustn't meet. Call it just before sending that.
  Status offer(SlotSaver& saver);

 private:
  // Releases the slots that the server hasn't used, if it has used at least that many.
  bool release_unused(size_t least_used);

  void note_copies_placed();

  Pool::Claims claims_;
  const Job& job_;
  size_t wanted_;
  Json::array_t earlier_tasks_;  // empty if the server doesn't tell
  bool was_offered_ = false;
  bool are_all_used_ = false;
  bool makes_copies_ = false;
  std::shared_ptr<SlotCopies> unplaced_copies_;
  std::jthread watcher_;
};

}  // namespace statecache::proxy
