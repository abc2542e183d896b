#include "daemon/usage/seen_text.h"

#include <bit>
#include <optional>

#include "util/checksum.h"

namespace statecache::daemon::usage {
namespace {

// A rolling hash covers the last tokens, and picks one place in 16 as an anchor. So the same text has the
// same anchors wherever it stands.
constexpr unsigned kBitsPerToken = 5;
constexpr uint64_t kWindowTokens = 64 / kBitsPerToken + 1;
constexpr uint64_t kMultiplier = 0x9e3779b97f4a7c15;
constexpr uint64_t kChainTokens = 64;

struct Sighting {
  uint16_t text = 0;
  uint16_t beginning = 0;  // all that came before the text
  uint16_t manifest = 0;
  uint16_t salt = 0;
};

struct Anchor {
  uint64_t end = 0;
  std::atomic<uint64_t>* slot = nullptr;
  Sighting sighting;
  std::optional<Loss> loss;
};

std::optional<Loss> compare(Sighting now, Sighting before) {
  if (now.text != before.text) {
    return std::nullopt;
  }
  return now.manifest != before.manifest     ? Loss::OtherModel
         : now.salt != before.salt           ? Loss::OtherSalt
         : now.beginning != before.beginning ? Loss::Diverged
                                             : Loss::NotStored;
}

// Hashes ever longer beginnings of a prompt.
class Beginnings {
 public:
  explicit Beginnings(const Prompt& prompt) : tokens_(prompt.tokens.front()), marks_(prompt.marks) {}

  uint64_t hash_to(uint64_t end) {
    for (; chained_ + kChainTokens <= end; chained_ += kChainTokens) {
      chain_ = util::checksum(std::as_bytes(tokens_.subspan(chained_, kChainTokens)), chain_);
    }
    for (; !marks_.empty() && marks_.front().position < end; marks_ = marks_.subspan(1)) {
      media_ = util::checksum(util::as_bytes(marks_.front().digest), media_);
    }
    return util::checksum(std::as_bytes(tokens_.subspan(chained_, end - chained_)), chain_ ^ media_);
  }

 private:
  std::span<const uint32_t> tokens_;
  std::span<const MediaMark> marks_;
  uint64_t chained_ = 0;
  uint64_t chain_ = 0;
  uint64_t media_ = 0;
};

}  // namespace

std::vector<LostRange> SeenText::recognise(const Series& series, const Prompt& prompt, model::Range missed) {
  if (missed.size() < kWindowTokens) {
    return {};
  }
  const std::vector<uint32_t>& tokens = prompt.tokens.front();
  const uint64_t seed = util::checksum(util::as_bytes(series.namespace_name));
  Sighting sighting{
      .manifest = static_cast<uint16_t>(util::checksum(std::as_bytes(std::span(series.manifest)))),
      .salt = static_cast<uint16_t>(util::checksum(util::as_bytes(prompt.salt)))};
  Beginnings beginnings(prompt);
  std::vector<Anchor> anchors;
  uint64_t window = 0;
  for (uint64_t end = missed.begin + 1; end <= missed.end; ++end) {
    window = (window << kBitsPerToken) + (tokens[end - 1] + uint64_t{1}) * kMultiplier;
    if (end >= missed.begin + kWindowTokens && (window ^ (window >> 32U)) * kMultiplier >> 60U == 0) {
      const uint64_t hash = util::checksum(std::as_bytes(std::span(&window, 1)), seed);
      sighting.text = static_cast<uint16_t>(hash >> 48U | 1U);
      sighting.beginning = static_cast<uint16_t>(beginnings.hash_to(end));
      __builtin_prefetch(anchors.emplace_back(Anchor{end, &slots_[hash % slots_.size()], sighting}).slot);
    }
  }
  // All are read before any is written, or a prompt that repeats itself would recognise its own text.
  for (Anchor& anchor : anchors) {
    anchor.loss =
        compare(anchor.sighting, std::bit_cast<Sighting>(anchor.slot->load(std::memory_order_relaxed)));
  }
  std::vector<LostRange> ranges;
  for (size_t i = 0; i < anchors.size(); ++i) {
    const Anchor& anchor = anchors[i];
    anchor.slot->store(std::bit_cast<uint64_t>(anchor.sighting), std::memory_order_relaxed);
    // One alone is most likely a common phrase.
    const bool is_last = i + 1 == anchors.size();
    if (!anchor.loss || !((i > 0 && anchors[i - 1].loss) || (!is_last && anchors[i + 1].loss))) {
      continue;
    }
    const model::Range own{i == 0 ? missed.begin : anchors[i - 1].end, is_last ? missed.end : anchor.end};
    if (!ranges.empty() && ranges.back().tokens.end == own.begin && ranges.back().loss == anchor.loss) {
      ranges.back().tokens.end = own.end;
    } else {
      ranges.push_back({own, *anchor.loss});
    }
  }
  return ranges;
}

}  // namespace statecache::daemon::usage
