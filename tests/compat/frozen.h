// The fixtures that a released version wrote; README.md describes them. Failures throw.
#pragma once

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <string>

#include "support/daemon.h"

namespace statecache::test {

using Json = nlohmann::json;

std::string sha256_hex(std::string_view bytes);

// Its parameter is a folder's name. The daemon has a copy of that folder's store, and isn't started.
class Frozen : public ::testing::TestWithParam<std::string> {
 protected:
  Frozen();

  static std::string path_of(const std::string& name);
  static Json json_of(const std::string& name);
  static Manifest manifest_of(const std::string& name);
  static Prompt prompt_of(const Json& read);

  // Makes one of the lookups in reads.json, and compares all that it gives.
  static void expect_read(const std::string& address, const Json& read);
  // Every read, and the pin.
  void expect_store() const;

  Daemon daemon_;
};

}  // namespace statecache::test
