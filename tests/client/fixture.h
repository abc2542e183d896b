// What the client's tests share.
#pragma once

#include <fmt/core.h>

#include <cstdlib>
#include <string>

#include "support/assertions.h"
#include "support/certificates.h"
#include "support/daemon.h"
#include "support/tensors.h"

namespace statecache::test {

// `fields` are further top-level fields, each followed by a comma.
inline Manifest manifest_of(std::string_view tensors, std::string_view fields = R"("block_tokens": 16,)") {
  return must(Manifest::parse(fmt::format(
      R"({{"version": 1, "identity": {{"weights": "test"}}, {} "tensors": [{}]}})", fields, tensors)));
}

inline constexpr std::string_view kDenseTensors = R"(
    {"name": "key.{layer}", "layers": 2, "role": "key", "dtype": "f16", "shape": ["batch", 4, "prefix_tokens", 32]},
    {"name": "value.{layer}", "layers": 2, "role": "value", "dtype": "f16",
     "shape": ["batch", 4, "prefix_tokens", 32]})";
inline constexpr uint64_t kDenseTokenBytes = 4 * 4 * 32 * 2;

inline Manifest dense() {
  return manifest_of(kDenseTensors);
}

// Whether the prompt's hit has that length, and gives the state of that prefix bit for bit.
inline ::testing::AssertionResult restores(const Client& client, const Manifest& manifest,
                                           const Prompt& prompt, uint64_t tokens,
                                           const ReadOptions& options = {}) {
  const Hit hit = must(client.lookup(manifest, prompt));
  if (hit.tokens() != tokens) {
    return ::testing::AssertionFailure() << "the hit has " << hit.tokens() << " tokens, not " << tokens;
  }
  const Tensors expected = make_state(manifest, prompt, tokens);
  const Tensors actual = must(read_like(hit, expected, options));
  for (size_t i = 0; i < expected.size(); ++i) {
    if (actual[i] != expected[i]) {
      return ::testing::AssertionFailure() << expected[i] << " came back as " << actual[i];
    }
  }
  return ::testing::AssertionSuccess();
}

// ASCII text as Notepad may save it: UTF-16 with a byte order mark, and CRLF.
inline std::string as_windows_text(std::string_view text) {
  std::string saved = "\xFF\xFE";
  for (const char letter : text) {
    saved += letter == '\n' ? std::string{'\r', 0, '\n', 0} : std::string{letter, 0};
  }
  return saved;
}

// Sets an environment variable, and unsets it at the end.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    ::setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { ::unsetenv(name_); }

 private:
  const char* name_;
};

// A daemon and a client, on the transport that the parameter names.
class OnEachTransport : public ::testing::TestWithParam<std::string> {
 protected:
  std::string address() const { return GetParam() == "unix" ? daemon_.socket() : daemon_.tcp_address(); }
  Client new_client() const { return Client(Daemon::client_options(address())); }

  Authority authority_;
  ScopedVariable trusted_{"STATECACHE_TLS_CA", GetParam() == "tls" ? authority_.file() : ""};
  Daemon daemon_{
      {.tcp = GetParam() != "unix",
       .arguments = GetParam() == "tls" ? authority_.issue().flags() : std::vector<std::string>()}};
  Client client_ = new_client();
};

#define ON_EACH_TRANSPORT(suite)                                             \
  using suite = OnEachTransport;                                             \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values("unix", "tcp", "tls"), \
                           [](const auto& test) { return test.param; })

}  // namespace statecache::test
