// Each side against a peer that breaks the protocol: raw frames to the real daemon, and a scripted
// stand-in for the daemon, which sends what the real one never would.
#include <fcntl.h>

#include <thread>

#include "client/fixture.h"
#include "client/raw_socket.h"

namespace statecache::test {
namespace {

using namespace std::chrono_literals;
using protocol::Delivery;
using protocol::MessageType;

Status status_of(const RawSocket::Frame& frame) {
  const auto failure = frame.as<protocol::Failure>();
  return Error{failure.code, failure.message};
}

RawSocket greeted(const Daemon& daemon) {
  RawSocket socket = RawSocket::connect(daemon.socket());
  socket.call(protocol::Hello{.client_name = "raw"}).as<protocol::Welcome>();
  return socket;
}

std::string raw_header(const protocol::FrameHeader& header) {
  return {reinterpret_cast<const char*>(&header), sizeof header};
}

TEST(MalformedFrames, AreNamedAndTheDaemonKeepsServing) {
  const Daemon daemon;
  const Prompt prompt = make_prompt(20);
  must(put_state(daemon.client(), dense(), prompt));
  const protocol::Lookup lookup{.manifests = {dense().id()}, .prompt = prompt, .max_tokens = 20};
  std::string flipped = protocol::make_frame(lookup, 1);
  flipped.back() ^= 1;
  const auto lookup_of = [](const std::string& message) {
    return protocol::frame_bytes({.type = MessageType::Lookup, .request_id = 1}, message);
  };
  const std::pair<std::string, std::string> cases[] = {
      {"magic", "GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n"},
      {"message_bytes", raw_header({.type = MessageType::Lookup, .message_bytes = UINT32_MAX})},
      {"payload_bytes", raw_header({.type = MessageType::Write, .payload_bytes = UINT64_MAX})},
      {"checksum", flipped},
      {"999", protocol::frame_bytes({.type = static_cast<MessageType>(999), .request_id = 1}, "x")},
      {"Lookup: a count of 4294967295", lookup_of("\xff\xff\xff\xff")},
      {"Lookup: 1 bytes follow",
       lookup_of(protocol::encode(lookup) + std::string(sizeof lookup.request + 1, 'x'))},
  };
  for (const auto& [cause, bytes] : cases) {
    const RawSocket socket = greeted(daemon);
    socket.send(bytes);
    EXPECT_TRUE(fails(status_of(socket.receive().value()), ErrorCode::Protocol, cause)) << cause;
  }
  EXPECT_TRUE(
      fails(status_of(RawSocket::connect(daemon.socket()).call(lookup)), ErrorCode::Protocol, "Hello"));
  EXPECT_TRUE(fails(status_of(RawSocket::connect(daemon.socket()).call(protocol::Hello{.version = 2})),
                    ErrorCode::VersionMismatch, "2"));
  greeted(daemon).send(flipped.substr(0, 40));
  EXPECT_TRUE(restores(daemon.client(), dense(), prompt, 20));
}

TEST(MalformedWrites, FailTheCommitAndStoreNothing) {
  const Daemon daemon;
  const Manifest manifest =
      manifest_of(R"({"name": "rows", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", 8]})");
  const model::Piece head{.first_row = 0, .rows = 16, .values = 8};
  const model::Piece tail{.first_row = 16, .rows = 4, .values = 8};
  const auto commit = [&](const std::vector<model::Piece>& pieces, size_t bytes,
                          uint64_t checksum_error = 0) {
    const RawSocket socket = greeted(daemon);
    socket.call(protocol::BeginPut{manifest.id(), manifest.to_json(), make_prompt(20), {{0, 0}}})
        .as<protocol::PutPlan>();
    const std::string payload(bytes, 'x');
    const protocol::Write write{pieces, util::checksum(util::as_bytes(payload)) + checksum_error};
    socket.send(protocol::make_frame(write, 1, bytes) + payload);
    return socket.call(protocol::Commit{}).header.type;
  };
  EXPECT_EQ(commit({head}, 128), MessageType::Failure);
  EXPECT_EQ(commit({head, tail}, 159), MessageType::Failure);
  EXPECT_EQ(commit({head, tail}, 160, 1), MessageType::Failure);
  EXPECT_EQ(commit({head, tail, tail}, 192), MessageType::Failure);
  EXPECT_EQ(commit({{.rows = 20, .values = 8}}, 160), MessageType::Failure);
  EXPECT_EQ(commit({head, {.tensor = 1, .first_row = 16, .rows = 4, .values = 8}}, 160),
            MessageType::Failure);
  EXPECT_EQ(commit({head, {.first_row = 16, .rows = 4, .values = 9}}, 164), MessageType::Failure);
  EXPECT_TRUE(eventually([&] { return daemon.block_files().empty(); }));
  EXPECT_EQ(commit({head, tail}, 160), MessageType::Committed);
}

