// Turns what the daemon recorded into a trace that is exact to the token. Not thread-safe.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>

#include "eviction/trace.h"

namespace statecache::eviction {

class Recording {
 public:
  // A lookup or a put.
  struct Line {
    Trace::Request request;
    uint64_t prompt_tokens = 0;
    std::string model;
    std::vector<uint64_t> ids;  // one for each Trace::kBlockTokens, and for the rest
    // For a put.
    uint64_t new_tokens = 0;
    uint64_t row_bytes = 0;
    uint64_t checkpoint_bytes = 0;
  };

  // `steps` has a string for each id, with a character for each token. Two blocks after one prefix share the
  // tokens of their common beginning. A block that has been described may have an empty string.
  void add(Line line, std::span<const std::string> steps);
  bool empty() const { return lines_.empty(); }
  // Nothing if it would pass Trace::kMaxBlocks, or have more ids than that.
  std::optional<Trace> to_trace(size_t max_ids) const;

 private:
  // Tokens within which no prompt ends or parts from another.
  struct Run {
    Run* parent = nullptr;
    std::string steps;
    std::map<char, Run*> children;
  };
  struct Model {
    double new_tokens = 0;
    double row_bytes = 0;
    double checkpoint_bytes = 0;
  };

  // Gives the run with which the steps end.
  Run* follow(Run* from, std::string_view steps);

  std::deque<Run> runs_{1};                       // the first is the root
  std::unordered_map<uint64_t, Run*> last_runs_;  // by a block's id
  std::vector<std::pair<Line, Run*>> lines_;
  std::map<std::string, Model> models_;
};

}  // namespace statecache::eviction
