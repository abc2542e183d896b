#include "llama/proxy/server_command.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <sstream>
#include <utility>

#include "protocol/address.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/text_file.h"

namespace statecache::proxy {
namespace {

constexpr std::string_view kVariablePrefix = "LLAMA_ARG_";
constexpr uint64_t kMaxConfigBytes = 16 << 20;

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

std::vector<std::string> split_at_commas(const std::string& list) {
  std::vector<std::string> parts;
  std::istringstream stream(list);
  for (std::string part; std::getline(stream, part, ',');) {
    parts.push_back(part);
  }
  return parts;
}

// By prefix, so that a later build's further rope flags count too.
bool changes_state(std::string_view flag) {
  return flag.starts_with("--rope") || flag.starts_with("--yarn") || flag.starts_with("--grp-attn") ||
         is_one_of(flag, {"--override-kv", "--control-vector-layer-range"});
}

// The sections of a config.ini that apply to every model, in the order in which the server reads them.
std::vector<std::pair<std::string, std::string>> options_in(const std::vector<std::string>& lines) {
  std::map<std::string, std::map<std::string, std::string>> sections;
  std::string section = "default";
  for (const std::string_view whole : lines) {
    const std::string_view line = util::trim(whole.substr(0, whole.find_first_of(";#")));
    if (line.starts_with('[')) {
      section = line.substr(1, line.find(']') - 1);
      section.erase(0, section.find_first_not_of(" \t"));
      section = section.empty() ? "default" : section;
      sections[section].clear();
    } else if (const size_t equals = line.find('='); equals != std::string_view::npos) {
      sections[section][std::string(util::trim(line.substr(0, equals)))] =
          util::trim(line.substr(equals + 1));
    }
  }
  std::vector<std::pair<std::string, std::string>> options(sections["*"].begin(), sections["*"].end());
  options.insert(options.end(), sections["default"].begin(), sections["default"].end());
  return options;
}

std::string user_config_file() {
  const std::string directory = protocol::environment("XDG_CONFIG_HOME");
  return (directory.empty() ? protocol::environment("HOME") + "/.config" : directory) +
         "/llama.cpp/config.ini";
}

}  // namespace

void ServerCommand::add_flag(const std::string& flag, const std::string& value) {
  values_.emplace_back(flag.substr(std::min(flag.find_first_not_of('-'), flag.size())), value);
  for (const std::string& item : split_at_commas(value)) {
    possible_paths_.push_back(flag.ends_with("-scaled") ? item.substr(0, item.rfind(':')) : item);
  }
  if (changes_state(flag)) {
    settings_[flag] += value + ";";
  } else if (is_one_of(flag, {"--control-vector", "--control-vector-scaled"})) {
    for (const std::string& item : split_at_commas(value)) {
      const size_t colon = flag == "--control-vector" ? std::string::npos : item.rfind(':');
      control_vector_files_.push_back(item.substr(0, colon));
      settings_["--control-vector-scales"] +=
          (colon == std::string::npos ? "1" : item.substr(colon + 1)) + ";";
    }
  } else if (flag == "--api-key") {
    api_key_ = value.substr(0, value.find(','));
  } else if (flag == "--api-key-file") {
    std::ifstream(value) >> api_key_;
  }
}

void ServerCommand::add_variable(const std::string& name, const std::string& value) {
  if (name.starts_with("LLAMA_ARG_ROPE") || name.starts_with("LLAMA_ARG_YARN") ||
      name.starts_with("LLAMA_ATTN_ROT")) {
    settings_[name] += "=" + value;
  } else if (name == "LLAMA_API_KEY") {
    add_flag("--api-key", value);
  } else if (name.starts_with(kVariablePrefix)) {
    std::string option = util::to_lower(name.substr(kVariablePrefix.size()));
    std::ranges::replace(option, '_', '-');
    add_flag("--" + option, value);
    switches_.emplace_back(option, value);
  }
}

// Gives its settings in their order, which decides between two options for one thing.
std::string ServerCommand::add_config_file(const std::string& path) {
  std::string settings;
  // A server that reads the file at all doesn't start if it can't.
  const Result<std::vector<std::string>> lines = util::read_lines(path, kMaxConfigBytes);
  for (const auto& [key, value] : options_in(lines ? *lines : std::vector<std::string>())) {
    if (key.starts_with("LLAMA_")) {
      add_variable(key, value);
    } else {
      add_flag("--" + key, value);
      switches_.emplace_back(key, value);
    }
    for (const auto& [name, setting] : std::exchange(settings_, {})) {
      settings += fmt::format("{} {} ", name, setting);
    }
  }
  return settings;
}

Result<ServerCommand> ServerCommand::parse(const std::vector<std::string>& words) {
  ServerCommand command;
  command.words_ = words;
  std::string settings = command.add_config_file("/etc/llama.cpp/config.ini");
  settings += command.add_config_file(user_config_file());
  if (!settings.empty()) {
    command.settings_["config.ini"] = settings;
  }
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string variable = *entry;
    const size_t equals = variable.find('=');
    command.add_variable(variable.substr(0, equals), variable.substr(equals + 1));
  }
  for (size_t index = 1; index < words.size(); ++index) {
    std::string flag = words[index];
    if (flag.starts_with("--")) {
      std::ranges::replace(flag, '_', '-');  // as the server does
      command.switches_.emplace_back(flag.substr(2), "on");
    }
    if (is_one_of(flag, {"--host", "--port", "--slot-save-path", "--api-prefix", "--ssl-key-file",
                         "--ssl-cert-file", "--models-dir", "--models-preset"})) {
      return util::invalid(
          "leave {} out of the server's command: the proxy starts it on a private socket, with one "
          "model. Give the proxy --listen or --slot-dir instead",
          flag);
    }
    const size_t values = !flag.starts_with('-') ? 0 : flag == "--control-vector-layer-range" ? 2 : 1;
    for (size_t value = index + 1; value <= index + values && value < words.size(); ++value) {
      command.add_flag(flag, words[value]);
    }
  }
  return command;
}

std::optional<std::string> ServerCommand::text(Names names) const {
  const auto found = std::find_if(values_.rbegin(), values_.rend(),
                                  [&](const auto& option) { return is_one_of(option.first, names); });
  return found == values_.rend() ? std::nullopt : std::optional(found->second);
}

int64_t ServerCommand::number(Names names, int64_t otherwise) const {
  const std::string value = text(names).value_or("");
  std::from_chars(value.data(), value.data() + value.size(), otherwise);
  return otherwise;
}

bool ServerCommand::is_on(std::string_view name, bool otherwise) const {
  for (const auto& [given, value] : switches_) {
    if (given == name || given == "no-" + std::string(name)) {
      otherwise = is_one_of(value, {"on", "enabled", "true", "1"}) == (given == name);
    }
  }
  return otherwise;
}

std::vector<std::string> ServerCommand::plain_line(const std::string& socket) const {
  std::vector<std::string> line = words_;
  line.insert(line.end(), {"--host", socket});
  return line;
}

std::vector<std::string> ServerCommand::cached_line(const std::string& socket,
                                                    const std::string& slot_directory) const {
  std::vector<std::string> line = plain_line(socket);
  line.insert(line.end(), {"--slot-save-path", slot_directory + "/", "--slots", "--cache-ram", "0"});
  return line;
}

}  // namespace statecache::proxy
