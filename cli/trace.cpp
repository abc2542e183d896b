#include "cli/trace.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "eviction/recording.h"
#include "manifest/json.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

using eviction::Recording;
using eviction::Trace;

constexpr size_t kMaxLineBytes = 4 << 20;  // since parsed JSON takes many times the memory of its text
constexpr size_t kMaxIds = 1 << 25;        // over all lines

const nlohmann::json* field_of(const nlohmann::json& object, std::string_view name) {
  for (auto item = object.begin(); object.is_object() && item != object.end(); ++item) {
    if (util::to_lower(item.key()) == name) {
      return &*item;
    }
  }
  return nullptr;
}

// pandas writes a count as 512.0 once its column has had a gap.
bool is_whole(const nlohmann::json& number) {
  return number.is_number_integer() ||
         (number.is_number_float() && std::abs(number.get<double>()) <= 0x1p53 &&
          number == std::trunc(number.get<double>()));
}

uint64_t count_in(const nlohmann::json& request, std::string_view name, uint64_t fallback) {
  const nlohmann::json* count = field_of(request, name);
  return count != nullptr && is_whole(*count) && count->get<int64_t>() >= 0 ? count->get<uint64_t>()
                                                                            : fallback;
}

// A line that the daemon wrote.
Status add_recorded(Recording& recording, const nlohmann::json& request, Recording::Line line) {
  const nlohmann::json& steps = *field_of(request, "steps");
  if (!steps.is_array() || steps.size() != line.ids.size() ||
      !std::ranges::all_of(steps, &nlohmann::json::is_string)) {
    return util::invalid("expected steps, a list with a string for each id");
  }
  if (const nlohmann::json* model = field_of(request, "model")) {
    line.model = model->dump();
  }
  line.request.tokens = std::min(count_in(request, "max_tokens", UINT64_MAX), line.prompt_tokens);
  line.request.align =
      static_cast<uint32_t>(std::clamp<uint64_t>(count_in(request, "align", 1), 1, UINT32_MAX));
  line.new_tokens = count_in(request, "new_tokens", 0);
  line.row_bytes = count_in(request, "row_bytes", 0);
  line.checkpoint_bytes = count_in(request, "checkpoint_bytes", 0);
  recording.add(std::move(line), steps.get<std::vector<std::string>>());
  return {};
}

// One of the two gets all the lines.
struct Parsed {
  Trace trace;
  Recording recording;
  double seconds = 0;  // of the last line
};

Status add_line(Parsed& parsed, std::string_view line) {
  Trace& trace = parsed.trace;
  if (line.size() > kMaxLineBytes) {
    return util::invalid("it is longer than the limit of {}", util::format_bytes(kMaxLineBytes));
  }
  line = line.substr(0, line.find_last_not_of(" \t\r,") + 1);
  if (line.empty()) {
    return {};
  }
  SC_ASSIGN(const nlohmann::json request, model::parse_json(line));
  const bool is_recorded = field_of(request, "steps") != nullptr;
  const bool is_put = field_of(request, "put_ids") != nullptr;
  const nlohmann::json* length = field_of(request, is_put ? "put_length" : "input_length");
  const nlohmann::json* hashes = field_of(request, is_put ? "put_ids" : "hash_ids");
  if (length == nullptr || !is_whole(*length) || length->get<int64_t>() < 0) {
    return util::invalid("expected an object whose input_length is a count of tokens");
  }
  if (hashes == nullptr || !hashes->is_array() || !std::ranges::all_of(*hashes, is_whole)) {
    return util::invalid("expected hash_ids, a list of integers");
  }
  const auto tokens = length->get<uint64_t>();
  const auto signed_ids = hashes->get<std::vector<int64_t>>();
  const std::vector<uint64_t> ids(signed_ids.begin(), signed_ids.end());
  // Some writers leave out a last block that isn't full.
  if (ids.size() < tokens / Trace::kBlockTokens ||
      ids.size() * Trace::kBlockTokens >= tokens + Trace::kBlockTokens) {
    return util::invalid("{} hash_ids for {} tokens, expected one for each {}", ids.size(), tokens,
                         Trace::kBlockTokens);
  }
  if (trace.id_count() + ids.size() > kMaxIds) {
    return util::invalid("the trace has more than the limit of {} hash_ids", kMaxIds);
  }
  // Only a write budget needs the time, so a line may lack it.
  const nlohmann::json* timestamp = field_of(request, "timestamp");
  if (timestamp != nullptr && timestamp->is_number()) {
    parsed.seconds = timestamp->get<double>() / 1000;
  }
  if (is_recorded ? !trace.requests().empty() : !parsed.recording.empty()) {
    return util::invalid(
        "the file mixes lines with steps, as this daemon records them, and lines without; give each kind a "
        "file of its own");
  }
  if (is_recorded) {
    return add_recorded(
        parsed.recording, request,
        {.request = {.seconds = parsed.seconds, .kind = is_put ? Trace::Kind::Put : Trace::Kind::Lookup},
         .prompt_tokens = tokens,
         .ids = ids});
  }
  if (!trace.add({tokens, parsed.seconds}, ids)) {
    return util::invalid("the trace has more than the limit of {} different blocks", Trace::kMaxBlocks);
  }
  return {};
}

}  // namespace

Result<Trace> parse_trace(std::string_view content) {
  SC_ASSIGN(const std::string text, util::decode_text(content));
  const char line_end = text.find('\n') == std::string::npos ? '\r' : '\n';
  Parsed parsed;
  size_t number = 1;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1, ++number) {
    end = std::min(text.find(line_end, begin), text.size());
    if (const Status added = add_line(parsed, std::string_view(text).substr(begin, end - begin)); !added) {
      return util::invalid("line {}: {}", number, added.error().message);
    }
  }
  std::optional<Trace> trace =
      parsed.recording.empty() ? std::move(parsed.trace) : parsed.recording.to_trace(kMaxIds);
  if (!trace) {
    return util::invalid("its prompts branch into more than the limit of {} blocks; use a part of the file",
                         kMaxIds);
  }
  if (trace->lookup_count() == 0) {
    return util::invalid("the trace has no requests");
  }
  trace->free_index();
  return *std::move(trace);
}

}  // namespace statecache::cli
