#include <fmt/core.h>

#include <thread>

#include "cli/admin.h"
#include "cli/engine/engine.h"
#include "cli/files.h"
#include "cli/parts.h"
#include "cli/progress.h"
#include "cli/request.h"
#include "cli/table.h"
#include "cli/warm_list.h"
#include "protocol/credential_file.h"
#include "tensor/paging.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

using namespace std::chrono_literals;
using Json = nlohmann::json;
using Counts = std::map<std::string, uint64_t>;  // by manifest

constexpr auto kEngineWait = 10min;
constexpr auto kStoreWait = 10s;  // engines store after they have answered
// Each check has the daemon build a usage report, so the pause between checks doubles.
constexpr std::chrono::milliseconds kFirstPause = 50ms;
constexpr std::chrono::milliseconds kLongestPause = 2s;
// An engine may put a checkpoint a few tokens before the place where two prompts part.
constexpr uint64_t kSlackTokens = 16;

struct Verdict {
  bool is_done = false;
  uint64_t tokens = 0;  // that are stored
  std::string text;
};

// SGLang, LMCache and vLLM's offloading tier name their blocks by hashes of their own.
bool is_keyed_by_tokens(const Manifest& manifest) {
  const std::string& engine = manifest.identity().engine;
  return !engine.starts_with("sglang") && !engine.starts_with("lmcache") &&
         !manifest.identity().extra.contains("chunks");
}

// Two requests that share the item, and nothing after it.
std::array<Json, 2> requests_for(const WarmItem& item, const std::string& salt) {
  std::array<Json, 2> requests = {item.body, item.body};
  const std::array<std::string, 2> questions = {"Hello, and how are you today?",
                                                "Why is the sky above us blue?"};
  for (size_t i = 0; i < requests.size(); ++i) {
    Json& request = requests[i];
    if (!request.contains("messages")) {
      request["prompt"] = request["prompt"].get<std::string>() + "\n" + questions[i];
    } else if (Json& last = request["messages"].back();
               last.is_object() && last["role"] == "user" && last["content"].is_string()) {
      last["content"] = last["content"].get<std::string>() + "\n" + questions[i];
    } else {
      request["messages"].push_back({{"role", "user"}, {"content", questions[i]}});
    }
    if (!salt.empty()) {
      request["cache_salt"] = salt;
    }
  }
  return requests;
}

// For one thread at a time.
class Warmer {
 public:
  // It borrows the arguments.
  Warmer(const Arguments& arguments, Engine engine)
      : arguments_(arguments), engine_(std::move(engine)), client_(client_of(arguments)) {}

  Result<Verdict> warm(const WarmItem& item) {
    const std::array<Json, 2> requests = requests_for(item, arguments_.text(kSaltFlag.name));
    const Prompt shared = shared_prompt(requests);
    SC_ASSIGN(const Counts requests_before, count("report --since 2h", "clients", "manifest", "requests"));
    SC_ASSIGN(const Counts tokens_before, count("manifests", "manifests", "id", "tokens"));
    Verdict verdict;
    // A model with fixed state saves it where a second prompt parts from the first.
    for (const Json& request : requests) {
      if (const Status sent = engine_.prefill(request); !sent) {
        return sent.error().code == ErrorCode::Refused
                   ? Result<Verdict>(Verdict{.text = sent.error().message})
                   : sent.error();
      }
      const bool is_last = &request == &requests.back();
      needs_second_request_ = false;
      const auto deadline = std::chrono::steady_clock::now() + kStoreWait;
      for (auto pause = kFirstPause; true; pause = std::min(2 * pause, kLongestPause)) {
        SC_ASSIGN(verdict, check(shared, requests_before, tokens_before));
        if (verdict.tokens > 0 || (needs_second_request_ && !is_last) ||
            std::chrono::steady_clock::now() >= deadline) {
          break;
        }
        std::this_thread::sleep_until(std::min(std::chrono::steady_clock::now() + pause, deadline));
      }
      if (verdict.tokens > 0 || !needs_second_request_) {
        break;
      }
    }
    return verdict;
  }

