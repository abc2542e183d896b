#include "cli/trace.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "manifest/json.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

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

Status add_line(Trace& trace, std::string_view line) {
  if (line.size() > kMaxLineBytes) {
    return util::invalid("it is longer than the limit of {}", util::format_bytes(kMaxLineBytes));
  }
  line = line.substr(0, line.find_last_not_of(" \t\r,") + 1);
  if (line.empty()) {
    return {};
  }
  SC_ASSIGN(const nlohmann::json request, model::parse_json(line));
  const nlohmann::json* length = field_of(request, "input_length");
  const nlohmann::json* hashes = field_of(request, "hash_ids");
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
  const double before = trace.requests().empty() ? 0 : trace.requests().back().seconds;
  if (!trace.add(tokens, ids,
                 timestamp != nullptr && timestamp->is_number() ? timestamp->get<double>() / 1000 : before)) {
    return util::invalid("the trace has more than the limit of {} different blocks", Trace::kMaxBlocks);
  }
  return {};
}

}  // namespace

Result<Trace> parse_trace(std::string_view content) {
  SC_ASSIGN(const std::string text, util::decode_text(content));
  const char line_end = text.find('\n') == std::string::npos ? '\r' : '\n';
  Trace trace;
  size_t number = 1;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1, ++number) {
    end = std::min(text.find(line_end, begin), text.size());
    if (const Status added = add_line(trace, std::string_view(text).substr(begin, end - begin)); !added) {
      return util::invalid("line {}: {}", number, added.error().message);
    }
  }
  if (trace.requests().empty()) {
    return util::invalid("it has no request");
  }
  trace.free_index();
  return trace;
}

}  // namespace statecache::cli
