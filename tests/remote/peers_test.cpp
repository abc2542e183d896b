// The parts of pulling from peers that need no server. The fleet suite has one.
#include <gmock/gmock.h>

#include "remote/exports.h"
#include "remote/peers/resp.h"
#include "remote/wait.h"
#include "support/assertions.h"

namespace statecache::test {
namespace {

using peers::DirectoryUrl;
using peers::Networks;
using peers::Value;

// It gives that many bytes at a time.
Result<Value> reply_in(std::string_view bytes, size_t step) {
  peers::ReplyReader reader([&](util::MutableBytes room) -> Result<size_t> {
    const size_t count = std::min({step, room.size(), bytes.size()});
    std::ranges::copy(util::as_bytes(bytes.substr(0, count)), room.begin());
    bytes.remove_prefix(count);
    return count > 0 ? Result<size_t>(count) : Error{ErrorCode::Unavailable, "it has ended"};
  });
  return reader.next();
}

TEST(Resp, AReplyMayBeCutAnywhere) {
  const std::string bytes = "*5\r\n$4\r\na\r\nb\r\n:-7\r\n$-1\r\n-ERR no\r\n*1\r\n+OK\r\n";
  for (size_t step = 1; step <= bytes.size(); ++step) {
    const Value reply = must(reply_in(bytes, step));
    ASSERT_EQ(reply.items.size(), 5);
    EXPECT_EQ(reply.items[0].text, "a\r\nb");
    EXPECT_EQ(reply.items[1].integer, -7);
    EXPECT_EQ(reply.items[2].kind, Value::Kind::Null);
    EXPECT_EQ(reply.items[3].kind, Value::Kind::Error);
    EXPECT_EQ(reply.items[4].items.at(0).text, "OK");
    EXPECT_TRUE(fails(reply_in(bytes.substr(0, step - 1), 3), ErrorCode::Unavailable));
  }
}

TEST(Resp, WhatAReplyClaimsIsBounded) {
  std::string deep;
  for (size_t level = 0; level <= peers::kMaxReplyDepth + 1; ++level) {
    deep += "*1\r\n";
  }
  for (const std::string& bytes :
       std::vector<std::string>{"$9999999999\r\n", "*9999999999\r\n", "?\r\n", ":x\r\n", deep}) {
    EXPECT_TRUE(fails(reply_in(bytes, 64), ErrorCode::Protocol)) << bytes;
  }
}

TEST(Resp, KeysHaveTheSlotsOfValkeyCluster) {
  EXPECT_EQ(peers::Command("123456789", {"GET"}).slot, 0x31C3);
  EXPECT_EQ(peers::Command("k", {"GET", "k"}).bytes, "*2\r\n$3\r\nGET\r\n$1\r\nk\r\n");
}

TEST(DirectoryUrl, ItIsPrintedWithoutItsPassword) {
  const DirectoryUrl url = must(DirectoryUrl::parse("rediss://me:a%40b@[::1]:7000/3"));
  EXPECT_EQ(url.password, "a@b");
  EXPECT_EQ(url.to_string(), "valkeys://me:***@[::1]:7000/3");
  EXPECT_EQ(must(DirectoryUrl::parse("VALKEY://word@host/")).to_string(), "valkey://:***@host:6379");
  for (const char* text :
       {"host:6379", "http://host", "valkey://", "valkey://a,b", "valkey://:5%@host", "valkey://host/x"}) {
    EXPECT_TRUE(fails(DirectoryUrl::parse(text), ErrorCode::InvalidArgument)) << text;
  }
}

TEST(Networks, OnlyAddressesWithinThemCount) {
  const Networks networks = must(Networks::parse("10.16.0.0/12, 192.0.2.7\nfd00::/8"));
  for (const char* host : {"10.16.0.0", "10.31.255.255", "192.0.2.7", "fd12::1"}) {
    EXPECT_TRUE(networks.contains(host)) << host;
  }
  for (const char* host : {"10.15.255.255", "10.32.0.0", "192.0.2.8", "fe80::1", "a10::", "localhost", ""}) {
    EXPECT_FALSE(networks.contains(host)) << host;
  }
  EXPECT_FALSE(networks.are_loopback());
  EXPECT_TRUE(must(Networks::parse("127.0.0.0/8 ::1")).are_loopback());
  EXPECT_FALSE(must(Networks::parse("127.0.0.0/7")).are_loopback());
}

TEST(Networks, ADaemonOnEveryAddressAnnouncesOneWithinThem) {
  peers::Settings settings{.networks = must(Networks::parse("127.0.0.0/8"))};
  EXPECT_EQ(must(peers::own_address(settings, "0.0.0.0:7411")), "127.0.0.1:7411");
  EXPECT_TRUE(fails(peers::own_address(settings, "192.0.2.1:7411"), ErrorCode::InvalidArgument));
  settings.address = "127.0.0.9:80";
  EXPECT_EQ(must(peers::own_address(settings, "192.0.2.1:7411")), "127.0.0.9:80");
}

TEST(FleetKey, ASealedTextOpensOnlyWholeAndUnderItsNameAndSecret) {
  const peers::FleetKey key("one secret");
  const std::string sealed = must(key.seal("a", "some text"));
  EXPECT_EQ(must(key.unseal("a", sealed)), "some text");
  EXPECT_NE(must(key.seal("a", "some text")), sealed);
  EXPECT_TRUE(fails(key.unseal("b", sealed), ErrorCode::Damaged));
  EXPECT_TRUE(fails(peers::FleetKey("another").unseal("a", sealed), ErrorCode::Damaged));
  for (size_t byte = 0; byte < sealed.size(); ++byte) {
    std::string changed = sealed;
    ++changed[byte];
    EXPECT_TRUE(fails(key.unseal("a", changed), ErrorCode::Damaged));
    EXPECT_TRUE(fails(key.unseal("a", sealed.substr(0, byte)), ErrorCode::Damaged));
  }
}

TEST(Proof, ItChangesOnlyWithTheRemovalsThatMayAffectTheScope) {
  const store::ModelNamespace scope{"a"};
  const auto proof = [&](int64_t cleared, remote::Evictions evictions, int64_t latest = 0) {
    const remote::View view{scope,  remote::Folder(scope, cleared),
                            latest, std::make_shared<const remote::Evictions>(std::move(evictions)),
                            0,      cleared};
    return remote::proof_of(peers::FleetKey("secret"), {&view, 1});
  };
  const Digest plain = proof(0, {});
  EXPECT_EQ(proof(0, {.cuts = {{{{"b"}, 1}, 5}}}, 5), plain);
  EXPECT_NE(proof(0, {.cuts = {{{scope, 1}, 5}}}), plain);
  EXPECT_NE(proof(0, {.writers = {{"w", 5}}}), plain);
  EXPECT_NE(proof(5, {}), plain);
}

TEST(Wait, ItsEndIsPassedOnWheneverItComes) {
  remote::Wait first;
  const auto early = std::make_shared<remote::Wait>();
  const auto late = std::make_shared<remote::Wait>();
  first.pass_on(early);
  EXPECT_FALSE(early->leave());
  first.end();
  first.pass_on(late);
  EXPECT_TRUE(early->leave());
  EXPECT_TRUE(late->leave());
}

}  // namespace
}  // namespace statecache::test