 private:
  // Empty if the engine doesn't tell.
  Prompt shared_prompt(const std::array<Json, 2>& requests) const {
    const auto first = engine_.tokenize(requests[0]);
    const auto second = first ? engine_.tokenize(requests[1]) : std::nullopt;
    Prompt prompt;
    if (second) {
      prompt.tokens = {{first->begin(), std::ranges::mismatch(*first, *second).in1}};
      prompt.salt = requests[0].contains("cache_salt") && requests[0]["cache_salt"].is_string()
                        ? requests[0]["cache_salt"]
                        : "";
    }
    return prompt;
  }

  Result<Counts> count(std::string_view command, std::string_view list, std::string_view id,
                       std::string_view field) const {
    SC_ASSIGN(const Answer answer, ask_within(arguments_, command, kIndexWait));
    Counts counts;
    for (const Answer& row : answer[list].items()) {
      if (row["namespace"].text() == namespace_of(arguments_)) {
        counts[row[id].text()] += row[field].number();
      }
    }
    return counts;
  }

  // The engine's manifest is among those whose requests have grown.
  Result<std::vector<std::string>> manifests_in_use(const Counts& before) const {
    if (arguments_.has(kManifestFlag.name)) {
      SC_ASSIGN(const Manifest named, choose_manifest(arguments_));
      return std::vector{to_hex(named.id())};
    }
    SC_ASSIGN(const Counts now, count("report --since 2h", "clients", "manifest", "requests"));
    std::vector<std::string> ids;
    for (const auto& [id, requests] : now) {
      if (!id.empty() && (!before.contains(id) || requests > before.at(id))) {
        ids.push_back(id);
      }
    }
    return ids;
  }

  Result<Verdict> check(const Prompt& shared, const Counts& requests_before, const Counts& tokens_before) {
    SC_ASSIGN(const std::vector<std::string> ids, manifests_in_use(requests_before));
    SC_ASSIGN(Counts tokens, count("manifests", "manifests", "id", "tokens"));
    Verdict verdict{
        .text = ids.empty()
                    ? fmt::format("not stored: the engine's request didn't reach namespace {} of this daemon",
                                  namespace_of(arguments_))
                    : "not stored: the engine sent no state; the prompt may be below its minimum length"};
    for (const std::string& id : ids) {
      const auto manifest = stored_manifest(arguments_, id);
      if (manifest && shared.length() > 0 && is_keyed_by_tokens(*manifest)) {
        SC_ASSIGN(verdict, check_tokens(*manifest, shared));
      } else if (const uint64_t before = tokens_before.contains(id) ? tokens_before.at(id) : 0;
                 tokens[id] > before) {
        const bool pins = arguments_.has("--pin");
        verdict = {
            !pins, tokens[id] - before,
            fmt::format(
                "the store grew by {}{}", count_of(tokens[id] - before, "token"),
                pins ? ", but nothing was pinned, because this engine's blocks can't be looked up by prompt"
                     : "")};
      } else if (manifest) {
        verdict.text =
            "not checked: the store didn't grow, and this engine's blocks can't be looked up by prompt";
      }
      if (verdict.tokens > 0) {
        break;
      }
    }
    return verdict;
  }

