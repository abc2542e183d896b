// The terminal on standard output.
#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

namespace statecache::cli {

// Whether it is one that can move its cursor.
bool is_terminal(std::FILE* stream);

struct TerminalSize {
  size_t columns = 80;
  size_t rows = 24;
};
TerminalSize terminal_size();

// Takes over the whole terminal, and gives it back when it is destroyed or a signal ends or suspends the
// program. At most one may exist at a time.
class Screen {
 public:
  enum class Event : uint8_t { Time, Redraw, Quit };

  Screen();
  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;
  ~Screen();

  // The lines must fit. False if the terminal is gone.
  bool draw(const std::vector<std::string>& lines) const;
  // Until that time, a resize or the key q.
  Event wait(std::chrono::steady_clock::time_point until) const;
};

}  // namespace statecache::cli
