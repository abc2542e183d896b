// Daemons that are absent, killed or stopped, clients that fork or die, and files that rot.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/time.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "client/fixture.h"
#include "statecache/admin.h"
#include "util/unique_fd.h"

namespace statecache::test {
namespace {

using namespace std::chrono_literals;

ON_EACH_TRANSPORT(Faults);

const std::vector<TensorOffer> kDenseOffers = {{"key.0"}, {"key.1"}, {"value.0"}, {"value.1"}};

// 32 MiB at 512 tokens: more than the buffers on the way to the daemon's files hold.
Manifest bulky() {
  return manifest_of(R"({"name": "rows", "role": "rows", "dtype": "i64", "shape": ["prefix_tokens", 8192]})");
}

TEST(AbsentDaemon, IsAnErrorValue) {
  const TempDir dir;
  const Client client({.address = dir.path("none.sock")});
  const Prompt prompt = make_prompt(4);
  EXPECT_TRUE(fails(client.lookup(dense(), prompt), ErrorCode::Unavailable, "none.sock"));
  EXPECT_TRUE(fails(put_state(client, dense(), prompt), ErrorCode::Unavailable, "No such file"));
  EXPECT_TRUE(fails(admin_command("status", {.socket = dir.path("none.sock")}), ErrorCode::Unavailable));
  EXPECT_TRUE(
      fails(admin_command("status\nstats", {.socket = dir.path("none.sock")}), ErrorCode::InvalidArgument));
  EXPECT_TRUE(fails(Client({.address = dir.path(std::string(200, 'x'))}).probe(dense(), prompt),
                    ErrorCode::InvalidArgument, "socket path"));
}

TEST(DefaultSocket, IsUsedOnlyInAPrivateDirectory) {
  const TempDir runtime;
  Process daemon({program_path("statecached")}, {.environment = {"XDG_RUNTIME_DIR=" + runtime.path()}});
  const int status = run_in_child([&] {
    ::setenv("XDG_RUNTIME_DIR", runtime.path().c_str(), 1);
    for (const char* name : {"STATECACHE_ADDRESS", "STATECACHE_ADMIN_SOCKET"}) {
      ::unsetenv(name);
    }
    EXPECT_TRUE(eventually([] { return admin_command("status").has_value(); }, kPatience / 2));
    must(Client().probe(dense(), make_prompt(4)));
    ::chmod(runtime.path("statecache").c_str(), 0777);
    EXPECT_TRUE(fails(Client().probe(dense(), make_prompt(4)), ErrorCode::Unavailable, "only this user"));
    EXPECT_TRUE(fails(admin_command("status"), ErrorCode::Unavailable, "only this user"));
    return HasFailure() ? 1 : 0;
  });
  EXPECT_EQ(status, 0) << daemon.errors();
}

TEST(TcpAddress, MayBeAHostName) {
  const Daemon daemon({.tcp = true});
  const std::string port = daemon.tcp_address().substr(daemon.tcp_address().rfind(':'));
  EXPECT_EQ(
      must(put_state(Client(Daemon::client_options("localhost" + port)), dense(), make_prompt(4))).tokens, 4);
}

TEST_P(Faults, AKilledDaemonCostsLeasesAndOpenPutsOnly) {
  const Prompt prompt = make_prompt(50);
  const Tensors state = make_state(dense(), prompt);
  must(put_state(client_, dense(), prompt));
  const Prompt unfinished = branch(prompt, 20, 60);
  Put put = must(client_.begin_put(dense(), unfinished, kDenseOffers));
  must(put.write(sources_of(make_state(dense(), unfinished))));
  const Hit hit = must(client_.lookup(dense(), prompt));
  const Client idle = new_client();
  must(idle.probe(dense(), prompt));

  daemon_.kill();
  EXPECT_TRUE(fails(read_like(hit, state), ErrorCode::Unavailable));
  EXPECT_TRUE(fails(put.commit(), ErrorCode::Unavailable));
  ASSERT_TRUE(std::filesystem::exists(daemon_.socket())) << "the next daemon should meet a stale socket";

  daemon_.start();
  EXPECT_TRUE(restores(idle, dense(), prompt, 50));
  EXPECT_TRUE(restores(client_, dense(), unfinished, 20));
  EXPECT_TRUE(fails(read_like(hit, state), ErrorCode::LeaseGone));
}

TEST_P(Faults, AStoppedDaemonCostsOnlyTheDeadline) {
  const Prompt prompt = make_prompt(50);
  must(put_state(client_, dense(), prompt));
  const Prompt long_prompt = make_prompt(512);
  const Tensors large = make_state(bulky(), long_prompt);
  Put put = must(client_.begin_put(bulky(), long_prompt, std::vector<TensorOffer>{{"rows"}}));
  Hit hit = must(client_.lookup(dense(), prompt));

  daemon_.pause();
  EXPECT_TRUE(
      fails(read_like(hit, make_state(dense(), prompt), {.timeout = 50ms}), ErrorCode::DeadlineExceeded));
  EXPECT_TRUE(fails(put.write(sources_of(large), 50ms), ErrorCode::DeadlineExceeded));
  EXPECT_TRUE(
      fails(client_.lookup(dense(), prompt, {.timeout = 50ms}), ErrorCode::DeadlineExceeded, "50 ms"));
  EXPECT_TRUE(fails(admin_command("status", {daemon_.admin_socket(), 50ms}), ErrorCode::DeadlineExceeded));
  hit.release();

  daemon_.resume();
  EXPECT_TRUE(restores(client_, dense(), prompt, 50));
  EXPECT_EQ(must(client_.probe(bulky(), long_prompt)).tokens, 0);
}

TEST_P(Faults, SigtermEndsTheDaemonCleanly) {
  const Prompt prompt = make_prompt(50);
  must(put_state(client_, dense(), prompt));
  const Put open_put = must(client_.begin_put(dense(), make_prompt(90), kDenseOffers));
  const Hit hit = must(client_.lookup(dense(), prompt));
  const ProcessResult result = daemon_.stop();
  EXPECT_EQ(result.status, 0) << result.err;
  EXPECT_FALSE(std::filesystem::exists(daemon_.socket()));
  daemon_.start();
  EXPECT_TRUE(restores(client_, dense(), prompt, 50));
}

TEST_P(Faults, SignalsInterruptNothing) {
  const int status = run_in_child([&] {
    struct sigaction action {};
    action.sa_handler = [](int) {};
    ::sigaction(SIGALRM, &action, nullptr);
    const itimerval often{{0, 200}, {0, 200}};
    ::setitimer(ITIMER_REAL, &often, nullptr);
    must(put_state(client_, bulky(), make_prompt(128)));
    return restores(client_, bulky(), make_prompt(128), 128) ? 0 : 1;
  });
  EXPECT_EQ(status, 0);
}

TEST_P(Faults, AChildLeavesItsParentsLeasesAndPutsAlone) {
  const Prompt prompt = make_prompt(50);
  const Prompt longer = make_prompt(70);
  const Tensors state = make_state(dense(), prompt);
  must(put_state(client_, dense(), prompt));
  std::optional<Put> put = must(client_.begin_put(dense(), longer, kDenseOffers));
  std::optional<Hit> hit = must(client_.lookup(dense(), prompt));

  const int status = run_in_child([&] {
    EXPECT_EQ(must(read_like(*hit, state)), state);
    EXPECT_TRUE(fails(put->commit(), ErrorCode::LeaseGone, "process"));
    put.reset();
    hit.reset();
    EXPECT_TRUE(restores(client_, dense(), prompt, 50));
    return HasFailure() ? 1 : 0;
  });
  EXPECT_EQ(status, 0);

  EXPECT_EQ(must(read_like(*hit, state)), state);
  must(put->write(sources_of(make_state(dense(), longer))));
  EXPECT_EQ(must(put->commit()).tokens, 70);
}

TEST(Fork, WhileAnotherThreadUsesTheClient) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer's allocator may stay locked in the child";
#endif
  const Daemon daemon;
  const Client client = daemon.client();
  const Manifest manifest = dense();
  const Prompt prompt = make_prompt(20);
  must(put_state(client, manifest, prompt));
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      EXPECT_TRUE(client.lookup(manifest, prompt));
    }
  });
  for (int round = 0; round < 40; ++round) {
    EXPECT_EQ(run_in_child([&] { return must(client.lookup(manifest, prompt)).tokens() == 20 ? 0 : 1; }), 0);
  }
}

