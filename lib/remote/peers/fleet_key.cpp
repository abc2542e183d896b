#include "remote/peers/fleet_key.h"

#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include <memory>

#include "protocol/credential_file.h"
#include "util/fail.h"
#include "util/text.h"

namespace statecache::peers {
namespace {

constexpr int kNonceBytes = 12;
constexpr int kTagBytes = 16;
static_assert(FleetKey::kHeadBytes == kNonceBytes + kTagBytes);

enum Direction : int { Decrypt = 0, Encrypt = 1 };

// AES-256-GCM, in place, on a nonce, a tag and a text.
bool transform(const Digest& key, Direction direction, std::string& sealed) {
  const std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> owner(EVP_CIPHER_CTX_new(),
                                                                         EVP_CIPHER_CTX_free);
  EVP_CIPHER_CTX* context = owner.get();
  auto* nonce = reinterpret_cast<unsigned char*>(sealed.data());
  unsigned char* tag = nonce + kNonceBytes;
  unsigned char* text = tag + kTagBytes;
  int written = 0;
  return context != nullptr && (direction == Decrypt || RAND_bytes(nonce, kNonceBytes) == 1) &&
         EVP_CipherInit_ex(context, EVP_aes_256_gcm(), nullptr, key.data(), nonce, direction) == 1 &&
         EVP_CipherUpdate(context, text, &written, text,
                          static_cast<int>(sealed.size() - FleetKey::kHeadBytes)) == 1 &&
         (direction == Encrypt || EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_GCM_SET_TAG, kTagBytes, tag) == 1) &&
         EVP_CipherFinal_ex(context, text + written, &written) == 1 &&
         (direction == Decrypt || EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_GCM_GET_TAG, kTagBytes, tag) == 1);
}

}  // namespace

Result<FleetKey> FleetKey::read(const std::string& path) {
  auto secret = protocol::read_token(path);
  if (!secret) {
    return util::invalid("directory_secret_file: {}", secret.error().message);
  }
  if (secret->size() < kMinSecretBytes) {
    return util::invalid(
        "the secret in {} has {} characters, expected at least {}; `openssl rand -hex 32` makes one",
        util::quote(path), secret->size(), kMinSecretBytes);
  }
  return FleetKey(*std::move(secret));
}

Digest FleetKey::hash(std::string_view purpose, util::Bytes subject) const {
  const std::string message = std::string(purpose).append(1, '\0').append(util::as_text(subject));
  Digest digest{};
  if (HMAC(EVP_sha256(), secret_.data(), static_cast<int>(secret_.size()),
           reinterpret_cast<const unsigned char*>(message.data()), message.size(), digest.data(),
           nullptr) == nullptr) {
    throw std::bad_alloc();
  }
  return digest;
}

std::string FleetKey::name(std::string_view purpose, util::Bytes subject, size_t bytes) const {
  const Digest digest = hash(purpose, subject);
  return util::to_hex(std::as_bytes(std::span(digest)).first(bytes));
}

Result<std::string> FleetKey::seal(std::string_view name, std::string_view text) const {
  std::string sealed = std::string(kHeadBytes, '\0').append(text);
  if (!transform(hash("seal", util::as_bytes(name)), Encrypt, sealed)) {
    return util::fail(ErrorCode::Internal, "OpenSSL can't encrypt with AES-256-GCM");
  }
  return sealed;
}

Result<std::string> FleetKey::unseal(std::string_view name, std::string_view sealed) const {
  std::string text(sealed);
  if (text.size() < kHeadBytes || !transform(hash("seal", util::as_bytes(name)), Decrypt, text)) {
    return util::fail(ErrorCode::Damaged, "it wasn't written with this fleet's secret");
  }
  return text.substr(kHeadBytes);
}

}  // namespace statecache::peers
