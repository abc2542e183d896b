// Begins puts: it checks them, finds what is stored, plans their files and reserves the space. It owns no
// state. Thread-safe.
#pragma once

#include "statecache/admission.h"
#include "store/write/publisher.h"
#include "store/write/put_writer.h"

namespace statecache::store {

class Puts {
 public:
  // It borrows them all.
  Puts(const SharedSettings& settings, StoredExtents& extents, SpaceBudget& budget, FileAllocator& allocator,
       Publisher& publisher, SharedCounters& counters)
      : settings_(settings),
        extents_(extents),
        budget_(budget),
        allocator_(allocator),
        publisher_(publisher),
        counters_(counters) {}

  // As in Store.
  Result<std::unique_ptr<Put>> begin(const Caller& caller, const Manifest& manifest, PutSubject subject,
                                     std::span<const model::Offer> offers, const Terms& terms);
  Result<std::unique_ptr<Put>> begin_blocks(const Caller& caller, const Manifest& manifest,
                                            std::span<const model::BlockName> blocks, const Terms& terms);
  Result<Admission> admit(const Caller& caller, const Manifest& manifest, const CaptureRequestShape& request);

 private:
  class OpenPut;
  class PromptPut;
  class BatchPut;

  Error too_large(const std::string& namespace_name, uint64_t tokens, uint64_t bytes, const Room& room,
                  uint64_t fitting) const;

  const SharedSettings& settings_;
  StoredExtents& extents_;
  SpaceBudget& budget_;
  FileAllocator& allocator_;
  Publisher& publisher_;
  SharedCounters& counters_;
};

}  // namespace statecache::store
