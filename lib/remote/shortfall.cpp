#include "remote/shortfall.h"

#include <list>
#include <set>

#include "util/try.h"

namespace statecache::remote {
namespace {

// Of a long prompt the directory is asked for the first blocks that are missing, and for a sample of the
// rest.
constexpr size_t kMaxAskedNodes = 64;
constexpr size_t kNearNodes = 16;

// Places from 0 to count - 1, in order.
std::vector<uint64_t> sample_of(uint64_t count) {
  std::vector<uint64_t> places;
  for (uint64_t i = 0; i < std::min<uint64_t>(count, kMaxAskedNodes); ++i) {
    const bool is_spread = count > kMaxAskedNodes && i >= kNearNodes;
    places.push_back(is_spread ? kNearNodes + (i - kNearNodes) * (count - 1 - kNearNodes) /
                                                  (kMaxAskedNodes - 1 - kNearNodes)
                               : i);
  }
  return places;
}

class PromptShortfall final : public Shortfall {
 public:
  PromptShortfall(store::Importer& store, std::span<const ImportScope> scopes,
                  const store::LookupRequest& request, uint64_t enough_tokens, uint64_t& hit_tokens)
      : request_(request),
        block_tokens_(scopes.front().manifest.block_tokens()),
        enough_tokens_(enough_tokens),
        hit_tokens_(hit_tokens) {
    for (const ImportScope& scope : scopes) {
      const ImportTarget& target = targets_.emplace_back(store, scope, request.prompt);
      destinations_.push_back({&scope.view, target.import.get()});
    }
  }

  std::vector<Node> measure() override {
    const uint64_t wanted = std::min(request_.max_tokens, request_.prompt.length());
    measure_hit(wanted);
    if (hit_tokens_ >= std::min(enough_tokens_, wanted)) {
      return {};
    }
    // A hit needs every manifest, so the one with the fewest rows stands for all.
    const auto shortest = std::ranges::min_element(row_tokens_);
    const store::KeyedPrompt& prompt = std::next(targets_.begin(), shortest - row_tokens_.begin())->keyed;
    const auto node_at = [&](uint64_t token) { return prompt.block_of(token).key_at(token + 1); };
    first_missing_ = node_at(std::min(*shortest, wanted - 1));

    // A node starts at each block, and where a put went on from stored rows.
    const std::span<const store::Block> blocks(&prompt.block_of(hit_tokens_),
                                               &prompt.block_of(wanted - 1) + 1);
    std::set<uint64_t, std::greater<>> starts{std::min(*shortest, wanted - 1), hit_tokens_};
    for (const uint64_t place : sample_of(blocks.size())) {
      starts.insert(blocks[place].range().begin);
    }
    std::vector<Node> nodes;
    for (const uint64_t start : starts) {
      nodes.push_back({node_at(start), start < hit_tokens_});
    }
    return nodes;
  }

  std::string first_missing() const override { return to_hex(first_missing_); }

  protocol::OpenExport request() const override {
    // Blocks travel whole, so a few tokens, such as a shared first one, aren't worth a pull.
    const uint64_t wanted = std::min(request_.max_tokens, request_.prompt.length());
    const uint64_t min_gain = std::min(
        {block_tokens_ / 8, (wanted - hit_tokens_) / 8, wanted - std::min(wanted, enough_tokens_) + 1});
    return {.manifests = request_.manifests,
            .prompt = request_.prompt,
            .min_tokens = hit_tokens_ + std::max<uint64_t>(min_gain, 1),
            .max_tokens = request_.max_tokens,
            .align = request_.align,
            .held_tokens = row_tokens_};
  }

  std::span<const Destination> destinations() override { return destinations_; }

 private:
  // Lowers the length until every manifest has a hit of just that length.
  void measure_hit(uint64_t wanted) {
    hit_tokens_ = wanted;
    for (bool agree = false; !agree;) {
      agree = true;
      row_tokens_.clear();
      for (const ImportTarget& target : targets_) {
        const store::LocalPrefix local = target.import->local_prefix(hit_tokens_, request_.align);
        agree = agree && (row_tokens_.empty() || local.hit_tokens == hit_tokens_);
        hit_tokens_ = local.hit_tokens;
        row_tokens_.push_back(local.row_tokens);
      }
    }
  }

  const store::LookupRequest& request_;
  const uint64_t block_tokens_;
  const uint64_t enough_tokens_;
  uint64_t& hit_tokens_;
  std::list<ImportTarget> targets_;
  std::vector<Destination> destinations_;
  std::vector<uint64_t> row_tokens_;
  Digest first_missing_{};
};

class BlockShortfall final : public Shortfall {
 public:
  BlockShortfall(store::Importer& store, const ImportScope& scope, std::span<const std::string> keys)
      : store_(store), scope_(scope), absent_(keys.begin(), keys.end()) {}

  std::vector<Node> measure() override {
    absent_ = store_.absent_blocks(scope_.view.scope, absent_);
    destinations_.clear();
    // Callers want a run of blocks from the first on, so a holder of the first is the best.
    std::vector<Node> nodes;
    for (const uint64_t place : sample_of(absent_.size())) {
      nodes.push_back({store::node_of_block(scope_.view.scope, scope_.manifest, absent_[place])});
    }
    return nodes;
  }

  std::string first_missing() const override {
    return to_hex(store::node_of_block(scope_.view.scope, scope_.manifest, absent_.front()));
  }

  protocol::OpenExport request() const override {
    return {.manifests = {scope_.view.scope.manifest}, .keys = absent_};
  }

  // Most lookups find no holder, so the imports are made only now.
  std::span<const Destination> destinations() override {
    while (destinations_.size() < absent_.size()) {
      const ImportTarget& target = targets_.emplace_back(store_, scope_, absent_[destinations_.size()]);
      destinations_.push_back({&scope_.view, target.import.get()});
    }
    return destinations_;
  }

 private:
  store::Importer& store_;
  const ImportScope& scope_;
  std::vector<std::string> absent_;
  std::list<ImportTarget> targets_;
  std::vector<Destination> destinations_;
};

}  // namespace

Result<std::unique_ptr<Shortfall>> shortfall_of(store::Importer& store, std::span<const ImportScope> scopes,
                                                const store::LookupRequest& request, uint64_t enough_tokens,
                                                uint64_t& hit_tokens) {
  for (const ImportScope& scope : scopes) {
    SC_TRY(check_prompt(scope, request.prompt));
  }
  return std::unique_ptr<Shortfall>(
      std::make_unique<PromptShortfall>(store, scopes, request, enough_tokens, hit_tokens));
}

std::unique_ptr<Shortfall> shortfall_of(store::Importer& store, const ImportScope& scope,
                                        std::span<const std::string> keys) {
  return std::make_unique<BlockShortfall>(store, scope, keys);
}

}  // namespace statecache::remote
