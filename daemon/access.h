// Who may use which namespace. docs/security.md describes it.
#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "daemon/peer.h"
#include "statecache/manifest.h"

namespace statecache::daemon {

// Each includes those before it.
enum class Right { None, Read, Write };

// Those who have one right in one namespace. A plain value, which holds no token.
struct Grantees {
  std::vector<std::string> items;  // as the config file has them
  std::vector<uid_t> users;
  std::vector<gid_t> groups;
  std::vector<Digest> token_digests;

  bool operator==(const Grantees&) const = default;
};

struct Grants {
  Grantees read;
  Grantees write;

  bool operator==(const Grants&) const = default;
};

// By namespace. While it is empty, whoever connects may write to any.
using GrantTable = std::map<std::string, Grants, std::less<>>;

Digest digest_of_token(std::string_view token);

Right right_of(const GrantTable& table, std::string_view namespace_name, const Peer& peer,
               const std::optional<Digest>& token_digest);

// Counts refusals, and logs so few of them that no client can flood the log. Thread-safe.
class Refusals {
 public:
  static constexpr uint64_t kMaxLinesAMinute = 10;

  void add(std::string_view description);
  uint64_t count() const;

 private:
  mutable std::mutex mutex_;
  uint64_t count_ = 0;
  uint64_t count_this_minute_ = 0;
  std::chrono::steady_clock::time_point minute_ends_;
};

}  // namespace statecache::daemon
