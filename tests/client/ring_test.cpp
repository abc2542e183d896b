// Puts through shared memory, and the ways back to the socket.
#include "protocol/ring.h"

#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <future>

#include "client/fixture.h"
#include "client/raw_socket.h"

namespace statecache::test {
namespace {

using protocol::MessageType;
using protocol::RingMemory;

constexpr uint64_t kTokensInSlot = 16;

Manifest wide(std::string_view fields = R"("block_tokens": 16,)") {
  return manifest_of(R"({"name": "key", "role": "key", "dtype": "f16", "shape": ["prefix_tokens", 32768]})",
                     fields);
}

size_t rings_of(Daemon& daemon) {
  const std::string maps = read_file(fmt::format("/proc/{}/maps", daemon.process().pid()));
  size_t count = 0;
  for (size_t at = 0; (at = maps.find("statecache-ring", at)) != std::string::npos; ++at) {
    ++count;
  }
  return count;
}

TEST(Ring, CarriesLargePutsOnlyAndNoSlotIsFilledTooEarly) {
  Daemon daemon;
  const Client client = daemon.client();
  must(put_state(client, wide(), make_prompt(kTokensInSlot - 1, 100)));
  EXPECT_EQ(rings_of(daemon), 0);
  // More writers than cores, so that the daemon's threads finish out of order.
  std::vector<std::future<void>> writers;
  for (uint32_t seed = 1; seed <= 4; ++seed) {
    writers.push_back(std::async(std::launch::async, [&, seed] {
      for (const uint64_t slots : {1, 6, 19}) {
        const Prompt prompt = make_prompt(slots * kTokensInSlot + seed, seed);
        must(put_state(client, wide(), prompt));
        EXPECT_TRUE(restores(client, wide(), prompt, prompt.length()));
      }
    }));
  }
  std::ranges::for_each(writers, &std::future<void>::get);
  EXPECT_GE(rings_of(daemon), 1);
  EXPECT_LE(rings_of(daemon), writers.size());
}

TEST(Ring, StoresTheSameQuantizedBytesAsTheSocket) {
  Daemon local;
  const Daemon remote({.tcp = true});
  const Manifest manifest = wide(R"("block_tokens": 16, "storage": {"cache_type_k": "q4_0"},)");
  const Prompt prompt = make_prompt(6 * kTokensInSlot);
  const auto round_trip = [&](const Client& client) {
    EXPECT_LT(must(put_state(client, manifest, prompt)).stored_bytes, 3 << 20);
    return must(read_like(must(client.lookup(manifest, prompt)), make_state(manifest, prompt)));
  };
  const Client client = local.client();
  EXPECT_EQ(round_trip(client), round_trip(Client(Daemon::client_options(remote.tcp_address()))));
  EXPECT_EQ(rings_of(local), 1);
}

TEST(Ring, AnAbandonedPutLeavesItsConnectionAndItsLeases) {
  const Daemon daemon;
  const Client client = daemon.client();
  const Prompt held = make_prompt(20);
  must(put_state(client, dense(), held));
  const Hit hit = must(client.lookup(dense(), held));
  const Prompt abandoned = make_prompt(5 * kTokensInSlot, 1);
  must(must(client.begin_put(wide(), abandoned, std::vector<TensorOffer>{{"key"}}))
           .write(sources_of(make_state(wide(), abandoned))));

  const Prompt next = make_prompt(5 * kTokensInSlot, 2);
  must(put_state(client, wide(), next));
  EXPECT_TRUE(restores(client, wide(), next, next.length()));
  EXPECT_EQ(must(client.probe(wide(), abandoned)).tokens, 0);
  EXPECT_EQ(must(read_like(hit, make_state(dense(), held))), make_state(dense(), held));
}

RawSocket ring_socket(const Daemon& daemon, uint64_t features = protocol::kFeatureRing) {
  RawSocket socket = RawSocket::connect(daemon.socket());
  socket.call(protocol::Hello{.features = features}).as<protocol::Welcome>();
  return socket;
}

TEST(Ring, PutsGoThroughTheSocketWhileTheDaemonHasNoRoomForOne) {
  Daemon daemon;
  std::vector<RawSocket> holders;
  while (holders.emplace_back(ring_socket(daemon)).call(protocol::OpenRing{}).header.type ==
         MessageType::Ring) {
    ASSERT_LE(holders.size(), 64);
  }
  const Client client = daemon.client();
  const Prompt prompt = make_prompt(2 * kTokensInSlot);
  must(put_state(client, wide(), prompt));
  EXPECT_TRUE(restores(client, wide(), prompt, prompt.length()));

  holders.clear();
  EXPECT_TRUE(eventually([&] { return rings_of(daemon) == 0; }));
  must(put_state(client, wide(), make_prompt(2 * kTokensInSlot, 2)));
  EXPECT_EQ(rings_of(daemon), 1);
}

TEST(Ring, AChildWithNoDescriptorToSpareStillPuts) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "UBSan opens a pipe to check a pointer";
#endif
  const Daemon daemon;
  const Prompt prompt = make_prompt(2 * kTokensInSlot);
  const int status = run_in_child([&] {
    const Client client = daemon.client();
    const rlimit none{1, 1};
    return client.probe(wide(), prompt) && ::setrlimit(RLIMIT_NOFILE, &none) == 0 &&
                   put_state(client, wide(), prompt)
               ? 0
               : 1;
  });
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(restores(daemon.client(), wide(), prompt, prompt.length()));
}

TEST(Ring, MalformedWritesAreNamed) {
  const Daemon daemon;
  const auto begin = [](const RawSocket& socket) {
    socket.call(protocol::BeginPut{wide().id(), wide().to_json(), make_prompt(16), {{0, 0}}})
        .as<protocol::PutPlan>();
  };
  const auto complaint = [](const RawSocket::Frame& frame) { return frame.as<protocol::Failure>().message; };
  EXPECT_THAT(complaint(ring_socket(daemon, 0).call(protocol::OpenRing{})),
              ::testing::HasSubstr("its type is 32"));

  const RawSocket without_ring = ring_socket(daemon);
  begin(without_ring);
  EXPECT_THAT(complaint(without_ring.call(protocol::WriteInRing{})), ::testing::HasSubstr("needs a ring"));

  const RawSocket socket = ring_socket(daemon);
  socket.call(protocol::OpenRing{}).as<protocol::Ring>();
  begin(socket);
  socket.call(protocol::WriteInRing{.payload_bytes = protocol::kRingSlotBytes + 1}).as<protocol::Done>();
  EXPECT_THAT(complaint(socket.call(protocol::Commit{})), ::testing::HasSubstr("payload_bytes is 1048577"));
}

TEST(Ring, OnlyMemoryThatCantShrinkIsMapped) {
  const util::UniqueFd sealed = must(RingMemory::create());
  EXPECT_NE(::ftruncate(sealed.get(), 0), 0);
  EXPECT_TRUE(RingMemory::map(sealed.get(), RingMemory::Access::Write));

  const util::UniqueFd plain(::memfd_create("plain", MFD_CLOEXEC));
  ASSERT_EQ(::ftruncate(plain.get(), protocol::kRingBytes), 0);
  EXPECT_TRUE(fails(RingMemory::map(plain.get(), RingMemory::Access::Write), ErrorCode::Protocol, "sealed"));
}

}  // namespace
}  // namespace statecache::test
