// A line on standard error that shows how far long work has come.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <thread>

namespace statecache::cli {

// It shows only if both outputs are a terminal, and not for work that ends at once. It is wiped at the end.
class Progress {
 public:
  enum class Unit : bool { Bytes, Items };

  // `update` is called before each drawing, on another thread.
  explicit Progress(std::string activity, std::function<void(Progress&)> update = {},
                    Unit unit = Unit::Bytes);

  std::atomic<uint64_t> done = 0;
  std::atomic<uint64_t> total = 0;  // 0 while it isn't known

 private:
  void show(const std::stop_token& stop);

  std::string activity_;
  std::function<void(Progress&)> update_;
  Unit unit_;
  std::jthread thread_;  // last, so that it ends first
};

}  // namespace statecache::cli
