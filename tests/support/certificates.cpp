#include "support/certificates.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <atomic>
#include <functional>
#include <stdexcept>

namespace statecache::test {
namespace {

void check(bool succeeded) {
  if (!succeeded) {
    throw std::runtime_error("OpenSSL couldn't make a certificate");
  }
}

std::string pem_of(const std::function<int(BIO*)>& write) {
  const std::unique_ptr<BIO, decltype(&::BIO_free)> output(::BIO_new(::BIO_s_mem()), ::BIO_free);
  check(write(output.get()) == 1);
  char* text = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(output.get(), &text));
  return {text, size};
}

}  // namespace

// A new key and its certificate.
struct Authority::Signer {
  // Without an issuer, it signs itself.
  Signer(const Signer* issuer, int extension_id, const std::string& extension_text, bool expired) {
    constexpr int kDaySeconds = 24 * 3600;
    static std::atomic<int> serials = 0;
    const int serial = ++serials;
    const std::string name = "test " + std::to_string(serial);
    const Signer& signer = issuer == nullptr ? *this : *issuer;
    X509* made = certificate.get();
    check(key != nullptr && made != nullptr);
    ::X509_set_version(made, X509_VERSION_3);
    ::ASN1_INTEGER_set(::X509_get_serialNumber(made), serial);
    ::X509_gmtime_adj(::X509_getm_notBefore(made), -2L * kDaySeconds);
    ::X509_gmtime_adj(::X509_getm_notAfter(made), expired ? -kDaySeconds : kDaySeconds);
    ::X509_NAME_add_entry_by_txt(::X509_get_subject_name(made), "CN", MBSTRING_ASC,
                                 reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0);
    ::X509_set_issuer_name(made, ::X509_get_subject_name(signer.certificate.get()));
    ::X509_set_pubkey(made, key.get());
    const std::unique_ptr<X509_EXTENSION, decltype(&::X509_EXTENSION_free)> extension(
        ::X509V3_EXT_conf_nid(nullptr, nullptr, extension_id, extension_text.c_str()), ::X509_EXTENSION_free);
    check(extension != nullptr && ::X509_add_ext(made, extension.get(), -1) == 1 &&
          ::X509_sign(made, signer.key.get(), ::EVP_sha256()) > 0);
  }

  std::string pem() const {
    return pem_of([&](BIO* output) { return ::PEM_write_bio_X509(output, certificate.get()); });
  }

  std::unique_ptr<EVP_PKEY, decltype(&::EVP_PKEY_free)> key{EVP_EC_gen("P-256"), ::EVP_PKEY_free};
  std::unique_ptr<X509, decltype(&::X509_free)> certificate{::X509_new(), ::X509_free};
};

Authority::Authority(const Authority* parent)
    : signer_(std::make_unique<Signer>(parent == nullptr ? nullptr : parent->signer_.get(),
                                       NID_basic_constraints, "critical,CA:TRUE", false)),
      chain_(parent == nullptr ? "" : signer_->pem() + parent->chain_) {
  write_file(file(), signer_->pem());
}

Authority::~Authority() = default;

Identity Authority::issue(const CertificateOptions& options) {
  const Signer leaf(signer_.get(), NID_subject_alt_name, options.names, options.expired);
  const std::string stem = dir_.path(std::to_string(++issued_));
  const std::string& secret = options.passphrase;
  const std::string key = pem_of([&](BIO* output) {
    return ::PEM_write_bio_PKCS8PrivateKey(
        output, leaf.key.get(), secret.empty() ? nullptr : ::EVP_aes_128_cbc(),
        secret.empty() ? nullptr : secret.data(), static_cast<int>(secret.size()), nullptr, nullptr);
  });
  write_file(stem + ".pem", leaf.pem() + chain_);
  write_file(stem + ".key", key);
  return {stem + ".pem", stem + ".key"};
}

}  // namespace statecache::test
