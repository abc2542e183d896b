#include "daemon/server/tls_identity.h"

#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::daemon {
namespace {

Error expired(const protocol::TlsContext& context) {
  return util::invalid("the TLS certificate '{}' has expired",
                       util::printable(context.files().certificate.path));
}

}  // namespace

Result<std::unique_ptr<TlsIdentity>> TlsIdentity::load(const Config& config) {
  if (config.tls_certificate.empty()) {
    return nullptr;
  }
  SC_ASSIGN(protocol::TlsFiles files,
            protocol::TlsFiles::read(config.tls_certificate, config.tls_key, config.tls_client_ca));
  SC_ASSIGN(auto context, protocol::TlsContext::make(protocol::TlsRole::Server, std::move(files)));
  // No reason to stop: the Unix socket still serves, and a renewal is picked up.
  if (context->has_expired()) {
    log::warning("{}, so clients will refuse it", expired(*context).message);
  }
  return std::unique_ptr<TlsIdentity>(new TlsIdentity(std::move(context)));
}

Status TlsIdentity::renew() {
  SC_ASSIGN(protocol::TlsFiles files,
            protocol::TlsFiles::read(tried_.certificate.path, tried_.key.path, tried_.authorities.path));
  if (files == tried_) {
    return outcome_;
  }
  tried_ = files;
  auto context = protocol::TlsContext::make(protocol::TlsRole::Server, std::move(files));
  if (!context) {
    outcome_ = context.error();
  } else if ((*context)->has_expired() && !context_->has_expired()) {
    outcome_ = expired(**context);
  } else {
    outcome_ = {};
    context_ = *std::move(context);
    log::info("the TLS files changed, and new connections use them");
  }
  return outcome_;
}

std::shared_ptr<const protocol::TlsContext> TlsIdentity::refresh() {
  const std::lock_guard lock(mutex_);
  if (const Status renewed = renew(); renewed) {
    logged_.clear();
  } else if (std::exchange(logged_, renewed.error().message) != renewed.error().message) {
    log::warning("keeping the earlier TLS files: {}", logged_);
  }
  return context_;
}

}  // namespace statecache::daemon
