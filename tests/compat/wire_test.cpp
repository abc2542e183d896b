// Recorded exchanges against today's daemon and today's client, and peers of a later version.
#include <gmock/gmock.h>

#include <map>
#include <numeric>
#include <thread>

#include "compat/link.h"
#include "support/assertions.h"
#include "support/tensors.h"
#include "util/bytes.h"

namespace statecache::test {
namespace {

using namespace std::string_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr size_t kLeaseBytes = 16;
constexpr uint16_t kFailure = 1;
constexpr uint16_t kHello = 3;
constexpr char kVersionMismatch = 13;

RawFrame frame_of(const Json& entry) {
  const std::string hex = entry.at("bytes");
  RawFrame frame = {.files = entry.value("files", std::vector<std::string>())};
  for (size_t at = 0; at < hex.size(); at += 2) {
    frame.bytes += static_cast<char>(std::stoi(hex.substr(at, 2), nullptr, 16));
  }
  return frame;
}

RawFrame first_of(const Json& recording, const std::string& type) {
  for (const Json& entry : recording) {
    if (entry.at("type") == type) {
      return frame_of(entry);
    }
  }
  throw std::runtime_error("the recording has no " + type);
}

// Leases are random, so each recorded one stands for the one that today's daemon gave in its place.
void replay(const Json& recording, const Daemon& daemon) {
  const Link link = Link::connect(daemon.socket());
  std::map<std::string, std::string> leases;
  int number = 0;
  for (const Json& entry : recording) {
    SCOPED_TRACE("frame " + std::to_string(++number) + ", a " + entry.at("type").dump());
    RawFrame recorded = frame_of(entry);
    if (entry.at("from") == "client") {
      for (const auto& [then, now] : leases) {
        if (const size_t offset = recorded.bytes.find(then); offset != std::string::npos) {
          recorded.bytes.replace(offset, kLeaseBytes, now);
        }
      }
      link.send(recorded.sealed().bytes);
      continue;
    }
    RawFrame answer = link.receive();
    ASSERT_EQ(answer.bytes.substr(0, RawFrame::kMessageBytes),
              recorded.bytes.substr(0, RawFrame::kMessageBytes))
        << answer.bytes;
    EXPECT_EQ(answer.bytes, answer.sealed().bytes);
    EXPECT_EQ(answer.files, recorded.files);
    for (const size_t offset : entry.value("leases", std::vector<size_t>())) {
      const std::string then = recorded.message().substr(offset, kLeaseBytes);
      leases[then] = answer.message().substr(offset, kLeaseBytes);
      answer.bytes.replace(RawFrame::kHeaderBytes + offset, kLeaseBytes, then);
    }
    const size_t settled = entry.value("settled_bytes", std::string::npos);
    EXPECT_EQ(answer.body().substr(0, settled), recorded.body().substr(0, settled));
  }
}

TEST_P(Frozen, TheDaemonAnswersAsRecorded) {
  daemon_.start();
  for (const std::string name : {"read", "leases", "put", "batches"}) {
    SCOPED_TRACE(name);
    if (name != "batches" || GetParam() != "v1") {
      replay(json_of("wire/" + name + ".json"), daemon_);
    }
  }
}

TEST_P(FrozenSinceV2, FeedsHintsAndTheRingAnswerAsRecorded) {
  daemon_.start();
  replay(json_of("wire/streams.json"), daemon_);
}

TEST_P(FrozenSinceV2, TermsAndOutcomesMeanWhatTheyDid) {
  daemon_.start();
  replay(json_of("wire/terms.json"), daemon_);
  // The lookup hit 8 of 12 tokens, and the engine timed its prefill at 2 tokens a second.
  expect_covers(Json::parse(daemon_.admin("report --namespace terms")).at("totals"),
                {{"requests", 1},
                 {"prompt_tokens", 12},
                 {"engine_cached_tokens", 2},
                 {"restored_tokens", 5},
                 {"lost_tokens", {{"not_restored", 1}}},
                 {"restore_seconds", 0.25},
                 {"saved_prefill_seconds", 2.5}},
                "totals");
  EXPECT_EQ(Json::parse(daemon_.admin("clear --salt bob")).at("removed_files"), 2);
}

TEST_P(Frozen, TheAdminSocketAnswersAsRecorded) {
  write_file(daemon_.dir().path("empty.toml"), "");
  daemon_.options().arguments.push_back("--config=" + daemon_.dir().path("empty.toml"));
  daemon_.start();
  const Link link = Link::connect(daemon_.admin_socket());
  for (const Json& entry : json_of("wire/admin.json")) {
    std::string line = entry.at("line");
    if (const size_t variable = line.find("$DIRECTORY"); variable != std::string::npos) {
      line.replace(variable, std::string::npos, daemon_.dir().path("snapshot"));
    }
    link.send(line + "\n");
    expect_covers(Json::parse(link.receive_line()), entry.at("answer"), line + ": ");
  }
  EXPECT_EQ(daemon_.process().wait().status, 0);
}

// Serves one connection, and answers each type of request as the recording first did.
class RecordedDaemon {
 public:
  explicit RecordedDaemon(const Json& recording) {
    for (size_t i = 1; i < recording.size(); ++i) {
      if (recording[i].at("from") == "daemon") {
        answers_.emplace(frame_of(recording[i - 1]).type(), frame_of(recording[i]));
      }
    }
  }
  RecordedDaemon(const RecordedDaemon&) = delete;
  RecordedDaemon& operator=(const RecordedDaemon&) = delete;
  ~RecordedDaemon() { listener_.shut_down(); }