  Result<Verdict> check_tokens(const Manifest& manifest, const Prompt& shared) {
    SC_ASSIGN(const std::vector<Manifest> parts, parts_of(arguments_, manifest));
    std::vector<Match> matches;
    for (const Manifest& part : parts) {
      SC_ASSIGN(const std::optional<Prompt> paged, model::paged_prompt(part, shared));
      SC_ASSIGN(const Match match, client_.probe(part, shared));
      if (match.tokens == 0 || match.tokens + kSlackTokens < (paged ? *paged : shared).length()) {
        needs_second_request_ |=
            match.reason == StopReason::NoCheckpoint || match.reason == StopReason::IncompleteWindow;
        return Verdict{.text = fmt::format("not stored: {} of {} can be restored ({})", match.tokens,
                                           count_of(shared.length(), "token"), to_string(match.reason))};
      }
      matches.push_back(match);
    }
    const uint64_t tokens = std::ranges::min(matches, {}, &Match::tokens).tokens;
    const std::string stored = fmt::format("stored {} at {}", count_of(tokens, "token"),
                                           short_id(to_hex(matches.front().prefix_id)));
    if (!arguments_.has("--pin")) {
      return Verdict{true, tokens, stored};
    }
    for (const Match& match : matches) {
      const auto pinned = ask_within(arguments_,
                                     fmt::format("pin {} --max-tokens {}{}", to_hex(match.prefix_id),
                                                 match.tokens, admin_flags(arguments_, {"--for"})),
                                     kIndexWait);
      if (!pinned) {
        return Verdict{
            false, tokens,
            fmt::format("{}, but not pinned: {}", stored, util::printable(pinned.error().message))};
      }
    }
    return Verdict{true, tokens, stored + ", and pinned"};
  }

  const Arguments& arguments_;
  const Engine engine_;
  const Client client_;
  bool needs_second_request_ = false;
};

Result<Report> run_warm(const Arguments& arguments) {
  if (arguments.has("--for") && !arguments.has("--pin")) {
    return util::invalid("--for requires --pin");
  }
  SC_ASSIGN(const auto timeout, arguments.duration("--timeout"));
  SC_ASSIGN(const std::vector<WarmItem> items, load_warm_list(arguments.text("file")));
  SC_ASSIGN(const std::string api_key, arguments.has("--api-key-file")
                                           ? protocol::read_token(arguments.text("--api-key-file"))
                                           : std::string());
  SC_TRY(ask(arguments, "status"));
  SC_ASSIGN(Engine engine, Engine::connect(arguments.text("--url"), api_key, arguments.text("--model"),
                                           timeout.value_or(kEngineWait)));
  Warmer warmer(arguments, std::move(engine));
  Progress progress("warming", {}, Progress::Unit::Items);
  progress.total = items.size();
  Report report;
  JsonObject json = succeeded();
  std::vector<JsonObject> rows;
  size_t done = 0;
  for (const WarmItem& item : items) {
    const Result<Verdict> warmed = warmer.warm(item);
    const Verdict verdict = warmed ? *warmed : Verdict{.text = util::printable(warmed.error().message)};
    report.text += fmt::format("{} {}: {}\n", ++progress.done, cut(item.title, 32), verdict.text);
    rows.push_back(JsonObject()
                       .boolean("done", verdict.is_done)
                       .number("tokens", verdict.tokens)
                       .text("message", verdict.text));
    done += verdict.is_done ? 1 : 0;
    if (!warmed) {
      report.status = ExitStatus::Failed;
      json = failed(warmed.error());
      break;
    }
    if (!verdict.is_done) {
      report.status = ExitStatus::Miss;
    }
  }
  report.text += fmt::format("{} {} of {}\n", arguments.has("--pin") ? "pinned" : "stored", done,
                             count_of(items.size(), "prompt"));
  report.json = json.number("total", items.size()).number("done", done).objects("prompts", rows).dump();
  return report;
}

}  // namespace

Command warm_command() {
  return {
      "warm",
      "Have an engine compute and store a list of prompts",
      {{"file", "FILE", "The prompts: a text file with --- between them, a JSON file, or a directory", true},
       {"--url", "URL", "The engine's OpenAI-compatible server", true},
       {"--pin", "", "Also pin the prompts, to protect them from eviction and expiry"},
       {"--for", "DURATION", "End the pins after this long, such as 12h or 7d"},
       {"--model", "NAME", "The engine's name for the model, if it has several"},
       {"--api-key-file", "FILE", "A file with the engine's API key"},
       {kSaltFlag.name, kSaltFlag.placeholder, "Send this as each request's cache_salt"},
       kManifestFlag},
      run_warm};
}

}  // namespace statecache::cli
