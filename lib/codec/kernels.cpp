#include "codec/kernels.h"

#include <vector>

namespace statecache::codec {

std::span<const KernelSet> supported_kernels() {
  // Never destroyed: an engine's threads may still be reading while the process exits.
  static const auto* const sets = new std::vector<KernelSet>{reference_kernels()};
  return *sets;
}

}  // namespace statecache::codec
