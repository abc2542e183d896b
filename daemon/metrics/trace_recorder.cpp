#include "daemon/metrics/trace_recorder.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/random.h>
#include <sys/stat.h>

#include <cstring>

#include "eviction/simulator.h"
#include "util/fail.h"
#include "util/log.h"
#include "util/sha256.h"
#include "util/text.h"

namespace statecache::daemon {
namespace {

constexpr uint64_t kMaxFileBytes = 256 << 20;
constexpr size_t kMaxWaitingBytes = 4 << 20;

}  // namespace

Result<std::unique_ptr<TraceRecorder>> TraceRecorder::open(const std::string& path) {
  // Without O_NONBLOCK, a pipe would make this wait.
  util::UniqueFd file(::open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0600));
  struct stat status {};
  Digest secret{};
  if (file.get() < 0 || ::fstat(file.get(), &status) != 0 ||
      ::getrandom(secret.data(), secret.size(), 0) < 0) {
    const int cause = errno;
    return util::os_error(ErrorCode::InvalidArgument, "can't open trace_file " + util::quote(path), cause);
  }
  if (!S_ISREG(status.st_mode)) {
    return util::invalid("trace_file {} isn't a regular file", util::quote(path));
  }
  return std::make_unique<TraceRecorder>(std::move(file), status.st_size, secret);
}

TraceRecorder::TraceRecorder(util::UniqueFd file, uint64_t file_bytes, const Digest& secret)
    : file_(std::move(file)),
      secret_(secret),
      room_bytes_(kMaxFileBytes - std::min(file_bytes, kMaxFileBytes - 1)),
      thread_([this](const std::stop_token& stop) { write_lines(stop); }) {}

void TraceRecorder::record(std::string_view namespace_name, const Digest& manifest, const Prompt& prompt) {
  const auto bytes_of = [](const Digest& digest) { return std::as_bytes(std::span(digest)); };
  util::Sha256 sha;
  Digest key =
      sha.raw(bytes_of(secret_)).field(namespace_name).raw(bytes_of(manifest)).field(prompt.salt).finish();
  std::vector<uint64_t> ids;
  auto mark = prompt.marks.begin();
  for (uint64_t begin = 0; begin < prompt.length(); begin += eviction::Trace::kBlockTokens) {
    const uint64_t count = std::min(eviction::Trace::kBlockTokens, prompt.length() - begin);
    sha.raw(bytes_of(key));
    for (const std::vector<uint32_t>& sequence : prompt.tokens) {
      sha.field(std::as_bytes(std::span(sequence).subspan(begin, count)));
    }
    for (; mark != prompt.marks.end() && mark->position < begin + count; ++mark) {
      sha.number(mark->position).number(mark->length).field(mark->digest);
    }
    key = sha.finish();
    std::memcpy(&ids.emplace_back(), key.data(), 6);  // any JSON parser holds 48 bits
  }
  const std::string line =
      fmt::format("{{\"timestamp\": {}, \"input_length\": {}, \"output_length\": 0, \"hash_ids\": [{}]}}\n",
                  (std::chrono::steady_clock::now() - began_) / std::chrono::milliseconds(1), prompt.length(),
                  fmt::join(ids, ", "));

  const std::lock_guard lock(mutex_);
  if (line.size() >= room_bytes_) {
    if (std::exchange(room_bytes_, 0) > 0) {
      log::warning("the trace has reached {}, and recording has stopped", util::format_bytes(kMaxFileBytes));
    }
  } else if (lines_.size() < kMaxWaitingBytes) {
    room_bytes_ -= line.size();
    lines_ += line;
    has_lines_.notify_one();
  }
}

void TraceRecorder::write_lines(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (has_lines_.wait(lock, stop, [&] { return !lines_.empty(); })) {
    const std::string lines = std::exchange(lines_, {});
    lock.unlock();
    const bool is_written =
        ::write(file_.get(), lines.data(), lines.size()) == static_cast<ssize_t>(lines.size());
    lock.lock();
    if (!is_written) {
      log::warning("the trace can't be written, and recording has stopped");
      room_bytes_ = 0;
      return;
    }
  }
}

}  // namespace statecache::daemon
