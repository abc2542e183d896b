// GoogleTest assertions on a Result.
#pragma once

#include <gtest/gtest.h>

#include <string_view>

#include "statecache/error.h"
#include "support/must.h"

namespace statecache::test {

// EXPECT_TRUE(fails(result, ErrorCode::InvalidArgument, "axis 1"))
template <class T>
::testing::AssertionResult fails(const Result<T>& result, ErrorCode code, std::string_view text = "") {
  if (result) {
    return ::testing::AssertionFailure() << "it succeeded";
  }
  const Error& error = result.error();
  if (error.code != code || error.message.find(text) == std::string::npos) {
    return ::testing::AssertionFailure()
           << "it failed with " << to_string(error.code) << ": " << error.message;
  }
  return ::testing::AssertionSuccess();
}

}  // namespace statecache::test
