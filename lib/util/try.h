// Early returns for Result.
#pragma once

#include <utility>

#include "statecache/error.h"

// Returns the error of a failed Result from the enclosing function.
#define SC_TRY(expression)                           \
  do {                                               \
    if (auto sc_result = (expression); !sc_result) { \
      return sc_result.error();                      \
    }                                                \
  } while (false)

// The same, and moves the value into `target`, which may be a declaration.
#define SC_ASSIGN(target, expression) SC_ASSIGN_AS(SC_JOIN(sc_result_, __LINE__), target, expression)

#define SC_ASSIGN_AS(result, target, expression) \
  auto result = (expression);                    \
  if (!(result)) {                               \
    return (result).error();                     \
  }                                              \
  target = *std::move(result)
#define SC_JOIN(a, b) SC_JOIN_EXPANDED(a, b)
#define SC_JOIN_EXPANDED(a, b) a##b
