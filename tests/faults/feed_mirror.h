// What a router would believe that a daemon holds, from its feed alone. For one thread at a time.
#pragma once

#include <map>
#include <set>

#include "faults/faulty_disk.h"

namespace statecache::test {

class FeedMirror {
 public:
  FeedMirror(const Client& client, const Manifest& manifest) : feed_(client.watch({&manifest, 1})) {}

  // Applies the changes up to the present. False if the feed failed first. A change out of order fails the
  // running test.
  bool catch_up() {
    do {
      auto changes = feed_.read();
      if (!changes) {
        expects_reset_ = true;
        return false;
      }
      for (Change& change : *changes) {
        apply(std::move(change));
      }
    } while (!feed_.is_current());
    return true;
  }

  // Each prompt's leading tokens that some block holds. Made-up tokens are random, so a token and its
  // position stand for the whole prefix.
  std::vector<uint64_t> matched_tokens(const std::vector<Prompt>& prompts) const {
    std::set<std::pair<uint64_t, uint32_t>> held;
    for (const auto& [id, block] : blocks_) {
      for (size_t i = 0; i < block.token_ids.size(); ++i) {
        held.emplace(block.begin_token + i, block.token_ids[i]);
      }
    }
    std::vector<uint64_t> lengths;
    for (const Prompt& prompt : prompts) {
      uint64_t& length = lengths.emplace_back(0);
      while (length < prompt.length() && held.contains({length, prompt.tokens[0][length]})) {
        ++length;
      }
    }
    return lengths;
  }

  uint64_t changes() const { return changes_; }

 private:
  void apply(Change change) {
    ++changes_;
    EXPECT_TRUE(!std::exchange(expects_reset_, false) || change.kind == ChangeKind::Reset)
        << "the feed goes on after a failure without a reset";
    if (change.kind == ChangeKind::Reset) {
      blocks_.clear();
    } else if (change.kind == ChangeKind::Removed) {
      blocks_.erase(change.id);
    } else {
      EXPECT_TRUE(change.parent == Digest{} || blocks_.contains(change.parent))
          << "the feed gives a block before its parent";
      const Digest id = change.id;
      blocks_[id] = std::move(change);
    }
  }

  Feed feed_;
  std::map<Digest, Change> blocks_;
  bool expects_reset_ = true;
  uint64_t changes_ = 0;
};

}  // namespace statecache::test
