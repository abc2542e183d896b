// Shorthands for the model's tests.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>
#include <string>
#include <string_view>

#include "statecache/manifest.h"
#include "util/fail.h"

namespace statecache::test {

using testing::ElementsAre;
using testing::HasSubstr;

// Fails the test with the error's message, if there is one.
template <class T, class E>
T must(Result<T, E> result) {
  if (!result) {
    throw std::runtime_error(result.error().message);
  }
  return *std::move(result);
}

template <class T, class E>
std::string message_of(const Result<T, E>& result) {
  return result ? "no error" : result.error().message;
}

// `fields` are further top-level fields, each with a comma after it.
inline std::string manifest_json(std::string_view tensors, std::string_view fields = "") {
  return fmt::format(R"({{"version": 1, "identity": {{"weights": "w"}}, {} "tensors": [{}]}})", fields,
                     tensors);
}

inline Manifest manifest_of(std::string_view tensors, std::string_view fields = "") {
  return must(Manifest::parse(manifest_json(tensors, fields)));
}

// `fields` are further fields, each with a comma before it.
inline std::string tensor_json(std::string_view name, std::string_view role, std::string_view dtype,
                               std::string_view axes, std::string_view fields = "") {
  return fmt::format(R"({{"name": "{}", "role": "{}", "dtype": "{}", "shape": [{}]{}}})", name, role, dtype,
                     axes, fields);
}

}  // namespace statecache::test
