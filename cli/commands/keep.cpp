// The admin commands that decide what is kept: pin, unpin, evict, clear and gc.
#include "cli/admin.h"
#include "cli/parts.h"
#include "cli/progress.h"
#include "cli/request.h"
#include "cli/table.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

constexpr Parameter kWriterFlag = {"--writer", "NAME",
                                   "Remove everything that this client stored, instead of one prefix"};
constexpr Parameter kLocalFlag = {"--local", "",
                                  "Remove only from this daemon, not from the bucket or other daemons"};

// The parameters that name a prefix, and then `others`.
std::vector<Parameter> with_prefix(std::initializer_list<Parameter> others) {
  std::vector<Parameter> all = {
      {"id", "ID", "The prefix's id, or its first 4 or more digits"},
      {kTokensFlag.name, kTokensFlag.placeholder,
       "Name the prefix by its token ids, or a /tokenize response, instead of an id"},
      kManifestFlag,
      kSaltFlag};
  all.insert(all.end(), others);
  return all;
}

bool names_prompt(const Arguments& arguments) {
  return arguments.has(kManifestFlag.name) || arguments.has(kTokensFlag.name) ||
         arguments.has(kSaltFlag.name);
}

// A prefix as the user named it.
struct Target {
  std::string id;
  std::optional<Match> match;  // if it was named by a prompt
  uint64_t prompt_tokens = 0;
  uint64_t storable_tokens = 0;
};

// A prompt names one for each part of the engine's state.
Result<std::vector<Target>> find_targets(const Arguments& arguments) {
  if (arguments.has("id") && !names_prompt(arguments)) {
    return std::vector{Target{.id = arguments.text("id")}};
  }
  if (arguments.has("id") || !arguments.has(kTokensFlag.name)) {
    return util::invalid("expected either a prefix id, or --tokens");
  }
  SC_ASSIGN(const Request request, load_request(arguments));
  SC_ASSIGN(const std::vector<Manifest> parts, parts_of(arguments, request.manifest));
  std::vector<Target> targets;
  for (const Manifest& part : parts) {
    SC_ASSIGN(const Match match, request.client.probe(part, request.prompt, request.lookup_options()));
    targets.push_back({to_hex(match.prefix_id), match, request.prompt.length(), request.storable_tokens});
  }
  return targets;
}

// The status and the JSON are those of the part that fared worst.
Result<Report> for_each_target(const Arguments& arguments,
                               Result<Report> (*run)(const Arguments&, const Target&)) {
  SC_ASSIGN(const std::vector<Target> targets, find_targets(arguments));
  Report all;
  for (size_t part = 0; part < targets.size(); ++part) {
    SC_ASSIGN(const Report report, run(arguments, targets[part]));
    all.text += targets.size() > 1 ? fmt::format("part {} of {}: ", part + 1, targets.size()) : "";
    all.text += report.text;
    if (part == 0 || report.status > all.status) {
      all.status = report.status;
      all.json = report.json;
    }
  }
  return all;
}

Report missed(const Target& target, std::string_view outcome) {
  const Match match = target.match.value_or(Match());
  return {.status = ExitStatus::Miss,
          .text = fmt::format("miss: matched {} of {} ({}); nothing was {}\n", match.matched_tokens,
                              count_of(target.prompt_tokens, "token"), to_string(match.reason), outcome),
          .json = succeeded()
                      .boolean("hit", false)
                      .number("tokens", 0)
                      .number("matched_tokens", match.matched_tokens)
                      .number("prompt_tokens", target.prompt_tokens)
                      .text("reason", to_string(match.reason))
                      .dump()};
}

std::string amount(const Answer& answer, std::string_view count, std::string_view noun,
                   std::string_view bytes) {
  return fmt::format("{} ({})", count_of(answer[count].number(), noun),
                     util::format_bytes(answer[bytes].number()));
}

Result<Report> remove(const Arguments& arguments, const std::string& line) {
  const Progress progress("removing");
  SC_ASSIGN(const Answer removed,
            ask(arguments, line + (arguments.has(kLocalFlag.name) ? " --local" : ""), kDiskWait));
  Report report = report_of(
      removed, fmt::format("removed {}\n", amount(removed, "removed_files", "file", "removed_bytes")));
  const Answer bucket = removed["bucket"];
  if (bucket["reached"].json() == "true") {
    report.text += fmt::format("reached the bucket, and removed {}\n",
                               amount(bucket, "removed_objects", "object", "removed_bytes"));
    if (!bucket["error"].is_null()) {
      report.text += fmt::format("some objects remain in the bucket: {}\n", bucket["error"].text());
      report.status = ExitStatus::Failed;
    }
  } else if (!bucket.is_null()) {
    report.text +=
        fmt::format("didn't reach the bucket; the daemon keeps trying: {}\n", bucket["error"].text());
    report.status = ExitStatus::Failed;
  } else if (const Answer directory = removed["directory"]; directory["reached"].json() == "true") {
    report.text += "reached the directory, so the other daemons will remove it too\n";
    if (!directory["error"].is_null()) {
      report.text +=
          fmt::format("some state may remain on the other daemons: {}\n", directory["error"].text());
      report.status = ExitStatus::Failed;
    }
  } else if (!directory.is_null()) {
    report.text +=
        fmt::format("didn't reach the directory; the daemon keeps trying: {}\n", directory["error"].text());
    report.status = ExitStatus::Failed;
  }
  return report;
}

