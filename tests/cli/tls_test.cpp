// The real CLI, over TLS.
#include <fmt/core.h>
#include <unistd.h>

#include "cli/harness.h"
#include "support/certificates.h"
#include "support/daemon.h"
#include "support/must.h"

namespace statecache::test {
namespace {

using OverTls = CliFixture;

TEST_F(OverTls, FlagsAndVariablesNameTheFiles) {
  Authority authority;
  const Identity identity = authority.issue();
  const Daemon daemon(
      {.tcp = true, .arguments = authority.issue().flags() + Words{"--tls-client-ca", authority.file()}});
  const std::string text =
      manifest_text(R"({"name": "key", "role": "key", "dtype": "f16", "shape": ["prefix_tokens", 32]})");
  const Prompt prompt = make_prompt(20);
  must(put_state(daemon.client(), must(Manifest::parse(text)), prompt));
  const Words lookup = {"lookup",
                        "--connect",
                        daemon.tcp_address(),
                        "--manifest",
                        write("manifest", text),
                        "--tokens",
                        write("tokens", Json(prompt.tokens).dump())};
  const Words trusting = lookup + Words{"--tls-ca", authority.file()};

  EXPECT_TRUE(refused(cli(lookup), 3, "speaks TLS"));
  EXPECT_TRUE(refused(cli(lookup + identity.flags()), 3, "unknown authority"));
  EXPECT_TRUE(refused(cli(trusting), 3, "a client certificate is required"));
  EXPECT_TRUE(refused(cli(trusting + Words{"--token-file", write("token", "\n")}), 2, "holds no token"));
  EXPECT_EQ(cli_json(trusting + identity.flags()).at("tokens"), 20);

  process_.environment = {"STATECACHE_TLS_CA=" + authority.file(), "STATECACHE_TLS_KEY=" + identity.key,
                          "STATECACHE_TLS_CERTIFICATE=" + identity.certificate};
  EXPECT_EQ(cli_json(lookup).at("tokens"), 20);
}

TEST_F(OverTls, ATokenGrantsItsNamespace) {
  Authority authority;
  const std::string token = write("token", "0123456789abcdef\n");
  const std::string config = write(
      "config",
      fmt::format("[namespaces.default]\nread = 'token-file:{}'\nwrite = 'user:{}'", token, ::geteuid()));
  const Daemon daemon({.tcp = true, .arguments = authority.issue().flags() + Words{"--config", config}});
  const std::string text =
      manifest_text(R"({"name": "key", "role": "key", "dtype": "f16", "shape": ["prefix_tokens", 32]})");
  const Prompt prompt = make_prompt(20);
  must(put_state(daemon.client(), must(Manifest::parse(text)), prompt));
  const Words lookup = Words{"lookup", "--connect", daemon.tcp_address(), "--tls-ca", authority.file()} +
                       Words{"--manifest", write("manifest", text)} +
                       Words{"--tokens", write("tokens", Json(prompt.tokens).dump())};

  EXPECT_TRUE(refused(cli(lookup), 3, "token is missing"));
  EXPECT_TRUE(
      refused(cli(lookup + Words{"--token-file", write("wrong", "fedcba9876543210")}), 3, "isn't valid"));
  EXPECT_EQ(cli_json(lookup + Words{"--token-file", token}).at("tokens"), 20);
}

}  // namespace
}  // namespace statecache::test
