// The client library runs on an engine's threads, which may flush subnormals to zero, round another way
// or trap on overflow. None of that may reach the codecs.
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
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