// Greets each connection in turn, and passes its other frames to a script.
class ScriptedDaemon {
 public:
  using Script = std::function<void(const RawSocket&, const RawSocket::Frame&)>;

  explicit ScriptedDaemon(Script script) : script_(std::move(script)), thread_([this] { serve(); }) {}
  ~ScriptedDaemon() { listener_.shut_down(); }

  Client client() const { return Client(Daemon::client_options(dir_.path("socket"))); }

 private:
  void serve() const {
    while (const auto socket = listener_.accept()) {
      while (const auto frame = socket->receive()) {
        if (frame->header.type == MessageType::Hello) {
          socket->send(protocol::make_frame(protocol::Welcome{.features = protocol::kFeatureDescriptors},
                                            frame->header.request_id));
        } else {
          script_(*socket, *frame);
        }
      }
    }
  }

  TempDir dir_;
  RawSocket listener_ = RawSocket::listen(dir_.path("socket"), 8);
  Script script_;
  std::jthread thread_;
};

// A hit of 4 tokens, in two segments of 2 rows each.
class ScriptedRead : public ::testing::Test {
 protected:
  using Items = std::vector<model::FileRead::Item>;

  ScriptedRead() {
    for (const uint32_t row : {0, 2}) {
      model::Segment segment{
          .piece = {.first_row = row, .rows = 2, .values = 4}, .offset = row * 4, .bytes = 8};
      segment.checksum =
          model::segment_checksum({}, segment, util::as_bytes(stored_).subspan(segment.offset, 8));
      items_.push_back({segment, {row, row + 2}});
    }
  }

  // With a file, descriptors are passed for the deliveries that ask for them.
  Result<std::string> read(const Items& items, int file = -1) {
    const ScriptedDaemon daemon([&](const RawSocket& socket, const RawSocket::Frame& frame) {
      const uint32_t id = frame.header.request_id;
      const protocol::ReadBatch batch{.files = {{.file_id = 7, .items = items}}};
      if (frame.header.type == MessageType::Lookup) {
        socket.send(protocol::make_frame(
            protocol::Found{.tokens = 4, .matched_tokens = 4, .lease = {1}, .omitted = {{}}}, id));
      } else if (frame.header.type == MessageType::ReportDamage) {
        reported_.push_back(frame.as<protocol::ReportDamage>().file_id);
        socket.send(protocol::make_frame(protocol::Done{}, id));
      } else if (frame.header.type == MessageType::Read) {
        deliveries_.push_back(frame.as<protocol::Read>().delivery);
        if (file >= 0 && deliveries_.back() != Delivery::Inline) {
          return socket.send(protocol::make_frame(batch, id, 0, 1), file);
        }
        std::string payload;
        for (const auto& item : items) {
          payload += stored_.substr(item.segment.offset, item.segment.bytes);
        }
        socket.send(protocol::make_frame(batch, id, payload.size()) + payload);
      }
    });
    const Manifest manifest =
        manifest_of(R"({"name": "t", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", 4]})");
    std::string memory(16, '.');
    const Hit hit = must(daemon.client().lookup(manifest, make_prompt(4)));
    const Status status = hit.read(std::vector{TensorBuffer{"t", memory.data(), DType::U8, {4, 4}}});
    return status ? Result<std::string>(memory) : status.error();
  }

  const std::string stored_ = "0123456789abcdef";
  Items items_;
  std::vector<Delivery> deliveries_;
  std::vector<uint64_t> reported_;
};

TEST_F(ScriptedRead, RefusesSegmentsThatDontFit) {
  EXPECT_EQ(must(read(items_)), stored_);
  const std::pair<std::string, std::function<void(Items&)>> cases[] = {
      {"lacks values of row 2", [](Items& items) { items.pop_back(); }},
      {"twice", [](Items& items) { items[1] = items[0]; }},
      {"tensor number 1", [](Items& items) { items[1].segment.piece.tensor = 1; }},
      {"gives rows 2 to 5", [](Items& items) { items[1].rows.end = items[1].segment.piece.rows = 5; }},
      {"gives rows 1 to 4", [](Items& items) { items[1].rows.begin = 1; }},
      {"5 values from 0", [](Items& items) { items[1].segment.piece.values = 5; }},
      {"don't fit a row", [](Items& items) { items[1].segment.piece.first_value = UINT64_MAX - 31; }},
      {"has 7 bytes, expected 8", [](Items& items) { items[1].segment.bytes = 7; }},
      {"encoding 3", [](Items& items) { items[1].segment.encoding = CacheQuantType::Q8_0; }},
      {"too large", [](Items& items) { items[1].segment.piece.rows = 1 << 30; }},
      {"payload has 15 bytes", [](Items& items) { items[1].segment.offset = 9; }},
  };
  for (const auto& [cause, spoil] : cases) {
    Items items = items_;
    spoil(items);
    EXPECT_TRUE(fails(read(items), ErrorCode::Protocol, cause)) << cause;
  }
}

