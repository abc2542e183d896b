// Turns PEM files into OpenSSL's settings.
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <vector>

#include "protocol/address.h"
#include "protocol/credential_file.h"
#include "tls/openssl_use.h"
#include "tls/tls.h"
#include "util/ca_bundle.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::protocol {
namespace {

constexpr size_t kMaxPemBytes = 1 << 20;
constexpr std::string_view kCertificate = "the TLS certificate";
constexpr std::string_view kKey = "the TLS key";
constexpr std::string_view kAuthorities = "the TLS CA file";

// AES-128 first, as the fastest where the processor has instructions for it.
constexpr const char* kTls13Ciphers =
    "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256";
constexpr const char* kTls12Ciphers = "ECDHE+AESGCM:ECDHE+CHACHA20";

using Certificate = std::unique_ptr<X509, decltype(&::X509_free)>;
using Input = std::unique_ptr<BIO, decltype(&::BIO_free)>;

Result<TlsFiles::File> read_file(std::string_view what, const std::string& path) {
  TlsFiles::File file{.path = path};
  if (!path.empty()) {
    SC_ASSIGN(file.content, read_credential_file(what, path, kMaxPemBytes));
  }
  return file;
}

Error bad_file(std::string_view what, const TlsFiles::File& file, std::string_view fault) {
  return util::invalid("{} '{}' {}", what, util::printable(file.path), fault);
}

Input input_of(const TlsFiles::File& file) {
  return {::BIO_new_mem_buf(file.content.data(), static_cast<int>(file.content.size())), ::BIO_free};
}

// Without it, OpenSSL would ask at the terminal.
int refuse_passphrase(char* /*buffer*/, int /*size*/, int /*is_writing*/, void* was_asked) {
  *static_cast<bool*>(was_asked) = true;
  return -1;
}

Result<std::vector<Certificate>> certificates_in(std::string_view what, const TlsFiles::File& file) {
  const Input input = input_of(file);
  std::vector<Certificate> certificates;
  bool was_asked = false;
  while (X509* next = ::PEM_read_bio_X509(input.get(), nullptr, refuse_passphrase, &was_asked)) {
    certificates.emplace_back(next, ::X509_free);
  }
  if (ERR_GET_REASON(::ERR_peek_last_error()) != PEM_R_NO_START_LINE && !file.content.empty()) {
    return bad_file(what, file, "holds a certificate that is damaged or cut short");
  }
  ::ERR_clear_error();
  if (certificates.empty()) {
    return bad_file(what, file, "holds no PEM certificate");
  }
  return certificates;
}

Status use_identity(const OpenSslUse& use, SSL_CTX* context, const TlsFiles& files) {
  SC_ASSIGN(const std::vector<Certificate> chain, certificates_in(kCertificate, files.certificate));
  bool was_asked = false;
  const std::unique_ptr<EVP_PKEY, decltype(&::EVP_PKEY_free)> key(
      ::PEM_read_bio_PrivateKey(input_of(files.key).get(), nullptr, refuse_passphrase, &was_asked),
      ::EVP_PKEY_free);
  if (key == nullptr) {
    return bad_file(kKey, files.key,
                    was_asked ? "is protected by a passphrase; `openssl pkey` writes a copy without one"
                              : "holds no PEM private key");
  }
  if (::X509_check_private_key(chain.front().get(), key.get()) != 1) {
    return bad_file(
        kKey, files.key,
        fmt::format("doesn't match the first certificate in '{}'", util::printable(files.certificate.path)));
  }
  ::ERR_clear_error();
  bool is_taken = ::SSL_CTX_use_certificate(context, chain.front().get()) == 1 &&
                  ::SSL_CTX_use_PrivateKey(context, key.get()) == 1;
  for (size_t i = 1; is_taken && i < chain.size(); ++i) {
    is_taken = SSL_CTX_add1_chain_cert(context, chain[i].get()) == 1;
  }
  return is_taken ? Status() : bad_file(kCertificate, files.certificate, "can't be used: " + use.reason());
}

Status trust(const OpenSslUse& use, SSL_CTX* context, const TlsFiles::File& file) {
  SC_ASSIGN(const std::vector<Certificate> authorities, certificates_in(kAuthorities, file));
  X509_STORE* store = ::SSL_CTX_get_cert_store(context);
  for (const Certificate& authority : authorities) {
    if (::X509_STORE_add_cert(store, authority.get()) != 1) {
      return bad_file(kAuthorities, file, "can't be used: " + use.reason());
    }
  }
  // The file may name an intermediate authority, so as to trust only what that one signs.
  ::X509_STORE_set_flags(store, X509_V_FLAG_PARTIAL_CHAIN);
  return {};
}

// A failure leaves nothing trusted, which the handshake then reports.
void trust_system(SSL_CTX* context) {
  ::SSL_CTX_set_default_verify_paths(context);
  if (!environment("SSL_CERT_FILE").empty() || !environment("SSL_CERT_DIR").empty()) {
    return;
  }
  const char* built_in = ::X509_get_default_cert_file();
  if (const char* bundle = util::find_ca_bundle(built_in); bundle != nullptr && bundle != built_in) {
    ::SSL_CTX_load_verify_file(context, bundle);
  }
}

bool choose_protocol(SSL_CTX* context) {
  // Connections last, so resuming would save little, and it would skip the check of a certificate.
  ::SSL_CTX_set_options(context, SSL_OP_NO_TICKET | SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_COMPRESSION);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  ::SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE);
  // The system's policy may ask for more.
  const bool has_version = SSL_CTX_get_min_proto_version(context) >= TLS1_2_VERSION ||
                           SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION) == 1;
  return has_version && ::SSL_CTX_set_ciphersuites(context, kTls13Ciphers) == 1 &&
         ::SSL_CTX_set_cipher_list(context, kTls12Ciphers) == 1;
}

}  // namespace

