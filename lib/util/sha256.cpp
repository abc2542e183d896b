#include "util/sha256.h"

#include <openssl/evp.h>

#include <new>

namespace statecache::util {
namespace {

// With the built-in provider, these calls fail only for want of memory.
void require(bool succeeded) {
  if (!succeeded) {
    throw std::bad_alloc();
  }
}

}  // namespace

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  require(context_ != nullptr);
  start();
}

void Sha256::start() {
  // Fetched once: EVP_sha256() would look the algorithm up, under a lock, for every digest.
  static const EVP_MD* const algorithm = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  require(EVP_DigestInit_ex2(context_.get(), algorithm, nullptr) == 1);
}

Sha256& Sha256::raw(Bytes bytes) {
  require(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
  return *this;
}

Sha256& Sha256::number(uint64_t value) {
  return raw(std::as_bytes(std::span(&value, 1)));
}

std::array<uint8_t, 32> Sha256::finish() {
  std::array<uint8_t, 32> digest{};
  require(EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr) == 1);
  start();
  return digest;
}

}  // namespace statecache::util
