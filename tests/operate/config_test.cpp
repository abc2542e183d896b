// Settings: where they come from, how they are written, and reloads.
#include <csignal>
#include <map>

#include "operate/support.h"

namespace statecache::test {
namespace {

using ::testing::AllOf;

struct Shown {
  std::string value;
  std::string origin;

  bool operator==(const Shown&) const = default;
};
using Settings = std::map<std::string, Shown>;

std::ostream& operator<<(std::ostream& stream, const Shown& shown) {
  return stream << shown.value << " from " << shown.origin;
}

// What --check-config printed.
Settings settings_of(const ProcessResult& result) {
  EXPECT_EQ(result.status, 0) << result.err;
  Settings settings;
  for (const std::string& line : lines_of(result.out)) {
    const size_t begin = line.find('"') + 1;
    settings[line.substr(0, line.find(' '))] = {line.substr(begin, line.rfind('"') - begin),
                                                line.substr(line.rfind(' ') + 1)};
  }
  return settings;
}

class Config : public ::testing::Test {
 protected:
  ProcessResult check(std::string_view content, std::vector<std::string> flags = {},
                      std::vector<std::string> environment = {}) const {
    write_file(file_, content);
    flags.insert(flags.end(), {"--check-config", "--config", file_});
    environment.insert(environment.end(), {"HOME=" + dir_.path(), "XDG_RUNTIME_DIR=" + dir_.path()});
    return run_daemon(flags, environment);
  }

  std::string refusal(std::string_view content, const std::vector<std::string>& flags = {},
                      const std::vector<std::string>& environment = {}) const {
    const ProcessResult result = check(content, flags, environment);
    EXPECT_EQ(result.status, 2) << content;
    EXPECT_EQ(result.out, "");
    return result.err;
  }

