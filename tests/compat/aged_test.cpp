// A store that was written in 2020: its times to live, its report, and its sample for other disk sizes.
#include <filesystem>
#include <numeric>

#include "compat/frozen.h"
#include "support/must.h"

namespace statecache::test {
namespace {

namespace fs = std::filesystem;

class Aged : public Frozen {
 protected:
  Aged() : expected_(json_of("aged/expected.json")) {
    fs::remove_all(daemon_.data_dir());
    fs::copy(path_of("aged/store"), daemon_.data_dir(), fs::copy_options::recursive);
    daemon_.options().arguments = {"--capacity", expected_.at("capacity")};
  }

  Client client_in(const std::string& namespace_name) const {
    ClientOptions options = Daemon::client_options(daemon_.socket());
    options.namespace_name = namespace_name;
    return Client(options);
  }

  Json report(const std::string& flags) const { return Json::parse(daemon_.admin("report " + flags)); }

  void expect_only_the_shorter_life_to_end() {
    daemon_.start();
    const Prompt lapsed = prompt_of(expected_.at("lapsed"));
    EXPECT_TRUE(eventually([&] {
      return must(daemon_.client().probe(manifest_of("plain"), lapsed)).reason == StopReason::Expired;
    }));
    expect_read(daemon_.socket(), expected_.at("lasting"));
  }

  const Json expected_;
};

INSTANTIATE_TEST_SUITE_P(Release, Aged, ::testing::Values("v2"),
                         [](const auto& folder) { return folder.param; });

TEST_P(Aged, TheIndexKeepsTimesToLive) {
  expect_only_the_shorter_life_to_end();
  EXPECT_EQ(daemon_.stat("index_rebuilds"), 0U);
}

TEST_P(Aged, TheFootersKeepTimesToLive) {
  fs::remove_all(daemon_.data_dir() + "/index");
  expect_only_the_shorter_life_to_end();
}

TEST_P(Aged, TheReportHasTheTotalsOfThatDay) {
  daemon_.start();
  expect_covers(report("--since 36500d --namespace billed"), expected_.at("report"), "report");
}

TEST_P(Aged, ThePrefillRateOfThatDayTimesANewRestore) {
  daemon_.start();
  const Client client = client_in("billed");
  must(client.probe(manifest_of("plain"), Prompt({1})));  // a report waits for a connection
  client.report(manifest_of("plain"), {.prompt_tokens = 6, .restored_tokens = 6});
  const auto totals = [&] { return report("--since 1h --namespace billed").at("totals"); };
  ASSERT_TRUE(eventually([&] { return totals().at("requests") == 1; }));
  EXPECT_EQ(totals().at("saved_prefill_seconds"), 3);
}

TEST_P(Aged, TheSampleRemembersWhatOtherDisksWouldHold) {
  daemon_.start();
  const Json& sample = expected_.at("sample");
  const Client client = client_in("sample");
  for (const uint32_t first : sample.at("first_tokens")) {
    std::vector<uint32_t> tokens(sample.at("tokens").get<size_t>());
    std::iota(tokens.begin(), tokens.end(), first);
    EXPECT_EQ(must(client.lookup(manifest_of("wide"), Prompt(tokens))).tokens(), 0U);
  }
  daemon_.admin("flush");
  expect_covers(report("--since 1h").at("disk").at("other_sizes"), sample.at("other_sizes"), "other_sizes");
}

}  // namespace
}  // namespace statecache::test
