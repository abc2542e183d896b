// Bounds on what a manifest or a prompt may hold.
#pragma once

#include <cstddef>
#include <cstdint>

namespace statecache::model {

constexpr size_t kMaxManifestBytes = 4 << 20;
constexpr size_t kMaxJsonDepth = 32;
constexpr size_t kMaxTensors = 4096;  // after `layers` is expanded
constexpr size_t kMaxRank = 8;
constexpr size_t kMaxNameBytes = 256;   // tensors, namespaces and clients
constexpr size_t kMaxTextBytes = 4096;  // a label, an identity string or a value of `extra`
constexpr size_t kMaxExtraEntries = 256;
constexpr size_t kMaxPrecisionCaps = 256;
constexpr size_t kMaxPrecisionRules = 4096;
constexpr size_t kMaxObservationRank = 32;
constexpr uint32_t kMaxBatch = 1024;
constexpr uint32_t kMaxBlockTokens = 65536;
constexpr uint64_t kMaxPromptTokens = 1 << 23;  // counted over the whole batch
constexpr size_t kMaxSaltBytes = 1024;
constexpr size_t kMaxMarks = 1 << 17;
constexpr size_t kMaxMarkDigestBytes = 256;
constexpr size_t kMaxBlockKeyBytes = 1024;
constexpr size_t kMaxBlockKeys = 1024;  // in one message
constexpr size_t kMaxLookupManifests = 64;
constexpr uint64_t kMaxTensorBytes = uint64_t{1} << 48;  // at any prefix length, so that sums can't overflow

}  // namespace statecache::model
