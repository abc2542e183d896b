#include "daemon/logging.h"

#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <unistd.h>

#include "protocol/address.h"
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

// The level as the journal reads it from the start of a line.
class JournalPriority final : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& message, const std::tm&,
              spdlog::memory_buf_t& output) override {
    const std::string_view prefix = message.level >= spdlog::level::err    ? "<3>"
                                    : message.level == spdlog::level::warn ? "<4>"
                                    : message.level == spdlog::level::info ? "<6>"
                                                                           : "<7>";
    output.append(prefix.begin(), prefix.end());
  }
  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<JournalPriority>();
  }
};

// The variable is inherited by programs whose output goes elsewhere, so it names the stream.
bool writes_to_journal() {
  struct stat status {};
  return ::fstat(STDERR_FILENO, &status) == 0 &&
         protocol::environment("JOURNAL_STREAM") == fmt::format("{}:{}", status.st_dev, status.st_ino);
}

}  // namespace

void start_logging() {
  spdlog::set_default_logger(spdlog::stderr_logger_mt("statecached"));
  configure_logging({});
}

void configure_logging(const Config& config) {
  auto formatter = std::make_unique<spdlog::pattern_formatter>(spdlog::pattern_time_type::utc);
  const std::string json = R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","message":"%*"})";
  formatter->add_flag<JsonMessage>('*').add_flag<JournalPriority>('~');
  if (writes_to_journal()) {
    formatter->set_pattern("%~" + (config.log_json ? json : "%v"));
  } else {
    formatter->set_pattern(config.log_json ? json : "%Y-%m-%dT%H:%M:%S.%eZ %l: %v");
  }
  spdlog::default_logger_raw()->set_formatter(std::move(formatter));
  log::set_level(config.log_level);
}

}  // namespace statecache::daemon
