// What only TLS can get wrong. The other files' tests run over it too.
#include <gmock/gmock.h>
#include <openssl/err.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "client/fixture.h"
#include "client/socket.h"
#include "util/try.h"

namespace statecache::test {
namespace {

using namespace std::chrono_literals;
using ::testing::HasSubstr;

size_t occurrences(std::string_view text, std::string_view word) {
  size_t count = 0;
  for (size_t at = text.find(word); at != std::string_view::npos; at = text.find(word, at + 1)) {
    ++count;
  }
  return count;
}

// 32 KiB a token, so that a few hundred are more than sockets' buffers hold.
Manifest wide_model(std::string_view store = "f16") {
  return manifest_of(fmt::format(R"({{"name": "key.{{layer}}", "layers": 8, "role": "key", "dtype": "f16",
                                     "store": "{}", "shape": ["prefix_tokens", 2048]}})",
                                 store),
                     R"("block_tokens": 256,)");
}

class Tls : public ::testing::Test {
 protected:
  void start(const Identity& identity, const std::vector<std::string>& more = {}) {
    std::vector<std::string>& arguments = daemon_.options().arguments = identity.flags();
    arguments.insert(arguments.end(), more.begin(), more.end());
    daemon_.start();
  }

  ClientOptions options(const Identity& identity = {}) const {
    ClientOptions result = Daemon::client_options("tls://" + daemon_.tcp_address());
    result.tls_ca = authority_.file();
    result.tls_certificate = identity.certificate;
    result.tls_key = identity.key;
    return result;
  }

  // On a new connection.
  static Status reach(const ClientOptions& options) {
    const auto match = Client(options).probe(dense(), make_prompt(1));
    EXPECT_EQ(::ERR_peek_error(), 0);
    return match ? Status() : match.error();
  }

  Status reach_at(const std::string& address, const std::string& authorities) const {
    ClientOptions changed = options();
    changed.address = address;
    changed.tls_ca = authorities;
    return reach(changed);
  }

  std::string by_name() const {
    return "localhost" + daemon_.tcp_address().substr(daemon_.tcp_address().find(':'));
  }

  Authority authority_;
  Daemon daemon_{{.tcp = true, .started = false}};
};

TEST_F(Tls, CarriesLargeAndQuantizedPayloads) {
  start(authority_.issue());
  const Client client(options());
  const Prompt prompt = make_prompt(300);
  for (const Manifest& manifest : {wide_model(), wide_model("q8_0")}) {
    const Tensors state = make_state(manifest, prompt);
    EXPECT_EQ(must(client.put(manifest, prompt, sources_of(state))).sent_bytes, 300 << 15);
    const Tensors local = must(read_like(must(daemon_.client().lookup(manifest, prompt)), state));
    EXPECT_EQ(local == state, manifest.id() == wide_model().id());
    EXPECT_EQ(must(read_like(must(client.lookup(manifest, prompt)), state, {.threads = 3})), local);
  }
  EXPECT_EQ(::ERR_peek_error(), 0);
}

TEST_F(Tls, TheAddressOrAnOptionSelectsIt) {
  start(authority_.issue());
  const std::string address = daemon_.tcp_address();
  for (const std::string& each :
       {address, "TLS://" + address + "/", "tls://" + by_name(), daemon_.socket()}) {
    must(reach_at(each, authority_.file()));
  }
  EXPECT_TRUE(fails(reach_at(address, ""), ErrorCode::Refused, "speaks TLS; connect to tls://"));
  EXPECT_TRUE(fails(reach_at("tcp://" + address, authority_.file()), ErrorCode::Refused, "speaks TLS"));
  EXPECT_TRUE(fails(reach_at("https://" + address, ""), ErrorCode::InvalidArgument, "expected tls://"));
  EXPECT_TRUE(fails(reach_at("tls://localhost", ""), ErrorCode::InvalidArgument, "HOST:PORT"));
}

TEST_F(Tls, APlainPortSaysSo) {
  daemon_.start();
  EXPECT_TRUE(fails(reach(options()), ErrorCode::Protocol, "doesn't speak TLS"));
  must(reach_at("tcp://" + daemon_.tcp_address(), authority_.file()));
}

TEST_F(Tls, AFullDaemonIsBusy) {
  start(authority_.issue(), {"--max-connections", "1"});
  const Client holder(options());
  must(holder.probe(dense(), make_prompt(1)));
  EXPECT_TRUE(fails(reach(options()), ErrorCode::Busy, "limit of connections"));
}