Result<Report> pin(const Arguments& arguments, const Target& target) {
  SC_ASSIGN(uint64_t max_tokens, arguments.number(kMaxTokensFlag.name, UINT64_MAX, 1));
  if (target.match) {
    if (target.match->tokens == 0) {
      return missed(target, "pinned");
    }
    // The block may go on with another prompt's tokens.
    max_tokens = std::min(max_tokens, target.match->matched_tokens);
  }
  SC_ASSIGN(const Answer made, ask(arguments,
                                   fmt::format("pin{} --max-tokens {}{}", admin_word(target.id), max_tokens,
                                               admin_flags(arguments, {"--for"})),
                                   kIndexWait));
  return report_of(
      made, fmt::format("pinned {}{} at {}{}\npins hold {}\n", count_of(made["tokens"].number(), "token"),
                        target.match ? fmt::format(" of {}", target.prompt_tokens) : "",
                        short_id(made["id"].text()),
                        made["expires"].is_null() ? "" : " until " + made["expires"].text(),
                        util::format_bytes(made["pinned_bytes"].number())));
}

Result<Report> unpin(const Arguments& arguments, const Target& target) {
  if (target.match && target.match->matched_tokens == 0) {
    return missed(target, "unpinned");
  }
  SC_ASSIGN(const Answer answer, ask(arguments, "unpin" + admin_word(target.id), kIndexWait));
  return report_of(answer,
                   fmt::format("removed {}\npins hold {}\n", count_of(answer["removed_pins"].number(), "pin"),
                               util::format_bytes(answer["pinned_bytes"].number())));
}

Result<Report> evict(const Arguments& arguments, const Target& target) {
  // Otherwise the id names a block of some other prompt.
  if (target.match && target.match->matched_tokens < std::max<uint64_t>(target.storable_tokens, 1)) {
    return missed(target, "evicted");
  }
  return remove(arguments, "evict" + admin_word(target.id));
}

Result<Report> run_pin(const Arguments& arguments) {
  SC_TRY(arguments.number(kMaxTokensFlag.name, UINT64_MAX, 1));  // bad input needs no daemon
  return for_each_target(arguments, pin);
}

Result<Report> run_unpin(const Arguments& arguments) {
  return for_each_target(arguments, unpin);
}

Result<Report> run_evict(const Arguments& arguments) {
  if (arguments.has(kWriterFlag.name) == (arguments.has("id") || names_prompt(arguments))) {
    return util::invalid("expected one of a prefix id, --tokens, or --writer");
  }
  if (arguments.has(kWriterFlag.name)) {
    if (arguments.has("--namespace")) {
      return util::invalid("--writer removes from every namespace, so it can't be combined with --namespace");
    }
    return remove(arguments, "evict" + admin_flags(arguments, {kWriterFlag.name}));
  }
  return for_each_target(arguments, evict);
}

Result<Report> run_clear(const Arguments& arguments) {
  SC_ASSIGN(std::string filter, admin_filter(arguments));
  filter += admin_flags(arguments, {"--salt"});
  if (arguments.has("--all") != filter.empty()) {
    return util::invalid(
        "{}", filter.empty()
                  ? "say what to clear, such as --salt SALT, --manifest ID or --namespace NAME"
                  : "--all can't be combined with other flags; leave it out to clear only what they select");
  }
  return remove(arguments, "clear" + (filter.empty() ? " --all" : filter));
}

Result<Report> run_gc(const Arguments& arguments) {
  const Progress progress("collecting");
  SC_ASSIGN(const Answer swept, ask(arguments, "gc" + admin_flags(arguments, {"--max-size"}), kDiskWait));
  return report_of(swept, fmt::format("removed {}\nthe bucket holds {}\n",
                                      amount(swept, "removed_objects", "object", "removed_bytes"),
                                      amount(swept, "objects", "object", "bytes")));
}

}  // namespace

Command pin_command() {
  return {"pin", "Protect a prefix from eviction and expiry",
          with_prefix({{kMaxTokensFlag.name, "N", "Pin at most N tokens"},
                       {"--for", "DURATION", "End the pin after this long, such as 12h or 7d"}}),
          run_pin};
}

Command unpin_command() {
  return {"unpin", "Remove a prefix's pins", with_prefix({}), run_unpin};
}

Command evict_command() {
  return {"evict", "Remove a prefix, or what one client stored", with_prefix({kWriterFlag, kLocalFlag}),
          run_evict};
}

Command clear_command() {
  return {"clear",
          "Permanently remove the state of a salt, a manifest or a --namespace",
          {{"--salt", "TEXT", "Remove everything stored with this salt, under any model"},
           kManifestFilterFlag,
           {"--all", "", "Remove everything, in every namespace"},
           kLocalFlag},
          run_clear};
}

Command gc_command() {
  return {"gc",
          "Delete removed or old objects from the bucket",
          {{"--max-size", "SIZE", "Delete the least recently used objects until the bucket fits this size"}},
          run_gc};
}

}  // namespace statecache::cli
