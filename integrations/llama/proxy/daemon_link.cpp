#include "llama/proxy/daemon_link.h"

#include <algorithm>

#include "util/log.h"
#include "util/sha256.h"
#include "util/try.h"

namespace statecache::proxy {
namespace {

using namespace std::chrono_literals;

constexpr auto kQuietTime = 10s;  // between two warnings
constexpr auto kCheckInterval = 5s;
constexpr uint64_t kSlowestReadBytesPerMs = 50'000;
constexpr uint32_t kReadThreads = 2;
constexpr size_t kMaxUploads = 256;
constexpr uint64_t kMaxQueuedBytes = uint64_t{4} << 30;  // or one file of any size

// A request's own LoRA scales go into the salt, because the daemon keeps only so many manifests. No client
// can give such a salt, since it isn't UTF-8.
std::string stored_salt(const Examined& cache, const std::string& salt, const std::string& scales) {
  return scales.empty()
             ? salt
             : "\xff" + to_hex(util::Sha256().field(cache.loras_digest).field(scales).field(salt).finish());
}

}  // namespace

DaemonLink::DaemonLink(const ClientOptions& options, size_t replicas, Counters& counters)
    : counters_(counters), lookup_timeout_(options.lookup_timeout) {
  for (size_t replica = 0; replica < replicas; ++replica) {
    ClientOptions own = options;
    own.name += replicas > 1 ? fmt::format("-{}", replica) : "";
    clients_.emplace_back(own);
  }
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

void DaemonLink::watch(const std::shared_ptr<const Examined>& cache) {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(watched_, cache)) {
    changed_.notify_all();
  }
}

void DaemonLink::note_fault(const Error& error) {
  if (error.code == ErrorCode::DeadlineExceeded || error.code == ErrorCode::Unavailable) {
    is_up_ = false;
    is_stalled_ = error.code == ErrorCode::DeadlineExceeded;
  }
}

void DaemonLink::report(std::string_view action, const Error& error) {
  if (const Clock::time_point now = Clock::now(); now >= quiet_until_.load()) {
    quiet_until_ = now + kQuietTime;
    log::warning("{} failed: {}", action, error.message);
  }
}

std::optional<Hit> DaemonLink::look_up(size_t replica, const Examined& cache, const Query& query,
                                       uint64_t request) {
  if (is_stalled_) {
    return std::nullopt;
  }
  Prompt prompt = query.prompt;
  prompt.salt = stored_salt(cache, prompt.salt, cache.scales_of(query.lora));
  Result<Hit> hit = clients_[replica].lookup(cache.translator.manifest(), prompt,
                                             {.max_tokens = prompt.length() - 1, .request = request});
  if (!hit) {
    note_fault(hit.error());
    report("a lookup", hit.error());
    return std::nullopt;
  }
  is_up_ = true;
  return *std::move(hit);
}

Status DaemonLink::read(const Hit& hit, const Examined& cache, const Query& query, SlotFile& file) const {
  SC_ASSIGN(const auto state, file.create(cache.translator.state_bytes(hit.tokens())));
  const auto timeout = lookup_timeout_ + std::chrono::milliseconds(state.size() / kSlowestReadBytesPerMs);
  return cache.translator.join(hit, query.prompt, state, kReadThreads, timeout);
}

void DaemonLink::send_outcome(size_t replica, const Examined& cache, const Outcome& outcome) const {
  clients_[replica].report(cache.translator.manifest(), outcome);
}

void DaemonLink::put(size_t replica, std::shared_ptr<const Examined> cache, SavedSlot saved,
                     std::vector<uint64_t> lengths) {
  const uint64_t bytes = saved.file->content().size();
  const std::lock_guard lock(mutex_);
  if (!uploads_.empty() && (uploads_.size() >= kMaxUploads || queued_bytes_ + bytes > kMaxQueuedBytes)) {
    ++counters_.dropped_puts;
    ++counters_.failed_saves;
    return;
  }
  queued_bytes_ += bytes;
  uploads_.push_back({replica, std::move(cache), std::move(saved), std::move(lengths)});
  changed_.notify_all();
}

uint64_t DaemonLink::queued_puts() {
  const std::lock_guard lock(mutex_);
  return uploads_.size();
}

void DaemonLink::drain(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [&] { return uploads_.empty(); });
}

Status DaemonLink::upload(const Upload& upload) {
  const Client& client = clients_[upload.replica];
  const llama::Translator& translator = upload.cache->translator;
  const SlotContent& content = upload.saved.content;
  for (const uint64_t length : upload.lengths) {
    Prompt prompt(Tokens(content.tokens.begin(), content.tokens.begin() + static_cast<ptrdiff_t>(length)));
    prompt.salt = stored_salt(*upload.cache, content.salt, content.scales.value_or(""));
    SC_ASSIGN(const Match match, client.probe(translator.manifest(), prompt));
    if (match.tokens == length || length <= content.lossy_tokens) {
      continue;
    }
    SC_ASSIGN(const llama::Sequence sequence,
              translator.split_at(upload.saved.file->content(), length,
                                  std::max(match.tokens, content.lossy_tokens)));
    SC_TRY(client.put(translator.manifest(), prompt, sequence.sources,
                      {.time_to_live = content.terms.time_to_live, .user_salt = content.terms.user_salt}));
    ++counters_.stored_puts;
  }
  return {};
}

void DaemonLink::run(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, stop, [&] { return watched_ || !uploads_.empty(); });
  while (!stop.stop_requested()) {
    if (uploads_.empty()) {
      const std::shared_ptr<const Examined> cache = watched_;
      lock.unlock();
      spare_file_.drop_if_old();
      if (cache) {
        const Result<Match> answer = clients_.front().probe(cache->translator.manifest(), Prompt({0}));
        is_up_ = answer.has_value();
        is_stalled_ = !answer && answer.error().code == ErrorCode::DeadlineExceeded;
      }
      lock.lock();
    } else {
      Upload next = std::move(uploads_.front());
      const uint64_t bytes = next.saved.file->content().size();
      lock.unlock();
      if (const Status uploaded = upload(std::exchange(next, {}))) {
        ++counters_.saves;
      } else {
        const ErrorCode code = uploaded.error().code;
        ++(code == ErrorCode::Refused || code == ErrorCode::NoSpace ? counters_.refused_puts
                                                                    : counters_.failed_puts);
        ++counters_.failed_saves;
        note_fault(uploaded.error());
        report("a save", uploaded.error());
      }
      lock.lock();
      queued_bytes_ -= bytes;
      uploads_.pop_front();
      changed_.notify_all();
    }
    changed_.wait_for(lock, stop, kCheckInterval, [&] { return !uploads_.empty(); });
  }
}

}  // namespace statecache::proxy