Result<TlsFiles> TlsFiles::read(const std::string& certificate, const std::string& key,
                                const std::string& authorities) {
  if (certificate.empty() != key.empty()) {
    return util::invalid("tls_certificate and tls_key go together, but only {} is set",
                         key.empty() ? "tls_certificate" : "tls_key");
  }
  TlsFiles files;
  SC_ASSIGN(files.certificate, read_file(kCertificate, certificate));
  SC_ASSIGN(files.key, read_file(kKey, key));
  SC_ASSIGN(files.authorities, read_file(kAuthorities, authorities));
  return files;
}

Result<std::shared_ptr<const TlsContext>> TlsContext::make(TlsRole role, TlsFiles files) {
  const OpenSslUse use;
  SC_TRY(use.check());
  const std::shared_ptr<TlsContext> made(new TlsContext(std::move(files)));
  const bool is_client = role == TlsRole::Client;
  SSL_CTX* context = made->context_ =
      ::SSL_CTX_new(is_client ? ::TLS_client_method() : ::TLS_server_method());
  if (context == nullptr || !choose_protocol(context)) {
    return util::fail(ErrorCode::Internal, "can't set TLS up: {}", use.reason());
  }
  if (!made->files_.certificate.path.empty()) {
    SC_TRY(use_identity(use, context, made->files_));
  }
  if (!made->files_.authorities.path.empty()) {
    SC_TRY(trust(use, context, made->files_.authorities));
  } else if (is_client) {
    trust_system(context);
  } else {
    return made;
  }
  ::SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  return made;
}

TlsContext::~TlsContext() {
  if (const OpenSslUse use; use.check()) {
    ::SSL_CTX_free(context_);
  }
}

bool TlsContext::has_expired() const {
  const OpenSslUse use;
  const X509* certificate = use.check() ? ::SSL_CTX_get0_certificate(context_) : nullptr;
  return certificate != nullptr && ::X509_cmp_current_time(::X509_get0_notAfter(certificate)) < 0;
}

}  // namespace statecache::protocol
