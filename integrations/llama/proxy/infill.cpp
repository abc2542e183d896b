#include "llama/proxy/infill.h"

#include <algorithm>

#include "util/fail.h"
#include "util/try.h"

namespace statecache::proxy {
namespace {

constexpr const char* kSamplePrefix = "a";
// What the server calls the file that is being edited, and what it puts between files without a mark for
// them.
constexpr const char* kEditedFile = "filename\n";
constexpr const char* kSnippetHeader = "\n\n--- snippet ---\n\n";

bool remove_ending(Tokens& tokens, const Tokens& ending) {
  const bool has_it =
      tokens.size() >= ending.size() && std::equal(ending.rbegin(), ending.rend(), tokens.rbegin());
  tokens.resize(tokens.size() - (has_it ? ending.size() : 0));
  return has_it;
}

uint32_t remove_last(Tokens& tokens) {
  const uint32_t last = tokens.back();
  tokens.pop_back();
  return last;
}

int64_t at_most(const Tokens& tokens, int64_t limit) {
  return std::clamp<int64_t>(limit, 0, std::ssize(tokens));
}

void keep_last(Tokens& tokens, int64_t limit) {
  tokens.erase(tokens.begin(), tokens.end() - at_most(tokens, limit));
}

Tokens joined(std::initializer_list<Tokens> pieces) {
  Tokens all;
  for (const Tokens& piece : pieces) {
    all.insert(all.end(), piece.begin(), piece.end());
  }
  return all;
}

}  // namespace

Json InfillTemplate::sample_request() {
  return {{"input_prefix", kSamplePrefix}, {"input_suffix", ""}};
}

Result<InfillTemplate> InfillTemplate::learn(const Server& server, Tokens sample, const Limits& limits) {
  SC_ASSIGN(const Tokens prefix, server.tokenize(kSamplePrefix, Special::None));
  SC_ASSIGN(const Tokens edited_file, server.tokenize(kEditedFile, Special::None));
  SC_ASSIGN(const Tokens started, server.tokenize(kSamplePrefix, Special::ParsedAndAdded));
  const Error unknown = util::invalid("its infill prompt has an unknown form");
  if (prefix.empty() || started.empty() || sample.size() < prefix.size() + 3) {
    return unknown;
  }
  InfillTemplate made;
  made.limits_ = limits;
  made.middle_mark_ = remove_last(sample);
  made.starts_with_suffix_ = remove_ending(sample, prefix);
  if (made.starts_with_suffix_) {
    made.prefix_mark_ = remove_last(sample);
    made.suffix_mark_ = remove_last(sample);
  } else {
    made.suffix_mark_ = remove_last(sample);
    if (!remove_ending(sample, prefix)) {
      return unknown;
    }
    made.prefix_mark_ = remove_last(sample);
  }
  if (started.front() != prefix.front() && remove_ending(sample, {started.front()})) {
    made.start_ = {started.front()};
  }
  if (sample.size() > edited_file.size() && remove_ending(sample, edited_file)) {
    made.file_mark_ = remove_last(sample);
  }
  made.repository_header_ = std::move(sample);
  return made;
}

Result<Tokens> InfillTemplate::context_of(const Server& server, const Json& files) const {
  Json pieces = repository_header_;
  const auto add_header = [&](const std::string& name_line) {
    if (file_mark_) {
      pieces.push_back(*file_mark_);
    }
    pieces.push_back(file_mark_ ? name_line : kSnippetHeader);
  };
  for (const Json& file : items_of(files)) {
    add_header((file.contains("filename") ? text_of(file["filename"]) : "tmp") + "\n");
    pieces.push_back(text_of(member(file, "text")));
  }
  if (file_mark_) {
    add_header(kEditedFile);
  }
  SC_ASSIGN(Tokens context, server.tokenize(pieces, Special::None));
  keep_last(context, limits_.context_tokens - limits_.batch_tokens - 2 * limits_.predicted_tokens);
  return context;
}

Result<Tokens> InfillTemplate::prompt_of(const Server& server, const Json& body) const {
  SC_ASSIGN(const Tokens context, context_of(server, member(body, "input_extra")));
  SC_ASSIGN(Tokens prefix, server.tokenize(member(body, "input_prefix"), Special::None));
  SC_ASSIGN(Tokens suffix, server.tokenize(member(body, "input_suffix"), Special::None));
  SC_ASSIGN(const Tokens typed, server.tokenize(text_of(member(body, "prompt")), Special::Parsed));
  // The prefix gets three quarters of a batch, and the rest one.
  const int64_t quarter = limits_.batch_tokens / 4;
  keep_last(prefix, 3 * quarter);
  suffix.resize(at_most(suffix, quarter - 2 - std::ssize(typed)));
  Tokens first = joined({{prefix_mark_}, prefix, typed});
  Tokens second = joined({{suffix_mark_}, suffix});
  if (starts_with_suffix_) {
    first.swap(second);
  }
  return joined({context, start_, first, second, {middle_mark_}});
}

}  // namespace statecache::proxy
