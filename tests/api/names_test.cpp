// The names that scripts and dashboards rely on, as the real programs show them, against the releases' lists.
#include <arpa/inet.h>
#include <sys/socket.h>

#include <nlohmann/json.hpp>
#include <regex>

#include "api/releases.h"
#include "support/daemon.h"
#include "support/must.h"
#include "util/unique_fd.h"

namespace statecache::test {
namespace {

using Json = nlohmann::json;
using Words = std::vector<std::string>;

// The pattern's first group, wherever it matches.
Names matches(const std::string& text, const char* pattern) {
  const std::regex expression(pattern);
  return {std::sregex_token_iterator(text.begin(), text.end(), expression, 1), std::sregex_token_iterator()};
}

void add_flags(const std::string& title, Words command, const Names& inherited, Names& names) {
  command.push_back("--help");
  const std::string help = run_program(command).out;
  command.pop_back();
  Names flags = matches(help, R"(\n +(?:-h, *)?(--[a-z0-9-]+))");
  flags.merge(matches(help, R"(\[(STATECACHE_\w+)\])"));
  names.insert(title);
  for (const std::string& flag : flags) {
    if (!inherited.contains(flag)) {
      names.insert(title + " " + flag);
    }
  }
  flags.insert(inherited.begin(), inherited.end());
  const std::string commands = help.substr(std::min(help.find("\nCommands:"), help.size()));
  for (const std::string& name : matches(commands, R"(\n  ([a-z][a-z-]*)  )")) {
    Words longer = command;
    longer.push_back(name);
    add_flags(title + " " + name, longer, flags, names);
  }
}

// A line for each field, by its path. The items of a list count as one.
void add_fields(const std::string& path, const Json& value, Names& names) {
  if (value.is_array()) {
    for (const Json& item : value) {
      add_fields(path + "[]", item, names);
    }
  } else if (value.is_object()) {
    for (const auto& [key, field] : value.items()) {
      const std::string longer = path + (path.find(' ') == std::string::npos ? " " : ".") + key;
      if (key != "ok") {
        names.insert(longer);
      }
      // A manifest's own fields and the settings are checked elsewhere.
      if (key != "manifest" && key != "settings" && key != "origins") {
        add_fields(longer, field, names);
      }
    }
  }
}

TEST(Names, OfCommandsAndFlagsAreKept) {
  Names names;
  for (const char* program : {"statecache", "statecached", "statecache-llama"}) {
    add_flags(program, {program_path(program)}, {}, names);
  }
  expect_all_kept(names, "flags.txt");
}

// A daemon with something to show in every field: a namespace, a lossy put, and a bucket that is down.
class BusyDaemon : public ::testing::Test {
 protected:
  BusyDaemon() {
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    EXPECT_EQ(::bind(closed_port_.get(), reinterpret_cast<sockaddr*>(&address), size), 0);
    ::getsockname(closed_port_.get(), reinterpret_cast<sockaddr*>(&address), &size);
    write_file(dir_.path("aws"), "[default]\naws_access_key_id = test\naws_secret_access_key = test\n");
    write_file(dir_.path("config.toml"),
               "capacity = '256M'\nmetrics_listen = '127.0.0.1:0'\ns3_url = 's3://bucket/prefix'\n"
               "s3_credentials_file = '" +
                   dir_.path("aws") +
                   "'\n"
                   "s3_endpoint = 'http://127.0.0.1:" +
                   std::to_string(ntohs(address.sin_port)) +
                   "'\n"
                   "[namespaces.default]\nquota = '64M'\nreserved = '8M'\nread = []\n"
                   "write = ['user:" +
                   std::to_string(::geteuid()) + "']\n");
    daemon_.start();
  }

  std::string put() const {
    const Manifest manifest = must(Manifest::parse(R"({"version": 1, "identity": {"weights": "w"},
      "storage": {"cache_type_k": "q8_0"},
      "tensors": [{"name": "key", "role": "key", "dtype": "f32", "shape": ["prefix_tokens", 32]}]})"));
    const std::vector<float> row(32, 1);
    const TensorSource sources[] = {{"key", row.data(), DType::F32, {1, 32}}};
    must(daemon_.client().put(manifest, Prompt({7}), sources));
    return to_hex(must(daemon_.client().probe(manifest, Prompt({7}))).prefix_id);
  }

  Json ask(const std::string& line) const { return Json::parse(daemon_.admin(line)); }

  util::UniqueFd closed_port_{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  TempDir dir_;
  Daemon daemon_{{.arguments = {"--config", dir_.path("config.toml")},
                  .environment = {"AWS_PROFILE=default", "no_proxy=*"},
                  .started = false}};
};

TEST_F(BusyDaemon, KeepsTheDocumentedSettings) {
  Names names;
  const Json settings = ask("config").at("settings");
  for (const auto& item : settings.items()) {
    names.insert(item.key());
  }
  expect_all_kept(names, "settings.txt");
}

TEST_F(BusyDaemon, KeepsTheDocumentedFields) {
  Names names;
  const Json commands = ask("help").at("commands");
  for (const Json& command : commands) {
    const std::string name = command.at("name");
    names.insert(name);
    for (const std::string& flag : matches(command.at("arguments"), "(--[a-z-]+)")) {
      names.insert(name + " " + flag);
    }
  }
  const std::string prefix = put();
  const std::string manifest = ask("manifests").at("manifests").at(0).at("id");
  add_fields("(failure)", ask("clear"), names);
  for (const std::string& line :
       Words{"help", "status", "stats", "manifests " + manifest, "pin " + prefix, "list", "unpin " + prefix,
             "clients", "config", "verify", "flush", "snapshot " + dir_.path("copy"), "set log_level info",
             "reload", "drain", "resume", "evict " + prefix, "clear --all", "shutdown"}) {
    const Json answer = ask(line);
    EXPECT_EQ(answer.at("ok"), true) << answer;
    add_fields(line.substr(0, line.find(' ')), answer, names);
  }
  expect_all_kept(names, "admin.txt");
}

TEST_F(BusyDaemon, KeepsTheDocumentedMetrics) {
  put();
  const char* script = R"(exec 3<>"/dev/tcp/${0/://}"; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3)";
  const std::string page = run_program({"bash", "-c", script, ask("status").at("metrics_listen")}).out;
  Names names = matches(page, R"(# TYPE (\w+ \w+))");
  for (const std::string& series : matches(page, R"(\n(\w+\{.*\}))")) {
    names.insert(std::regex_replace(series, std::regex(R"(="[^"]*")"), ""));
  }
  expect_all_kept(names, "metrics.txt");
}

}  // namespace
}  // namespace statecache::test
