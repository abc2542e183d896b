#include "llama/supervisor.h"

#include <unistd.h>

#include <thread>

#include "util/fail.h"
#include "util/log.h"
#include "util/try.h"

namespace statecache::proxy {
namespace {

using namespace std::chrono_literals;

constexpr auto kTick = 50ms;
constexpr int kTicksBetweenChecks = 20;
constexpr auto kLongestRestartDelay = 30s;
constexpr auto kExaminationInterval = 60s;

}  // namespace

Status Supervisor::run(const std::stop_token& stop) {
  for (int tick = 0; !stop.stop_requested(); tick = (tick + 1) % kTicksBetweenChecks) {
    if (settings_.command) {
      SC_TRY(keep_running());
    }
    if ((child_ || !settings_.command) && (tick == 0 || !pool_.status()[replica_].is_ready)) {
      watch();
    }
    std::this_thread::sleep_for(kTick);
  }
  child_.reset();
  return {};
}

Status Supervisor::keep_running() {
  if (child_ && child_->outcome()) {
    if (!was_ever_up_) {
      return util::fail(ErrorCode::Unavailable, "replica {} didn't start: {}", replica_, *child_->outcome());
    }
    withdraw(*child_->outcome());
    child_.reset();
    next_start_ = Clock::now() + restart_delay_;
    restart_delay_ = std::clamp<std::chrono::seconds>(2 * restart_delay_, 1s, kLongestRestartDelay);
  }
  if (child_ || Clock::now() < next_start_) {
    return {};
  }
  ::unlink(server_.address().c_str());
  // Files' times come from a clock that lags by up to a tick.
  started_ns_ = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch() - 10ms).count();
  auto child = Child::start(settings_.command->launch_line(server_.address(), server_.slot_directory()));
  if (!child && !was_ever_up_) {
    return child.error();
  }
  if (!child) {
    withdraw(child.error().message);
    next_start_ = Clock::now() + kLongestRestartDelay;
    return {};
  }
  child_ = *std::move(child);
  log::info("replica {} has pid {}", replica_, child_->pid());
  return {};
}

void Supervisor::withdraw(const std::string& cause) {
  pool_.withdraw(replica_);
  if (std::exchange(is_up_, false) || (last_report_.empty() && !settings_.command)) {
    last_report_ = fmt::format("replica {} is down: {}", replica_, cause);
    log::warning("{}", last_report_);
  }
}

void Supervisor::watch() {
  if (const Status healthy = server_.check_health(); !healthy) {
    withdraw(healthy.error().message);
    return;
  }
  was_ever_up_ = is_up_ = true;
  const ReplicaStatus status = pool_.status()[replica_];
  if (status.is_ready && (status.cache || status.busy_slots > 0 || Clock::now() < next_examination_)) {
    if (Clock::now() > next_start_ + 2 * kLongestRestartDelay) {
      restart_delay_ = 0s;
    }
    return;
  }
  pool_.withdraw(replica_, true);
  if (pool_.wait_until_unused(replica_, kTick)) {
    admit();
  }
}

// The server holds what the files were when it started.
bool Supervisor::has_loaded(const std::vector<FileDigest>& files) {
  bool are_older = true;
  for (const FileDigest& file : files) {
    // Having seen it before this start settles it, whatever its file system's clock says.
    are_older &= !earlier_files_.insert(file.stamp).second || file.changed_ns < started_ns_;
  }
  return are_older;
}

void Supervisor::admit() {
  const Result<ServerFacts> facts = server_.facts();
  Result<Examined> examined = facts ? examine(server_, *facts, settings_) : facts.error();
  if (examined && child_ && !has_loaded(examined->files)) {
    withdraw("its model changed after it started");
    child_.reset();
    return;
  }
  if (!examined && examined.error().code == ErrorCode::Unavailable) {
    withdraw(examined.error().message);
    return;
  }
  next_examination_ = Clock::now() + kExaminationInterval;
  if (examined) {
    const std::string id = to_hex(examined->translator.manifest().id());
    pool_.make_ready(replica_, std::make_shared<const Examined>(*std::move(examined)));
    last_report_ =
        fmt::format("replica {} is ready, with {} slots and manifest {}", replica_, facts->slots, id);
    log::info("{}", last_report_);
    return;
  }
  pool_.make_ready(replica_, nullptr);
  const std::string report = fmt::format("replica {} runs uncached: {}", replica_, examined.error().message);
  if (std::exchange(last_report_, report) != report) {
    log::warning("{}", report);
  }
}

}  // namespace statecache::proxy
