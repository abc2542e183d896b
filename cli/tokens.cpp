#include "cli/tokens.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "manifest/json.h"
#include "manifest/limits.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

using Json = nlohmann::json;
using Sequence = std::vector<uint32_t>;

constexpr uint32_t kMaxTokenId = std::numeric_limits<uint32_t>::max();
constexpr std::string_view kSeparators = ",; \t\r\n\v\f";
constexpr std::string_view kSpaces = kSeparators.substr(2);
constexpr size_t kMaxRunBytes = 1 << 20;  // of one word, or between two ids
constexpr size_t kMaxAnswerBytes = 8 << 20;

Error bad_token(std::string_view place, std::string_view found) {
  return util::invalid("{} is {}; expected a token id, a whole number from 0 to {}", place,
                       util::quote(found), kMaxTokenId);
}

Error too_many_tokens() {
  return util::invalid("the file holds more than the limit of {} tokens", model::kMaxPromptTokens);
}

Error run_too_long(std::string_view text, size_t begin) {
  return util::invalid("line {}: expected token ids, but {} goes on past the limit of {} without one",
                       std::ranges::count(text.substr(0, begin), '\n') + 1, util::quote(text.substr(begin)),
                       util::format_bytes(kMaxRunBytes));
}

// The JSON parser keeps all that it has read since the last number, and copies that several times into an
// error. So a run of digits, or of anything else, must be short. No id can follow a quote in a valid file.
Status check_runs(std::string_view text) {
  if (const size_t quote = text.find('"'); quote < text.size() && text.size() - quote > kMaxRunBytes) {
    return run_too_long(text, quote);
  }
  const auto is_digit = [&](size_t at) { return text[at] >= '0' && text[at] <= '9'; };
  for (size_t begin = 0, at = 0; at < text.size(); ++at) {
    begin = is_digit(at) == is_digit(begin) ? begin : at;
    if (at - begin == kMaxRunBytes) {
      return run_too_long(text, begin);
    }
  }
  return {};
}

Result<Sequence> parse_plain(std::string_view whole) {
  Sequence tokens;
  size_t line = 1;
  bool after_token = false;
  // A spreadsheet may end with empty cells, which move nothing.
  std::string_view text = whole.substr(0, whole.find_last_not_of(kSeparators) + 1);
  while (!text.empty()) {
    const std::string_view word = text.substr(0, text.substr(0, kMaxRunBytes + 1).find_first_of(kSeparators));
    if (word.size() > kMaxRunBytes) {
      return run_too_long(whole, word.data() - whole.data());
    }
    if (word.empty()) {
      // An empty field may be a lost token, which would move all that follow.
      if ((text.front() == ',' || text.front() == ';') && !std::exchange(after_token, false)) {
        return util::invalid("line {}: token {} is missing before a separator", line, tokens.size());
      }
      line += text.front() == '\n' ? 1 : 0;
      text.remove_prefix(1);
      continue;
    }
    uint32_t token = 0;
    const auto parsed = std::from_chars(word.data(), word.data() + word.size(), token);
    if (parsed.ec != std::errc() || parsed.ptr != word.data() + word.size()) {
      return bad_token(fmt::format("line {}: token {}", line, tokens.size()), word);
    }
    if (tokens.size() == model::kMaxPromptTokens) {
      return too_many_tokens();
    }
    tokens.push_back(token);
    after_token = true;
    text.remove_prefix(word.size());
  }
  return tokens;
}

Result<Sequence> read_sequence(const Json& list, std::string_view place) {
  Sequence tokens;
  tokens.reserve(list.size());
  for (const Json& item : list) {
    const Json& value = item.contains("id") ? item["id"] : item;  // with its text beside it
    if (!value.is_number_unsigned() || value.get<uint64_t>() > kMaxTokenId) {
      return bad_token(fmt::format("{}token {}", place, tokens.size()), value.dump());
    }
    tokens.push_back(value.get<uint32_t>());
  }
  return tokens;
}

// The list of ids in what an engine's /tokenize answers, or a tokenizer gives.
Result<Json> parse_answer(std::string_view text) {
  if (text.size() > kMaxAnswerBytes) {
    return util::invalid("a JSON object may have at most {}; give just its array of token ids",
                         util::format_bytes(kMaxAnswerBytes));
  }
  SC_ASSIGN(Json answer, model::parse_json(text));
  for (const char* name : {"tokens", "input_ids", "token_ids", "prompt_token_ids"}) {
    if (answer.contains(name) && answer[name].is_array()) {
      return std::move(answer[name]);
    }
  }
  if (answer.is_object()) {
    return util::invalid("expected token ids under \"tokens\" or \"input_ids\", and the object is {}",
                         util::quote(answer.dump()));
  }
  return answer;
}

Result<Json> parse_bare_lists(std::string_view text) {
  // Counted first, since parsed values take several times the memory of their text.
  if (static_cast<uint64_t>(std::count(text.begin(), text.end(), ',')) >= model::kMaxPromptTokens) {
    return too_many_tokens();
  }
  if (static_cast<uint64_t>(std::count(text.begin(), text.end(), '[')) > model::kMaxBatch + 1) {
    return util::invalid("the file holds more than the limit of {} sequences", model::kMaxBatch);
  }
  SC_TRY(check_runs(text));
  return model::parse_json(text);
}

Result<std::vector<Sequence>> parse_lists(std::string_view text) {
  SC_ASSIGN(const Json json,
            text.find('{') == std::string_view::npos ? parse_bare_lists(text) : parse_answer(text));
  std::vector<Sequence> sequences;
  if (json.empty() || !json.front().is_array()) {
    SC_ASSIGN(sequences.emplace_back(), read_sequence(json, ""));
    return sequences;
  }
  for (const Json& list : json) {
    const size_t index = sequences.size();
    if (!list.is_array()) {
      return util::invalid("sequence {} is {}; expected an array, as sequence 0 is", index,
                           util::quote(list.dump()));
    }
    if (list.size() != json.front().size()) {
      return util::invalid("sequence {} has length {}; expected {}, as sequence 0 has", index, list.size(),
                           json.front().size());
    }
    SC_ASSIGN(sequences.emplace_back(), read_sequence(list, fmt::format("sequence {}: ", index)));
  }
  return sequences;
}

}  // namespace

Result<std::vector<Sequence>> parse_tokens(util::Bytes content) {
  SC_ASSIGN(const std::string text, util::decode_text(util::as_text(content)));
  const size_t start = text.find_first_not_of(kSpaces);
  std::vector<Sequence> sequences;
  if (start != std::string::npos && (text[start] == '[' || text[start] == '{')) {
    SC_ASSIGN(sequences, parse_lists(text));
  } else {
    SC_TRY(check_runs(text));
    SC_ASSIGN(sequences.emplace_back(), parse_plain(text));
  }
  if (sequences.front().empty()) {
    return util::invalid("the file holds no tokens");
  }
  return sequences;
}

}  // namespace statecache::cli
