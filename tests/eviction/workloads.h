// Made-up traffic, the same for one seed.
#pragma once

#include <algorithm>
#include <random>
#include <vector>

#include "eviction/simulator.h"

namespace statecache::test {

class Workload {
 public:
  using Ids = std::vector<uint64_t>;

  // Up to `open` conversations at once. Most end after a turn, and the longer one has lasted, the longer it
  // goes on.
  Workload& chats(size_t count, size_t open) {
    std::vector<std::pair<Ids, int>> chats(open);
    while (count-- > 0) {
      auto& [ids, turns] = chats[random_() % open];
      if (turns == 0 || random_() % 100 >= (turns == 1 ? 30U : 80U) || ids.size() > 40) {
        ids = extended({0}, 2 + random_() % 12);
        turns = 0;
      }
      ids = extended(ids, 1);
      ++turns;
      requests.push_back(ids);
    }
    return *this;
  }

  // Agents in turn, each adding to a long context until it starts again.
  Workload& agents(size_t count, size_t agents) {
    std::vector<Ids> contexts(agents);
    while (count-- > 0) {
      Ids& ids = contexts[random_() % agents];
      ids = ids.empty() || random_() % 60 == 0 ? extended({1, 2}, 10) : extended(ids, 1 + random_() % 2);
      requests.push_back(ids);
    }
    return *this;
  }

  // The same documents, again and again in one order.
  Workload& loop(size_t count, size_t documents) {
    std::vector<Ids> all(documents);
    std::ranges::generate(all, [&] { return extended({}, 10); });
    for (size_t i = 0; i < count; ++i) {
      requests.push_back(all[i % documents]);
    }
    return *this;
  }

  // A few documents get most of the questions.
  Workload& popular(size_t count, size_t documents) {
    std::vector<Ids> all(documents);
    std::ranges::generate(all, [&] { return extended({}, 10); });
    while (count-- > 0) {
      requests.push_back(extended(all[random_() % (1 + random_() % (1 + random_() % documents))], 1));
    }
    return *this;
  }

  // Adds a long prompt that never comes again after every so many requests.
  Workload& with_scan(size_t every) {
    std::vector<Ids> mixed;
    for (size_t i = 0; i < requests.size(); ++i) {
      mixed.push_back(requests[i]);
      if (i % every == 0) {
        mixed.push_back(extended({}, 50));
      }
    }
    requests = std::move(mixed);
    return *this;
  }

  eviction::Trace trace() const {
    eviction::Trace trace;
    for (const Ids& ids : requests) {
      trace.add({ids.size() * eviction::Trace::kBlockTokens}, ids);
    }
    return trace;
  }

  std::vector<Ids> requests;

 private:
  Ids extended(Ids ids, size_t blocks) {
    while (blocks-- > 0) {
      ids.push_back(next_id_++);
    }
    return ids;
  }

  std::mt19937_64 random_{1};
  uint64_t next_id_ = 100;
};

}  // namespace statecache::test
