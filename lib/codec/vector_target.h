// Compiles the code between the two macros for STATECACHE_VECTOR_TARGET, if the source file defines it.
//
// A flag such as -mavx2 would also reach the inline functions of shared headers, and the linker could then
// hand those copies to a processor that can't run them. So no #include belongs between the macros.
#pragma once

#define STATECACHE_PRAGMA_TEXT(text) _Pragma(#text)
#define STATECACHE_PRAGMA(text) STATECACHE_PRAGMA_TEXT(text)

#if !defined(STATECACHE_VECTOR_TARGET)
#define STATECACHE_BEGIN_VECTOR_CODE
#define STATECACHE_END_VECTOR_CODE
#elif defined(__clang__)
#define STATECACHE_BEGIN_VECTOR_CODE \
  STATECACHE_PRAGMA(                 \
      clang attribute push(__attribute__((target(STATECACHE_VECTOR_TARGET))), apply_to = function))
#define STATECACHE_END_VECTOR_CODE STATECACHE_PRAGMA(clang attribute pop)
#else
#define STATECACHE_BEGIN_VECTOR_CODE \
  STATECACHE_PRAGMA(GCC push_options) STATECACHE_PRAGMA(GCC target(STATECACHE_VECTOR_TARGET))
#define STATECACHE_END_VECTOR_CODE STATECACHE_PRAGMA(GCC pop_options)
#endif

// For loops over a few vectors, which stay in registers only if the loop is gone.
#if defined(__OPTIMIZE__)
#define STATECACHE_UNROLL STATECACHE_PRAGMA(GCC unroll 16)
#else
#define STATECACHE_UNROLL
#endif
