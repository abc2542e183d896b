#include "remote/bucket/search.h"

#include "remote/parallel.h"
#include "store/read/prefix_matcher.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

constexpr uint32_t kEndsInPage = 100;
constexpr uint64_t kProbesInRound = 3;

class Search {
 public:
  Search(SharedObjects& shared, const Question& question)
      : shared_(shared),
        question_(question),
        block_tokens_(question.manifest.block_tokens()),
        has_windows_(!store::window_sizes(question.manifest).empty()),
        time_to_live_(shared.time_to_live(question.view.scope)) {}

  Result<Plan> run() {
    const uint64_t local_blocks = question_.local.row_tokens / block_tokens_;
    SC_ASSIGN(const uint64_t blocks, count_blocks(local_blocks));
    Plan best{.tokens = std::max(question_.local.hit_tokens, hit_from_rows(blocks * block_tokens_))};

    // Mostly the end is where the shared rows stop, so the other folders wait for a second round.
    const uint64_t last = std::min(blocks, question_.max_tokens / block_tokens_);
    SC_TRY(look_in(last, best));
    const uint64_t first = std::max(best.tokens / block_tokens_, last - std::min(last, kMaxEndFolders - 1));
    std::vector<Plan> found(last - std::min(first, last), best);
    SC_TRY(in_parallel(found.size(), kMaxEndFolders, [&](size_t i) { return look_in(first + i, found[i]); }));
    for (const Plan& plan : found) {
      best = plan.tokens > best.tokens ? plan : best;
    }
    if (best.tokens <= question_.local.hit_tokens) {
      return Plan();
    }
    const uint64_t end = (best.tokens + (best.end.empty() ? block_tokens_ - 1 : 0)) / block_tokens_;
    best.blocks = {local_blocks, std::max(local_blocks, std::min(end, blocks))};
    return best;
  }

 private:
  // The longest hit that the rows of that many tokens give alone.
  uint64_t hit_from_rows(uint64_t tokens) const {
    tokens = has_windows_ ? 0 : std::min(tokens, question_.max_tokens);
    for (uint64_t before = 0; tokens != before && tokens > 0;) {
      before = tokens;
      tokens = model::last_length_without_checkpoint(question_.manifest, tokens);
      tokens -= tokens % question_.align;
    }
    return tokens;
  }

  // How many of the prompt's blocks there are, here or in the bucket. Uploads leave no gaps, and one that
  // expiry left only makes the download end early.
  Result<uint64_t> count_blocks(uint64_t low) {
    uint64_t high =
        std::min(question_.prompt.length(), question_.max_tokens + block_tokens_ - 1) / block_tokens_;
    high = std::min(high, question_.max_blocks);
    std::vector<uint64_t> counts = {low + 1, high};  // none and all are the usual answers
    while (low < high) {
      counts.erase(std::unique(counts.begin(), counts.end()), counts.end());
      std::vector<uint8_t> exists(counts.size());
      SC_TRY(in_parallel(counts.size(), counts.size(), [&](size_t i) -> Status {
        const std::string name = question_.view.folder.block(key_of_blocks(question_.prompt, counts[i]));
        SC_ASSIGN(const auto version, shared_.bucket().head(name));
        exists[i] = shared_.note(question_.view, name, version) ? 1 : 0;
        return {};
      }));
      for (size_t i = 0; i < counts.size() && counts[i] <= high; ++i) {
        (exists[i] != 0 ? low : high) = counts[i] - (exists[i] != 0 ? 0 : 1);
      }
      counts.clear();
      for (uint64_t probe = 1; probe <= kProbesInRound; ++probe) {
        counts.push_back(low + 1 + (high - low) * probe / (kProbesInRound + 1));
      }
    }
    return low;
  }

  // The hit that an end would give, which lies within a block's length after `base`.
  uint64_t hit_from(const End& end, uint64_t base, const std::string& own_steps) const {
    if (end.tokens < std::max<uint64_t>(base, 1) || end.tokens >= base + block_tokens_) {
      return 0;
    }
    const store::KeyedPrompt& prompt = question_.prompt;
    if (end.tokens <= prompt.length() && prompt.block_of(end.tokens - 1).key_at(end.tokens) == end.key) {
      const bool suits = end.tokens <= question_.max_tokens && end.tokens % question_.align == 0;
      return suits ? end.tokens : hit_from_rows(end.tokens);
    }
    const size_t shared_digits = std::ranges::mismatch(own_steps, end.steps).in1 - own_steps.begin();
    return hit_from_rows(step_length(base, block_tokens_, shared_digits / kStepDigits));
  }

  // Improves the plan by the ends that follow that many blocks. Where they fill a page, it asks again for
  // those that share one more step.
  Status look_in(uint64_t blocks, Plan& best) {
    const uint64_t base = blocks * block_tokens_;
    if (std::min(base + block_tokens_ - 1, question_.max_tokens) <= best.tokens) {
      return {};
    }
    const store::KeyedPrompt& prompt = question_.prompt;
    const std::string folder = question_.view.folder.ends(key_of_blocks(prompt, blocks));
    const std::string own_steps =
        base < prompt.length() ? steps_of(prompt.block_of(base), block_tokens_, prompt.length()) : "";
    for (size_t digits = 0; digits <= own_steps.size(); digits += kStepDigits) {
      SC_ASSIGN(const s3::Page page,
                shared_.bucket().list(folder + own_steps.substr(0, digits), kEndsInPage));
      for (const s3::Object& object : page.objects) {
        const auto end = End::parse(std::string_view(object.key).substr(folder.size()));
        const bool is_usable = end && !Label::of(object, time_to_live_).has_expired();
        if (const uint64_t tokens = is_usable ? hit_from(*end, base, own_steps) : 0; tokens > best.tokens) {
          best = {.end = object.key, .tokens = tokens};
        }
      }
      if (page.next.empty()) {
        break;
      }
    }
    return {};
  }

  SharedObjects& shared_;
  const Question& question_;
  const uint32_t block_tokens_;
  const bool has_windows_;
  const std::chrono::milliseconds time_to_live_;
};

}  // namespace

Digest key_of_blocks(const store::KeyedPrompt& prompt, uint64_t count) {
  const std::vector<store::Block>& blocks = prompt.blocks();
  return count < blocks.size() ? blocks[count].parent_key() : blocks.back().key_at(prompt.length());
}

Result<Plan> search(SharedObjects& shared, const Question& question) {
  return Search(shared, question).run();
}

}  // namespace statecache::remote