TEST_F(Tls, AnExpiredCertificateIsRefused) {
  start(authority_.issue({.expired = true}));
  EXPECT_TRUE(fails(reach(options()), ErrorCode::Unavailable, "its certificate has expired"));
  EXPECT_THAT(daemon_.process().errors(), HasSubstr("has expired"));
}

TEST_F(Tls, AWrongNameIsRefused) {
  start(authority_.issue({.names = "DNS:cache.invalid,IP:127.0.0.2"}));
  EXPECT_TRUE(fails(reach(options()), ErrorCode::Unavailable, "isn't for the name '127.0.0.1'"));
  EXPECT_TRUE(fails(reach_at(by_name(), authority_.file()), ErrorCode::Unavailable, "name 'localhost'"));
}

TEST_F(Tls, OnlyTheNamedAuthoritiesAreTrusted) {
  Authority intermediate(&authority_);
  start(intermediate.issue());
  const std::string address = options().address;
  must(reach_at(address, authority_.file()));
  must(reach_at(address, intermediate.file()));
  EXPECT_TRUE(fails(reach_at(address, ""), ErrorCode::Unavailable, "unknown authority"));

  const ScopedVariable system_store("SSL_CERT_FILE", authority_.file());
  must(reach_at(address, ""));
  EXPECT_TRUE(fails(reach_at(address, Authority().file()), ErrorCode::Unavailable, "unknown authority"));
}

TEST_F(Tls, ClientCertificatesMayBeRequired) {
  Authority clients;
  start(authority_.issue(), {"--tls-client-ca", clients.file()});
  EXPECT_TRUE(fails(reach(options()), ErrorCode::Refused, "a client certificate is required"));
  EXPECT_TRUE(fails(reach(options(authority_.issue())), ErrorCode::Refused, "unknown authority"));
  EXPECT_TRUE(fails(reach(options(clients.issue({.expired = true}))), ErrorCode::Refused, "has expired"));
  const Identity valid = clients.issue();
  must(reach(options(valid)));

  const ScopedVariable certificate("STATECACHE_TLS_CERTIFICATE", valid.certificate);
  const ScopedVariable key("STATECACHE_TLS_KEY", valid.key);
  must(reach(options()));
}

TEST_F(Tls, BadFilesAreNamedOnBothSides) {
  const Identity good = authority_.issue();
  const std::string cut = daemon_.dir().path("cut.pem");
  const std::string pipe = daemon_.dir().path("pipe");
  write_file(cut, read_file(good.certificate) + read_file(authority_.file()).substr(0, 200));
  ASSERT_EQ(::mkfifo(pipe.c_str(), 0600), 0);
  const std::pair<Identity, std::string> cases[] = {
      {{good.certificate + ".absent", good.key}, ".absent': No such file"},
      {{good.certificate, pipe}, "isn't a regular file"},
      {{good.key, good.key}, "holds no PEM certificate"},
      {{cut, good.key}, "damaged or cut short"},
      {{good.certificate, good.certificate}, "holds no PEM private key"},
      {{good.certificate, authority_.issue().key}, "doesn't match"},
      {authority_.issue({.passphrase = "secret"}), "protected by a passphrase"},
      {{good.certificate, ""}, "tls_key"}};
  for (const auto& [identity, cause] : cases) {
    daemon_.options().arguments = identity.flags();
    ASSERT_FALSE(daemon_.try_start()) << cause;
    EXPECT_THAT(daemon_.process().errors(), HasSubstr(cause));
  }
  start(good);
  for (const auto& [identity, cause] : cases) {
    EXPECT_TRUE(fails(reach(options(identity)), ErrorCode::InvalidArgument, cause));
  }
}

TEST_F(Tls, FilesMayBeAsAnEditorSavedThem) {
  const Identity identity = authority_.issue();
  for (const std::string& path : {identity.certificate, identity.key, authority_.file()}) {
    write_file(path, as_windows_text("\n" + read_file(path)));
  }
  start(identity);
  must(reach(options()));
}

