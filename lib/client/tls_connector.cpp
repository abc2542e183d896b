#include "client/tls_connector.h"

#include "client/process.h"
#include "util/try.h"

namespace statecache::client {

Result<std::unique_ptr<protocol::TlsSession>> TlsConnector::begin(const std::string& host) const {
  SC_ASSIGN(protocol::TlsFiles files, protocol::TlsFiles::read(certificate_, key_, authorities_));
  auto lock = lock_process();
  std::shared_ptr<const protocol::TlsContext> context = context_;
  lock.unlock();
  if (context == nullptr || context->files() != files) {
    SC_ASSIGN(context, protocol::TlsContext::make(protocol::TlsRole::Client, std::move(files)));
    // The old one is freed outside the lock, which OpenSSL's users must not hold.
    lock.lock();
    const auto old = std::exchange(context_, context);
    lock.unlock();
  }
  return protocol::TlsSession::as_client(*context, host);
}

}  // namespace statecache::client
