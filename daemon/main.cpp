#include <cstdio>
#include <vector>

#include "daemon/config/command_line.h"
#include "daemon/config/listen_policy.h"
#include "daemon/config/namespace_config.h"
#include "daemon/fsck.h"
#include "daemon/logging.h"
#include "daemon/serve.h"
#include "util/text.h"

namespace statecache::daemon {
namespace {

constexpr int kBadInput = 2;
constexpr int kFailed = 3;

int refuse(const Error& error) {
  fmt::print(stderr, "statecached: {}\n", error.message);
  return kBadInput;
}

void print_settings(const Config& config) {
  for (const Setting& setting : settings()) {
    const auto origin = config.origins.find(setting.key);
    std::string value = fmt::format("\"{}\"", util::printable(setting.print(config)));
    if (const std::vector<std::string>& disks = config.directories.disks;
        setting.key == "data_dir" && disks.size() > 1) {
      value.clear();
      for (const std::string& disk : disks) {
        value += fmt::format("{}\"{}\"", value.empty() ? "[" : ", ", util::printable(disk));
      }
      value += "]";
    }
    fmt::print("{:<56} # {}\n", fmt::format("{} = {}", setting.key, value),
               origin == config.origins.end() ? "default" : origin->second);
  }
  fmt::print("{}", print_namespaces(config));
}

int run(std::span<const std::string> words) {
  const auto invocation = parse_command_line(words);
  if (!invocation) {
    return refuse(invocation.error());
  }
  if (invocation->action == Invocation::Action::Print) {
    fmt::print("{}", invocation->text);
    return 0;
  }
  const auto config = load_config(invocation->sources);
  if (!config) {
    return refuse(config.error());
  }
  if (invocation->action == Invocation::Action::CheckConfig) {
    if (const Status safe = check_listen(*config); !safe) {
      return refuse(safe.error());
    }
    if (const Status found = remote::check_settings(config->tier); !found) {
      return refuse(found.error());
    }
    if (const Status found = remote::check_credentials(config->tier); !found) {
      return refuse(found.error());
    }
    print_settings(*config);
    return 0;
  }
  if (invocation->action != Invocation::Action::Serve) {
    return run_fsck(*config, invocation->action == Invocation::Action::RepairStore, invocation->as_json);
  }
  configure_logging(*config);
  const Status served = serve(invocation->sources, *config);
  if (!served) {
    log::error("{}", served.error().message);
    return served.error().code == ErrorCode::InvalidArgument ? kBadInput : kFailed;
  }
  return 0;
}

}  // namespace
}  // namespace statecache::daemon

int main(int argc, char** argv) {
  statecache::daemon::start_logging();
  try {
    return statecache::daemon::run(std::vector<std::string>(argv + std::min(argc, 1), argv + argc));
  } catch (const std::exception& error) {
    statecache::log::error("{}", statecache::util::printable(error.what()));
    return statecache::daemon::kFailed;
  }
}
