#include "remote/parallel.h"

#include <atomic>
#include <thread>
#include <vector>

#include "util/mutex.h"

namespace statecache::remote {

Status without_exceptions(const std::function<Status()>& work) {
  try {
    return work();
  } catch (const std::exception& exception) {
    return Error{ErrorCode::Internal, exception.what()};
  }
}

Status in_parallel(size_t count, size_t width, const std::function<Status(size_t)>& work) {
  std::atomic<size_t> next = 0;
  util::Guarded<Status> result;
  const auto run = [&] {
    for (size_t index = next++; index < count; index = next++) {
      if (const Status status = without_exceptions([&] { return work(index); }); !status) {
        next = count;
        result.with([&](Status& first) { first = first ? status : first; });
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
  return result.get();
}

}  // namespace statecache::remote
