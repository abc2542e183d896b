#include "tensor/paging.h"

#include <algorithm>
#include <span>

#include "manifest/limits.h"
#include "util/fail.h"
#include "util/sha256.h"
#include "util/try.h"
#include "util/units.h"

namespace statecache::model {
namespace {

// 0 if the key is absent.
Result<uint64_t> tokens_under(const Manifest& manifest, std::string_view key) {
  const auto& extra = manifest.identity().extra;
  const auto found = extra.find(std::string(key));
  Result<uint64_t> tokens = found == extra.end() ? 0 : util::parse_count(found->second, 0, kMaxBlockTokens);
  if (!tokens) {
    return util::invalid("identity.extra.{}: {}", key, tokens.error().message);
  }
  return tokens;
}

}  // namespace

Result<uint64_t> page_tokens_of(const Manifest& manifest) {
  return tokens_under(manifest, kPageTokens);
}

Result<std::optional<Prompt>> paged_prompt(const Manifest& manifest, const Prompt& prompt) {
  SC_ASSIGN(const uint64_t page_tokens, page_tokens_of(manifest));
  if (page_tokens == 0) {
    return std::optional<Prompt>();
  }
  SC_ASSIGN(const uint64_t lookahead, tokens_under(manifest, kLookaheadTokens));
  if (prompt.tokens.size() != 1) {
    return util::invalid("the prompt has {} token lists, and a manifest with pages takes one",
                         prompt.tokens.size());
  }
  const std::span<const uint32_t> tokens = prompt.tokens.front();
  const uint64_t pages = (tokens.size() - std::min<uint64_t>(lookahead, tokens.size())) / page_tokens;
  if (std::max<uint64_t>(pages, prompt.marks.size()) > kMaxMarks) {
    return util::invalid("the prompt has {} pages and {} media marks; the limit is {} of each", pages,
                         prompt.marks.size(), kMaxMarks);
  }

  Prompt paged({tokens.begin(), tokens.begin() + static_cast<ptrdiff_t>(pages * page_tokens)});
  paged.salt = prompt.salt;
  paged.marks.reserve(pages);
  auto media = prompt.marks.begin();
  util::Sha256 sha;
  for (uint64_t begin = 0; begin < paged.length(); begin += page_tokens) {
    const uint64_t end = begin + page_tokens + lookahead;
    sha.field(std::as_bytes(tokens.subspan(begin, end - begin)));
    // Each counts in the first page that sees it. Keys are chained, so it then counts in all that follow.
    for (; media != prompt.marks.end() && media->position < end; ++media) {
      sha.number(media->position).number(media->length).field(media->digest);
    }
    const auto digest = sha.finish();
    paged.marks.push_back({begin, page_tokens, {digest.begin(), digest.end()}});
  }
  if (!std::ranges::is_sorted(prompt.marks, {}, &MediaMark::position)) {
    return util::invalid("the prompt's media marks aren't in the order of their positions");
  }
  return std::optional(std::move(paged));
}

}  // namespace statecache::model