TEST_F(ScriptedRead, ReportsBytesFromAnotherPlace) {
  items_[0].segment.offset = items_[1].segment.offset;
  items_[0].segment.checksum = items_[1].segment.checksum;
  EXPECT_TRUE(fails(read(items_), ErrorCode::Damaged, "'t', rows 0 to 2"));
  EXPECT_EQ(reported_, std::vector<uint64_t>{7});
}

TEST_F(ScriptedRead, FallsBackWhenAFileComesUpShort) {
  const TempDir dir;
  write_file(dir.path("block"), stored_.substr(0, 12));
  const util::UniqueFd file(::open(dir.path("block").c_str(), O_RDONLY | O_CLOEXEC));
  EXPECT_EQ(must(read(items_, file.get())), stored_);
  EXPECT_EQ(deliveries_, (std::vector{Delivery::Descriptors, Delivery::WarmDescriptors, Delivery::Inline}));
}

TEST(ScriptedLookup, RefusesRepliesThatCantBeRight) {
  const auto lookup = [](const std::function<std::string(uint32_t)>& reply) -> Status {
    const ScriptedDaemon daemon([&](const RawSocket& socket, const RawSocket::Frame& frame) {
      socket.send(reply(frame.header.request_id));
    });
    const auto hit = daemon.client().lookup(dense(), make_prompt(8), {.align = 2});
    return hit ? Status() : hit.error();
  };
  const auto with = [](auto message, uint32_t id_error = 0) {
    return [=](uint32_t id) { return protocol::make_frame(message, id + id_error); };
  };
  EXPECT_TRUE(lookup(with(protocol::Found{})));
  EXPECT_TRUE(fails(lookup(with(protocol::Found{}, 1)), ErrorCode::Protocol, "request id"));
  EXPECT_TRUE(fails(lookup(with(protocol::Done{})), ErrorCode::Protocol, "type 2"));
  EXPECT_TRUE(fails(lookup(with(protocol::Found{10, 10})), ErrorCode::Protocol, "10 tokens"));
  EXPECT_TRUE(fails(lookup(with(protocol::Found{3, 3})), ErrorCode::Protocol, "multiple of 2"));
  EXPECT_TRUE(fails(lookup(with(protocol::Found{4, 4})), ErrorCode::Protocol, "0 parts"));
  EXPECT_TRUE(
      fails(lookup(with(protocol::Found{4, 4, {}, {1}, {{9}}})), ErrorCode::Protocol, "tensor number 9"));
  EXPECT_TRUE(fails(lookup([](uint32_t) { return std::string(64, 'x'); }), ErrorCode::Protocol, "magic"));
  const Status escaped = lookup(with(protocol::Failure{static_cast<ErrorCode>(200), "a\x1b[2Jb"}));
  ASSERT_TRUE(fails(escaped, ErrorCode::Internal));
  EXPECT_EQ(escaped.error().message.find('\x1b'), std::string::npos);
}

TEST(Connecting, SurfacesAnUnaskedFailure) {
  const TempDir dir;
  const RawSocket listener = RawSocket::listen(dir.path("socket"), 8);
  const std::jthread refuser([&] {
    listener.accept()->send(
        protocol::make_frame(protocol::Failure{ErrorCode::Busy, "too many connections"}, 0));
  });
  EXPECT_TRUE(fails(Client(Daemon::client_options(dir.path("socket"))).probe(dense(), make_prompt(4)),
                    ErrorCode::Busy, "too many connections"));
}

TEST(Connecting, WaitsOutAFullBacklogOnlyUntilTheDeadline) {
  const TempDir dir;
  const RawSocket listener = RawSocket::listen(dir.path("socket"), 0);
  const RawSocket waiting = RawSocket::connect(dir.path("socket"));
  EXPECT_TRUE(
      fails(Client({.address = dir.path("socket")}).probe(dense(), make_prompt(4), {.timeout = 200ms}),
            ErrorCode::DeadlineExceeded, "connecting"));
}

}  // namespace
}  // namespace statecache::test
