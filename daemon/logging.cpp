#include "daemon/logging.h"

#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include "util/text.h"

namespace statecache::daemon {
namespace {

// The message as a JSON string's content.
class JsonMessage final : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& message, const std::tm&,
              spdlog::memory_buf_t& output) override {
    for (const char c : util::printable({message.payload.data(), message.payload.size()})) {
      if (c == '"' || c == '\\') {
        output.push_back('\\');
      }
      output.push_back(c);
    }
  }
  std::unique_ptr<custom_flag_formatter> clone() const override { return std::make_unique<JsonMessage>(); }
};

}  // namespace

void start_logging() {
  spdlog::set_default_logger(spdlog::stderr_logger_mt("statecached"));
  configure_logging({});
}

void configure_logging(const Config& config) {
  auto formatter = std::make_unique<spdlog::pattern_formatter>(spdlog::pattern_time_type::utc);
  formatter->add_flag<JsonMessage>('*').set_pattern(
      config.log_json ? R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","message":"%*"})"
                      : "%Y-%m-%dT%H:%M:%S.%eZ %l: %v");
  spdlog::default_logger_raw()->set_formatter(std::move(formatter));
  log::set_level(config.log_level);
}

}  // namespace statecache::daemon
