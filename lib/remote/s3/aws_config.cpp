#include "remote/s3/aws_config.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "util/fail.h"
#include "util/text.h"
#include "util/text_file.h"
#include "util/try.h"

namespace statecache::s3 {
namespace {

constexpr uint64_t kMaxProfileFileBytes = 1 << 20;

std::string aws_file(const char* variable_name, const char* usual_name) {
  const std::string usual = variable("HOME") + "/.aws/" + usual_name;
  const bool has_usual = !variable("HOME").empty() && ::access(usual.c_str(), R_OK) == 0;
  return first_of({variable(variable_name), has_usual ? usual : ""});
}

// Without a comment after it, and without quotes around it. A command keeps both, since a shell reads it.
std::string_view value_of(std::string_view key, std::string_view text) {
  if (key == "credential_process") {
    return util::trim(text);
  }
  text = util::trim(
      text.substr(0, std::min({text.find(" #"), text.find(" ;"), text.find("\t#"), text.find("\t;")})));
  const bool is_quoted =
      text.size() >= 2 && text.front() == text.back() && (text.front() == '"' || text.front() == '\'');
  return is_quoted ? text.substr(1, text.size() - 2) : text;
}

Result<Profile> read_section(const std::string& path, std::string_view kind, const std::string& name) {
  Profile profile;
  if (path.empty()) {
    return profile;
  }
  SC_ASSIGN(const std::vector<std::string> lines, util::read_lines(path, kMaxProfileFileBytes));
  bool is_inside = false;
  std::string parent;
  for (size_t i = 0; i < lines.size(); ++i) {
    const std::string_view line = util::trim(lines[i]);
    const size_t equals = line.find('=');
    if (line.starts_with('[') && line.find(']') != std::string_view::npos) {
      std::string_view section = util::trim(line.substr(1, line.find(']') - 1));
      if (util::to_lower(section).starts_with(std::string(kind) + " ")) {
        section = util::trim(section.substr(kind.size()));
      }
      is_inside = section == name || (name == "default" && util::to_lower(section) == name);
      parent.clear();
    } else if (!is_inside || line.empty() || line.starts_with('#') || line.starts_with(';')) {
      continue;
    } else if (equals == std::string_view::npos) {
      return util::invalid("{}, line {}: expected KEY = VALUE", util::printable(path), i + 1);
    } else {
      const std::string key = util::to_lower(util::trim(line.substr(0, equals)));
      const std::string_view value = value_of(key, line.substr(equals + 1));
      const bool is_nested = !parent.empty() && lines[i].find_first_of(" \t") == 0;
      profile[is_nested ? parent + key : key] = value;
      parent = is_nested ? parent : value.empty() ? key + "." : "";
    }
  }
  return profile;
}

}  // namespace

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return std::string(util::trim(value == nullptr ? "" : value));
}

std::string first_of(std::initializer_list<std::string> values) {
  const auto* found = std::ranges::find_if(values, [](const std::string& value) { return !value.empty(); });
  return found == values.end() ? "" : *found;
}

std::string profile_name() {
  return first_of({variable("AWS_PROFILE"), "default"});
}

std::string config_path() {
  return aws_file("AWS_CONFIG_FILE", "config");
}

std::string credentials_path() {
  return aws_file("AWS_SHARED_CREDENTIALS_FILE", "credentials");
}

Result<Profile> read_profile(const std::string& path) {
  return read_section(path, "profile", profile_name());
}

Result<Profile> read_config() {
  const std::string path = config_path();
  SC_ASSIGN(Profile profile, read_profile(path));
  if (const auto services = profile.find("services"); services != profile.end()) {
    SC_ASSIGN(Profile nested, read_section(path, "services", services->second));
    profile.merge(nested);
  }
  return profile;
}

}  // namespace statecache::s3
