// The daemon's log. Thread-safe. Never log tokens or salts, and pass other people's text through
// util::quote or util::printable.
#pragma once

#include <fmt/core.h>

#include <string_view>

namespace statecache::log {

enum class Level { Debug, Info, Warning, Error };

void set_level(Level level);

// To spdlog's default logger, whose headers are slow to compile.
void write(Level level, fmt::string_view format, fmt::format_args arguments);

template <class... Args>
void debug(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::Debug, format, fmt::make_format_args(args...));
}

template <class... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::Info, format, fmt::make_format_args(args...));
}

template <class... Args>
void warning(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::Warning, format, fmt::make_format_args(args...));
}

template <class... Args>
void error(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::Error, format, fmt::make_format_args(args...));
}

}  // namespace statecache::log