TEST_F(Tls, RenewedFilesAreTakenUpAndBadOnesAreNot) {
  const Identity live = authority_.issue();
  start(live);
  const Client client(options());
  const Prompt prompt = make_prompt(40);
  must(put_state(client, dense(), prompt));
  const Hit hit = must(client.lookup(dense(), prompt));

  Authority next;
  const Identity renewed = next.issue();
  write_file(live.certificate, read_file(renewed.certificate));
  must(reach(options()));
  must(reach(options()));
  EXPECT_EQ(occurrences(daemon_.process().errors(), "doesn't match"), 1);
  std::filesystem::remove(live.key);
  must(reach(options()));
  must(reach(options()));
  EXPECT_EQ(occurrences(daemon_.process().errors(), "No such file"), 1);

  write_file(live.key, read_file(renewed.key));
  must(reach_at(options().address, next.file()));
  EXPECT_TRUE(fails(reach(options()), ErrorCode::Unavailable, "unknown authority"));
  EXPECT_EQ(must(read_like(hit, make_state(dense(), prompt))), make_state(dense(), prompt));

  const Identity stale = next.issue({.expired = true});
  write_file(live.certificate, read_file(stale.certificate));
  write_file(live.key, read_file(stale.key));
  must(reach_at(options().address, next.file()));

  // A client follows its own files too.
  write_file(authority_.file(), read_file(next.file()));
  daemon_.stop();
  start(renewed);
  must(client.probe(dense(), prompt));
}

TEST_F(Tls, AStalledHandshakeCostsTheClientOnlyItsDeadline) {
  start(authority_.issue());
  const Client client(options());
  daemon_.pause();
  EXPECT_TRUE(fails(client.probe(dense(), make_prompt(1), {.timeout = 500ms}), ErrorCode::DeadlineExceeded,
                    "TLS handshake"));
  daemon_.resume();
  must(client.probe(dense(), make_prompt(1)));
}

TEST_F(Tls, AStalledPeerHoldsNothingUpAndIsDropped) {
  start(authority_.issue(), {"--threads", "1", "--stall-timeout", "2s"});
  const client::Deadline deadline(kPatience);
  std::vector<client::Socket> stalled;
  for (const std::string_view sent : {"", "\x16\x03\x01\x02"}) {
    stalled.emplace_back(must(client::dial({daemon_.tcp_address(), false}, deadline)), client::Endpoint{});
    must(stalled.back().send(util::as_bytes(sent), {}, deadline));
  }
  must(reach(options()));
  for (client::Socket& socket : stalled) {
    std::array<std::byte, 64> bytes{};
    EXPECT_TRUE(fails(socket.receive(bytes, deadline), ErrorCode::Unavailable));
  }
  EXPECT_TRUE(eventually([&] { return daemon_.stat("connections") == 0; }));
}

TEST_F(Tls, ADaemonKilledInMidTransferRaisesNoSignal) {
  ASSERT_NE(std::signal(SIGPIPE, SIG_DFL), SIG_ERR);
  start(authority_.issue());
  const Client client(options());
  const Prompt prompt = make_prompt(1024);
  const Tensors state = make_state(wide_model(), prompt);
  must(client.put(wide_model(), prompt, sources_of(state), {.sync = true}));
  const Hit hit = must(client.lookup(wide_model(), prompt));
  const ReadOptions killing{.on_tensor = [&](size_t index) {
    if (index == 0) {
      daemon_.kill();
    }
  }};
  EXPECT_TRUE(fails(read_like(hit, state, killing), ErrorCode::Unavailable));
  EXPECT_EQ(::ERR_peek_error(), 0);

  daemon_.start();
  EXPECT_EQ(must(read_like(must(client.lookup(wide_model(), prompt)), state)), state);
  std::vector<TensorOffer> offers;
  for (const Tensor& tensor : state) {
    offers.push_back({tensor.name});
  }
  Put put = must(client.begin_put(wide_model(), make_prompt(1024, 2), offers));
  daemon_.kill();
  EXPECT_TRUE(fails(put.write(sources_of(state)), ErrorCode::Unavailable));
}

TEST_F(Tls, AForkAmidHandshakesLeavesTheChildAWorkingLibrary) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer's allocator may stay locked in the child";
#endif
  start(authority_.issue());
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      EXPECT_TRUE(reach(options()));
    }
  });
  for (int i = 0; i < 50; ++i) {
    ASSERT_EQ(run_in_child([&] { return reach(options()) ? 0 : 1; }), 0);
  }
}

}  // namespace
}  // namespace statecache::test
