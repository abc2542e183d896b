// Finds the objects that would give a prompt its longest hit. Thread-safe.
#pragma once

#include "remote/bucket/shared_objects.h"
#include "store/transfer/importer.h"

namespace statecache::remote {

constexpr size_t kMaxEndFolders = 16;  // how many blocks back a checkpoint is looked for

struct Question {
  const View& view;
  const Manifest& manifest;
  const store::KeyedPrompt& prompt;  // not empty
  uint64_t max_tokens = 0;           // at most its length
  uint32_t align = 1;
  store::LocalPrefix local;
  uint64_t max_blocks = UINT64_MAX;  // the bucket's next one is void
};

struct Plan {
  store::Range blocks;  // by number
  std::string end;      // an object's name, or empty
  uint64_t tokens = 0;  // the least that they add up to
};

// Empty if the bucket has nothing better than the store.
Result<Plan> search(SharedObjects& shared, const Question& question);

// Of the prefix of that many whole blocks.
Digest key_of_blocks(const store::KeyedPrompt& prompt, uint64_t count);

}  // namespace statecache::remote
