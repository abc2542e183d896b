// The shared library and the public headers, against the releases' programs.
#include <regex>

#include "api/releases.h"
#include "support/daemon.h"

namespace statecache::test {
namespace {

TEST(Library, RunsEachReleasesProgram) {
  ASSERT_FALSE(releases().empty());
  for (const std::filesystem::path& release : releases()) {
    const Daemon daemon({.arguments = {"--capacity", "256M"}});
    const ProcessResult result =
        run_program({STATECACHE_API_PROGRAMS / release.filename(), daemon.socket(), daemon.admin_socket()});
    EXPECT_EQ(result.status, 0) << result.err;
    EXPECT_EQ(result.out, "all checks held\n");
  }
}

// An engine's own copy of a dependency could clash with one that is exported here.
TEST(Library, ExportsNoInternalsAndNoDependency) {
  const ProcessResult listed = run_program({STATECACHE_NM, "--dynamic", "--demangle", "--format=just-symbols",
                                            "--defined-only", STATECACHE_LIBRARY});
  ASSERT_NE(listed.out, "") << listed.err;
  const std::regex ours(R"(^(std::hash<)?statecache::)");
  const std::regex internal(R"(statecache::(client|codec|model|util|wire)::)");
  for (const std::string& symbol : distinct_lines(listed.out)) {
    EXPECT_TRUE(std::regex_search(symbol, ours) && !std::regex_search(symbol, internal)) << symbol;
  }
}

}  // namespace
}  // namespace statecache::test
