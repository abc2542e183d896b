// The daemon's sockets and directories: who may use them, and what may be in their way.
#include <sys/stat.h>

#include <filesystem>

#include "operate/support.h"

namespace statecache::test {
namespace {

namespace fs = std::filesystem;

struct stat status_of(const std::string& path) {
  struct stat status {};
  EXPECT_EQ(::lstat(path.c_str(), &status), 0) << path;
  return status;
}

std::string mode_of(const std::string& path) {
  return fmt::format("{:o}", status_of(path).st_mode & 0777);
}

TEST(Permissions, ArePrivateByDefaultWhateverTheUmask) {
  const TempDir dir;
  Process daemon({"sh", "-c", "umask 0; exec \"$0\"", program_path("statecached")},
                 {.environment = {"XDG_RUNTIME_DIR=" + dir.path(), "HOME=" + dir.path()}});
  ASSERT_TRUE(logs(daemon, "engines connect"));
  must(put_state(Client(Daemon::client_options(dir.path("statecache/data.sock"))), dense(), make_prompt(4)));
  EXPECT_EQ(mode_of(dir.path("statecache")), "700");
  EXPECT_EQ(mode_of(dir.path("statecache/data.sock")), "600");
  EXPECT_EQ(mode_of(dir.path("statecache/admin.sock")), "600");
  EXPECT_EQ(mode_of(dir.path(".cache/statecache/store")), "700");
  for (const std::string& file : files_under(dir.path())) {
    EXPECT_EQ(status_of(file).st_mode & 0077, 0) << file;
  }
}

TEST(Permissions, CanOpenTheDataSocketAloneToAGroup) {
  const TempDir dir;
  const gid_t group = ::geteuid() == 0 ? 4321 : ::getegid();
  const Daemon daemon({.arguments = {"--socket", dir.path("new/deeper/data.sock"), "--socket-mode", "660",
                                     "--socket-group", std::to_string(group)}});
  EXPECT_EQ(mode_of(dir.path("new/deeper/data.sock")), "660");
  EXPECT_EQ(status_of(dir.path("new/deeper/data.sock")).st_gid, group);
  EXPECT_EQ(mode_of(dir.path("new")), "755");
  EXPECT_EQ(mode_of(dir.path("new/deeper")), "755");
  EXPECT_EQ(mode_of(dir.path()), "700");
  EXPECT_EQ(mode_of(daemon.admin_socket()), "600");
}

TEST(Permissions, AnUnknownGroupIsNamed) {
  const ProcessResult result = run_daemon({"--socket-group", "no-such-group"});
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, HasSubstr("'no-such-group', and there is no such group"));
}

TEST(Permissions, ARuntimeDirectoryThatOthersCanWriteToIsRefused) {
  const TempDir dir;
  fs::create_directory(dir.path("statecache"));
  fs::permissions(dir.path("statecache"), fs::perms::all);
  const ProcessResult result = run_daemon({}, {"XDG_RUNTIME_DIR=" + dir.path()});
  EXPECT_EQ(result.status, 3);
  EXPECT_THAT(result.err, HasSubstr("only this user"));
}

TEST(ASecondDaemon, RefusesWhatTheFirstHoldsAndLeavesItServing) {
  const Daemon first({.tcp = true});
  must(put_state(first.client(), dense(), make_prompt(20)));
  const std::string cases[][2] = {{"--data-dir", first.data_dir()},
                                  {"--socket", first.socket()},
                                  {"--admin-socket", first.admin_socket()},
                                  {"--listen", first.tcp_address()},
                                  {"--metrics-listen", first.tcp_address()}};
  for (const auto& [flag, value] : cases) {
    const ProcessResult second = run_daemon({flag, value, "--allow-insecure-listen"});
    EXPECT_EQ(second.status, 3) << flag;
    EXPECT_THAT(second.err, ::testing::AllOf(HasSubstr(value), HasSubstr("in use")));
    EXPECT_TRUE(restores(first.client(), dense(), make_prompt(20), 20)) << flag;
    EXPECT_EQ(first.stat("puts"), 1);
  }
}

TEST(ASocketPath, MayHoldAStaleSocket) {
  Daemon daemon;
  daemon.kill();
  ASSERT_TRUE(fs::is_socket(daemon.socket()) && fs::is_socket(daemon.admin_socket()));
  daemon.start();
  EXPECT_EQ(must(put_state(daemon.client(), dense(), make_prompt(4))).tokens, 4);
}

TEST(ASocketPath, ThatHoldsAnythingElseIsLeftAlone) {
  const TempDir dir;
  write_file(dir.path("file"), "precious");
  fs::create_symlink("file", dir.path("link"));
  fs::create_directory(dir.path("directory"));
  for (const char* flag : {"--socket", "--admin-socket"}) {
    for (const char* name : {"file", "link", "directory"}) {
      const ProcessResult result = run_daemon({flag, dir.path(name), "--data-dir", dir.path("store")});
      EXPECT_EQ(result.status, 2) << name;
      EXPECT_THAT(result.err, HasSubstr("isn't a socket"));
    }
  }
  EXPECT_EQ(read_file(dir.path("link")), "precious");
  EXPECT_TRUE(fs::is_directory(dir.path("directory")));
  EXPECT_FALSE(fs::exists(dir.path("store")));
}

TEST(ASocketPath, ThatAnotherFileHasTakenIsLeftAloneAtTheEnd) {
  Daemon daemon;
  fs::remove(daemon.socket());
  write_file(daemon.socket(), "precious");
  EXPECT_EQ(daemon.stop().status, 0);
  EXPECT_EQ(read_file(daemon.socket()), "precious");
}

}  // namespace
}  // namespace statecache::test
