// Logs, metrics and health checks.
#include <arpa/inet.h>
#include <sys/socket.h>

#include <filesystem>
#include <thread>

#include "operate/support.h"
#include "util/unique_fd.h"

namespace statecache::test {
namespace {

using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::StartsWith;

TEST(Logs, AreJsonOnRequestWhateverTextTheyHold) {
  Daemon daemon(
      {.arguments = {"--log-format", "json", "--log-level", "debug"}, .disks = {"a\"b\\c\r\x1b\xff é"}});
  must(put_state(daemon.client(), dense(), make_prompt(20)));
  const std::string log = daemon.stop().err;
  EXPECT_THAT(log, AllOf(HasSubstr(R"(a\"b\\)"), HasSubstr("é")));
  for (const std::string& line : lines_of(log)) {
    const Json record = Json::parse(line);
    EXPECT_THAT(record.at("time").get<std::string>(), EndsWith("Z"));
    EXPECT_THAT(record.at("level").get<std::string>(), ::testing::AnyOf("debug", "info", "warning", "error"));
    EXPECT_TRUE(record.at("message").is_string());
  }
}

TEST(Logs, HoldNoTokensOrSalts) {
  Daemon daemon({.arguments = {"--log-level", "debug", "--capacity", "4M"}});
  Prompt prompt(std::vector<uint32_t>(40, 1987654321));
  prompt.salt = "secret-salt";
  prompt.marks = {{4, 2, "secret-digest"}};
  must(put_state(daemon.client(), dense(), prompt));
  EXPECT_TRUE(restores(daemon.client(), dense(), prompt, 40));
  for (const std::string& file : daemon.block_files()) {
    std::filesystem::resize_file(file, 100);
  }
  daemon.admin("verify");
  prompt.tokens[0].resize(8192, 1987654321);
  EXPECT_TRUE(fails(put_state(daemon.client(), dense(), prompt), ErrorCode::NoSpace));
  EXPECT_THAT(daemon.stop().err, AllOf(HasSubstr("damaged"), HasSubstr("failed with"),
                                       Not(HasSubstr("1987654321")), Not(HasSubstr("secret"))));
}

TEST(Logs, LeaveOutWhatIsBelowTheirLevel) {
  EXPECT_EQ(Daemon({.arguments = {"--log-level", "warning"}}).stop().err, "");
}

TEST(Logs, GiveTheJournalTheirLevelAsAPriority) {
  const TempDir dir;
  write_file(dir.path("file"), "");
  const auto log_of = [&](const std::string& stream) {
    const std::string script = "JOURNAL_STREAM=$(stat -Lc %d:%i " + stream + R"() exec "$0" --socket "$1")";
    return run_program({"sh", "-c", script, program_path("statecached"), dir.path("file")}).err;
  };
  EXPECT_THAT(log_of("/dev/stderr"), StartsWith("<3>'"));
  EXPECT_THAT(log_of("/dev/stdin"), HasSubstr("Z error: '"));
}

TEST(HttpByDefault, IsOffAndSoIsEveryPort) {
  const auto count_ports = [](Daemon daemon) {
    const std::string process = fmt::format("/proc/{}", daemon.process().pid());
    const std::string tables = run_program({"cat", process + "/net/tcp", process + "/net/tcp6"}).out;
    size_t count = 0;
    for (const auto& entry : std::filesystem::directory_iterator(process + "/fd")) {
      std::error_code closed;
      const std::string target = std::filesystem::read_symlink(entry, closed);
      if (target.starts_with("socket:[")) {
        count += tables.find(" " + target.substr(8, target.size() - 9) + " ") != std::string::npos ? 1 : 0;
      }
    }
    return count;
  };
  EXPECT_EQ(count_ports(Daemon()), 0);
  EXPECT_GT(count_ports(Daemon({.arguments = {"--metrics-listen", "127.0.0.1:0"}})), 0);
}

class Http : public ::testing::Test {
 protected:
  util::UniqueFd connect() const {
    util::UniqueFd fd(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const timeval limit{kPatience.count(), 0};
    ::setsockopt(fd.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    const auto port = static_cast<uint16_t>(std::stoi(address_.substr(address_.rfind(':') + 1)));
    const sockaddr_in peer{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(::connect(fd.get(), reinterpret_cast<const sockaddr*>(&peer), sizeof peer), 0);
    return fd;
  }

  std::string exchange(std::string_view request) const {
    const util::UniqueFd fd = connect();
    ::send(fd.get(), request.data(), request.size(), MSG_NOSIGNAL);
    std::string response(1 << 20, '\0');
    response.resize(std::max<ssize_t>(0, ::recv(fd.get(), response.data(), response.size(), MSG_WAITALL)));
    return response;
  }

  std::string get(std::string_view path) const {
    return exchange(fmt::format("GET {} HTTP/1.1\r\nHost: localhost\r\n\r\n", path));
  }

  Daemon daemon_{{.arguments = {"--metrics-listen", "127.0.0.1:0", "--max-connections", "8", "--threads", "1",
                                "--capacity", "64M"}}};
  std::string address_ = Json::parse(daemon_.admin("status")).at("metrics_listen");
};

TEST_F(Http, ReadinessFollowsADrainAndHealthDoesNot) {
  EXPECT_THAT(get("/readyz?verbose"), AllOf(StartsWith("HTTP/1.1 200"), EndsWith("\r\n\r\nready\n")));
  daemon_.admin("drain");
  EXPECT_THAT(get("/readyz"), AllOf(StartsWith("HTTP/1.1 503"), EndsWith("draining\n")));
  EXPECT_THAT(get("/healthz"), StartsWith("HTTP/1.1 200"));
  EXPECT_THAT(get("/metrics"), HasSubstr("\nstatecache_draining 1\n"));
  daemon_.admin("resume");
  EXPECT_THAT(get("/readyz"), StartsWith("HTTP/1.1 200"));
}

TEST_F(Http, OtherRequestsGetTheirStatus) {
  EXPECT_THAT(exchange("HEAD /metrics HTTP/1.0\r\n\r\n"), AllOf(HasSubstr(" 200 "), EndsWith("\r\n\r\n")));
  EXPECT_THAT(get("/"), StartsWith("HTTP/1.1 404"));
  EXPECT_THAT(exchange("DELETE /metrics HTTP/1.1\r\n\r\n"), StartsWith("HTTP/1.1 405"));
  EXPECT_THAT(exchange("hello there\r\n\r\n"), StartsWith("HTTP/1.1 400"));
  EXPECT_THAT(get("/" + std::string(20'000, 'a')), StartsWith("HTTP/1.1 400"));
  EXPECT_THAT(get("/healthz"), StartsWith("HTTP/1.1 200"));
}

TEST_F(Http, MetricsCountWhatHappened) {
  const Client client = daemon_.client();
  must(client.lookup(dense(), make_prompt(20)));
  must(put_state(client, dense(), make_prompt(20)));
  EXPECT_TRUE(restores(client, dense(), branch(make_prompt(20), 7, 30), 7));
  const std::string metrics = get("/metrics");
  for (const std::string& sample : std::vector<std::string>{
           "lookups_total 2", "hits_total 1", "hit_tokens_total 7", "puts_total 1", "tokens 20",
           fmt::format("stored_bytes {}", 20 * kDenseTokenBytes),
           R"(misses_total{reason="unknown_manifest"} 1)", R"(short_hits_total{reason="new"} 1)",
           R"(call_duration_seconds_count{call="lookup"} 2)"}) {
    EXPECT_THAT(metrics, HasSubstr("\nstatecache_" + sample + "\n"));
  }
}

TEST_F(Http, SeriesStayBoundedAndHoldNoNamesOfClients) {
  const auto metrics_after = [&](int begin, int end) {
    for (int i = begin; i < end; ++i) {
      ClientOptions options = Daemon::client_options(daemon_.socket());
      options.name = options.namespace_name = fmt::format("tenant{}", i);
      const Manifest manifest = manifest_of(fmt::format(
          R"({{"name": "key{}", "role": "key", "dtype": "f16", "shape": ["batch", 1, "prefix_tokens", 32]}})",
          i));
      must(put_state(Client(options), manifest, make_prompt(4)));
      EXPECT_TRUE(eventually([&] { return daemon_.stat("connections") == 0; }));
    }
    return get("/metrics");
  };
  const std::string earlier = metrics_after(0, 20);
  const std::string later = metrics_after(20, 30);
  EXPECT_EQ(lines_of(later).size(), lines_of(earlier).size());
  EXPECT_THAT(later, AllOf(HasSubstr("\nstatecache_manifests 30\n"), Not(HasSubstr("tenant"))));
}

TEST_F(Http, AnswersWhileEverythingElseIsSaturated) {
  std::vector<util::UniqueFd> silent(100);
  std::ranges::generate(silent, [&] { return connect(); });
  const Prompt prompt = make_prompt(1024);
  const Tensors state = make_state(dense(), prompt);
  std::vector<std::jthread> engines(12);
  for (size_t engine = 0; engine < engines.size(); ++engine) {
    engines[engine] = std::jthread([&, engine](const std::stop_token& stop) {
      const Client client = daemon_.client();
      Prompt salted = prompt;
      for (int round = 0; !stop.stop_requested(); ++round) {
        salted.salt = fmt::format("{} {}", engine, round);
        if (!client.put(dense(), salted, sources_of(state))) {
          std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
      }
    });
  }
  ASSERT_TRUE(eventually([&] { return daemon_.stat("refused_connections") > 0; }));
  const uint64_t puts = daemon_.stat("puts");
  EXPECT_TRUE(eventually([&] {
    for (const char* path : {"/healthz", "/readyz", "/metrics"}) {
      EXPECT_THAT(get(path), StartsWith("HTTP/1.1 200")) << path;
    }
    return daemon_.stat("puts") > puts + 100;
  }));
}

}  // namespace
}  // namespace statecache::test
