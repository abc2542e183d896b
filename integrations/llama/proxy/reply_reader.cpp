#include "llama/proxy/reply_reader.h"

#include <algorithm>

namespace statecache::proxy {
namespace {

constexpr std::string_view kData = "data: ";

Json* object_at(Json& parent, const char* name) {
  return member(parent, name).is_object() ? &parent[name] : nullptr;
}

// Spares the parser most of a stream's chunks.
bool may_have_figures(std::string_view line) {
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{R"("usage")", R"("timings")", R"("prompt_progress")"},
      [&](std::string_view key) { return line.find(key) != std::string_view::npos; });
}

}  // namespace

ReplyReader::ReplyReader(std::optional<OwnPrefill> own_prefill, bool answers_messages)
    : own_prefill_(own_prefill) {
  if (answers_messages) {
    messages_.emplace();
  }
}

std::string ReplyReader::pass(std::string_view piece, bool is_last) {
  std::string changed;
  pending_ += piece;
  if (pending_.starts_with('{') || pending_.starts_with('[')) {
    changed = is_last ? pass_document() : "";
  } else {
    size_t start = 0;
    for (size_t end = 0; (end = pending_.find('\n', start)) != std::string::npos; start = end + 1) {
      changed += pass_line(std::string_view(pending_).substr(start, end + 1 - start));
    }
    pending_.erase(0, start);
  }
  return changes_body() ? changed : std::string(piece);
}

std::string ReplyReader::pass_document() {
  Json reply = parse_json(pending_);
  if (!reply.is_object()) {
    return pending_;
  }
  read_figures(reply);
  return messages_ ? messages_->of_completion(reply) : own_prefill_ ? to_text(reply) : "";
}

std::string ReplyReader::pass_line(std::string_view line) {
  const bool is_wanted = line.starts_with(kData) && (messages_ || may_have_figures(line));
  Json chunk = is_wanted ? parse_json(line.substr(kData.size())) : Json();
  if (!chunk.is_object()) {
    return messages_ ? "" : std::string(line);
  }
  read_figures(chunk);
  return messages_      ? messages_->of_chunk(chunk)
         : own_prefill_ ? std::string(kData) + to_text(chunk) + "\n"
                        : "";
}

void ReplyReader::read_figures(Json& reply) {
  for (Json* holder : {&reply, object_at(reply, "message"), object_at(reply, "response")}) {
    if (Json* usage = holder == nullptr ? nullptr : object_at(*holder, "usage")) {
      read_usage(*usage);
    }
  }
  if (Json* timings = object_at(reply, "timings")) {
    read_timings(*timings);
  }
  if (Json* progress = object_at(reply, "prompt_progress")) {
    correct((*progress)["cache"]);
  }
}

// Gives the number of tokens that weren't reused after all.
uint64_t ReplyReader::correct(Json& reused) const {
  const uint64_t told = count_of(reused);
  reused = own_prefill_ ? std::min(told, own_prefill_->reused_tokens) : told;
  return told - count_of(reused);
}

void ReplyReader::read_timings(Json& timings) {
  const uint64_t moved = correct(timings["cache_n"]);
  const uint64_t computed = count_of(timings["prompt_n"]) + moved;
  usage_ = {count_of(timings["cache_n"]) + computed, count_of(timings["cache_n"])};
  if (const uint64_t generated = count_of(timings["predicted_n"]); generated > 0) {
    usage_.generated = generated;
  }
  if (moved > 0 && timings["prompt_ms"].is_number()) {
    const double ms = timings["prompt_ms"].get<double>() + own_prefill_->time.count();
    const auto tokens = static_cast<double>(computed);
    timings.update({{"prompt_n", computed},
                    {"prompt_ms", ms},
                    {"prompt_per_token_ms", ms / tokens},
                    {"prompt_per_second", 1000 * tokens / ms}});
  }
  if (const Json& ms = member(timings, "prompt_ms"); ms.is_number()) {
    usage_.prefill_seconds = ms.get<double>() / 1000;
  }
}

void ReplyReader::read_usage(Json& usage) {
  // Anthropic's input tokens leave the reused ones out, and OpenAI's include them.
  if (usage.contains("cache_read_input_tokens")) {
    const uint64_t moved = correct(usage["cache_read_input_tokens"]);
    usage["input_tokens"] = count_of(member(usage, "input_tokens")) + moved;
    usage_.reused = count_of(usage["cache_read_input_tokens"]);
    usage_.prompt = *usage_.reused + count_of(usage["input_tokens"]);
  }
  for (const auto& [total, name] : {std::pair("prompt_tokens", "prompt_tokens_details"),
                                    std::pair("input_tokens", "input_tokens_details")}) {
    if (Json* details = object_at(usage, name)) {
      correct((*details)["cached_tokens"]);
      usage_.reused = count_of((*details)["cached_tokens"]);
      usage_.prompt = count_of(member(usage, total));
    }
  }
  for (const char* name : {"completion_tokens", "output_tokens"}) {
    if (const uint64_t generated = count_of(member(usage, name)); generated > 0) {
      usage_.generated = generated;
    }
  }
}

}  // namespace statecache::proxy
