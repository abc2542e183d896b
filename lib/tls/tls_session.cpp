// Moves one connection's bytes between a socket and OpenSSL.
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <sys/socket.h>

#include "tls/openssl_use.h"
#include "tls/tls.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::protocol {
namespace {

using Step = TlsSession::Step;

constexpr const char* kClosed = "the other side closed the connection";

// Fails unless the socket call that set errno should be made again.
Status check_errno() {
  if (errno == EAGAIN || errno == EINTR) {
    return {};
  }
  return util::os_error(ErrorCode::Unavailable, "the connection broke", errno);
}

std::string why_untrusted(int verdict, const std::string& host) {
  switch (verdict) {
    case X509_V_ERR_CERT_HAS_EXPIRED:
      return "has expired";
    case X509_V_ERR_CERT_NOT_YET_VALID:
      return "isn't valid yet; check both clocks";
    case X509_V_ERR_HOSTNAME_MISMATCH:
    case X509_V_ERR_IP_ADDRESS_MISMATCH:
      return "isn't for the name " + util::quote(host);
    case X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT:
    case X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN:
    case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT:
    case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY:
    case X509_V_ERR_UNABLE_TO_VERIFY_LEAF_SIGNATURE:
      return "is from an unknown authority";
    default:
      return fmt::format("isn't valid: {}", ::X509_verify_cert_error_string(verdict));
  }
}

// What the peer's alert says of this side's certificate. Empty for any other error.
std::string_view why_rejected(int reason) {
  switch (reason) {
    case SSL_R_SSLV3_ALERT_CERTIFICATE_EXPIRED:
      return "it has expired";
    case SSL_R_TLSV1_ALERT_UNKNOWN_CA:
      return "it is from an unknown authority";
    case SSL_R_SSLV3_ALERT_UNSUPPORTED_CERTIFICATE:
      return "it is for another purpose";
    case SSL_R_SSLV3_ALERT_BAD_CERTIFICATE:
    case SSL_R_SSLV3_ALERT_CERTIFICATE_UNKNOWN:
      return "it isn't valid for this connection, or not yet";
    default:
      return {};
  }
}

}  // namespace

Result<std::unique_ptr<TlsSession>> TlsSession::make(const TlsContext& context) {
  const OpenSslUse use;
  SC_TRY(use.check());
  std::unique_ptr<TlsSession> session(new TlsSession());
  session->ssl_ = ::SSL_new(context.context_);
  BIO* inner = nullptr;
  if (session->ssl_ == nullptr ||
      ::BIO_new_bio_pair(&inner, kBufferBytes, &session->network_, kBufferBytes) != 1) {
    return util::fail(ErrorCode::Internal, "can't start a session: {}", use.reason());
  }
  ::SSL_set_bio(session->ssl_, inner, inner);
  return session;
}

