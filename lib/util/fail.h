// Builds errors.
#pragma once

#include <fmt/core.h>

#include <string_view>
#include <system_error>
#include <utility>

#include "statecache/error.h"

namespace statecache::util {

template <class... Args>
Error fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  return Error{code, fmt::format(format, std::forward<Args>(args)...)};
}

template <class... Args>
Error invalid(fmt::format_string<Args...> format, Args&&... args) {
  return fail(ErrorCode::InvalidArgument, format, std::forward<Args>(args)...);
}

// "<action>: <what the errno value means>".
inline Error os_error(ErrorCode code, std::string_view action, int number) {
  return fail(code, "{}: {}", action, std::generic_category().message(number));
}

}  // namespace statecache::util
