#include "util/log.h"

#include <spdlog/spdlog.h>

#include <array>

namespace statecache::log {
namespace {

constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                spdlog::level::err};

}  // namespace

void set_level(Level level) {
  spdlog::default_logger_raw()->set_level(kLevels[static_cast<size_t>(level)]);
}

void write(Level level, fmt::string_view format, fmt::format_args arguments) {
  const auto spdlog_level = kLevels[static_cast<size_t>(level)];
  spdlog::logger& logger = *spdlog::default_logger_raw();
  if (logger.should_log(spdlog_level)) {
    const std::string line = fmt::vformat(format, arguments);
    logger.log(spdlog_level, spdlog::string_view_t(line));
  }
}

}  // namespace statecache::log
