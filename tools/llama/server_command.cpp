#include "llama/server_command.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"
#include "wire/address.h"

namespace statecache::proxy {
namespace {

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

}  // namespace

Status ServerCommand::note(const std::string& flag, const std::string& value) {
  if (is_one_of(flag, {"--host", "--port", "--slot-save-path", "--api-prefix", "--ssl-key-file",
                       "--ssl-cert-file", "--models-dir", "--models-preset", "--sleep-idle-seconds"})) {
    return util::invalid(
        "leave {} out of the server's command: the proxy starts it on a private socket, with one "
        "model that stays loaded. Give the proxy --listen or --slot-dir instead",
        flag);
  }
  has_slots_ |= is_one_of(flag, {"-np", "--parallel"});
  has_projector_ |= is_one_of(flag, {"-mm", "--mmproj", "-mmu", "--mmproj-url"});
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
  return {};
}

Result<ServerCommand> ServerCommand::parse(std::vector<std::string> words) {
  ServerCommand command;
  SC_TRY(command.note("--api-key", wire::environment("LLAMA_API_KEY")));
  command.possible_paths_.push_back(wire::environment("LLAMA_ARG_MODEL"));
  command.has_slots_ = !wire::environment("LLAMA_ARG_N_PARALLEL").empty();
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    const size_t equals = variable.find('=');
    if (variable.starts_with("LLAMA_ARG_ROPE") || variable.starts_with("LLAMA_ARG_YARN") ||
        variable.starts_with("LLAMA_ATTN_ROT")) {
      command.settings_[std::string(variable.substr(0, equals))] = variable.substr(equals);
    }
  }
  for (size_t index = 1; index < words.size(); ++index) {
    std::string flag = words[index];
    if (flag.starts_with("--")) {
      std::ranges::replace(flag, '_', '-');  // as the server does
    }
    const size_t values = flag == "--control-vector-layer-range" ? 2 : 1;
    for (size_t value = index + 1; value <= index + values && value < words.size(); ++value) {
      SC_TRY(command.note(flag, words[value]));
    }
  }
  command.words_ = std::move(words);
  return command;
}

std::vector<std::string> ServerCommand::launch_line(const std::string& socket,
                                                    const std::string& slot_directory) const {
  std::vector<std::string> line = words_;
  // The server's own caches would move state between slots, or shift it, behind the proxy's back.
  line.insert(line.end(), {"--host", socket, "--slot-save-path", slot_directory + "/", "--cache-ram", "0",
                           "--cache-reuse", "0", "--no-context-shift"});
  // With a projector it runs uncached, and needs its checkpoints to reuse fixed state safely.
  if (!has_projector_) {
    line.insert(line.end(), {"--ctx-checkpoints", "0"});
  }
  // Left to itself it shares one cache between four slots, and empties some to make room for others.
  if (!has_slots_) {
    line.insert(line.end(), {"--parallel", "1"});
  }
  return line;
}

}  // namespace statecache::proxy
