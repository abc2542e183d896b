// Begins TLS sessions as a client. It reads its files again for each, so they can be renewed. Thread-safe.
#pragma once

#include <memory>
#include <string>

#include "tls/tls.h"

namespace statecache::client {

class TlsConnector {
 public:
  // Each is a path, or empty as in TlsFiles.
  TlsConnector(std::string authorities, std::string certificate, std::string key)
      : authorities_(std::move(authorities)), certificate_(std::move(certificate)), key_(std::move(key)) {}

  bool has_files() const { return !authorities_.empty() || !certificate_.empty() || !key_.empty(); }
  // The server's certificate must be for `host`.
  Result<std::unique_ptr<protocol::TlsSession>> begin(const std::string& host) const;

 private:
  std::string authorities_;
  std::string certificate_;
  std::string key_;
  // Made from the files as they were last read. Guarded by lock_process().
  mutable std::shared_ptr<const protocol::TlsContext> context_;
};

}  // namespace statecache::client
