// The client library runs on an engine's threads, which may flush subnormals to zero, round another way
// or trap on overflow. None of that may reach the codecs.
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif defined(__aarch64__)
#include <cstdint>
#else
#include <cfenv>
#endif

namespace statecache::codec {

// Gives this thread IEEE 754's defaults while it lives, then restores its modes and exception flags.
// Compilers move arithmetic across such a change, so the arithmetic must be behind an opaque call.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;

#if defined(__x86_64__)
  // <cfenv> would also save and load the x87 state, which is slow and isn't used here.
  DefaultFloatEnvironment() : saved_(_mm_getcsr()) {
    _mm_setcsr(_MM_MASK_MASK | _MM_ROUND_NEAREST);
  }
  ~DefaultFloatEnvironment() {
    _mm_setcsr(saved_);
  }

 private:
  unsigned saved_;
#elif defined(__aarch64__)
  // FE_DFL_ENV would leave two modes on: the default NaN, and Arm's other format for f16.
  DefaultFloatEnvironment() {
    asm volatile("mrs %0, fpcr; mrs %1, fpsr" : "=r"(modes_), "=r"(flags_));
    // Writing the modes can stall the processor, and the defaults are all zeros.
    if (modes_ != 0) {
      asm volatile("msr fpcr, xzr" ::: "memory");
    }
  }
  ~DefaultFloatEnvironment() {
    if (modes_ != 0) {
      asm volatile("msr fpcr, %0" ::"r"(modes_) : "memory");
    }
    asm volatile("msr fpsr, %0" ::"r"(flags_) : "memory");
  }

 private:
  uint64_t modes_ = 0;
  uint64_t flags_ = 0;
#else
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() {
    std::fesetenv(&saved_);
  }

 private:
  std::fenv_t saved_{};
#endif
};

}  // namespace statecache::codec
