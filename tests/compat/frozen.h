// The fixtures that a released version wrote; README.md describes them. Failures throw.
#pragma once

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <string>

#include "support/daemon.h"

namespace statecache::test {

using Json = nlohmann::json;

std::string sha256_hex(std::string_view bytes);

// An answer may have gained fields. A recorded "<number>" is any number, and a null is anything.
void expect_covers(const Json& answer, const Json& recorded, const std::string& place);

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

// For what the first release didn't write.
class FrozenSinceV2 : public Frozen {};

}  // namespace statecache::test
