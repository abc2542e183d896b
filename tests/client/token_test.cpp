// The client's side of tokens.
#include <arpa/inet.h>

#include <future>

#include "client/fixture.h"
#include "client/raw_socket.h"
#include "client/route.h"

namespace statecache::test {
namespace {

class TokenFile : public ::testing::Test {
 protected:
  // What the client's next connection presents.
  std::string presented(const Client& client) const {
    const auto call = std::async(std::launch::async, [&] { (void)client.probe(dense(), make_prompt(1)); });
    return listener_.accept().value().receive().value().as<protocol::Hello>().credential;
  }

  TempDir dir_;
  std::string file_ = dir_.path("token");
  RawSocket listener_ = RawSocket::listen(dir_.path("socket"), 4);
  Client client_{{.address = dir_.path("socket"), .token_file = file_}};
};

TEST_F(TokenFile, IsReadForEachConnection) {
  const std::pair<std::string, std::string> cases[] = {{"one", "one"},
                                                       {"\xEF\xBB\xBFtwo\r\n", "two"},
                                                       {"\n # note\n\t three \nolder\n", "three"},
                                                       {as_windows_text("\nfour\n"), "four"}};
  for (const auto& [content, token] : cases) {
    write_file(file_, content);
    EXPECT_EQ(presented(client_), token);
  }
  const ScopedVariable variable("STATECACHE_TOKEN_FILE", file_);
  EXPECT_EQ(presented(Client({.address = dir_.path("socket")})), "four");
}

TEST_F(TokenFile, ThatIsBadIsNamedButNotShown) {
  EXPECT_TRUE(fails(client_.probe(dense(), make_prompt(1)), ErrorCode::InvalidArgument, "No such file"));
  const std::pair<std::string, std::string> cases[] = {
      {" \r\n# secret\n", "holds no token"},
      {"secret,\r\n", "ends with a separator"},
      {"secret\xFF", "isn't text"},
      {"secret" + std::string(5000, 'x'), "longer than 4096"},
      {"secret" + std::string(70'000, '\n'), "larger than"}};
  for (const auto& [content, cause] : cases) {
    write_file(file_, content);
    const auto match = client_.probe(dense(), make_prompt(1));
    ASSERT_TRUE(fails(match, ErrorCode::InvalidArgument, cause));
    EXPECT_EQ(match.error().message.find("secret"), std::string::npos);
  }
}

// No connection is made.
Status check_peer(const std::string& address, const char* peer) {
  sockaddr_storage storage{.ss_family = AF_INET};
  if (::inet_pton(AF_INET, peer, &reinterpret_cast<sockaddr_in&>(storage).sin_addr) != 1) {
    storage.ss_family = AF_INET6;
    ::inet_pton(AF_INET6, peer, &reinterpret_cast<sockaddr_in6&>(storage).sin6_addr);
  }
  return client::Route({.address = address}).check_token_is_safe(storage);
}

TEST(Token, LeavesTheMachineInPlainOnlyIfTheAddressSaysSo) {
  for (const char* near : {"127.0.0.1", "127.8.0.1", "::1", "::ffff:127.0.0.1"}) {
    must(check_peer("cache:1", near));
  }
  for (const char* far : {"192.0.2.127", "2001:db8::1", "::ffff:192.0.2.1"}) {
    EXPECT_TRUE(fails(check_peer("cache:1", far), ErrorCode::InvalidArgument, "unencrypted"));
    must(check_peer("tcp://cache:1", far));
    must(check_peer("tls://cache:1", far));
  }
}

}  // namespace
}  // namespace statecache::test
