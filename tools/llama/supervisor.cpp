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
constexpr auto kLoraScalesTime = 600s;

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
  provenance_.note_start(settings_.command->possible_paths());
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
  instance_.reset();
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

Status Supervisor::send_lora_scales(const Request& request) const {
  SC_ASSIGN(const Response answer, fetch(server_.address(), request, kLoraScalesTime));
  if (answer.status != 200) {
    return util::fail(ErrorCode::Refused, "it refuses the latest LoRA scales, with status {}", answer.status);
  }
  return {};
}

void Supervisor::note_run(const std::string& instance) {
  if (std::exchange(instance_, instance) == instance) {
    return;
  }
  aborts_on_repeat_.reset();
  if (!child_) {
    provenance_.note_upstream(listener_started_ns(server_.address()));
    (void)server_.overwrite_slots();  // an earlier proxy may have left salted state
  }
}

void Supervisor::admit() {
  const std::shared_ptr<const Request> scales = pool_.lora_scales();
  if (const Status sent = scales ? send_lora_scales(*scales) : Status(); !sent) {
    pool_.withdraw(replica_);
    report(fmt::format("replica {} is out of service: {}", replica_, sent.error().message));
    std::this_thread::sleep_for(kTick * kTicksBetweenChecks);
    return;
  }
  const Result<ServerFacts> facts = server_.facts();
  note_run(facts ? facts->instance : "");
  Result<Examined> examined = facts ? examine(server_, *facts, settings_) : facts.error();
  if (const Status loaded = examined ? provenance_.check(examined->files) : Status(); !loaded) {
    if (child_) {
      withdraw(loaded.error().message);
      child_.reset();
      return;
    }
    examined = loaded.error();
  }
  if (!examined && examined.error().code == ErrorCode::Unavailable) {
    withdraw(examined.error().message);
    return;
  }
  next_examination_ = Clock::now() + kExaminationInterval;
  if (examined) {
    const std::string id = to_hex(examined->translator.manifest().id());
    const bool aborts = has_fixed_state(examined->translator);
    pool_.make_ready(replica_, {std::make_shared<const Examined>(*std::move(examined)), aborts, scales});
    last_report_ =
        fmt::format("replica {} is ready, with {} slots and manifest {}", replica_, facts->slots, id);
    log::info("{}", last_report_);
    return;
  }
  if (!aborts_on_repeat_) {
    aborts_on_repeat_ = aborts_on_repeat(server_);
  }
  pool_.make_ready(replica_, {nullptr, *aborts_on_repeat_, scales});
  report(fmt::format("replica {} runs uncached: {}", replica_, examined.error().message));
}

void Supervisor::report(const std::string& trouble) {
  if (std::exchange(last_report_, trouble) != trouble) {
    log::warning("{}", trouble);
  }
}

}  // namespace statecache::proxy
