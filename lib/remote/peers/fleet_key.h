// The fleet's secret. What the directory holds is hashed or sealed with it, so that nobody else can test a
// guessed prompt against it, or forge an address or a clear. docs/store-format.md specifies it. Thread-safe.
#pragma once

#include <string>

#include "statecache/manifest.h"
#include "util/bytes.h"

namespace statecache::peers {

class FleetKey {
 public:
  static constexpr size_t kMinSecretBytes = 16;
  // A sealed text starts with this many bytes that no other has.
  static constexpr size_t kHeadBytes = 28;

  static Result<FleetKey> read(const std::string& path);
  explicit FleetKey(std::string secret) : secret_(std::move(secret)) {}

  Digest hash(std::string_view purpose, util::Bytes subject) const;
  // The first bytes of that, in hex.
  std::string name(std::string_view purpose, util::Bytes subject, size_t bytes) const;

  // Encrypts the text, and ties it to its name.
  Result<std::string> seal(std::string_view name, std::string_view text) const;
  // Fails with Damaged.
  Result<std::string> unseal(std::string_view name, std::string_view sealed) const;

 private:
  std::string secret_;
};

}  // namespace statecache::peers
