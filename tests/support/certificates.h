// A certificate authority for tests, whose files last as long as it does. Failures throw.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "support/files.h"

namespace statecache::test {

struct CertificateOptions {
  std::string names = "DNS:localhost,IP:127.0.0.1";
  bool expired = false;
  std::string passphrase;  // of the key
};

// The paths of PEM files.
struct Identity {
  std::string certificate;
  std::string key;

  std::vector<std::string> flags() const { return {"--tls-certificate", certificate, "--tls-key", key}; }
};

class Authority {
 public:
  // With a parent it is an intermediate one, and what it issues comes with its own certificate.
  explicit Authority(const Authority* parent = nullptr);
  ~Authority();

  std::string file() const { return dir_.path("ca.pem"); }
  Identity issue(const CertificateOptions& options = {});

 private:
  struct Signer;

  TempDir dir_;
  std::unique_ptr<Signer> signer_;
  std::string chain_;
  int issued_ = 0;
};

}  // namespace statecache::test
