// Input past a limit is refused, and a stalled or idle client starves nobody.
#include <gmock/gmock.h>

#include <thread>

#include "client/raw_socket.h"
#include "store/support.h"

namespace statecache::test {
namespace {

using namespace std::chrono_literals;

RawSocket greeted(const Daemon& daemon) {
  RawSocket socket = RawSocket::connect(daemon.socket());
  socket.call(protocol::Hello{}).as<protocol::Welcome>();
  return socket;
}

// `count` clients that have each sent the start of the largest request.
std::vector<RawSocket> stalled_in_a_request(const Daemon& daemon, int count) {
  const protocol::FrameHeader header{
      .type = protocol::MessageType::Lookup, .request_id = 1, .message_bytes = protocol::kMaxMessageBytes};
  std::vector<RawSocket> sockets;
  for (int i = 0; i < count; ++i) {
    sockets.push_back(greeted(daemon));
    sockets.back().send(std::string(reinterpret_cast<const char*>(&header), sizeof header) + "x");
  }
  return sockets;
}

TEST(Connections, PastTheLimitAreRefusedUntilOthersHaveIdled) {
  const Daemon daemon({.arguments = {"--max-connections", "3"}});
  const Client first = daemon.client();
  must(put_state(first, dense(), make_prompt(20)));
  const RawSocket others[] = {greeted(daemon), greeted(daemon)};
  EXPECT_TRUE(fails(daemon.client().probe(dense(), make_prompt(20)), ErrorCode::Busy, "3 connections"));
  EXPECT_EQ(daemon.stat("refused_connections"), 1);

  order(daemon, "set stall_timeout 100ms");
  must(first.probe(dense(), make_prompt(20)));
  EXPECT_TRUE(eventually([&] { return daemon.client().probe(dense(), make_prompt(20)).has_value(); }));
  EXPECT_TRUE(eventually([&] { return first.probe(dense(), make_prompt(20)).has_value(); }));
}

TEST(Connections, ThatSendSlowlyAreNotStalled) {
  const Daemon daemon({.arguments = {"--stall-timeout", "1s"}});
  const RawSocket socket = greeted(daemon);
  constexpr size_t kPieces = 40;
  const std::string piece(8192, '\xff');
  const protocol::FrameHeader header{.type = protocol::MessageType::Lookup,
                                     .request_id = 1,
                                     .message_bytes = static_cast<uint32_t>(kPieces * piece.size())};
  socket.send(std::string(reinterpret_cast<const char*>(&header), sizeof header));
  for (size_t i = 0; i < kPieces; ++i) {
    std::this_thread::sleep_for(50ms);
    socket.send(piece);
  }
  // It took the whole request, which is nonsense.
  EXPECT_THAT(socket.receive().value().as<protocol::Failure>().message, ::testing::HasSubstr("checksum"));
}

TEST(Connections, ThatNeverSpeakGiveWay) {
  const Daemon daemon({.arguments = {"--max-connections", "3"}});
  const RawSocket silent[] = {RawSocket::connect(daemon.socket()), RawSocket::connect(daemon.socket()),
                              RawSocket::connect(daemon.socket())};
  EXPECT_TRUE(eventually([&] { return daemon.client().probe(dense(), make_prompt(20)).has_value(); }));
  EXPECT_FALSE(silent[0].receive());
}

TEST(StalledClients, HoldUpOnlyLargeRequests) {
  const Daemon daemon;
  const Client client = daemon.client();
  const Prompt large = make_prompt(1 << 20);
  std::vector<RawSocket> stalled = stalled_in_a_request(daemon, 50);
  EXPECT_TRUE(eventually([&] { return fails(client.probe(dense(), large), ErrorCode::Busy, "192"); }));
  must(put_state(client, dense(), make_prompt(100)));
  EXPECT_TRUE(restores(client, dense(), make_prompt(100), 100));
  stalled.clear();
  EXPECT_TRUE(eventually([&] { return client.probe(dense(), large).has_value(); }));
}

TEST(StalledClients, AreClosedAndGiveBackTheirSpace) {
  const Daemon daemon({.arguments = {"--stall-timeout", "1s"}});
  const std::vector<RawSocket> stalled = stalled_in_a_request(daemon, 1);
  const RawSocket writer = greeted(daemon);
  writer.call(protocol::BeginPut{dense().id(), dense().to_json(), make_prompt(100000), {{0}, {1}, {2}, {3}}})
      .as<protocol::PutPlan>();
  EXPECT_FALSE(stalled.front().receive());
  EXPECT_FALSE(writer.receive());
  EXPECT_TRUE(eventually([&] { return daemon.stat("used_bytes") < 1 << 20; }));
}

TEST(StalledClients, ThatNeverReadTheirReplyAreClosed) {
  const Daemon daemon;
  must(put_state(daemon.client(), dense(), make_prompt(2000)));
  const RawSocket reader = greeted(daemon);
  const auto found = reader.call(protocol::Lookup{{dense().id()}, make_prompt(2000), 2000, 1, 3'600'000})
                         .as<protocol::Found>();
  order(daemon, "set stall_timeout 200ms");
  reader.call(protocol::Attach{found.lease, dense().id()});
  reader.send(protocol::make_frame(protocol::Read{found.lease, dense().id(), {0, 2000}, {0, 1, 2, 3}}, 2));
  EXPECT_TRUE(eventually([&] { return daemon.stat("leases") == 0; }));
}

TEST(Leases, PastAConnectionsLimitAreRefused) {
  const Daemon daemon;
  const Client client = daemon.client();
  const Manifest manifest = dense();
  must(put_state(client, manifest, make_prompt(4)));
  std::vector<Hit> hits;
  while (hits.size() < 4096) {
    hits.push_back(must(client.lookup(manifest, make_prompt(4), {.lease = 1h})));
  }
  EXPECT_TRUE(fails(client.lookup(manifest, make_prompt(4)), ErrorCode::Busy, "4096 leases"));
  EXPECT_TRUE(restores(daemon.client(), manifest, make_prompt(4), 4));
}

TEST(Leases, OfOneConnectionLeaveRoomForOthers) {
  const Daemon daemon(file_per_block());
  const Client client = daemon.client();
  const Manifest manifest = manifest_of(
      R"({"name": "t", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens"]})", R"("block_tokens": 1,)");
  const Prompt prompt = make_prompt(256);
  must(put_state(client, manifest, prompt));
  std::vector<Hit> hits;
  while (hits.size() < 512) {
    hits.push_back(must(client.lookup(manifest, prompt, {.lease = 1h})));
  }
  EXPECT_TRUE(fails(client.lookup(manifest, prompt), ErrorCode::Busy, "131072 files"));
  EXPECT_TRUE(restores(daemon.client(), manifest, prompt, 256));
}

