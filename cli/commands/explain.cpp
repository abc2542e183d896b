#include <fmt/core.h>

#include "cli/admin.h"
#include "cli/nearest_manifest.h"
#include "cli/parts.h"
#include "cli/request.h"
#include "cli/table.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

constexpr size_t kMaxShownDifferences = 10;

struct Explanation {
  std::string cause;
  std::string advice;
  std::string details;  // whole lines, between the two
};

// Such as " (now 20 GiB)", or nothing without the admin socket.
std::string current(const Arguments& arguments, std::string_view setting) {
  const Result<Answer> config = ask(arguments, "config");
  return config ? fmt::format(" (now {})", (*config)["settings"][setting].text()) : "";
}

std::string describe(const NearManifest& near) {
  const std::string& label = near.manifest.label();
  std::string text = wrap(fmt::format(
      "The nearest is {}{} in namespace '{}'. It differs in:", short_id(to_hex(near.manifest.id())),
      label.empty() ? "" : " (" + util::quote(label) + ")", near.namespace_name));
  const auto value = [](const std::string& json) {
    return json.empty() ? "(absent)" : util::printable(json);
  };
  const std::vector<DifferenceGroup> groups = group_differences(near.differences);
  for (size_t i = 0; i < std::min(groups.size(), kMaxShownDifferences); ++i) {
    const auto& [first, count] = groups[i];
    text += fmt::format("  {}{}\n    yours   {}\n    stored  {}\n", util::printable(first.field),
                        count > 1 ? fmt::format(", and {} more like it", count - 1) : "", value(first.left),
                        value(first.right));
  }
  if (groups.size() > kMaxShownDifferences) {
    text += fmt::format("  and {} more, which --json lists\n", groups.size() - kMaxShownDifferences);
  }
  return text;
}

JsonObject json_of(const NearManifest& near) {
  std::vector<JsonObject> differences;
  for (const ManifestDifference& difference : near.differences) {
    differences.push_back(JsonObject()
                              .text("field", difference.field)
                              .raw("given", difference.left.empty() ? "null" : difference.left)
                              .raw("stored", difference.right.empty() ? "null" : difference.right));
  }
  return JsonObject()
      .text("id", to_hex(near.manifest.id()))
      .text("label", near.manifest.label())
      .text("namespace", near.namespace_name)
      .objects("differences", differences);
}

Explanation explain_manifest(const Arguments& arguments, const Manifest& manifest, JsonObject& json) {
  const std::string name = namespace_of(arguments);
  Explanation result = {.cause = fmt::format("Namespace '{}' holds nothing under manifest {}.", name,
                                             short_id(to_hex(manifest.id()))),
                        .advice = "Put a prompt under this manifest first."};
  const Result<Neighbours> found = find_neighbours(arguments, manifest, name);
  if (!found) {
    json.text("admin_error", found.error().message);
    result.details =
        wrap("Stored manifests can't be compared with it: " + util::printable(found.error().message));
    result.advice =
        "Give --admin-socket to see the nearest one, or run `statecache manifest diff` on this manifest and "
        "the writer's. Check the namespace too.";
    return result;
  }
  std::vector<JsonObject> elsewhere;
  for (const std::string& other : found->other_namespaces) {
    elsewhere.push_back(JsonObject().text("namespace", other));
  }
  json.objects("elsewhere", elsewhere)
      .raw("nearest", found->nearest ? json_of(*found->nearest).dump() : "null");
  if (!elsewhere.empty()) {
    result.details =
        wrap(fmt::format("The same manifest is stored in namespace '{}'{}.", found->other_namespaces[0],
                         elsewhere.size() > 1 ? fmt::format(" and {} more", elsewhere.size() - 1) : ""));
    result.advice = "Namespaces share nothing. Give the reader and the writer the same --namespace.";
  } else if (found->nearest) {
    result.details = describe(*found->nearest);
    result.advice =
        "If both describe the same state, give the reader and the writer one manifest. Otherwise put the "
        "prompt under this one.";
  } else {
    result.details = "The store holds no other manifest.\n";
  }
  return result;
}

Explanation explain_divergence(const Request& request, const Match& match) {
  if (request.page_tokens > 0) {
    return {
        fmt::format("The prompt diverged in the page that starts at token {}, counting from 0. This engine "
                    "stores whole pages of {}, and no stored prompt continues with that page.",
                    match.matched_tokens, count_of(request.page_tokens, "token")),
        fmt::format(
            "Put this prompt to store the rest. If it should match further, look in that page for a date, "
            "a name or a changed template{}.",
            match.matched_tokens == 0 ? ", and check that the writer used the same salt and tokenizer" : "")};
  }
  if (match.matched_tokens == 0) {
    return {fmt::format("The prompt diverged at token 0: under this manifest, no stored prompt {} starts "
                        "with the same token.",
                        request.prompt.salt.empty() ? "without a salt" : "with this salt"),
            "Check that the writer used the same salt, tokenizer and first token. Otherwise put the prompt."};
  }
  return {fmt::format(
              "The prompt diverged at token {}, counting from 0: stored prompts end there, or continue with "
              "another token.",
              match.matched_tokens),
          "Put this prompt to store the rest. If it should match further, look there for a date, a name or a "
          "changed template, and move what varies to the end."};
}

