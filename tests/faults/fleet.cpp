#include "faults/fleet.h"

#include <random>

#include "statecache/admin.h"

namespace statecache::test {
namespace {

constexpr std::string_view kConfig = R"({servers}
s3_url = "{url}/{fleet}"
s3_poll_interval = "200ms"
s3_min_tokens = 1
directory_secret_file = "secret"
peer_networks = "127.0.0.1"
peer_token_file = "peer"
peer_min_tokens = 1

[namespaces.default]
write = ["token-file:default"]
read = ["token-file:peer"]

[namespaces.{tenant}]
quota = "{quota}"
write = ["token-file:{tenant}"]
read = ["token-file:peer"]
)";

std::string random_hex() {
  std::random_device random;
  Digest digest{};
  std::ranges::generate(digest, [&] { return static_cast<uint8_t>(random()); });
  return to_hex(digest);
}

}  // namespace

DaemonOptions Fleet::options(const std::string& capacity, const std::string& memory_capacity) {
  return {.tcp = true,
          .arguments = {"--capacity", capacity},
          .started = false,
          .disks = kThreeDisks,
          .memory_capacity = memory_capacity};
}

Fleet::Fleet(Daemon& daemon, const std::string& second_tenants_quota) {
  const std::string servers = protocol::environment("FAULTS_SERVERS");
  if (servers.empty()) {
    throw std::runtime_error("this test needs the servers that `./dev test faults` starts");
  }
  for (const char* name : {"secret", "peer", "default", kSecondTenant}) {
    write_file(files_.path(name), random_hex());
    std::filesystem::permissions(files_.path(name), std::filesystem::perms::owner_read);
  }
  const std::string config = files_.path("statecache.toml");
  write_file(config, fmt::format(kConfig, fmt::arg("servers", servers), fmt::arg("fleet", random_hex()),
                                 fmt::arg("url", protocol::environment("FAULTS_S3_URL")),
                                 fmt::arg("tenant", kSecondTenant), fmt::arg("quota", second_tenants_quota)));
  daemon.options().arguments.insert(daemon.options().arguments.end(), {"--config", config});
  peer_.options().arguments = {"--config", config, "--capacity", "64M"};
  peer_.start();
}

Client Fleet::client(const std::string& address, const std::string& tenant) const {
  ClientOptions options = Daemon::client_options(address);
  options.namespace_name = tenant;
  options.token_file = files_.path(tenant);
  return Client(options);
}

void Fleet::settle_peer() const {
  if (!eventually([&] {
        return peer_.stat("s3_queued_uploads") == 0 &&
               contains(peer_.admin("status"), R"("is_announcing":false)");
      })) {
    throw std::runtime_error("the peer doesn't settle: " + peer_.admin("status"));
  }
}

LocalLookups::~LocalLookups() {
  EXPECT_TRUE(admin_command("resume", {.socket = daemon_.admin_socket()}).has_value());
}

}  // namespace statecache::test
