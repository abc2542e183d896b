// The value types as JSON text, spelled as in a manifest. Safe to call from any thread.
#pragma once

#include <string>
#include <string_view>

#include "statecache/cache_type.h"
#include "statecache/capture_shape.h"
#include "statecache/dimension.h"
#include "statecache/error.h"
#include "statecache/precision.h"

namespace statecache {

std::string to_json(StateTensorDimension dimension);
std::string to_json(CacheQuantType type);
std::string to_json(KvStorage storage);
std::string to_json(const LinearFormats& formats);
std::string to_json(const ServePrecision& precision);
std::string to_json(CapturePhase phase);
std::string to_json(const ObservationPoint& point);
std::string to_json(const CaptureRequestShape& request);

// Defined for each type above. It is as strict as Manifest::parse.
template <class Value>
Result<Value> from_json(std::string_view json);

}  // namespace statecache