TEST(Connections, OfAnotherProtocolAreRefusedAtOnce) {
  const Daemon daemon;
  const RawSocket socket = RawSocket::connect(daemon.socket());
  socket.send("status\n");
  EXPECT_TRUE(contains(socket.receive().value().as<protocol::Failure>().message, "magic"));
}

TEST(Puts, PastALimitAreRefusedBeforeAnyByte) {
  const Daemon daemon;
  const auto begin = [&](const std::string& json, const Prompt& prompt) -> Status {
    const auto manifest = Manifest::parse(json);
    const auto failure =
        greeted(daemon)
            .call(protocol::BeginPut{manifest ? manifest->id() : Digest{}, json, prompt, {{0}}})
            .as<protocol::Failure>();
    return Error{failure.code, failure.message};
  };
  const auto of_shape = [](const std::string& shape, int block_tokens) {
    return manifest_of(R"({"name": "t", "role": "rows", "dtype": "u8", "shape": )" + shape + "}",
                       fmt::format(R"("block_tokens": {},)", block_tokens))
        .to_json();
  };
  Prompt salted = make_prompt(1);
  salted.salt.resize(1025);
  EXPECT_TRUE(fails(begin(std::string(33, '['), make_prompt(1)), ErrorCode::InvalidArgument, "32"));
  EXPECT_TRUE(fails(begin(std::string(5 << 20, ' '), make_prompt(1)), ErrorCode::InvalidArgument, "4194304"));
  EXPECT_TRUE(fails(begin(dense().to_json(), salted), ErrorCode::InvalidArgument, "1024"));
  EXPECT_TRUE(
      fails(begin(dense().to_json(), make_prompt((1 << 23) + 1)), ErrorCode::InvalidArgument, "8388608"));
  EXPECT_TRUE(fails(begin(of_shape(R"(["prefix_tokens"])", 1), make_prompt(300000)),
                    ErrorCode::InvalidArgument, "262144"));
  EXPECT_TRUE(fails(begin(of_shape(R"(["prefix_tokens", 2000000000, 1000])", 256), make_prompt(1000)),
                    ErrorCode::InvalidArgument, "overflow"));
  EXPECT_TRUE(fails(begin(of_shape(R"(["prefix_tokens", 2000000000])", 256), make_prompt(1000)),
                    ErrorCode::NoSpace, "would fit"));
  EXPECT_TRUE(daemon.block_files().empty());
}

}  // namespace
}  // namespace statecache::test