  TempDir dir_;
  std::string file_ = dir_.path("statecache.toml");
};

TEST_F(Config, FlagsOverrideTheEnvironmentWhichOverridesTheFile) {
  Settings settings =
      settings_of(check("capacity = '1G'\nmin_free = '1G'\nscrub_rate = '1G'\n", {"--capacity", "3G"},
                        {"STATECACHE_CAPACITY=2G", "STATECACHE_MIN_FREE=2G"}));
  EXPECT_EQ(settings["capacity"], (Shown{"3 GiB", "flag"}));
  EXPECT_EQ(settings["min_free"], (Shown{"2 GiB", "environment"}));
  EXPECT_EQ(settings["scrub_rate"], (Shown{"1 GiB", "file"}));
  EXPECT_EQ(settings["log_level"], (Shown{"info", "default"}));

  EXPECT_EQ(settings_of(run_daemon({"--check-config"}, {"STATECACHE_CONFIG=" + file_}))["capacity"],
            (Shown{"1 GiB", "file"}));
}

TEST_F(Config, TakesValuesAsPeopleWriteThem) {
  const std::string cases[][3] = {
      {"capacity", "'20G'", "20 GiB"},
      {"capacity", "'20 GiB'", "20 GiB"},
      {"capacity", "'1.5tb'", "1500 GB"},
      {"capacity", "' 512 mi '", "512 MiB"},
      {"capacity", "2_097_152", "2 MiB"},
      {"min_free", "0", "0"},
      {"min_free", "'AUTO'", "auto"},
      {"time_to_live", "'30m'", "30m"},
      {"time_to_live", "'1h 30min'", "90m"},
      {"time_to_live", "'1.5 Days'", "36h"},
      {"time_to_live", "90", "90s"},
      {"time_to_live", "'Off'", "never"},
      {"sync_interval", "0.25", "250ms"},
      {"max_pinned_share", "'25%'", "0.25"},
      {"socket_mode", "0o660", "0660"},
      {"socket_mode", "'0660'", "0660"},
      {"log_level", "'WARN'", "warning"},
      {"metrics_listen", "false", "off"},
      {"data_dir", "'store'", dir_.path("store")},
      {"data_dir", "'~/mine'", dir_.path("mine")},
  };
  for (const auto& [key, written, meant] : cases) {
    EXPECT_EQ(settings_of(check(fmt::format("{} = {}", key, written)))[key].value, meant) << written;
  }
}

TEST_F(Config, TakesSeveralDisksFromEachPlace) {
  const ProcessResult listed = check("data_dir = ['/a', '/b']\ncapacity = ['1G', '90 %']");
  EXPECT_EQ(settings_of(listed).at("capacity").value, "1 GiB, 90%");
  const std::string disks = settings_of(listed).at("data_dir").value;
  EXPECT_EQ(settings_of(check(listed.out)).at("data_dir").value, disks);
  EXPECT_EQ(settings_of(check("", {"--data-dir", "/a", "--data-dir", "/b"})).at("data_dir").value, disks);
  EXPECT_EQ(settings_of(check("", {}, {"STATECACHE_DATA_DIR=/a\n/b"})).at("data_dir").value, disks);
  EXPECT_THAT(refusal("", {"--data-dir", "/a\nb"}), HasSubstr("holds a line break"));
  EXPECT_THAT(refusal("capacity = ['1G', '2G']"), HasSubstr("give one for all, or one for each"));
}

TEST_F(Config, AMistakeNamesItsLineAndTheNearestWord) {
  const std::string cases[][2] = {
      {"capcity = '1G'", "did you mean 'capacity'"},
      {"log_level = 'debgu'", "did you mean 'debug'"},
      {"log_format = 'jsno'", "did you mean 'json'"},
      {"capacity = '20 GiBB'", "did you mean 'GiB'"},
      {"time_to_live = '3 huors'", "did you mean 'hours'"},
      {"capacity = 20G", "need quotes"},
      {"capacity = -1", "expected a size"},
      {"capacity = '1K'", "at least 1 MiB"},
      {"capacity = '99999999 PB'", "up to"},
      {"min_free = ['1G']", "a list"},
      {"capacity = [['1G']]", "holds a table, a list"},
      {"capacity = '101%'", "to 100%"},
      {"capacity = '1,5G'", "expected"},
      {"data_dir = '/a, /b'", "write a list"},
      {"data_dir = ['/a', '/a/b']", "one lies within the other"},
      {"max_pinned_share = nan", "0 to 0.9"},
      {"sync_interval = '2h'", "from 10ms to 1h"},
      {"listen = '8080'", "HOST:PORT"},
      {"socket_mode = '0999'", "octal"},
      {"Threads = 3", "set twice"},
      {"[store]", "unknown setting 'store'"},
      {"\"\\u001b[2J\" = 1", "unknown setting"},
      {"# " + std::string(5000, 'x'), "limit of 4096"},
  };
  for (const auto& [line, text] : cases) {
    EXPECT_THAT(refusal("threads = 2\n\n" + line + "\n"),
                AllOf(HasSubstr(file_ + ", line 3: "), HasSubstr(text), Not(HasSubstr("\x1b"))));
  }
}

std::string repeated(std::string_view text, size_t count) {
  std::string result;
  for (size_t i = 0; i < count; ++i) {
    result += text;
  }
  return result;
}

// 120,000 levels, within the limits on a file and on a line.
std::string deepest_config() {
  return repeated(repeated("a.", 2000) + "a=[\n{", 60) + "a=1" + repeated("}]", 60);
}

TEST_F(Config, NestingHasALimitHoweverItIsSpelled) {
  const std::string key = repeated("a.", 16) + "a";
  const std::string nested[] = {
      deepest_config(),
      key + " = 1",
      "[" + key + "]",
      "[[" + key + "]]",
      repeated(R"("=" . ',' . "#\"" . )", 6) + "a = 1",
      "a = " + repeated("[", 17) + repeated("]", 17),
      "a = " + repeated("{a = ", 17) + "1" + repeated("}", 17),
      "a = " + repeated("[']', # ]\n", 17) + repeated("]", 17),
  };
  // Each ends where a careless scan would take it to go on.
  const std::string strings[] = {R"('\')",      R"("\\")",       R"("'")", R"("")",
                                 R"("""a"""")", R"('''a\''''')", "1 # '"};
  for (const std::string& text : nested) {
    EXPECT_THAT(refusal(text), HasSubstr("deeper than the limit of 16 levels")) << text.substr(0, 80);
  }
  for (const std::string& text : strings) {
    EXPECT_THAT(refusal("b = " + text + "\n" + key + " = 1"), HasSubstr("line 2: dotted keys nest")) << text;
  }
}

TEST_F(Config, DotsAndBracketsInTextAreNoNesting) {
  const std::string name = repeated("[{a.", 20);
  for (const char* quotes : {"'", "\"", "'''", "\"\"\""}) {
    const std::string content = fmt::format("# {0}\ndata_dir = {1}/{0}{1}", name, quotes);
    EXPECT_EQ(settings_of(check(content))["data_dir"].value, "/" + name);
  }
}

TEST_F(Config, AReloadOfTheDeepestFileLeavesTheDaemonServing) {
  write_file(file_, "capacity = '1G'");
  const Daemon daemon({.arguments = {"--config", file_}});
  write_file(file_, deepest_config());
  EXPECT_THAT(daemon.admin("reload"), HasSubstr("line 1: dotted keys nest deeper than the limit"));
  EXPECT_EQ(daemon.stat("capacity_bytes"), 1 << 30);
}

TEST_F(Config, OtherMistakesNameTheirSource) {
  EXPECT_THAT(refusal("", {"--capacity", "lots"}), HasSubstr("--capacity is 'lots'"));
  EXPECT_THAT(refusal("", {"--capcity", "1G"}), HasSubstr("did you mean '--capacity'"));
  EXPECT_THAT(refusal("", {}, {"STATECACHE_THREADS=many"}), HasSubstr("STATECACHE_THREADS is 'many'"));
  EXPECT_THAT(refusal("socket = 'a'\nadmin_socket = './a'"), HasSubstr("expected two paths"));
  EXPECT_THAT(refusal(std::string(1 << 20, '\n')), HasSubstr("larger than the limit"));
  for (const std::string& path : {dir_.path("absent.toml"), dir_.path()}) {
    const ProcessResult result = run_daemon({"--config", path});
    EXPECT_EQ(result.status, 2);
    EXPECT_THAT(result.err, HasSubstr("can't read " + path));
  }
}

TEST_F(Config, ReadsTheSameHoweverTheFileWasSaved) {
  const std::string clean = "capacity = \"2G\"\nlog_level = \"debug\"\n";
  std::string utf16 = "\xff\xfe";
  for (const char c : clean) {
    utf16 += {c, '\0'};
  }
  const Settings expected = settings_of(check(clean));
  EXPECT_EQ(expected.at("log_level").value, "debug");
  for (const std::string& variant : std::vector<std::string>{
           "\xef\xbb\xbf" + clean, utf16, "capacity = \"2G\"\r\n\r\nlog_level = \"debug\"\r\n",
           "capacity = \"2G\"\rlog_level = \"debug\"",
           "\n\n  CAPACITY=\"2g\" \n\tLog-Level = \"DEBUG\"\n\n"}) {
    EXPECT_EQ(settings_of(check(variant)), expected) << variant;
  }
  EXPECT_THAT(refusal(utf16.substr(2)), HasSubstr("UTF-16 without a byte order mark"));
  EXPECT_THAT(refusal("\xef\xbb\xbf\r\n\r\nthreds = 1\r\n"), HasSubstr("line 3"));
}

TEST_F(Config, ACheckWritesNothingAndItsOutputIsAConfig) {
  const ProcessResult first = check("capacity = '1.5tb'\ntime_to_live = '1w'");
  Settings again = settings_of(check(first.out));
  for (const auto& [key, shown] : settings_of(first)) {
    EXPECT_EQ(again[key], (Shown{shown.value, "file"})) << key;
  }
  EXPECT_EQ(files_under(dir_.path()), std::vector{file_});
}

TEST_F(Config, TheExampleAndTheManualHaveEveryKeyAndItsDefault) {
  const std::string example = read_file(STATECACHE_SOURCE_DIR "/config/statecache.toml");
  const std::string manual = read_file(STATECACHE_SOURCE_DIR "/docs/configuration.md");
  const Settings defaults = settings_of(check(""));
  EXPECT_EQ(settings_of(check(example)), defaults);
  ASSERT_GT(defaults.size(), 10);
  for (const auto& [key, shown] : defaults) {
    const size_t begin = example.find("\n#" + key + " = ");
    ASSERT_NE(begin, std::string::npos) << key;
    const std::string line = lines_of(example.substr(begin + 2)).front();
    const std::string value = settings_of(check(line))[key].value;
    EXPECT_THAT(manual, HasSubstr(fmt::format("| `{}` |", key)));
    if (!line.ends_with("for example")) {
      EXPECT_EQ(value, shown.value) << key;
      EXPECT_THAT(manual, HasSubstr(fmt::format("| `{}` | `{}` |", key, shown.value)));
    }
  }
}

// No daemon is started here, since the user's own may be at these places.
TEST_F(Config, DefaultsFollowXdgAndDoWithoutIt) {
  Settings settings = settings_of(check("", {}, {"XDG_CACHE_HOME=" + dir_.path("cache")}));
  EXPECT_EQ(settings["data_dir"].value, dir_.path("cache/statecache/store"));
  EXPECT_EQ(settings["socket"].value, dir_.path("statecache/data.sock"));

  const std::string fallback = fmt::format("/tmp/statecache-{}", ::geteuid());
  for (const char* unusable : {"--unset=XDG_RUNTIME_DIR", "XDG_RUNTIME_DIR=", "XDG_RUNTIME_DIR=relative"}) {
    settings = settings_of(
        run_program({"env", unusable, "HOME=" + dir_.path(), program_path("statecached"), "--check-config"}));
    EXPECT_EQ(settings["data_dir"].value, dir_.path(".cache/statecache/store"));
    EXPECT_EQ(settings["socket"].value, fallback + "/data.sock");
    EXPECT_EQ(settings["admin_socket"].value, fallback + "/admin.sock");
  }
  EXPECT_EQ(settings_of(run_daemon({"--check-config"}, {"HOME=" + dir_.path("absent")}))["data_dir"].value,
            "/var" + fallback + "/store");
}

TEST_F(Config, SighupAppliesWhatCanChangeAndNamesTheRest) {
  write_file(file_, "capacity = '1G'\ntime_to_live = '1h'\nthreads = 1\nmin_free = '1M'");
  Daemon daemon({.arguments = {"--config", file_, "--min-free", "2M"}});
  must(put_state(daemon.client(), dense(), make_prompt(20)));

  write_file(file_, "capacity = '2G'\nthreads = 2\nmin_free = '3M'\nlog_format = 'json'");
  daemon.process().signal(SIGHUP);
  ASSERT_TRUE(logs(daemon.process(), R"("message":"these change only at a restart: threads")"));
  EXPECT_EQ(daemon.stat("capacity_bytes"), uint64_t{2} << 30);
  EXPECT_EQ(daemon.stat("min_free_bytes"), 2 << 20);
  const Json settings = Json::parse(daemon.admin("config")).at("settings");
  EXPECT_EQ(settings.at("time_to_live"), "never");
  EXPECT_EQ(settings.at("threads"), "1");
  EXPECT_TRUE(restores(daemon.client(), dense(), make_prompt(20), 20));
}

// The daemon prints that size without a unit, and that share with an exponent.
TEST_F(Config, AReloadTakesValuesThatAreNotRound) {
  write_file(file_, "capacity = ['1G', '2G']");
  const Daemon daemon({.arguments = {"--config", file_}, .disks = {"a", "b"}});
  write_file(file_, "capacity = ['1.3G', '2G']\nmax_pinned_share = '0.001%'");
  EXPECT_THAT(daemon.admin("reload"), HasSubstr(R"("changed":["capacity","max_pinned_share"])"));
}

TEST_F(Config, ABadReloadKeepsEveryOldSetting) {
  write_file(file_, "capacity = '1G'");
  Daemon daemon({.arguments = {"--config", file_}});
  write_file(file_, "capacity = '2G'\nlog_levl = 'debug'");
  daemon.process().signal(SIGHUP);
  ASSERT_TRUE(logs(daemon.process(), "the old settings are kept: " + file_ + ", line 2"));
  std::remove(file_.c_str());
  daemon.process().signal(SIGHUP);
  ASSERT_TRUE(logs(daemon.process(), "the old settings are kept: can't read"));
  EXPECT_EQ(daemon.stat("capacity_bytes"), 1 << 30);
  EXPECT_EQ(daemon.stat("failed_reloads"), 2);

  write_file(file_, "capacity = '512M'");
  daemon.process().signal(SIGHUP);
  EXPECT_TRUE(eventually([&] { return daemon.stat("capacity_bytes") == 512 << 20; }));
}

}  // namespace
}  // namespace statecache::test