Result<std::unique_ptr<TlsSession>> TlsSession::as_client(const TlsContext& context,
                                                          const std::string& host) {
  const OpenSslUse use;
  SC_ASSIGN(std::unique_ptr<TlsSession> session, make(context));
  SSL* ssl = session->ssl_;
  ::SSL_set_connect_state(ssl);
  // A certificate has neither an IPv6 address's zone nor a name's final dot.
  std::string& name = session->host_ = host.substr(0, host.find('%'));
  if (name.ends_with('.')) {
    name.pop_back();
  }
  if (::X509_VERIFY_PARAM_set1_ip_asc(::SSL_get0_param(ssl), name.c_str()) == 1) {
    return session;
  }
  ::SSL_set_hostflags(ssl, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
  // OpenSSL takes an empty name as any name, and a leading dot as any subdomain.
  if (name.empty() || name.front() == '.' ||
      ::X509_VERIFY_PARAM_set1_host(::SSL_get0_param(ssl), name.data(), name.size()) != 1 ||
      SSL_set_tlsext_host_name(ssl, name.c_str()) != 1) {
    return util::invalid("{} isn't a host name that a certificate can be for", util::quote(host));
  }
  return session;
}

Result<std::unique_ptr<TlsSession>> TlsSession::as_server(const TlsContext& context) {
  const OpenSslUse use;
  SC_ASSIGN(std::unique_ptr<TlsSession> session, make(context));
  ::SSL_set_accept_state(session->ssl_);
  return session;
}

TlsSession::~TlsSession() {
  if (const OpenSslUse use; use.check()) {
    ::SSL_free(ssl_);
    ::BIO_free(network_);
  }
}

Error TlsSession::fault(int socket) {
  const OpenSslUse use;
  const auto first = ::ERR_peek_error();
  const int reason = ERR_GET_LIB(first) == ERR_LIB_SSL ? ERR_GET_REASON(first) : 0;
  (void)flush(socket);  // the alert that tells the peer why
  if (const auto verdict = static_cast<int>(::SSL_get_verify_result(ssl_)); verdict != X509_V_OK) {
    return util::fail(ErrorCode::Unavailable, "its certificate {}", why_untrusted(verdict, host_));
  }
  if (reason == SSL_R_TLSV13_ALERT_CERTIFICATE_REQUIRED) {
    return {ErrorCode::Refused, "a client certificate is required; set tls_certificate and tls_key"};
  }
  if (const std::string_view why = why_rejected(reason); !why.empty()) {
    return util::fail(ErrorCode::Refused, "it refused the {} certificate: {}",
                      ::SSL_is_server(ssl_) == 1 ? "daemon's" : "client", why);
  }
  if (reason == SSL_R_WRONG_VERSION_NUMBER) {
    return {ErrorCode::Protocol, "it doesn't speak TLS"};
  }
  return {ErrorCode::Unavailable, first == 0 ? kClosed : use.reason()};
}

Status TlsSession::fill(int socket) {
  char* room = nullptr;
  const int size = ::BIO_nwrite0(network_, &room);
  if (size <= 0) {
    return {};
  }
  const ssize_t count = ::recv(socket, room, static_cast<size_t>(size), 0);
  if (count <= 0) {
    return count == 0 ? Status(Error{ErrorCode::Unavailable, kClosed}) : check_errno();
  }
  ::BIO_nwrite(network_, &room, static_cast<int>(count));
  return {};
}

Result<Step> TlsSession::flush(int socket) {
  const OpenSslUse use;
  SC_TRY(use.check());
  while (::BIO_ctrl_pending(network_) > 0) {
    char* bytes = nullptr;
    const int size = ::BIO_nread0(network_, &bytes);
    const ssize_t count = ::send(socket, bytes, static_cast<size_t>(size), MSG_NOSIGNAL);
    if (count < 0) {
      SC_TRY(check_errno());
      return Step{.wait = Wait::Writable};
    }
    ::BIO_nread(network_, &bytes, static_cast<int>(count));
  }
  return Step{};
}

Result<Step> TlsSession::handshake(int socket) {
  const OpenSslUse use;
  SC_TRY(use.check());
  if (wants_input_) {
    SC_TRY(fill(socket));
  }
  const int outcome = ::SSL_get_error(ssl_, ::SSL_do_handshake(ssl_));
  wants_input_ = outcome == SSL_ERROR_WANT_READ;
  if (outcome != SSL_ERROR_NONE && outcome != SSL_ERROR_WANT_WRITE && !wants_input_) {
    return fault(socket);
  }
  SC_ASSIGN(const Step flushed, flush(socket));
  if (flushed.wait != Wait::Nothing || outcome == SSL_ERROR_WANT_WRITE) {
    return Step{.wait = Wait::Writable};
  }
  return Step{.wait = wants_input_ ? Wait::Readable : Wait::Nothing};
}

Result<size_t> TlsSession::decrypt(int socket, util::MutableBytes bytes) {
  size_t done = 0;
  for (size_t count = 0; done < bytes.size(); done += count) {
    if (::SSL_read_ex(ssl_, &bytes[done], bytes.size() - done, &count) != 1) {
      if (::SSL_get_error(ssl_, 0) == SSL_ERROR_WANT_READ) {
        break;
      }
      return fault(socket);
    }
  }
  return done;
}

Result<Step> TlsSession::read(int socket, util::MutableBytes bytes) {
  const OpenSslUse use;
  SC_TRY(use.check());
  SC_ASSIGN(size_t count, decrypt(socket, bytes));
  if (count == 0) {
    SC_TRY(fill(socket));
    SC_ASSIGN(count, decrypt(socket, bytes));
  }
  return Step{count, count == 0 ? Wait::Readable : Wait::Nothing};
}

Result<Step> TlsSession::write(int socket, util::Bytes bytes) {
  const OpenSslUse use;
  SC_TRY(use.check());
  size_t done = 0;
  for (size_t count = 0; done < bytes.size(); done += count) {
    if (::SSL_write_ex(ssl_, &bytes[done], bytes.size() - done, &count) != 1) {
      if (::SSL_get_error(ssl_, 0) != SSL_ERROR_WANT_WRITE) {
        return fault(socket);
      }
      SC_ASSIGN(const Step flushed, flush(socket));
      return Step{done, flushed.wait};
    }
  }
  return Step{done};
}

bool TlsSession::has_input() const {
  const OpenSslUse use;
  return !use.check() || ::SSL_has_pending(ssl_) == 1 || ::BIO_ctrl_wpending(network_) > 0;
}

}  // namespace statecache::protocol
