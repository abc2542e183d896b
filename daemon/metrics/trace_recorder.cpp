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
constexpr uint64_t kMaxWaitingTokens = 4 << 20;
constexpr uint64_t kLineTokens = 256;  // what a waiting line counts for, beside its prompt
constexpr size_t kMaxRemembered = 1 << 18;

util::Bytes bytes_of(const Digest& digest) {
  return std::as_bytes(std::span(digest));
}

// One character for each token, from a hash of all up to it. Two prompts' steps part where their tokens do.
std::string steps_of(Digest key, const Prompt& prompt, model::Range tokens,
                     std::span<const MediaMark> marks) {
  constexpr std::string_view kDigits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz-_";
  util::Sha256 sha;
  std::string steps;
  for (uint64_t position = tokens.begin; position < tokens.end; ++position) {
    sha.raw(bytes_of(key));
    for (const std::vector<uint32_t>& sequence : prompt.tokens) {
      sha.number(sequence[position]);
    }
    if (!marks.empty() && marks.front().position == position) {
      sha.field(marks.front().digest);
      marks = marks.subspan(1);
    }
    key = sha.finish();
    steps += kDigits[key[0] % kDigits.size()];
  }
  return steps;
}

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
      room_bytes_(kMaxFileBytes - std::min(file_bytes, kMaxFileBytes - 1)) {}

std::string TraceRecorder::describe(std::string_view ids_name, const std::string& namespace_name,
                                    const Digest& manifest, const Prompt& prompt) {
  util::Sha256 sha;
  Digest key =
      sha.raw(bytes_of(secret_)).field(namespace_name).raw(bytes_of(manifest)).field(prompt.salt).finish();
  std::vector<uint64_t> ids;
  std::vector<std::string> steps;
  auto mark = prompt.marks.begin();
  if (described_blocks_.size() > kMaxRemembered) {
    described_blocks_.clear();
  }
  for (uint64_t begin = 0; begin < prompt.length(); begin += eviction::Trace::kBlockTokens) {
    const uint64_t count = std::min(eviction::Trace::kBlockTokens, prompt.length() - begin);
    const auto first_mark = mark;
    sha.raw(bytes_of(key));
    for (const std::vector<uint32_t>& sequence : prompt.tokens) {
      sha.field(std::as_bytes(std::span(sequence).subspan(begin, count)));
    }
    for (; mark != prompt.marks.end() && mark->position < begin + count; ++mark) {
      sha.number(mark->position).number(mark->length).field(mark->digest);
    }
    const Digest parent = std::exchange(key, sha.finish());
    std::memcpy(&ids.emplace_back(), key.data(), 6);  // any JSON parser holds 48 bits
    steps.push_back(described_blocks_.insert(ids.back()).second
                        ? steps_of(parent, prompt, {begin, begin + count}, {first_mark, mark})
                        : "");
  }
  return fmt::format(R"("{}": [{}], "model": "{}", "steps": ["{}"])", ids_name, fmt::join(ids, ", "),
                     to_hex(manifest).substr(0, 12), fmt::join(steps, R"(", ")"));
}

void TraceRecorder::add_line(const Prompt& prompt, MakeFields make_fields) {
  const uint64_t tokens = prompt.length() * prompt.tokens.size() + kLineTokens;
  if (room_bytes_ == 0 || waiting_tokens_ > kMaxWaitingTokens || prompt.length() == 0) {
    return;
  }
  waiting_tokens_ += tokens;
  const auto time_ms = (std::chrono::steady_clock::now() - began_) / std::chrono::milliseconds(1);
  thread_.post([this, tokens, time_ms, make_fields = std::move(make_fields)] {
    const std::string fields = room_bytes_ > 0 ? make_fields() : "";
    waiting_tokens_ -= tokens;
    if (fields.empty()) {
      return;
    }
    const std::string line = fmt::format("{{\"timestamp\": {}, {}}}\n", time_ms, fields);
    if (line.size() >= room_bytes_) {
      log::warning("the trace has reached {}, and recording has stopped", util::format_bytes(kMaxFileBytes));
      room_bytes_ = 0;
    } else if (::write(file_.get(), line.data(), line.size()) != static_cast<ssize_t>(line.size())) {
      log::warning("the trace can't be written, and recording has stopped");
      room_bytes_ = 0;
    } else {
      room_bytes_ -= line.size();
    }
  });
}

void TraceRecorder::record_lookup(const std::string& namespace_name, const store::LookupRequest& request) {
  add_line(request.prompt, [this, namespace_name, request] {
    if (shards_.size() > kMaxRemembered) {
      shards_.clear();
    }
    for (const Digest& manifest : request.manifests) {
      shards_[manifest] = 0;
    }
    shards_[request.manifests.front()] = request.manifests.size();
    const uint64_t tokens = request.prompt.length();
    return fmt::format(R"("input_length": {}, "output_length": 0, {}, "max_tokens": {}, "align": {})", tokens,
                       describe("hash_ids", namespace_name, request.manifests.front(), request.prompt),
                       std::min(request.max_tokens, tokens), request.align);
  });
}

void TraceRecorder::record_put(const std::string& namespace_name, const Manifest& manifest, Prompt prompt,
                               uint64_t reused_tokens, uint64_t stored_bytes) {
  const auto owned = std::make_shared<const Prompt>(std::move(prompt));
  add_line(*owned, [=, this] {
    const auto known = shards_.find(manifest.id());
    const uint64_t shards = known == shards_.end() ? 1 : known->second;
    const auto size = manifest.size(owned->length());
    const auto doubled = manifest.size(2 * owned->length());
    if (shards == 0 || !size || !doubled) {
      return std::string();
    }
    // What doesn't grow with the prompt.
    const uint64_t fixed_bytes =
        2 * size->stored_bytes - std::min(2 * size->stored_bytes - 1, doubled->stored_bytes);
    const uint64_t checkpoint_bytes =
        std::ranges::count(manifest.tensors(), Role::State, &TensorSpec::role) > 0 ? fixed_bytes : 0;
    // To other readers of the format, it is an empty request.
    return fmt::format(R"("input_length": 0, "output_length": 0, "hash_ids": [], "put_length": {}, {}, )"
                       R"("new_tokens": {}, "row_bytes": {}, "checkpoint_bytes": {})",
                       owned->length(), describe("put_ids", namespace_name, manifest.id(), *owned),
                       owned->length() - reused_tokens,
                       shards * (stored_bytes - std::min(stored_bytes, checkpoint_bytes)),
                       shards * checkpoint_bytes);
  });
}

}  // namespace statecache::daemon
