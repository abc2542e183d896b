// The frames of `top`. These functions do no I/O.
#pragma once

#include <chrono>
#include <span>

#include "cli/answer.h"
#include "cli/table.h"
#include "cli/terminal.h"

namespace statecache::cli {

// The daemon's answers at one moment.
struct Sample {
  std::chrono::steady_clock::time_point time;
  Answer status;
  Answer stats;
  Answer manifests;
  Answer clients;
};

// Rates are over the time between the two samples. `problem` is why there is no newer one, if there is none.
std::vector<std::string> frame_lines(const Sample& before, const Sample& now, const std::string& problem,
                                     TerminalSize size);
std::string frame_json(const Sample& before, const Sample& now);

// From the entries of `manifests` and `clients`.
Table manifest_table(std::span<const Answer> manifests);
// The fields of an object that aren't zero, the largest first.
std::string largest_counts(const Answer& counts);
// The share of its prompts' tokens that it restored.
std::string client_hit_rate(const Answer& client);

}  // namespace statecache::cli
