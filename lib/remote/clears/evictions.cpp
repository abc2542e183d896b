#include "remote/clears/evictions.h"

namespace statecache::remote {

void Evictions::merge(const Evictions& others) {
  for (const auto& [writer, generation] : others.writers) {
    writers[writer] = std::max(writers[writer], generation);
  }
  for (const auto& [cut, generation] : others.cuts) {
    cuts[cut] = std::max(cuts[cut], generation);
  }
  for (const auto& [mark, generation] : others.salts) {
    salts[mark] = std::max(salts[mark], generation);
  }
}

boost::iterator_range<std::map<store::Cut, int64_t>::const_iterator> Evictions::cuts_in(
    const store::ModelNamespace& scope) const {
  return {cuts.lower_bound({scope, 0}), cuts.lower_bound({scope, UINT64_MAX})};
}

int64_t Evictions::latest_of_writers() const {
  int64_t found = 0;
  for (const auto& [writer, generation] : writers) {
    found = std::max(found, generation);
  }
  return found;
}

int64_t Evictions::latest() const {
  int64_t found = latest_of_writers();
  for (const auto& [cut, generation] : cuts) {
    found = std::max(found, generation);
  }
  for (const auto& [mark, generation] : salts) {
    found = std::max(found, generation);
  }
  return found;
}

int64_t Evictions::latest_of_salt(uint64_t mark) const {
  const auto found = salts.find(mark);
  return found == salts.end() ? 0 : found->second;
}

int64_t Evictions::latest_of_writer(const std::string& writer) const {
  const auto found = writers.find(writer);
  return found == writers.end() ? 0 : found->second;
}

int64_t Evictions::latest_of_files(std::span<const store::BlockFooter> footers) const {
  int64_t found = 0;
  for (const store::BlockFooter& footer : footers) {
    found = std::max(found, latest_of_writer(footer.metadata.writer));
    for (const uint64_t mark : store::salt_marks_of(footer)) {
      found = std::max(found, latest_of_salt(mark));
    }
    const store::Block block = footer.block();
    for (const auto& [cut, generation] : cuts_in(footer.metadata.scope)) {
      if (generation > found && (cut.block_node == footer.keyed_parent || cut.lies_in(block))) {
        found = generation;
      }
    }
  }
  return found;
}

int64_t Evictions::latest_for_children(int64_t generation,
                                       std::span<const store::BlockFooter> footers) const {
  return std::max(std::min(generation, latest_of_writers()), latest_of_files(footers));
}

int64_t Evictions::latest_of_prefix(const store::ModelNamespace& scope, const store::KeyedPrompt& prompt,
                                    uint64_t tokens) const {
  int64_t found =
      prompt.length() == 0 ? 0 : latest_of_salt(store::short_key(prompt.block_of(0).parent_key()));
  tokens = std::min(tokens, prompt.length());
  for (const auto& [cut, generation] : cuts_in(scope)) {
    if (generation > found && cut.tokens > 0 && cut.tokens <= tokens &&
        cut.lies_in(prompt.block_of(cut.tokens - 1))) {
      found = generation;
    }
  }
  return found;
}

}  // namespace statecache::remote
