// The flags of `warm`, with the real daemon and an engine whose tokens are the prompt's bytes. The engines'
// suites run it against real ones.
#include <gmock/gmock.h>

#include <atomic>

#include "cli/harness.h"
#include "cli/http_server.h"
#include "support/daemon.h"
#include "support/must.h"

namespace statecache::test {
namespace {

using ::testing::HasSubstr;

constexpr std::string_view kText = "You are a helpful assistant, and you answer in one sentence.";
constexpr std::string_view kRows =
    R"({"name": "key", "role": "key", "dtype": "f16", "shape": ["batch", "prefix_tokens", 4]})";

Prompt prompt_of(std::string_view text, const std::string& salt = "") {
  Prompt prompt;
  prompt.tokens = {{text.begin(), text.end()}};
  prompt.salt = salt;
  return prompt;
}

class Warm : public CliFixture {
 protected:
  Warm() {
    process_.environment = {"STATECACHE_ADDRESS=" + daemon_.socket(),
                            "STATECACHE_ADMIN_SOCKET=" + daemon_.admin_socket(), "no_proxy=*"};
  }

  Words warm() const {
    return {"warm", "--url", engine_.url(), write("list.json", Json::array({{{"prompt", kText}}}).dump())};
  }

  uint64_t stored_tokens(const std::string& salt = "") const {
    return must(daemon_.client().probe(manifest_, prompt_of(kText, salt))).tokens;
  }

  Json pinned() const { return cli_json({"list", "--pinned"}).at("prefixes"); }

  // Runs on the server's thread.
  HttpResponse answer(const HttpRequest& request) const {
    if (needs_key_ && request.headers.find("Authorization: Bearer sesame\r\n") == std::string::npos) {
      return {401, R"({"error": "wrong key"})"};
    }
    if (request.path == "/v1/models") {
      return {200, R"({"data": [{"id": "toy"}]})"};
    }
    const Json body = Json::parse(request.body);
    const Prompt prompt = prompt_of(body.at("prompt").get<std::string>(), body.value("cache_salt", ""));
    if (request.path == "/tokenize") {
      return {200, Json{{"tokens", prompt.tokens[0]}}.dump()};
    }
    const Client client = daemon_.client();
    return {client.lookup(manifest_, prompt) && put_state(client, manifest_, prompt) ? 200 : 500, "{}"};
  }

  Daemon daemon_;
  const Manifest manifest_ = must(Manifest::parse(manifest_text(kRows)));
  std::atomic<bool> needs_key_ = false;
  HttpServer engine_{[this](const HttpRequest& request) { return answer(request); }};
};

TEST_F(Warm, TheSaltReachesTheEngineAndTheCheck) {
  EXPECT_EQ(cli_json(warm() + Words{"--salt", "alice"}).at("done"), 1);
  EXPECT_EQ(stored_tokens("alice"), kText.size());
  EXPECT_EQ(stored_tokens(), 0);
}

TEST_F(Warm, ForEndsThePin) {
  EXPECT_TRUE(refused(cli(warm() + Words{"--for", "1h"}), 2, "--for requires --pin"));
  EXPECT_EQ(stored_tokens(), 0);

  EXPECT_EQ(cli_json(warm() + Words{"--pin", "--for", "1h"}).at("done"), 1);
  const Json prefixes = pinned();
  ASSERT_EQ(prefixes.size(), 1);
  EXPECT_TRUE(prefixes.at(0).at("pins").at(0).at("expires").is_string());
}

TEST_F(Warm, APinWithoutForNeverEnds) {
  EXPECT_EQ(cli_json(warm() + Words{"--pin"}).at("done"), 1);
  EXPECT_TRUE(pinned().at(0).at("pins").at(0).at("expires").is_null());
}

TEST_F(Warm, AFailureOnTheWayIsAnErrorInTheJson) {
  const HttpServer engine([this](const HttpRequest& request) {
    HttpResponse response = answer(request);
    if (request.path == "/v1/completions") {
      daemon_.stop();
    }
    return response;
  });
  const Json result = cli_json({"warm", "--url", engine.url(), warm().back()}, 3);
  EXPECT_EQ(result.at("code"), "unavailable");
  EXPECT_EQ(result.at("done"), 0);
}

TEST_F(Warm, TheApiKeyIsSentAndNeverPrinted) {
  needs_key_ = true;
  EXPECT_TRUE(refused(cli(warm()), 3, "pass its API key with --api-key-file"));
  EXPECT_TRUE(refused(cli(warm() + Words{"--api-key-file", write("other", "barley\n")}), 3, "wrong key"));

  // A user may pass the key itself in place of its file.
  const std::string key = "sk-0123456789abcdef";
  const ProcessResult mistaken = cli(warm() + Words{"--api-key-file", key});
  EXPECT_TRUE(refused(mistaken, 2, "looks like a token"));
  EXPECT_THAT(mistaken.err, ::testing::Not(HasSubstr(key)));
  EXPECT_EQ(stored_tokens(), 0);

  EXPECT_EQ(cli_json(warm() + Words{"--api-key-file", write("key", "sesame\n")}).at("done"), 1);
  EXPECT_EQ(stored_tokens(), kText.size());
}

}  // namespace
}  // namespace statecache::test
