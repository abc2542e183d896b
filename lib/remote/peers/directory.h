// What a fleet keeps in Valkey: who holds which node, where each holder listens, manifests, and the list of
// clears. docs/store-format.md specifies it. All but that list is advice, and expires. Thread-safe.
#pragma once

#include "remote/peers/fleet_key.h"
#include "remote/peers/valkey.h"
#include "store/index/keys.h"

namespace statecache::peers {

constexpr std::chrono::seconds kAddressLife{15};
constexpr std::chrono::hours kEntryLife{3};
constexpr std::chrono::seconds kDirectoryTimeout{2};  // of a request that no lookup waits for

// The keyed hash of a daemon's address, so that nobody without the secret can make one up.
using HolderId = std::string;

struct Entry {
  Digest node{};
  HolderId holder;
  bool is_held = true;
};

class Directory {
 public:
  Directory(const Settings& settings, FleetKey key);

  const FleetKey& key() const { return key_; }
  const Valkey::Counters& counters() const { return valkey_.counters(); }
  HolderId id_of(const std::string& address) const;

  // For each node, a few of its holders, picked at random.
  Result<std::vector<std::vector<HolderId>>> holders_of(std::span<const Digest> nodes,
                                                        const Deadline& deadline);
  // Empty for a holder that is gone, or whose address is forged.
  Result<std::vector<std::string>> addresses_of(std::span<const HolderId> holders, const Deadline& deadline);
  Result<std::optional<Manifest>> manifest_of(const store::ModelNamespace& scope, const Deadline& deadline);

  Status write_entries(std::span<const Entry> entries, const Deadline& deadline);
  Status write_manifest(const store::ModelNamespace& scope, const Manifest& manifest,
                        const Deadline& deadline);
  // These two give whether the directory still had it.
  Result<bool> renew_manifest(const store::ModelNamespace& scope, const Deadline& deadline);
  Result<bool> renew_address(const std::string& address, const Deadline& deadline);
  Status remove_address(const std::string& address, const Deadline& deadline);

  // The list of clears. A version is empty while there is no list.
  Result<std::string> clears_version(const Deadline& deadline);
  // Fails with Damaged if the fleet didn't write it. A version that was read before is never newer than this.
  Result<std::string> read_clears(const Deadline& deadline);
  // Gives false if the list no longer has that version.
  Result<bool> replace_clears(std::string_view version, std::string_view list, const Deadline& deadline);

 private:
  std::string key_of(std::string_view purpose, util::Bytes subject) const;
  std::string key_of(const Digest& node) const;
  std::string key_of(const store::ModelNamespace& scope) const;
  Result<Value> call(const Command& command, const Deadline& deadline);

  const FleetKey key_;
  const std::string clears_key_;
  Valkey valkey_;
};

}  // namespace statecache::peers
