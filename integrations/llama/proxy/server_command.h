// llama-server's options, from its config.ini files, the environment and its command line. A plain value.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "statecache/error.h"

namespace statecache::proxy {

class ServerCommand {
 public:
  // Refuses flags that the proxy has to set itself. Parse again for each start, since the files may change.
  static Result<ServerCommand> parse(const std::vector<std::string>& words);

  // The user's own flags, on that socket.
  std::vector<std::string> plain_line(const std::string& socket) const;
  // The same with the server's RAM cache off, which would move state between slots behind the proxy's back.
  std::vector<std::string> cached_line(const std::string& socket, const std::string& slot_directory) const;

  // The options that change state, and that the server doesn't report.
  const std::map<std::string, std::string>& settings() const { return settings_; }
  const std::vector<std::string>& control_vector_files() const { return control_vector_files_; }
  // The options' values, of which any may be a file that the server loads.
  const std::vector<std::string>& possible_paths() const { return possible_paths_; }
  const std::string& api_key() const { return api_key_; }  // empty for none

  // The last value of an option. Names have no leading dashes, and stand for their variables too.
  using Names = std::initializer_list<std::string_view>;
  std::optional<std::string> text(Names names) const;
  int64_t number(Names names, int64_t otherwise) const;
  bool is_on(std::string_view name, bool otherwise) const;

  bool operator==(const ServerCommand&) const = default;

 private:
  std::string add_config_file(const std::string& path);
  void add_variable(const std::string& name, const std::string& value);
  void add_flag(const std::string& flag, const std::string& value);

  std::vector<std::string> words_;
  std::vector<std::pair<std::string, std::string>> values_;    // later ones win
  std::vector<std::pair<std::string, std::string>> switches_;  // the same, with "on" for the command line's
  std::map<std::string, std::string> settings_;
  std::vector<std::string> control_vector_files_;
  std::vector<std::string> possible_paths_;
  std::string api_key_;
};

}  // namespace statecache::proxy
