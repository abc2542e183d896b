#include "daemon/access.h"

#include <openssl/crypto.h>

#include <algorithm>

#include "util/log.h"
#include "util/sha256.h"

namespace statecache::daemon {
namespace {

// Its time doesn't depend on which digest matches, or how far.
bool has_token(const Grantees& grantees, const Digest& shown) {
  bool found = false;
  for (const Digest& digest : grantees.token_digests) {
    found |= ::CRYPTO_memcmp(digest.data(), shown.data(), digest.size()) == 0;
  }
  return found;
}

bool includes(const Grantees& grantees, const Peer& peer, const std::optional<Digest>& token_digest) {
  return (token_digest && has_token(grantees, *token_digest)) ||
         (peer.user && std::ranges::count(grantees.users, *peer.user) > 0) ||
         std::ranges::find_first_of(peer.groups, grantees.groups) != peer.groups.end();
}

}  // namespace

Digest digest_of_token(std::string_view token) {
  return util::Sha256().field(token).finish();
}

Right right_of(const GrantTable& table, std::string_view namespace_name, const Peer& peer,
               const std::optional<Digest>& token_digest) {
  const auto found = table.find(namespace_name);
  if (found == table.end()) {
    return table.empty() ? Right::Write : Right::None;
  }
  if (includes(found->second.write, peer, token_digest)) {
    return Right::Write;
  }
  return includes(found->second.read, peer, token_digest) ? Right::Read : Right::None;
}

void Refusals::add(std::string_view description) {
  const auto now = std::chrono::steady_clock::now();
  std::unique_lock lock(mutex_);
  if (now >= minute_ends_) {
    minute_ends_ = now + std::chrono::minutes(1);
    count_this_minute_ = 0;
  }
  ++count_;
  const uint64_t line = ++count_this_minute_;
  lock.unlock();
  if (line <= kMaxLinesAMinute) {
    log::warning("refused {}{}", description,
                 line == kMaxLinesAMinute ? "; further refusals this minute are only counted" : "");
  }
}

uint64_t Refusals::count() const {
  const std::lock_guard lock(mutex_);
  return count_;
}

}  // namespace statecache::daemon
