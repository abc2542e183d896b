// Who gets into a namespace, and what they can do there.
#include <fcntl.h>
#include <grp.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <csignal>

#include "client/raw_socket.h"
#include "support/certificates.h"
#include "tenants/fixture.h"

namespace statecache::test {
namespace {

using ::testing::AllOf;
using Tokens = Tenants;

template <class T>
::testing::AssertionResult is_denied(const Result<T>& result) {
  return fails(result, ErrorCode::Refused, "is denied");
}

TEST_F(Tokens, OnlyTheRightOneGetsIn) {
  start(table("red") + table("blue"));
  must(put_state(client("red"), manifest_, prompt_));
  EXPECT_TRUE(restores(client("red"), manifest_, prompt_, 40));

  write_file(dir_.path("shorter"), token_of("re"));
  write_file(dir_.path("longer"), token_of("redd"));
  for (const char* token : {"", "stranger", "blue", "shorter", "longer"}) {
    EXPECT_TRUE(is_denied(client("red", token).probe(manifest_, prompt_))) << token;
    EXPECT_TRUE(is_denied(put_state(client("red", token), manifest_, make_prompt(4, 7)))) << token;
  }
  EXPECT_EQ(daemon_.stat("puts"), 1);
  EXPECT_GE(daemon_.stat("denied_requests"), 10);
}

TEST_F(Tokens, AnUnknownNamespaceLooksLikeARefusedOne) {
  start(table("red") + table("blue"));
  const auto answers = [&] {
    return std::vector{client("blue", "red").probe(manifest_, prompt_).error(),
                       client("blue", "").probe(manifest_, prompt_).error()};
  };
  const std::vector<Error> refused = answers();
  reload(table("red"));
  EXPECT_EQ(answers(), refused);
  EXPECT_TRUE(is_denied(daemon_.client().probe(manifest_, prompt_)));
}

// The test runs as the daemon's own user, which in CI is root too.
TEST_F(Tokens, TheDaemonsOwnUserNeedsAGrantOnTheUnixSocket) {
  start(table("red") + table("blue"));
  must(put_state(client("red"), manifest_, prompt_));
  for (const char* token : {"", "stranger", "blue"}) {
    EXPECT_TRUE(is_denied(local_client("red", token).probe(manifest_, prompt_))) << token;
    EXPECT_TRUE(is_denied(put_state(local_client("red", token), manifest_, make_prompt(4, 7)))) << token;
  }
  EXPECT_TRUE(restores(local_client("red", "red"), manifest_, prompt_, 40));

  const std::string grant = fmt::format("\"user:{}\"", ::geteuid());
  EXPECT_TRUE(fails(local_client("red", "").probe(manifest_, prompt_), ErrorCode::Refused, "add " + grant));
  reload(table("red", "read = " + grant));
  EXPECT_TRUE(restores(local_client("red", ""), manifest_, prompt_, 40));
  EXPECT_TRUE(fails(put_state(local_client("red", ""), manifest_, prompt_), ErrorCode::Refused, "read-only"));
}

// Root could reopen one for writing.
TEST_F(Tokens, AReaderMayWatchAndPrefetchAndOnlyAWriterMayRetainItsOwnShare) {
  start(table("red", "read = 'token-file:reader'\nquota = '2MiB'") + table("blue"));
  const std::vector<Manifest> manifests = {manifest_};
  must(put_state(client("red"), manifest_, make_prompt(1000)));
  const Client reader = client("red", "reader");
  EXPECT_EQ(must(reader.prefetch(manifests, prompt_)), 40);
  EXPECT_GT(must(reader.watch(manifests).read()).size(), 1);
  EXPECT_EQ(reader.retain("a", manifests, prompt_).error().code, ErrorCode::Refused);
  EXPECT_EQ(reader.release("a").error().code, ErrorCode::Refused);
  EXPECT_EQ(client("red", "stranger").watch(manifests).read().error().code, ErrorCode::Refused);
  EXPECT_EQ(must(client("blue").watch(manifests).read()).size(), 1);
  EXPECT_EQ(must(client("blue").retain("a", manifests, prompt_)), 0);

  EXPECT_EQ(must(client("red").retain("a", manifests, prompt_)), 40);
  EXPECT_EQ(client("red").retain("a", manifests, make_prompt(1000)).error().code, ErrorCode::NoSpace);
}

TEST_F(Tokens, OnlyAWriterGetsDescriptors) {
  start(table("red", "read = 'token-file:reader'"));
  must(put_state(client("red"), manifest_, prompt_));
  const auto greet = [](const RawSocket& socket, std::string_view token_name) {
    const protocol::Hello hello{.features = protocol::kFeatureDescriptors,
                                .namespace_name = "red",
                                .credential = token_of(token_name)};
    return socket.call(hello).as<protocol::Welcome>().features;
  };
  const auto read = [&](const RawSocket& socket) {
    const auto found =
        socket.call(protocol::Lookup{{manifest_.id()}, prompt_, 16, 1, 60'000}).as<protocol::Found>();
    return socket.call(
        protocol::Read{found.lease, manifest_.id(), {0, 16}, {0}, {}, protocol::Delivery::Descriptors});
  };
  const RawSocket reader = RawSocket::connect(daemon_.socket());
  EXPECT_EQ(greet(reader, "reader"), 0);
  EXPECT_EQ(read(reader).header.type, protocol::MessageType::Failure);

  const RawSocket writer = RawSocket::connect(daemon_.socket());
  EXPECT_EQ(greet(writer, "red"), protocol::kFeatureDescriptors);
  EXPECT_EQ(read(writer).header.type, protocol::MessageType::ReadBatch);
  const Client engine = local_client("red", "red");
  EXPECT_TRUE(restores(engine, manifest_, prompt_, 40));

  reload("[namespaces.red]\nread = 'token-file:red'");
  EXPECT_EQ(read(writer).header.type, protocol::MessageType::Failure);
  const Tensors state = make_state(manifest_, prompt_);
  EXPECT_TRUE(
      fails(read_like(must(engine.lookup(manifest_, prompt_)), state), ErrorCode::Refused, "read-only"));
  EXPECT_TRUE(restores(engine, manifest_, prompt_, 40));
}

TEST_F(Tokens, ARefusedConnectionIsClosed) {
  start(table("red"));
  const RawSocket socket = RawSocket::connect(daemon_.socket());
  EXPECT_EQ(socket.call(protocol::Hello{.namespace_name = "blue"}).as<protocol::Failure>().code,
            ErrorCode::Refused);
  EXPECT_FALSE(socket.receive());
}

TEST_F(Tokens, AReadOnlyOneReadsAndStoresNothing) {
  start(table("red", "read = ['token-file:reader']"));
  must(put_state(client("red"), manifest_, prompt_));
  const auto before = content_of(daemon_.data_dir() + "/blocks");

  const Client reader = client("red", "reader");
  EXPECT_TRUE(fails(put_state(reader, manifest_, make_prompt(80)), ErrorCode::Refused, "read-only"));
  const Tensors state = make_state(manifest_, make_prompt(16));
  const std::vector<TensorSource> sources = sources_of(state);
  EXPECT_TRUE(fails(reader.put_blocks(manifest_, std::vector<KeyedBlock>{{"key", "", 16, sources}}),
                    ErrorCode::Refused, "read-only"));
  const Admission admission = must(reader.admit(manifest_, {1, 10, 1}));
  EXPECT_FALSE(admission.admitted);
  EXPECT_THAT(admission.reason, HasSubstr("read-only"));
  EXPECT_TRUE(restores(reader, manifest_, make_prompt(80), 40));
  EXPECT_EQ(content_of(daemon_.data_dir() + "/blocks"), before);
}

TEST_F(Tokens, ARevokedOneStopsOnOpenConnections) {
  start(table("red"));
  write_file(dir_.path("old"), token_of("red"));
  const Client reading = client("red", "old");
  must(put_state(reading, manifest_, prompt_));
  const Hit hit = must(reading.lookup(manifest_, prompt_));
  Put put = written_put(client("red", "old"), manifest_, make_prompt(40, 2));

  write_file(dir_.path("red"), token_of("red") + "\n" + token_of("green") + "\n");
  EXPECT_THAT(order(daemon_, "reload"), HasSubstr("namespaces"));
  must(read_like(hit, make_state(manifest_, prompt_)));
  EXPECT_TRUE(restores(client("red", "green"), manifest_, prompt_, 40));

  write_file(dir_.path("red"), token_of("green"));
  daemon_.process().signal(SIGHUP);
  ASSERT_TRUE(eventually([&] { return !client("red", "old").probe(manifest_, prompt_); }));
  EXPECT_TRUE(is_denied(read_like(hit, make_state(manifest_, prompt_))));
  EXPECT_TRUE(is_denied(put.commit()));
  EXPECT_EQ(must(client("red", "green").probe(manifest_, make_prompt(40, 2))).tokens, 0);
  EXPECT_TRUE(eventually([&] { return daemon_.stat("leases") + daemon_.stat("puts_in_flight") == 0; }));

  write_file(dir_.path("red"), "");
  order(daemon_, "reload");
  EXPECT_TRUE(is_denied(client("red", "green").probe(manifest_, prompt_)));
}

TEST_F(Tokens, ARotationCostsNoCall) {
  start(table("red"));
  write_file(dir_.path("own"), token_of("red"));
  const Client reading = client("red", "own");
  const Client writing = client("red", "own");
  must(put_state(writing, manifest_, prompt_));
  must(reading.probe(manifest_, prompt_));

  write_file(dir_.path("own"), token_of("green"));
  write_file(dir_.path("red"), token_of("green"));
  order(daemon_, "reload");
  EXPECT_TRUE(restores(reading, manifest_, prompt_, 40));
  EXPECT_TRUE(put_state(writing, manifest_, make_prompt(40, 2)));
}

TEST_F(Tokens, OneThatIsCommentedOutIsNone) {
  write_file(dir_.path("red"), "# the search team\n#" + token_of("blue") + "\n" + token_of("red"));
  start(table("red"));
  must(client("red").probe(manifest_, prompt_));
  EXPECT_TRUE(is_denied(client("red", "blue").probe(manifest_, prompt_)));
  EXPECT_THAT(run_daemon({"--check-config", "--config", config_path_}).out, HasSubstr("# tokens: 1"));
}

TEST_F(Tokens, CountOverTlsWhereACertificateAloneGrantsNothing) {
  Authority authority;
  const Identity identity = authority.issue();
  std::ranges::copy(authority.issue().flags(), std::back_inserter(daemon_.options().arguments));
  start(fmt::format("tls_client_ca = '{}'\n", authority.file()) + table("red", "read = 'token-file:reader'"));
  const auto showing = [&](const std::string& token_name) {
    ClientOptions options = options_of("red", token_name);
    options.tls_ca = authority.file();
    options.tls_certificate = identity.certificate;
    options.tls_key = identity.key;
    return Client(options);
  };
  must(put_state(showing("red"), manifest_, prompt_));
  EXPECT_TRUE(restores(showing("reader"), manifest_, prompt_, 40));
  EXPECT_TRUE(fails(put_state(showing("reader"), manifest_, prompt_), ErrorCode::Refused, "read-only"));
  EXPECT_TRUE(is_denied(showing("").probe(manifest_, prompt_)));
  EXPECT_TRUE(is_denied(showing("stranger").probe(manifest_, prompt_)));
}

TEST_F(Tokens, APutInFlightEndsWhenItsGrantBecomesReadOnly) {
  start(table("red"));
  const Client red = client("red");
  Put put = written_put(red, manifest_, prompt_);
  reload("[namespaces.red]\nread = 'token-file:red'");
  EXPECT_TRUE(fails(put.commit(), ErrorCode::Refused, "read-only"));
  EXPECT_EQ(must(red.probe(manifest_, prompt_)).tokens, 0);
  EXPECT_EQ(used_bytes("red"), 0);
}

TEST_F(Tokens, AFailedReloadKeepsTheOldOnes) {
  start(table("red") + table("blue"));
  write_file(dir_.path("old"), token_of("red"));
  write_file(dir_.path("red"), token_of("stranger"));
  std::remove(dir_.path("blue").c_str());
  EXPECT_THAT(daemon_.admin("reload"), HasSubstr("can't read " + dir_.path("blue")));
  must(put_state(client("red", "old"), manifest_, prompt_));
  EXPECT_TRUE(is_denied(client("red", "stranger").probe(manifest_, prompt_)));
}

TEST_F(Tokens, ComeFromFilesHoweverSavedAndFromCredentials) {
  std::string utf16 = "\xff\xfe";
  for (const char c : "\r\n" + token_of("red") + " \r\n") {
    utf16 += {c, '\0'};
  }
  write_file(dir_.path("wide"), utf16);
  write_file(dir_.path("marked"), "\xef\xbb\xbf" + token_of("blue") + "\r\n\r\n\t" + token_of("green"));
  daemon_.options().environment = {"CREDENTIALS_DIRECTORY=" + dir_.path()};
  start("[NameSpaces.Team]\r\nWRITE = ['Token_File: wide', 'CREDENTIAL:marked']\r\n");
  for (const char* token : {"red", "blue", "green"}) {
    EXPECT_TRUE(put_state(client("Team", token), manifest_, prompt_)) << token;
  }
  EXPECT_TRUE(is_denied(client("team", "red").probe(manifest_, prompt_)));
}

TEST_F(Tokens, NeverShowAndRefusalsAreLoggedAtABoundedRate) {
  start(table("red"));
  must(put_state(client("red"), manifest_, prompt_));
  std::string shown;
  for (int i = 0; i < 50; ++i) {
    shown += client("red", "stranger").probe(manifest_, prompt_).error().message;
  }
  for (const char* command : {"config", "status", "stats", "clients", "list", "reload"}) {
    shown += order(daemon_, command);
  }
  shown += metrics() + run_daemon({"--check-config", "--config", config_path_}).out;
  write_file(dir_.path("red"), token_of("with a space"));
  shown += daemon_.admin("reload");
  write_file(config_path_, fmt::format("[namespaces.red]\nwrite = ['{}']", token_of("red")));
  shown += daemon_.admin("reload");
  write_file(config_path_, fmt::format("[namespaces.red]\nwrite = 'token-file:{}'", token_of("red")));
  shown += daemon_.admin("reload");
  ClientOptions mistaken = options_of("red", "");
  mistaken.token_file = token_of("red");
  shown += Client(mistaken).probe(manifest_, prompt_).error().message;
  const std::string log = daemon_.stop().err;
  EXPECT_THAT(shown + log, AllOf(HasSubstr("statecache_denied_requests_total 50"),
                                 HasSubstr("expected a token"), HasSubstr("expected user:NAME"),
                                 HasSubstr("looks like a token"), Not(HasSubstr("s3cret"))));
  EXPECT_EQ(std::ranges::count_if(lines_of(log),
                                  [](auto& line) { return contains(line, "its token has no grant"); }),
            10);
}

class OtherUsers : public Tenants {
 protected:
  void SetUp() override {
    if (::geteuid() != 0) {
      GTEST_SKIP() << "only root can act as other users";
    }
    for (const std::string& path : {daemon_.dir().path(), dir_.path(), dir_.path("red")}) {
      ::chmod(path.c_str(), 0755);
    }
    start(
        "[namespaces.default]\nwrite = ['user:4001', 'group:5001', 'token-file:red']\n"
        "read = ['user:4002', 'group:5002']\n[namespaces.other]\nwrite = ['user:4003']");
    must(put_state(client("default", "red"), manifest_, prompt_));
  }

  // The first group is the primary one.
  static int run_as(uid_t user, std::vector<gid_t> groups, const std::function<int()>& body) {
    return run_in_child([&] {
      const bool changed = ::setgroups(groups.size() - 1, groups.data() + 1) == 0 &&
                           ::setgid(groups.front()) == 0 && ::setuid(user) == 0;
      return changed ? body() : 98;
    });
  }

  std::string access_of(uid_t user, std::vector<gid_t> groups, const std::string& token_file = "") const {
    const int status = run_as(user, std::move(groups), [&] {
      ClientOptions options = Daemon::client_options(daemon_.socket());
      options.token_file = token_file;
      const Client local(options);
      if (is_denied(local.probe(manifest_, prompt_))) {
        return 0;
      }
      const auto put = put_state(local, manifest_, make_prompt(20, user));
      return !restores(local, manifest_, prompt_, 40)      ? 3
             : fails(put, ErrorCode::Refused, "read-only") ? 1
             : put                                         ? 2
                                                           : 4;
    });
    return status < 3 ? std::array{"none", "read", "write"}[status] : std::to_string(status);
  }
};

TEST_F(OtherUsers, HaveWhatTheirUserGroupsOrTokenAreGranted) {
  EXPECT_EQ(access_of(0, {0}), "none");
  EXPECT_EQ(access_of(4001, {1}), "write");
  EXPECT_EQ(access_of(4002, {1}), "read");
  EXPECT_EQ(access_of(4003, {1}), "none");
  EXPECT_EQ(access_of(5001, {4001, 0}), "none");
  EXPECT_EQ(access_of(4004, {5001}), "write");
  EXPECT_EQ(access_of(4005, {1, 2, 5002}), "read");
  EXPECT_EQ(access_of(4002, {1, 5001}), "write");
  EXPECT_EQ(access_of(4006, {1}, dir_.path("red")), "write");
}

// The descriptor of the first file of the prompt's hit.
int descriptor_from(const std::string& path, const Manifest& manifest, const Prompt& prompt) {
  const RawSocket holder = RawSocket::connect(path);
  holder.call(protocol::Hello{}).as<protocol::Welcome>();
  const auto found =
      holder.call(protocol::Lookup{{manifest.id()}, prompt, 16, 1, 60'000}).as<protocol::Found>();

  const util::UniqueFd socket(::socket(AF_UNIX, SOCK_STREAM, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  const std::string requests =
      protocol::make_frame(protocol::Hello{.features = protocol::kFeatureDescriptors}, 1) +
      protocol::make_frame(
          protocol::Read{found.lease, manifest.id(), {0, 16}, {0}, {}, protocol::Delivery::Descriptors}, 2);
  if (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::send(socket.get(), requests.data(), requests.size(), 0) < 0 ||
      ::shutdown(socket.get(), SHUT_WR) != 0) {
    return -1;
  }
  for (int fd = -1;;) {
    std::array<char, 4096> bytes{};
    iovec part{bytes.data(), bytes.size()};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof fd)> control{};
    msghdr message{
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
    if (::recvmsg(socket.get(), &message, 0) <= 0) {
      return fd;
    }
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&message)) {
      std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    }
  }
}

TEST_F(OtherUsers, CantAlterABlockThroughItsDescriptor) {
  const auto before = content_of(daemon_.data_dir() + "/blocks");
  const int first_surprise = run_as(4001, {0}, [&] {
    ::prctl(PR_SET_DUMPABLE, 1);  // or else /proc/self/fd would refuse for another reason
    const int fd = descriptor_from(daemon_.socket(), manifest_, prompt_);
    const auto reopens = [](int any) {
      return ::open(fmt::format("/proc/self/fd/{}", any).c_str(), O_RDWR) >= 0;
    };
    const auto map = [&](int protection) { return ::mmap(nullptr, 4096, protection, MAP_SHARED, fd, 0); };
    void* const failed = MAP_FAILED;  // NOLINT(performance-no-int-to-ptr): the system's macro
    char byte = 0;
    const std::array expected = {
        ::pread(fd, &byte, 1, 0) == 1,
        reopens(::memfd_create("own", 0)),
        map(PROT_READ) != failed,
        ::fchmod(fd, 0666) != 0,
        ::fchown(fd, 4001, 0) != 0,
        !reopens(fd),
        ::truncate(fmt::format("/proc/self/fd/{}", fd).c_str(), 0) != 0,
        ::fcntl(fd, F_SETFL, O_RDWR) != 0 || ::pwrite(fd, "x", 1, 0) < 0,
        ::ftruncate(fd, 0) != 0,
        ::fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4096) != 0,
        map(PROT_READ | PROT_WRITE) == failed,
        ::mprotect(map(PROT_READ), 4096, PROT_READ | PROT_WRITE) != 0,
    };
    const auto* surprise = std::ranges::find(expected, false);
    return surprise == expected.end() ? 0 : static_cast<int>(surprise - expected.begin()) + 1;
  });
  EXPECT_EQ(first_surprise, 0);
  EXPECT_EQ(content_of(daemon_.data_dir() + "/blocks"), before);
}

}  // namespace
}  // namespace statecache::test
