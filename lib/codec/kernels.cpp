#include "codec/kernels.h"

#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace statecache::codec {
namespace {

#if defined(__x86_64__)
bool has_avx2_and_f16c() {
  // The builtin also checks that the system saves the wide registers. Not every compiler's knows F16C.
  __builtin_cpu_init();
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 &&
         (ecx & bit_F16C) != 0;
}
#endif

std::vector<KernelSet> find_supported_kernels() {
  std::vector<KernelSet> sets = {reference_kernels()};
#if defined(__x86_64__)
  if (has_avx2_and_f16c()) {
    sets.push_back(avx2_kernels());
  }
#elif defined(__AARCH64EL__)
  sets.push_back(neon_kernels());
#endif
  return sets;
}

}  // namespace

std::span<const KernelSet> supported_kernels() {
  // Never destroyed: an engine's threads may still be reading while the process exits.
  static const auto* const sets = new std::vector<KernelSet>(find_supported_kernels());
  return *sets;
}

}  // namespace statecache::codec
