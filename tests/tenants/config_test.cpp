// Namespaces in the config file, and what listening on TCP takes.
#include <arpa/inet.h>

#include "daemon/service.h"
#include "tenants/fixture.h"

namespace statecache::test {
namespace {

using ::testing::AllOf;

class Settings : public Tenants {
 protected:
  ProcessResult check(std::string_view content, std::vector<std::string> flags = {}) const {
    write_file(config_path_, content);
    flags.insert(flags.end(), {"--check-config", "--config", config_path_});
    return run_daemon(flags, {"CREDENTIALS_DIRECTORY="});
  }

  std::string refusal(std::string_view content, const std::vector<std::string>& flags = {}) const {
    const ProcessResult result = check(content, flags);
    EXPECT_EQ(result.status, 2) << content;
    return result.err;
  }

  // The command that starts the daemon with that socket, as systemd would.
  static std::vector<std::string> inheriting(int socket) {
    return {"bash", "-c", fmt::format(R"(LISTEN_PID=$$ LISTEN_FDS=1 exec "$0" "$@" 3<&{})", socket),
            program_path("statecached")};
  }

  std::string tls_ = "tls_certificate = 'chain.pem'\ntls_key = 'key.pem'\n";
};

TEST_F(Settings, AMistakeInANamespaceNamesItsLine) {
  write_file(dir_.path("short"), "\nabc");
  std::string many;
  for (int i = 0; i < 257; ++i) {
    many += token_of(std::to_string(i)) + "\n";
  }
  write_file(dir_.path("many"), many);
  const std::string cases[][2] = {
      {"qouta = '1G'", "did you mean 'quota'"},
      {"quota = 'lots'", "expected a size"},
      {"quota = ['1G']", "expected a size"},
      {"Reserved = 1", "set twice"},
      {"capacity = '1G'", "above the first table"},
      {"read = ['user:0', 'users:0']", "item 2: expected user:NAME"},
      {"read = ['user:']", "item 1: expected user:NAME"},
      {"read = [['user:0']]", "item 1: expected user:NAME"},
      {"read = ['user:no-such-user']", "there is no user 'no-such-user'"},
      {"write = ['group:no-such-group']", "there is no group 'no-such-group'"},
      {"write = ['token-file:absent']", "can't read " + dir_.path("absent")},
      {"write = ['token-file:short']", "short, line 2: expected a token of 16"},
      {"write = ['token-file:many']", "limit of 256 tokens"},
      {"write = ['credential:red']", "CREDENTIALS_DIRECTORY isn't set"},
      {"write = ['credential:../red']", "no slash"},
      {"[namespaces.\"\\u001b\"]", "control character"},
      {"[Namespaces.red]", "two tables"},
  };
  for (const auto& [line, text] : cases) {
    EXPECT_THAT(refusal("[namespaces.red]\nreserved = 0\n" + line),
                AllOf(HasSubstr(", line 3: "), HasSubstr(text)));
  }
}

TEST_F(Settings, ThatDontGoTogetherAreRefused) {
  std::string many;
  for (int i = 0; i < 257; ++i) {
    many += fmt::format("[namespaces.n{}]\n", i);
  }
  const std::string cases[][2] = {
      {"[namespaces]", "a table for each namespace"},
      {"[namespaces]\nquota = '1G'", "expected a table"},
      {"[namespace.red]", "did you mean 'namespaces'"},
      {many, "limit of 256 namespaces"},
      {table("red", "quota = '1G'\nreserved = '2G'"), "more than its quota"},
      {table("red", "reserved = '9G'") + table("blue", "reserved = '8G'"),
       "more than the capacity of 16 GiB"},
      {"tls_certificate = 'a'", "set together"},
      {"tls_key = 'a'", "set together"},
      {"tls_client_ca = 'a'", "needs tls_certificate"},
  };
  for (const auto& [content, text] : cases) {
    EXPECT_THAT(refusal(content), HasSubstr(text));
  }
}

TEST_F(Settings, ACheckPrintsNamespacesAsAConfig) {
  const auto tables_of = [&](const std::string& content) {
    const std::string out = check(content).out;
    return out.substr(out.find("[namespaces"));
  };
  const std::string tables = tables_of(table("red", "quota = '1.5tb'\nread = ['User:root', 'group:7']") +
                                       "[namespaces.'a \"b\".c']");
  EXPECT_THAT(tables,
              AllOf(HasSubstr("quota = \"1500 GB\""), HasSubstr("user:root"), HasSubstr("# tokens: 1")));
  EXPECT_EQ(tables_of(tables), tables);
}

TEST_F(Settings, AStoppedStoreIsCheckedWithoutTokens) {
  start(table("red"));
  daemon_.stop();
  std::remove(dir_.path("red").c_str());
  EXPECT_EQ(
      run_daemon({"--config", config_path_, "--data-dir", daemon_.data_dir(), "--fsck", "check"}).status, 0);
}

// A check binds nothing.
TEST_F(Settings, ListeningBeyondLoopbackTakesTlsAndAuthenticationOrAFlag) {
  for (const char* address : {"0.0.0.0:7000", "[::]:7000"}) {
    EXPECT_THAT(refusal("", {"--listen", address}),
                AllOf(HasSubstr("takes TLS"), HasSubstr("and authentication")));
    EXPECT_THAT(refusal(tls_, {"--listen", address}), HasSubstr("takes authentication"));
    EXPECT_THAT(refusal(table("red"), {"--listen", address}),
                AllOf(HasSubstr("takes TLS"), Not(HasSubstr("authentication"))));
    refusal("allow_insecure_listen = true", {"--listen", address, "--allow-insecure-listen=false"});
    EXPECT_EQ(check("", {"--allow-insecure-listen", "--listen", address}).status, 0);
    EXPECT_EQ(check("allow_insecure_listen = true", {"--listen", address}).status, 0);
  }
}

TEST_F(Settings, ListeningOnLoopbackTakesAuthenticationOrAFlag) {
  for (const char* address : {"127.0.0.1:7000", "[::1]:7000", "localhost:7000"}) {
    EXPECT_THAT(refusal("", {"--listen", address}),
                AllOf(HasSubstr("every user of this machine"), HasSubstr("takes authentication"),
                      HasSubstr("allow_insecure_listen")));
    refusal(tls_, {"--listen", address});
    for (const std::string& enough :
         {table("red"), tls_ + "tls_client_ca = 'ca.pem'", std::string("allow_insecure_listen = true")}) {
      EXPECT_EQ(check(enough, {"--listen", address}).status, 0) << address << " with " << enough;
    }
  }
}

TEST_F(Settings, NeitherAStartNorAReloadOpensLoopbackToEveryUser) {
  write_file(config_path_, "");
  Daemon daemon({.arguments = {"--config", config_path_, "--listen", "127.0.0.1:0"}, .started = false});
  ASSERT_FALSE(daemon.try_start());
  EXPECT_EQ(daemon.process().wait().status, 2);

  write_file(config_path_, table("red"));
  daemon.start();
  write_file(config_path_, "");
  EXPECT_THAT(daemon.admin("reload"), HasSubstr("takes authentication"));
  const Client stranger(Daemon::client_options(Json::parse(daemon.admin("status")).at("listen")));
  EXPECT_TRUE(fails(stranger.probe(manifest_, prompt_), ErrorCode::Refused, "is denied"));
}

TEST_F(Settings, AnInheritedLoopbackSocketTakesAuthenticationToo) {
  const util::UniqueFd socket(::socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  ASSERT_EQ(::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
  ASSERT_EQ(::listen(socket.get(), 1), 0);
  Process daemon(inheriting(socket.get()));
  ASSERT_TRUE(eventually([&] { return !daemon.is_running() || contains(daemon.errors(), "is serving"); }));
  EXPECT_THAT(daemon.errors(), HasSubstr("takes authentication"));
}

// The daemon doesn't count this form of 127.0.0.1 as loopback, so these cases need no port on a network.
TEST_F(Settings, AStartIsRefusedLikewiseEvenOnAnInheritedSocket) {
  const ProcessResult listed = run_daemon({"--listen", "[::ffff:127.0.0.1]:0"});
  EXPECT_EQ(listed.status, 2);
  EXPECT_THAT(listed.err, HasSubstr("beyond loopback"));

  const util::UniqueFd socket(::socket(AF_INET6, SOCK_STREAM, 0));
  sockaddr_in6 address{.sin6_family = AF_INET6};
  ::inet_pton(AF_INET6, "::ffff:127.0.0.1", &address.sin6_addr);
  if (::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::listen(socket.get(), 1) != 0) {
    GTEST_SKIP() << "this machine has no IPv6 sockets";
  }
  std::vector<std::string> command = inheriting(socket.get());
  const ProcessResult inherited = run_program(command);
  EXPECT_EQ(inherited.status, 2);
  EXPECT_THAT(inherited.err, HasSubstr("beyond loopback"));
  command.emplace_back("--allow-insecure-listen");
  Process allowed(command);
  EXPECT_TRUE(logs(allowed, "without TLS"));
}

TEST_F(Settings, AReloadCantTakeAuthenticationFromAnExposedDaemon) {
  write_file(config_path_, tls_ + table("red"));
  const daemon::ConfigSources sources{.file = config_path_};
  const daemon::Config config = must(daemon::load_config(sources));
  daemon::Service service(sources, config, must(store::Store::open({{{dir_.path("store")}}, config.store})),
                          nullptr, {.exposed = "0.0.0.0:7000"});
  for (const char* too_late : {"", "allow_insecure_listen = true", "tls_client_ca = 'ca.pem'"}) {
    write_file(config_path_, tls_ + too_late);
    EXPECT_TRUE(fails(service.reload(), ErrorCode::InvalidArgument, "takes authentication")) << too_late;
  }
  EXPECT_TRUE(service.config()->grants.contains("red"));
  write_file(config_path_, tls_ + table("blue"));
  EXPECT_TRUE(service.reload());
}

}  // namespace
}  // namespace statecache::test