TEST_P(Faults, AClientThatDiesInMidPutLeavesNothing) {
  const Prompt prompt = make_prompt(512);
  const int status = run_in_child([&] {
    Put put = must(client_.begin_put(bulky(), prompt, std::vector<TensorOffer>{{"rows"}}));
    must(put.write(sources_of({make_rows(bulky(), prompt, 512, "rows", {300, 512})})));
    return eventually([&] { return !daemon_.block_files().empty(); }, kPatience / 2) ? ::raise(SIGKILL) : 1;
  });
  EXPECT_EQ(status, 128 + SIGKILL);
  EXPECT_TRUE(eventually([&] { return daemon_.block_files().empty(); }));
  EXPECT_EQ(daemon_.stat("stored_bytes"), 0);
  EXPECT_EQ(must(client_.probe(bulky(), prompt)).tokens, 0);
}

TEST_P(Faults, ADamagedFileGivesNoBytesAndHeals) {
  using Damage = std::function<void(const std::string&)>;
  const Damage flip = [](const std::string& path) {
    std::string content = read_file(path);
    content[content.size() / 2] ^= 1;
    write_file(path, content);
  };
  const Damage cut = [](const std::string& path) { std::filesystem::resize_file(path, 5000); };
  const Damage remove = [](const std::string& path) { std::filesystem::remove(path); };

  uint32_t seed = 0;
  for (const Damage& damage : {flip, cut, remove}) {
    SCOPED_TRACE(++seed);
    const Prompt prompt = make_prompt(32, seed);
    must(put_state(client_, dense(), make_prompt(16, seed)));
    const std::vector<std::string> before = daemon_.block_files();
    must(put_state(client_, dense(), prompt));
    Hit hit = must(client_.lookup(dense(), prompt));
    for (const std::string& path : daemon_.block_files()) {
      if (!std::ranges::binary_search(before, path)) {
        damage(path);
      }
    }
    EXPECT_TRUE(fails(read_like(hit, make_state(dense(), prompt)), ErrorCode::Damaged));
    hit.release();
    EXPECT_TRUE(restores(client_, dense(), prompt, 16));
    EXPECT_EQ(must(put_state(client_, dense(), prompt)).reused_tokens, 16);
    EXPECT_TRUE(restores(client_, dense(), prompt, 32));
  }
}