Explanation explain(const Arguments& arguments, const Request& request, const Match& match,
                    JsonObject& json) {
  const uint64_t reach = std::min(match.matched_tokens, request.max_tokens);
  const std::string lost =
      match.tokens == 0 ? "This prompt's state" : fmt::format("State past token {}", match.tokens);
  switch (match.reason) {
    case StopReason::Complete:
      if (request.page_tokens > 0 && request.storable_tokens == 0) {
        return {
            fmt::format("The prompt can't hit, because this engine stores whole pages of {}, and the prompt "
                        "doesn't fill one.",
                        count_of(request.page_tokens, "token"))};
      }
      if (match.tokens < request.storable_tokens) {
        return {"The hit reaches the limit that --max-tokens sets."};
      }
      return {match.tokens < request.prompt.length() ? "Every whole page of the prompt is stored."
                                                     : "The whole prompt is stored."};
    case StopReason::UnknownManifest:
      return explain_manifest(arguments, request.manifest, json);
    case StopReason::Diverged:
      json.number("diverged_at", match.matched_tokens);
      return explain_divergence(request, match);
    case StopReason::Evicted:
      return {fmt::format("{} was stored, and then evicted to free space or by an operator.", lost),
              fmt::format("Put it again. To keep it, pin it with `statecache pin`, or raise capacity{}.",
                          current(arguments, "capacity"))};
    case StopReason::Expired:
      return {fmt::format("{} was stored, and expired because nothing used it.", lost),
              fmt::format("Put it again. To keep it, pin it with `statecache pin`, or raise time_to_live{}.",
                          current(arguments, "time_to_live"))};
    case StopReason::NoCheckpoint:
      return {
          fmt::format("The prompt matches up to token {}, but there is no checkpoint after token {}. Fixed "
                      "state is valid only at the length that it was saved at.",
                      reach, match.tokens),
          fmt::format("Have the writer put the state tensors where prompts diverge, here at {}.",
                      count_of(reach, "token"))};
    case StopReason::IncompleteWindow:
      return {fmt::format(
                  "The prompt matches up to token {}, but the sliding window that ends there is incomplete: "
                  "no put included all of its rows.",
                  reach),
              fmt::format("Have the writer also put the prefix where prompts diverge, here at {}, or send "
                          "more than the last window's rows.",
                          count_of(reach, "token"))};
    case StopReason::Damaged:
      break;
  }
  return {fmt::format("{} was stored, but a file was damaged or missing, and was dropped.", lost),
          "Put it again. Run `statecache verify`, and check the disk and the daemon's log."};
}

// Whole lines on what the peers and the bucket added. Nothing without them, or without the admin socket.
std::string describe_fleet(const Arguments& arguments) {
  const Result<Answer> status = ask(arguments, "status");
  if (!status) {
    return "";
  }
  const auto describe_source = [](std::string_view name, const Answer& failure, std::string_view otherwise) {
    return wrap(failure.is_null() ? std::string(otherwise)
                                  : fmt::format("The last request to {} failed: {}", name, failure.text()));
  };
  std::string text;
  if (const Answer directory = (*status)["directory"]; !directory.is_null()) {
    text += directory["failure"].is_null()
                ? describe_source("a peer", directory["pull_failure"], "No peer has sent more so far.")
                : describe_source("the peers' directory", directory["failure"], "");
  }
  if (const Answer bucket = (*status)["bucket"]; !bucket.is_null()) {
    text +=
        describe_source("the bucket", bucket["failure"],
                        "The bucket has sent no more so far. A hit from it ends at a whole block, or in a "
                        "put's last block if the prompts share an eighth of a block there.");
  }
  return text;
}

Result<Report> run_explain(const Arguments& arguments) {
  SC_ASSIGN(const Request request, load_request(arguments));
  // Without the admin socket, it explains the one part.
  const Result<std::vector<Manifest>> found = parts_of(arguments, request.manifest);
  const std::vector<Manifest> parts = found ? *found : std::vector{request.manifest};
  SC_ASSIGN(const Match match, request.client.probe(parts, request.prompt, request.lookup_options()));
  JsonObject json = succeeded().text("manifest", to_hex(request.manifest.id()));
  Explanation explanation = explain(arguments, request, match, json);
  if (match.reason != StopReason::Complete) {
    explanation.details += describe_fleet(arguments);
  }
  Report report =
      report_of(request, match, json.text("cause", explanation.cause).text("advice", explanation.advice));
  report.text = fmt::format("{}: {} of {} ({})\n{}{}{}", match.tokens > 0 ? "hit" : "miss", match.tokens,
                            count_of(request.prompt.length(), "token"), to_string(match.reason),
                            wrap(explanation.cause), explanation.details,
                            explanation.advice.empty() ? "" : "\n" + wrap(explanation.advice));
  return report;
}

}  // namespace

Command explain_command() {
  return {"explain",
          "Say why a prompt misses, and what to do about it",
          {kManifestFlag, kTokensFlag, kMaxTokensFlag, kSaltFlag},
          run_explain};
}

}  // namespace statecache::cli
