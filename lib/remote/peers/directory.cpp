#include "remote/peers/directory.h"

#include "util/try.h"

namespace statecache::peers {
namespace {

constexpr size_t kKeyBytes = 10;
constexpr size_t kHolderIdBytes = 8;
constexpr size_t kHoldersPerNode = 4;

constexpr std::string_view kReplaceScript =
    "if redis.call('GETRANGE', KEYS[1], 0, ARGV[1]) ~= ARGV[2] then return 0 end "
    "redis.call('SET', KEYS[1], ARGV[3]) return 1";

std::string seconds_of(std::chrono::seconds time) {
  return std::to_string(time.count());
}

std::string address_key(const HolderId& holder) {
  return "sc:at:" + holder;
}

}  // namespace

Directory::Directory(const Settings& settings, FleetKey key)
    : key_(std::move(key)),
      clears_key_("sc:clears:" + key_.name("clears", {}, kKeyBytes)),
      valkey_(settings) {}

std::string Directory::key_of(std::string_view purpose, util::Bytes subject) const {
  return "sc:" + key_.name(purpose, subject, kKeyBytes);
}

std::string Directory::key_of(const Digest& node) const {
  return key_of("node", std::as_bytes(std::span(node)));
}

std::string Directory::key_of(const store::ModelNamespace& scope) const {
  return key_of("manifest", util::as_bytes(to_hex(scope.manifest) + scope.namespace_name));
}

HolderId Directory::id_of(const std::string& address) const {
  return key_.name("address", util::as_bytes(address), kHolderIdBytes);
}

Result<Value> Directory::call(const Command& command, const Deadline& deadline) {
  SC_ASSIGN(std::vector<Value> replies, valkey_.run({&command, 1}, deadline));
  SC_TRY(check_reply(replies.front()));
  return std::move(replies.front());
}

Result<std::vector<std::vector<HolderId>>> Directory::holders_of(std::span<const Digest> nodes,
                                                                 const Deadline& deadline) {
  std::vector<Command> commands;
  for (const Digest& node : nodes) {
    const std::string key = key_of(node);
    commands.push_back({key, {"SRANDMEMBER", key, std::to_string(kHoldersPerNode)}});
  }
  SC_ASSIGN(const std::vector<Value> replies, valkey_.run(commands, deadline));
  std::vector<std::vector<HolderId>> holders(nodes.size());
  for (size_t node = 0; node < nodes.size(); ++node) {
    for (const Value& member : replies[node].items) {
      if (member.text.size() == 2 * kHolderIdBytes && holders[node].size() < kHoldersPerNode &&
          member.text.find_first_not_of("0123456789abcdef") == std::string::npos) {
        holders[node].push_back(member.text);
      }
    }
  }
  return holders;
}

Result<std::vector<std::string>> Directory::addresses_of(std::span<const HolderId> holders,
                                                         const Deadline& deadline) {
  std::vector<Command> commands;
  for (const HolderId& holder : holders) {
    const std::string key = address_key(holder);
    commands.push_back({key, {"GET", key}});
  }
  SC_ASSIGN(const std::vector<Value> replies, valkey_.run(commands, deadline));
  std::vector<std::string> addresses(holders.size());
  for (size_t i = 0; i < holders.size(); ++i) {
    SC_TRY(check_reply(replies[i]));
    if (id_of(replies[i].text) == holders[i]) {
      addresses[i] = replies[i].text;
    }
  }
  return addresses;
}

Result<std::optional<Manifest>> Directory::manifest_of(const store::ModelNamespace& scope,
                                                       const Deadline& deadline) {
  const std::string key = key_of(scope);
  SC_ASSIGN(const std::vector<Value> replies, valkey_.run(std::array{Command(key, {"GET", key})}, deadline));
  const auto json = key_.unseal(key, replies.front().text);
  auto manifest = json ? Manifest::parse(*json) : json.error();
  return manifest && manifest->id() == scope.manifest ? std::optional(*std::move(manifest)) : std::nullopt;
}

Status Directory::write_entries(std::span<const Entry> entries, const Deadline& deadline) {
  std::vector<Command> commands;
  for (const Entry& entry : entries) {
    const std::string key = key_of(entry.node);
    commands.push_back({key, {entry.is_held ? "SADD" : "SREM", key, entry.holder}});
    if (entry.is_held) {
      commands.push_back({key, {"EXPIRE", key, seconds_of(kEntryLife)}});
    }
  }
  SC_ASSIGN(const std::vector<Value> replies, valkey_.run(commands, deadline));
  for (const Value& reply : replies) {
    // One spoilt key mustn't hold up the others.
    if (!reply.text.starts_with("WRONGTYPE")) {
      SC_TRY(check_reply(reply));
    }
  }
  return {};
}

Status Directory::write_manifest(const store::ModelNamespace& scope, const Manifest& manifest,
                                 const Deadline& deadline) {
  const std::string key = key_of(scope);
  SC_ASSIGN(const std::string sealed, key_.seal(key, manifest.to_json()));
  SC_TRY(call({key, {"SET", key, sealed, "EX", seconds_of(kEntryLife)}}, deadline));
  return {};
}

Result<bool> Directory::renew_manifest(const store::ModelNamespace& scope, const Deadline& deadline) {
  const std::string key = key_of(scope);
  SC_ASSIGN(const Value reply, call({key, {"EXPIRE", key, seconds_of(kEntryLife)}}, deadline));
  return reply.integer == 1;
}

Result<bool> Directory::renew_address(const std::string& address, const Deadline& deadline) {
  const std::string key = address_key(id_of(address));
  const std::array commands{Command(key, {"GET", key}),
                            Command(key, {"SET", key, address, "EX", seconds_of(kAddressLife)})};
  SC_ASSIGN(const std::vector<Value> replies, valkey_.run(commands, deadline));
  SC_TRY(check_reply(replies.back()));
  return replies.front().text == address;
}

Status Directory::remove_address(const std::string& address, const Deadline& deadline) {
  const std::string key = address_key(id_of(address));
  SC_TRY(call({key, {"DEL", key}}, deadline));
  return {};
}

Result<std::string> Directory::clears_version(const Deadline& deadline) {
  SC_ASSIGN(Value head,
            call({clears_key_, {"GETRANGE", clears_key_, "0", std::to_string(FleetKey::kHeadBytes - 1)}},
                 deadline));
  return std::move(head.text);
}

Result<std::string> Directory::read_clears(const Deadline& deadline) {
  SC_ASSIGN(const Value sealed, call({clears_key_, {"GET", clears_key_}}, deadline));
  return key_.unseal(clears_key_, sealed.text);
}

Result<bool> Directory::replace_clears(std::string_view version, std::string_view list,
                                       const Deadline& deadline) {
  SC_ASSIGN(const std::string sealed, key_.seal(clears_key_, list));
  const std::string last_byte = std::to_string(FleetKey::kHeadBytes - 1);
  SC_ASSIGN(
      const Value reply,
      call({clears_key_, {"EVAL", kReplaceScript, "1", clears_key_, last_byte, version, sealed}}, deadline));
  return reply.integer == 1;
}

}  // namespace statecache::peers