TEST_P(Faults, ColdFilesAreRead) {
  const Prompt prompt = make_prompt(200);
  must(put_state(client_, dense(), prompt, {.sync = true}));
  for (const std::string& path : daemon_.block_files()) {
    const util::UniqueFd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    ASSERT_EQ(::posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED), 0);
  }
  EXPECT_TRUE(restores(client_, dense(), prompt, 200));
}

TEST(Descriptors, MayRunOutAndNeverLeak) {
  const Daemon daemon;
  const Client client = daemon.client();
  const Prompt prompt = make_prompt(16 * 40);
  must(put_state(client, dense(), prompt));
  const auto open_count = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const auto before = open_count();
  EXPECT_TRUE(restores(client, dense(), prompt, prompt.length()));
  EXPECT_EQ(open_count(), before);

  const int status = run_in_child([&] {
    const rlimit few{static_cast<rlim_t>(before + 4), static_cast<rlim_t>(before + 4)};
    return ::setrlimit(RLIMIT_NOFILE, &few) == 0 && restores(client, dense(), prompt, prompt.length()) ? 0
                                                                                                       : 1;
  });
  EXPECT_EQ(status, 0);
}

TEST(SecondDaemon, IsRefusedAndHarmsNothing) {
  const Daemon daemon;
  const Prompt prompt = make_prompt(20);
  must(put_state(daemon.client(), dense(), prompt));
  for (const std::string_view shared : {"data", "data.sock", "admin.sock"}) {
    const TempDir own;
    const auto path = [&](std::string_view name) {
      return name == shared ? daemon.dir().path(name) : own.path(name);
    };
    const ProcessResult result =
        run_program({program_path("statecached"), "--data-dir", path("data"), "--socket", path("data.sock"),
                     "--admin-socket", path("admin.sock")});
    EXPECT_TRUE(result.status > 0 && result.status < 128) << result.status;
    EXPECT_NE(result.err.find(path(shared)), std::string::npos) << result.err;
    EXPECT_TRUE(restores(daemon.client(), dense(), prompt, 20));
    EXPECT_EQ(daemon.stat("stored_bytes"), 20 * kDenseTokenBytes);
  }
}

}  // namespace
}  // namespace statecache::test
