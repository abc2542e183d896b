#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string_view>

#include "util/bytes.h"

struct evp_md_ctx_st;

namespace statecache::util {

// SHA-256 over fields that can't run into each other. For one thread at a time.
class Sha256 {
 public:
  Sha256();

  Sha256& raw(Bytes bytes);
  Sha256& number(uint64_t value);  // 8 bytes, little-endian
  Sha256& field(Bytes bytes) { return number(bytes.size()).raw(bytes); }
  Sha256& field(std::string_view text) { return field(as_bytes(text)); }

  // Returns the digest and starts anew.
  std::array<uint8_t, 32> finish();

 private:
  void start();

  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

}  // namespace statecache::util
