// Reads the values that a manifest holds.
#pragma once

#include "manifest/json_field.h"
#include "statecache/dimension.h"
#include "statecache/precision.h"

namespace statecache::model {

constexpr uint64_t kMaxInt32 = INT32_MAX;

Result<StateTensorDimension> read_dimension(const JsonField& field);
Result<ServePrecision> read_precision(const JsonField& field);

}  // namespace statecache::model
