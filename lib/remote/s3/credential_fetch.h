// Gets credentials from their source, once. Safe to call from any thread.
#pragma once

#include <atomic>

#include "remote/s3/credential_source.h"

namespace statecache::s3 {

constexpr uint64_t kMaxCredentialAnswerBytes = 64 << 10;
constexpr std::chrono::seconds kCredentialProcessTimeout{30};

// It blocks for up to three requests within the limits in transfer.h, or for one program, and gives up within
// a second once `stopping` is set. Errors never quote a token, a command or an answer.
Result<Credentials> fetch_credentials(const CredentialSource& source, const Location& location,
                                      const std::atomic<bool>& stopping);

}  // namespace statecache::s3
