// Where the system keeps its certificate authorities. Safe to call from any thread.
#pragma once

#include <unistd.h>

#include <initializer_list>

namespace statecache::util {

// The library's own default if that exists, or else the first usual path that does; null if none does. A
// wheel's libcurl and OpenSSL know only the path of the distribution that built them.
inline const char* find_ca_bundle(const char* built_in) {
  for (const char* path : {built_in,
                           "/etc/ssl/certs/ca-certificates.crt",                 // Debian, Arch
                           "/etc/pki/tls/certs/ca-bundle.crt",                   // Red Hat, Amazon Linux
                           "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  // Fedora
                           "/etc/ssl/ca-bundle.pem",                             // SUSE
                           "/etc/ssl/cert.pem"}) {
    if (path != nullptr && ::access(path, R_OK) == 0) {
      return path;
    }
  }
  return nullptr;
}

}  // namespace statecache::util
