// Brings what the bucket has of a lookup into the store. Thread-safe.
#pragma once

#include "remote/download.h"

namespace statecache::remote {

// Each calls `searched` whenever it knows what to download.
Status fetch_prefix(Context& context, Downloads& downloads, const std::string& namespace_name,
                    const store::LookupRequest& request, const std::function<void()>& searched);
Status fetch_blocks(Context& context, Downloads& downloads, const store::ModelNamespace& scope,
                    std::span<const std::string> keys, const std::function<void()>& searched);

}  // namespace statecache::remote
