#include "daemon/admin/commands.h"

#include "daemon/admin/handlers.h"
#include "protocol/admin_line.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::daemon::admin {
namespace {

constexpr bool kLong = true;

// ASCII only, so that no control character reaches a terminal.
std::string line_of(const Json& fields) {
  return fields.dump(-1, ' ', true, Json::error_handler_t::replace) + "\n";
}

Result<const Command*> find_command(std::string_view word) {
  std::vector<std::string_view> names;
  for (const Command& command : commands()) {
    if (command.name == util::to_lower(word)) {
      return &command;
    }
    names.push_back(command.name);
  }
  const std::string nearest = util::suggestion(word, names);
  return util::invalid("unknown command {}{}", util::quote(word), nearest.empty() ? "; try help" : nearest);
}

// Takes the flag at `word`, and its value.
Status take_flag(Request& request, const std::vector<std::string>& words, size_t& word) {
  const Command& command = *request.command;
  const size_t equals = words[word].find('=');
  const std::string flag = util::to_lower(words[word].substr(0, equals));
  std::string value;
  if (std::ranges::count(command.flags, flag) > 0) {
    if (equals != std::string::npos) {
      value = words[word].substr(equals + 1);
    } else if (word + 1 < words.size() && !words[word + 1].starts_with("--")) {
      value = words[++word];
    }
    // An empty value is most likely an unset shell variable.
    if (value.empty()) {
      return usage_error(command, flag + " needs a value");
    }
  } else if (std::ranges::count(command.switches, flag) == 0) {
    std::vector<std::string_view> known = command.flags;
    known.insert(known.end(), command.switches.begin(), command.switches.end());
    std::erase(known, "--all");  // a slip of the hand must not be led to the flag that removes the most
    return usage_error(command,
                       fmt::format("unknown flag {}{}", util::quote(flag), util::suggestion(flag, known)));
  } else if (equals != std::string::npos) {
    return usage_error(command, flag + " takes no value");
  }
  return request.flags.emplace(flag, value).second ? Status()
                                                   : usage_error(command, flag + " is given twice");
}

}  // namespace

std::span<const Command> commands() {
  static const std::vector<Command> kCommands = {
      {"help", "[COMMAND]", "List the commands", help, false, 0, 1},
      {"status", "", "Show whether the daemon is serving, and where", status},
      {"stats", "", "Show what the store holds, and the daemon's counters", stats},
      {"report",
       "[--since DURATION] [--namespace NAME]",
       "Show what the cache saved, what it lost, and what a larger disk would add",
       report,
       kLong,
       0,
       0,
       {"--since", "--namespace"}},
      {"manifests",
       "[ID] [--namespace NAME]",
       "Show the space of each manifest, or one manifest in full",
       manifests,
       false,
       0,
       1,
       {"--namespace"}},
      {"list",
       "[--manifest ID] [--namespace NAME] [--pinned] [--sort id|uses|reuse] [--limit N] [--after ID]",
       "List a page of stored prefixes",
       list,
       kLong,
       0,
       0,
       {"--manifest", "--namespace", "--sort", "--limit", "--after"},
       {"--pinned"}},
      {"clients",
       "[--namespace NAME]",
       "Show each client's connections and counters",
       clients,
       false,
       0,
       0,
       {"--namespace"}},
      {"pin",
       "ID [--max-tokens N] [--for DURATION]",
       "Keep a prefix from eviction and expiry",
       pin,
       kLong,
       1,
       1,
       {"--max-tokens", "--for"}},
      {"unpin", "ID", "Remove a prefix's pins", unpin, kLong, 1, 1},
      {"evict",
       "ID | --writer NAME [--local]",
       "Remove a prefix, or what one client stored",
       evict,
       kLong,
       0,
       1,
       {"--writer"},
       {"--local"}},
      {"clear",
       "--salt SALT | --manifest ID | --namespace NAME | --all [--local]",
       "Remove state for good, pinned or not",
       clear,
       kLong,
       0,
       0,
       {"--salt", "--manifest", "--namespace"},
       {"--all", "--local"}},
      {"gc",
       "[--max-size SIZE]",
       "Delete removed and expired objects from the bucket, and the least recently used beyond a size",
       gc,
       kLong,
       0,
       0,
       {"--max-size"}},
      {"verify", "", "Check every file's checksums, and drop those that fail", verify, kLong},
      {"flush", "", "Sync everything to the disk, recency too", flush, kLong},
      {"snapshot", "DIR", "Copy the store into a new directory while it serves", snapshot, kLong, 1, 1},
      {"config", "", "Show the settings, and where each came from", config},
      {"set", "KEY VALUE", "Change a setting until the next reload or restart", set, kLong, 1, 3},
      {"reload", "", "Read the config file again", reload, kLong},
      {"drain",
       "[--disk DIR]",
       "Refuse new puts and keep serving reads, or empty one disk",
       drain,
       false,
       0,
       0,
       {"--disk"}},
      {"resume", "[--disk DIR]", "Take puts again, or use that disk again", resume, false, 0, 0, {"--disk"}},
      {"shutdown", "", "Sync everything and stop", shutdown},
  };
  return kCommands;
}

Error usage_error(const Command& command, std::string_view problem) {
  return util::invalid("{}{} usage: {}{}{}", problem, problem.ends_with('?') ? "" : ";", command.name,
                       command.arguments.empty() ? "" : " ", command.arguments);
}

Result<Request> parse_request(std::string_view line) {
  SC_ASSIGN(const std::vector<std::string> words, protocol::split_admin_line(line));
  Request request;
  SC_ASSIGN(request.command, find_command(words.empty() ? "" : words.front()));
  for (size_t word = 1; word < words.size(); ++word) {
    if (words[word].starts_with("--")) {
      SC_TRY(take_flag(request, words, word));
    } else if (request.words.size() < request.command->max_words) {
      request.words.push_back(words[word]);
    } else {
      return usage_error(*request.command, "unexpected argument " + util::quote(words[word]));
    }
  }
  if (request.words.size() < request.command->min_words) {
    return usage_error(*request.command, "an argument is missing");
  }
  return request;
}

std::string answer(Service& service, const Request& request) {
  const Result<Json> fields = request.command->run(service, request);
  if (!fields) {
    return error_answer(fields.error());
  }
  Json whole = {{"ok", true}};
  whole.update(*fields);
  return line_of(whole);
}

std::string error_answer(const Error& error) {
  return line_of({{"ok", false}, {"error", error.message}, {"code", to_string(error.code)}});
}

}  // namespace statecache::daemon::admin
