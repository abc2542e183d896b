#include "cli/request.h"

#include <algorithm>
#include <limits>

#include "cli/files.h"
#include "cli/parts.h"
#include "cli/tokens.h"
#include "manifest/geometry.h"
#include "protocol/address.h"
#include "tensor/paging.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

using Clock = std::chrono::steady_clock;

Result<Prompt> load_prompt(const std::string& path) {
  SC_ASSIGN(const std::string content, read_small_file(path, kMaxTokensFileBytes));
  auto tokens = parse_tokens(util::as_bytes(content));
  if (!tokens) {
    return in_file(path, tokens.error());
  }
  Prompt prompt;
  prompt.tokens = *std::move(tokens);
  return prompt;
}

// Among several, the one under which the prompt is stored.
Result<Manifest> manifest_for(const Arguments& arguments, const Prompt& prompt) {
  if (arguments.has(kManifestFlag.name)) {
    return find_manifest(arguments, arguments.text(kManifestFlag.name));
  }
  const auto stored = stored_manifests(arguments);
  if (!stored || stored->size() < 2) {
    return only_manifest(stored);
  }
  // Models of one family begin every prompt alike.
  const uint64_t enough_tokens = std::min<uint64_t>(prompt.length(), 32);
  const Client client = client_of(arguments);
  std::vector<Manifest> fitting;
  for (const Manifest& manifest : *stored) {
    if (const auto match = client.probe(manifest, prompt); match && match->matched_tokens >= enough_tokens) {
      fitting.push_back(manifest);
    }
  }
  if (fitting.empty()) {
    return ambiguous_manifests(*stored);
  }
  SC_ASSIGN(const std::vector<Manifest> parts, parts_of(arguments, fitting.front()));
  const auto is_part = [&](const Manifest& each) {
    return std::ranges::count(parts, each.id(), &Manifest::id) > 0;
  };
  return std::ranges::all_of(fitting, is_part) ? Result<Manifest>(parts.front())
                                               : ambiguous_manifests(fitting);
}

std::string explain(const Request& request, const Match& match) {
  switch (match.reason) {
    case StopReason::Complete:
      return "the hit covers every token that was requested";
    case StopReason::UnknownManifest:
      return "this namespace holds nothing under this manifest";
    case StopReason::Diverged:
      return fmt::format("the prompt differs from every stored one {} token {}",
                         request.page_tokens > 0 ? "in the page that starts at" : "at", match.matched_tokens);
    case StopReason::Evicted:
      return "the state after the hit was evicted";
    case StopReason::Expired:
      return "the state after the hit has expired";
    case StopReason::NoCheckpoint:
      return "more rows are stored, but no later checkpoint has the model's fixed state";
    case StopReason::IncompleteWindow:
      return "more rows are stored, but some rows of a sliding window are missing";
    case StopReason::Damaged:
      break;
  }
  return "the state after the hit was damaged";
}

}  // namespace

Client client_of(const Arguments& arguments) {
  return Client({.address = arguments.text("--connect"),
                 .namespace_name = arguments.text("--namespace"),
                 .name = arguments.text("--client-name"),
                 .token_file = arguments.text("--token-file"),
                 .tls_ca = arguments.text("--tls-ca"),
                 .tls_certificate = arguments.text("--tls-certificate"),
                 .tls_key = arguments.text("--tls-key")});
}

std::string namespace_of(const Arguments& arguments) {
  const std::string name = arguments.has("--namespace") ? arguments.text("--namespace")
                                                        : protocol::environment("STATECACHE_NAMESPACE");
  return name.empty() ? "default" : util::printable(name);
}

Result<CaptureRequestShape> request_shape_of(const Arguments& arguments) {
  CaptureRequestShape request;
  request.batch = 1;
  SC_ASSIGN(request.prompt_tokens, arguments.number(kPromptTokensFlag.name, 1, 1));
  SC_ASSIGN(request.max_predictions, arguments.number(kMaxPredictionsFlag.name, 1, 1));
  return request;
}

Timeout Request::time_left() const {
  if (!deadline) {
    return std::nullopt;
  }
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(*deadline - Clock::now());
  return std::max(left, std::chrono::milliseconds(0));
}

Result<Request> load_request(const Arguments& arguments) {
  SC_ASSIGN(const uint64_t max_tokens,
            arguments.number(kMaxTokensFlag.name, std::numeric_limits<uint64_t>::max()));
  SC_ASSIGN(const Timeout timeout, arguments.duration("--timeout"));
  const std::string tokens_path = arguments.text(kTokensFlag.name);
  SC_ASSIGN(Prompt prompt, load_prompt(tokens_path));
  prompt.salt = arguments.text(kSaltFlag.name);
  SC_ASSIGN(const Manifest manifest, manifest_for(arguments, prompt));
  const std::string salt = std::exchange(prompt.salt, "");
  if (const Status valid = model::validate_prompt(prompt, manifest.batch()); !valid) {
    return in_file(tokens_path, valid.error());
  }
  prompt.salt = salt;
  SC_TRY(model::validate_prompt(prompt, manifest.batch()));
  SC_ASSIGN(const std::optional<Prompt> paged, model::paged_prompt(manifest, prompt));
  const uint64_t storable_tokens = (paged ? *paged : prompt).length();
  SC_ASSIGN(const uint64_t page_tokens, model::page_tokens_of(manifest));
  return Request{
      .manifest = manifest,
      .prompt = std::move(prompt),
      .storable_tokens = storable_tokens,
      .page_tokens = page_tokens,
      .client = client_of(arguments),
      .max_tokens = max_tokens,
      .deadline = timeout ? std::optional(Clock::now() + *timeout) : std::nullopt,
  };
}

Report report_of(const Request& request, const Match& match, JsonObject json) {
  const bool hit = match.tokens > 0;
  const uint64_t length = request.prompt.length();
  return {
      .status = hit ? ExitStatus::Done : ExitStatus::Miss,
      .text = fmt::format("{}: {} of {}\nmatched {}; {}: {}\n", hit ? "hit" : "miss", match.tokens,
                          count_of(length, "token"), count_of(match.matched_tokens, "token"),
                          to_string(match.reason), explain(request, match)),
      .json =
          json.boolean("hit", hit)
              .number("tokens", match.tokens)
              .number("matched_tokens", match.matched_tokens)
              .number("prompt_tokens", length)
              .text("reason", to_string(match.reason))
              .raw("prefix_id", match.prefix_id == Digest{} ? "null" : '"' + to_hex(match.prefix_id) + '"')
              .dump(),
  };
}

}  // namespace statecache::cli
