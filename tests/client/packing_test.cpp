// Exact bf16, which the daemon packs.
#include <cstring>

#include "client/raw_socket.h"
#include "codec/packing.h"
#include "store/support.h"
#include "tensor/segment.h"

namespace statecache::test {
namespace {

constexpr uint64_t kTokenBytes = 2 * 4 * 72 * 2;

Manifest in_bf16() {
  return manifest_of(R"({"name": "key.{layer}", "layers": 2, "role": "key", "dtype": "bf16",
                         "shape": ["batch", 4, "prefix_tokens", 72]})");
}

ON_EACH_TRANSPORT(Packed);

TEST_P(Packed, TakesThreeQuartersAndComesBackBitForBit) {
  const Prompt prompt = make_prompt(100);
  Tensors state = make_state(in_bf16(), prompt);
  const uint16_t specials[] = {0x7FC1, 0xFF80, 0x0001, 0x8000, 0x7F7F};
  std::memcpy(state[1].bytes.data() + 1000, specials, sizeof specials);
  const PutResult put = must(client_.put(in_bf16(), prompt, sources_of(state)));
  EXPECT_LT(put.stored_bytes, 100 * kTokenBytes * 76 / 100);
  EXPECT_EQ(must(read_like(must(client_.lookup(in_bf16(), prompt)), state)), state);
}

TEST_P(Packed, IsCutAndConvertedLikeAnyOther) {
  const Prompt prompt = make_prompt(100);
  must(put_state(client_, in_bf16(), prompt));
  EXPECT_TRUE(restores(client_, in_bf16(), branch(prompt, 37, 60), 37, {.threads = 2}));
  const Hit hit = must(client_.lookup(in_bf16(), prompt));
  for (const DType dtype : {DType::BF16, DType::F32, DType::F16}) {
    const Tensors rows = {make_rows(in_bf16(), prompt, 100, "key.1", {5, 71}).as(dtype)};
    EXPECT_EQ(must(read_like(hit, rows, {.begin_token = 5, .end_token = 71})), rows);
  }
}

TEST_P(Packed, IsPassedOnOnlyOnRequest) {
  const Prompt prompt = make_prompt(16);
  must(put_state(client_, in_bf16(), prompt));
  const Hit hit = must(client_.lookup(in_bf16(), prompt));
  const auto stored = [&](bool packed) {
    std::string bytes;
    const auto keep = [&](const StoredSegment& segment) {
      EXPECT_EQ(segment.is_packed, packed);
      EXPECT_FALSE(segment.type);
      bytes += util::as_text(segment.bytes);
    };
    must(hit.read_stored(std::array{std::string("key.0")}, keep, {.packed = packed}));
    return bytes;
  };
  const std::string plain = stored(false);
  const std::string packed = stored(true);
  ASSERT_EQ(plain.size(), 16 * kTokenBytes / 2);
  std::vector<std::byte> unpacked(plain.size());
  codec::PackedValues::parse(util::as_bytes(packed), plain.size() / 2)
      .value()
      .unpack(0, plain.size() / 2, unpacked.data());
  EXPECT_EQ(util::as_text(unpacked), plain);
}

TEST(Packing, TheSettingChangesNoHitAndOnePrefixMayMixBoth) {
  Daemon daemon({.arguments = {"--packing", "off"}});
  const Client client = daemon.client();
  EXPECT_EQ(must(put_state(client, in_bf16(), make_prompt(40))).stored_bytes, 40 * kTokenBytes);
  order(daemon, "set packing on");
  // So many turns that their files are merged.
  for (uint64_t tokens = 43; tokens <= 400; tokens += 3) {
    EXPECT_EQ(must(put_state(client, in_bf16(), make_prompt(tokens))).reused_tokens, tokens - 3);
  }
  EXPECT_TRUE(eventually(
      [&] { return client.lookup(in_bf16(), make_prompt(400)) && daemon.stat("merged_files") > 0; }));
  EXPECT_LT(daemon.stat("stored_bytes"), daemon.stat("raw_bytes") * 85 / 100);
  order(daemon, "set packing off");
  EXPECT_TRUE(restores(client, in_bf16(), make_prompt(400), 400));
  daemon.stop();
  EXPECT_EQ(fsck(daemon.data_dir(), "check").status, 0);
}

TEST(Packing, AClientThatDoesNotAnnounceItGetsPlainSegments) {
  const Daemon daemon;
  const Prompt prompt = make_prompt(16);
  must(put_state(daemon.client(), in_bf16(), prompt));
  const Hit hit = must(daemon.client().lookup(in_bf16(), prompt));
  std::string plain;
  must(hit.read_stored(std::array{std::string("key.0")},
                       [&](const StoredSegment& segment) { plain = util::as_text(segment.bytes); }));

  const RawSocket socket = RawSocket::connect(daemon.socket());
  socket.call(protocol::Hello{.features = protocol::kFeatureDescriptors}).as<protocol::Welcome>();
  const RawSocket::Frame frame = socket.call(
      protocol::Read{hit.lease_id(), in_bf16().id(), {0, 16}, {0}, {}, protocol::Delivery::Descriptors});
  const model::FileRead file = frame.as<protocol::ReadBatch>().files.at(0);
  const model::Segment& segment = file.items.at(0).segment;
  EXPECT_FALSE(segment.is_packed());
  EXPECT_EQ(segment.checksum, model::segment_checksum(file.key, segment, util::as_bytes(plain)));
  EXPECT_EQ(frame.payload, plain);
}

}  // namespace
}  // namespace statecache::test
