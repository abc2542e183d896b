// A put, from its plan to its place in the tree. Thread-safe.
#pragma once

#include "store/store.h"
#include "store/syncer.h"

namespace statecache::store {

Result<std::unique_ptr<Put>> begin_put(Core& core, Syncer& syncer, const Caller& caller,
                                       const Manifest& manifest, PutSubject subject,
                                       std::span<const model::Offer> offers);

// Whether a put of that many tokens and bytes would be taken now. It evicts nothing.
Admission admit(Core& core, const Caller& caller, const Manifest& manifest, uint64_t tokens,
                PayloadSize size);

}  // namespace statecache::store
