// The shared library and the public headers, against the frozen programs and lists.
#include <regex>

#include "api/releases.h"
#include "support/daemon.h"

namespace statecache::test {
namespace {

std::string program_of(const std::filesystem::path& release) {
  return STATECACHE_API_PROGRAMS / release.filename();
}

Names symbols_of(const std::string& file, const std::string& which) {
  const ProcessResult listed =
      run_program({STATECACHE_NM, "--dynamic", "--demangle", "--format=just-symbols", which, file});
  EXPECT_EQ(listed.status, 0) << listed.err;
  return distinct_lines(listed.out);
}

// Leaves out what depends on the compiler and its library: the return type, ABI tags and parameters.
std::string name_of(const std::string& symbol) {
  static const std::regex kRest(R"(^.* (?=statecache::from_json)|\[abi:\w+\]|\((?!\)\().*)");
  return std::regex_replace(symbol, kRest, "");
}

std::vector<std::string> tokens_of(const std::string& path) {
  static const std::regex kToken(R"re(//.*|#.*|"(?:[^"\\\n]|\\.)*"|(\w+|::|\S))re");
  static const std::regex kRawString(R"re(R"\([\s\S]*?\)")re");
  const std::string text = std::regex_replace(read_file(path), kRawString, "");
  std::vector<std::string> tokens;
  for (auto match = std::sregex_iterator(text.begin(), text.end(), kToken); match != std::sregex_iterator();
       ++match) {
    if ((*match)[1].matched) {
      tokens.push_back((*match)[1]);
    }
  }
  return tokens;
}

// The types, enumerators, functions and fields that a header declares, other than in private sections.
Names declared_in(const std::string& header) {
  static const Names kIntroducers = {"class", "struct", "enum", "using", "namespace"};
  static const Names kKeywords = {"class",   "const",    "noexcept", "operator",
                                  "default", "requires", "bool",     "nullptr"};
  static const Names kAfterNames = {"(", ";", "=", "{"};
  enum Scope { Public, Enumeration, Hidden };
  std::vector<Scope> scopes = {Public};
  Scope next_scope = Hidden;  // a body or an initializer, unless a keyword says otherwise
  int parentheses = 0;
  bool in_template_head = false;
  Names names;
  const std::vector<std::string> tokens = tokens_of(header);
  for (size_t index = 1; index + 1 < tokens.size(); ++index) {
    const std::string& token = tokens[index];
    const std::string& before = tokens[index - 1];
    parentheses += token == "(" ? 1 : token == ")" ? -1 : 0;
    in_template_head = token == "template" || (in_template_head && token != ">");
    if (parentheses > 0 || in_template_head) {
      continue;
    }
    if (token == "{") {
      scopes.push_back(scopes.back() == Hidden ? Hidden : next_scope);
    } else if (token == "}") {
      scopes.pop_back();
    } else if (token == "private") {
      scopes.back() = Hidden;
    } else if (kIntroducers.contains(before) && next_scope == Hidden) {
      next_scope = before == "enum" ? Enumeration : Public;
    }
    next_scope = token == "{" || token == ";" ? Hidden : next_scope;

    const bool is_word = std::isalpha(static_cast<unsigned char>(token[0])) != 0 && !token.ends_with('_');
    const bool is_declared = scopes.back() == Enumeration || kIntroducers.contains(before) ||
                             (kAfterNames.contains(tokens[index + 1]) && before != ":" && before != "::");
    if (scopes.back() != Hidden && is_word && is_declared && !kKeywords.contains(token)) {
      names.insert(token);
    }
  }
  return names;
}

TEST(Library, RunsEachReleasesProgram) {
  ASSERT_FALSE(releases().empty());
  for (const std::filesystem::path& release : releases()) {
    const Daemon daemon({.arguments = {"--capacity", "256M"}});
    const ProcessResult result = run_program({program_of(release), daemon.socket(), daemon.admin_socket()});
    EXPECT_EQ(result.status, 0) << result.err;
    EXPECT_EQ(result.out, "all checks held\n");
  }
}

TEST(Library, ExportsTheFrozenSymbolsAndNoOthers) {
  Names names;
  for (const std::string& symbol : symbols_of(STATECACHE_LIBRARY, "--defined-only")) {
    names.insert(name_of(symbol));
  }
  expect_as_frozen(names, "symbols.txt");
}

TEST(Library, ExportsNoOverloadThatTheProgramsLeaveOut) {
  Names called;
  for (const std::filesystem::path& release : releases()) {
    called.merge(symbols_of(program_of(release), "--undefined-only"));
  }
  EXPECT_EQ(beyond(symbols_of(STATECACHE_LIBRARY, "--defined-only"), called), "");
}

TEST(Headers, DeclareNoNameThatTheProgramsLeaveOut) {
  Names used;
  for (const std::filesystem::path& release : releases()) {
    for (const std::string& file : files_under(release)) {
      if (file.ends_with(".cpp") || file.ends_with(".h")) {
        const std::vector<std::string> tokens = tokens_of(file);
        used.insert(tokens.begin(), tokens.end());
      }
    }
  }
  Names declared;
  for (const std::string& header : files_under(STATECACHE_SOURCE_DIR "/include")) {
    declared.merge(declared_in(header));
  }
  EXPECT_EQ(beyond(declared, used), "");
  // The scan finds each kind of name.
  EXPECT_EQ(beyond({"Hit", "LeaseId", "Iq4Nl", "LeaseGone", "size_of", "join", "tls_key", "lease", "kCount"},
                   declared),
            "");
}

}  // namespace
}  // namespace statecache::test
