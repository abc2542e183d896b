// The rules for prompts that geometry.h declares.
#include <algorithm>

#include "manifest/geometry.h"
#include "manifest/limits.h"
#include "util/fail.h"

namespace statecache::model {
namespace {

Status validate_marks(const Prompt& prompt) {
  if (prompt.marks.size() > kMaxMarks) {
    return util::invalid("the prompt has {} media marks; the limit is {}", prompt.marks.size(), kMaxMarks);
  }
  uint64_t previous_end = 0;
  for (size_t i = 0; i < prompt.marks.size(); ++i) {
    const MediaMark& mark = prompt.marks[i];
    if (mark.length == 0) {
      return util::invalid("media mark {} has length 0", i);
    }
    if (mark.position > prompt.length() || mark.length > prompt.length() - mark.position) {
      return util::invalid("media mark {} (position {}, length {}) runs past the prompt's {} tokens", i,
                           mark.position, mark.length, prompt.length());
    }
    if (mark.position < previous_end) {
      return util::invalid(
          "media mark {} starts at {}, before the end of mark {} at {}; marks go in order, without overlap",
          i, mark.position, i - 1, previous_end);
    }
    if (mark.digest.empty() || mark.digest.size() > kMaxMarkDigestBytes) {
      return util::invalid("media mark {} has a digest of {} bytes, expected 1 to {}", i, mark.digest.size(),
                           kMaxMarkDigestBytes);
    }
    previous_end = mark.position + mark.length;
  }
  return {};
}

}  // namespace

Status validate_prompt(const Prompt& prompt, uint32_t batch) {
  if (prompt.tokens.size() != 1 && prompt.tokens.size() != batch) {
    return util::invalid("the prompt has {} token lists, but the manifest's batch is {}",
                         prompt.tokens.size(), batch);
  }
  for (size_t i = 1; i < prompt.tokens.size(); ++i) {
    if (prompt.tokens[i].size() != prompt.length()) {
      return util::invalid(
          "the prompt's token list {} has {} tokens, but list 0 has {}; a batch needs equal lengths", i,
          prompt.tokens[i].size(), prompt.length());
    }
  }
  if (prompt.length() * batch > kMaxPromptTokens) {
    return util::invalid("the prompt has {} tokens over its batch of {}; the limit is {}",
                         prompt.length() * batch, batch, kMaxPromptTokens);
  }
  if (prompt.salt.size() > kMaxSaltBytes) {
    return util::invalid("the salt has {} bytes; the limit is {}", prompt.salt.size(), kMaxSaltBytes);
  }
  return validate_marks(prompt);
}

uint64_t outside_marks(const Prompt& prompt, uint64_t tokens) {
  const auto mark = std::partition_point(
      prompt.marks.begin(), prompt.marks.end(),
      [&](const MediaMark& earlier) { return earlier.position + earlier.length <= tokens; });
  return mark == prompt.marks.end() ? tokens : std::min(tokens, mark->position);
}

}  // namespace statecache::model