  RawFrame& answer_to(uint16_t type) { return answers_.at(type); }

  // Returns its address.
  std::string start() {
    thread_ = std::jthread([this] {
      const Link link = listener_.accept();
      for (RawFrame request = link.receive(); !request.bytes.empty(); request = link.receive()) {
        requests_.push_back(request);
        if (const auto found = answers_.find(request.type()); found != answers_.end()) {
          found->second.set(RawFrame::kRequestId, request.get<uint32_t>(RawFrame::kRequestId));
          link.send(found->second.sealed().bytes);
        }
      }
    });
    return dir_.path("socket");
  }

  // Waits until the client has left.
  std::vector<RawFrame> requests() {
    thread_.join();
    return requests_;
  }

 private:
  TempDir dir_;
  Link listener_ = Link::listen(dir_.path("socket"));
  std::map<uint16_t, RawFrame> answers_;
  std::vector<RawFrame> requests_;
  std::jthread thread_;
};

TEST_P(Frozen, TheClientReadsFromTheRecordedDaemon) {
  const Json recording = json_of("wire/read.json");
  RecordedDaemon recorded(recording);
  expect_read(recorded.start(), json_of("reads.json").at(0));
  const std::vector<RawFrame> requests = recorded.requests();
  ASSERT_EQ(requests.size(), 4U);
  RawFrame lookup = requests[1];
  lookup.set<uint32_t>(lookup.bytes.size() - sizeof(uint32_t), 0);  // wait_ms follows from the clock
  EXPECT_EQ(lookup.body(), first_of(recording, "Lookup").body());
  EXPECT_EQ(requests[2].body(), first_of(recording, "Read").body());
  EXPECT_EQ(requests[3].body(), first_of(recording, "Release").body());
}

TEST_P(Frozen, TheClientPutsToTheRecordedDaemon) {
  RecordedDaemon recorded(json_of("wire/put.json"));
  const Manifest manifest = manifest_of("plain");
  std::vector<uint32_t> tokens(10);
  std::iota(tokens.begin(), tokens.end(), 100);
  const Tensors state = make_state(manifest, Prompt(tokens));
  const PutResult result =
      must(Client(Daemon::client_options(recorded.start())).put(manifest, Prompt(tokens), sources_of(state)));
  EXPECT_EQ(result, (PutResult{.tokens = 10, .sent_bytes = 40, .stored_bytes = 40}));
  std::string payload;
  for (const RawFrame& request : recorded.requests()) {
    payload += request.body().substr(request.message().size());
  }
  EXPECT_EQ(payload, util::as_text(state.at(0).bytes));
}

const std::string kLaterGreeting = "\xe8\x03\0\0 and fields that nobody knows yet"s;  // version 1000

TEST_P(Frozen, ALaterVersionsClientIsRefused) {
  daemon_.start();
  const Link link = Link::connect(daemon_.socket());
  link.send(first_of(json_of("wire/read.json"), "Hello").with_message(kLaterGreeting).bytes);
  const RawFrame answer = link.receive();
  EXPECT_EQ(answer.type(), kFailure);
  EXPECT_EQ(answer.message().at(0), kVersionMismatch);
  EXPECT_THAT(answer.message(), HasSubstr("protocol version 1000"));
  EXPECT_EQ(link.receive().bytes, "");
  expect_store();
}

TEST_P(Frozen, ALaterVersionsManifestIsRefusedByTheDaemon) {
  daemon_.start();
  const size_t manifests = files_under(daemon_.data_dir() + "/manifests").size();
  const Json recording = json_of("wire/put.json");
  const Link link = Link::connect(daemon_.socket());
  link.send(first_of(recording, "Hello").bytes);
  link.receive();
  for (const std::string type : {"Admit", "BeginPut"}) {
    RawFrame request = first_of(recording, type);
    const std::string version = R"("version": 1)";
    request.bytes.replace(request.bytes.find(version), version.size(), R"("version":99)");
    request.bytes[RawFrame::kHeaderBytes] ^= 1;  // its id would be another
    link.send(request.sealed().bytes);
    const RawFrame answer = link.receive();
    EXPECT_EQ(answer.type(), kFailure);
    EXPECT_EQ(answer.message().at(0), kVersionMismatch);
    EXPECT_THAT(answer.message(), HasSubstr("version 99, which is newer"));
  }
  EXPECT_EQ(files_under(daemon_.data_dir() + "/manifests").size(), manifests);
}

TEST_P(Frozen, ALaterVersionsDaemonIsRefusedAndGetsNoRequest) {
  RecordedDaemon later(json_of("wire/read.json"));
  RawFrame& welcome = later.answer_to(kHello);
  welcome = welcome.with_message(kLaterGreeting.substr(0, welcome.message().size()));
  EXPECT_TRUE(fails(Client(Daemon::client_options(later.start())).probe(manifest_of("plain"), make_prompt(4)),
                    ErrorCode::VersionMismatch, "protocol version 1000"));
  EXPECT_THAT(later.requests(), ElementsAre(::testing::Property(&RawFrame::type, kHello)));
}

}  // namespace
}  // namespace statecache::test
