// llama-server's command line and environment, as far as they concern the cache. A plain value.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "statecache/error.h"

namespace statecache::proxy {

class ServerCommand {
 public:
  // Refuses flags that the proxy has to set itself.
  static Result<ServerCommand> parse(std::vector<std::string> words);

  std::vector<std::string> launch_line(const std::string& socket, const std::string& slot_directory) const;

  // The flags that change state, and that the server doesn't report.
  const std::map<std::string, std::string>& settings() const { return settings_; }
  const std::vector<std::string>& control_vector_files() const { return control_vector_files_; }
  // The values on the command line, of which any may be a file that the server loads.
  const std::vector<std::string>& possible_paths() const { return possible_paths_; }
  const std::string& api_key() const { return api_key_; }  // empty for none

 private:
  Status note(const std::string& flag, const std::string& value);

  std::vector<std::string> words_;
  std::map<std::string, std::string> settings_;
  std::vector<std::string> control_vector_files_;
  std::vector<std::string> possible_paths_;
  std::string api_key_;
  bool has_slots_ = false;
  bool has_projector_ = false;
};

}  // namespace statecache::proxy
