#include "tls/openssl_use.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>

#include <cstdlib>

namespace statecache::protocol {
namespace {

// It prefers the writer, or busy connections could hold fork() up for good.
constexpr pthread_rwlock_t kUnlocked = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

constinit pthread_rwlock_t uses = kUnlocked;
constinit bool has_ended = false;  // under `uses`
constinit thread_local int depth = 0;

void enter_child() {
#ifdef __SANITIZE_THREAD__
  ::pthread_rwlock_unlock(&uses);  // or it takes the lock to be held for good
#endif
  uses = kUnlocked;
}

[[maybe_unused]] const int kForkHandlers = ::pthread_atfork(
    [] { ::pthread_rwlock_wrlock(&uses); }, [] { ::pthread_rwlock_unlock(&uses); }, enter_child);

void end_uses() {
  // exit() may come from a signal handler that interrupted a use.
  if (depth == 0) {
    ::pthread_rwlock_wrlock(&uses);
    has_ended = true;
    ::pthread_rwlock_unlock(&uses);
  }
}

bool start() {
  // Registered after OpenSSL's own handler, so that it runs first.
  static const bool kStarted = ::OPENSSL_init_ssl(0, nullptr) == 1 && std::atexit(end_uses) == 0;
  return kStarted;
}

}  // namespace

OpenSslUse::OpenSslUse() {
  if (depth++ == 0) {
    ::pthread_rwlock_rdlock(&uses);
  }
  is_usable_ = !has_ended && start();
  if (is_usable_ && depth == 1) {
    ::ERR_clear_error();
  }
}

OpenSslUse::~OpenSslUse() {
  if (depth == 1) {
    if (is_usable_) {
      ::ERR_clear_error();
    }
    ::pthread_rwlock_unlock(&uses);
  }
  --depth;
}

Status OpenSslUse::check() const {
  if (!is_usable_) {
    return Error{ErrorCode::Unavailable, "OpenSSL didn't start, or the process is exiting"};
  }
  return {};
}

std::string OpenSslUse::reason() const {
  const char* text = is_usable_ ? ::ERR_reason_error_string(::ERR_peek_error()) : nullptr;
  return text == nullptr ? "OpenSSL gives no reason" : text;
}

}  // namespace statecache::protocol
