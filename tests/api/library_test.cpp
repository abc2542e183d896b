// The shared library and the public headers, against the releases' programs.
#include <regex>
#include <sstream>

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

TEST(Library, ExportsEveryMethodOfTheClient) {
  const std::string exported =
      run_program({STATECACHE_NM, "--dynamic", "--demangle", "--defined-only", STATECACHE_LIBRARY}).out;
  const std::regex opening(R"(^class (\w+) \{)");
  const std::regex method(R"(^  (?:Result<.*>|Status|Feed|bool|void|std::string) (\w+)\()");
  std::istringstream header(read_file(STATECACHE_CLIENT_HEADER));
  std::string owner;
  size_t methods = 0;
  std::smatch found;
  for (std::string line; std::getline(header, line);) {
    if (std::regex_search(line, found, opening)) {
      owner = found[1];
    } else if (std::regex_search(line, found, method)) {
      EXPECT_NE(exported.find("statecache::" + owner + "::" + found[1].str()), std::string::npos) << line;
      ++methods;
    }
  }
  EXPECT_GT(methods, 20);
}

}  // namespace
}  // namespace statecache::test
