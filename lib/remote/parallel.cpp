#include "remote/parallel.h"

#include <mutex>
#include <thread>
#include <vector>

namespace statecache::remote {

Status without_exceptions(const std::function<Status()>& work) {
  try {
    return work();
  } catch (const std::exception& exception) {
    return Error{ErrorCode::Internal, exception.what()};
  }
}

Status in_parallel(size_t count, size_t width, const std::function<Status(size_t)>& work) {
  std::mutex mutex;
  size_t next = 0;
  Status result;
  const auto run = [&] {
    std::unique_lock lock(mutex);
    while (result && next < count) {
      const size_t index = next++;
      lock.unlock();
      Status status = without_exceptions([&] { return work(index); });
      lock.lock();
      if (result) {
        result = std::move(status);
      }
    }
  };
  // Threads cost little beside a request, and in a shared pool searches would wait behind downloads.
  std::vector<std::jthread> helpers;
  (void)without_exceptions([&] {
    while (helpers.size() + 1 < std::min(count, width)) {
      helpers.emplace_back(run);
    }
    return Status();
  });
  run();
  helpers.clear();
  return result;
}

}  // namespace statecache::remote
