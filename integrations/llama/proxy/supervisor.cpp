#include "llama/proxy/supervisor.h"

#include <unistd.h>

#include <filesystem>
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
constexpr auto kHealthTime = 10s;

// A slot directory that fills up fails every save.
uint64_t ram_cache_bytes(const Examined& examined, const SlotDirectory& directory, size_t replicas) {
  std::error_code ignored;
  const uint64_t room = directory.links_to_memory
                            ? UINT64_MAX
                            : std::filesystem::space(directory.path, ignored).available / 2 / replicas;
  return std::min(examined.behaviour.cache_ram_bytes, room);
}

}  // namespace

Status Supervisor::run(const std::stop_token& stop) {
  for (int tick = 0; !stop.stop_requested(); tick = (tick + 1) % kTicksBetweenChecks) {
    if (!server_.is_upstream()) {
      SC_TRY(keep_running());
    }
    if ((child_ || server_.is_upstream()) && (tick == 0 || !pool_.status(replica_).is_ready)) {
      watch();
    }
    std::this_thread::sleep_for(kTick);
  }
  child_.reset();
  return {};
}

Status Supervisor::keep_running() {
  if (child_ && child_->outcome()) {
    const std::string outcome = *child_->outcome();
    if (!was_ever_up_ && obstacle_) {
      child_.reset();
      return util::fail(ErrorCode::Unavailable, "replica {} didn't start: {}", replica_, outcome);
    }
    restart(outcome);
    if (was_ever_up_) {
      obstacle_.reset();  // the program or its files may be others by now
      next_start_ = Clock::now() + restart_delay_;
      restart_delay_ = std::clamp<std::chrono::seconds>(2 * restart_delay_, 1s, kLongestRestartDelay);
    } else {
      obstacle_ = util::invalid("it doesn't start with --slot-save-path, --slots and --cache-ram 0");
    }
  }
  if (child_ || Clock::now() < next_start_) {
    return {};
  }
  Status started = start();
  if (!started && was_ever_up_) {
    withdraw(started.error().message);
    next_start_ = Clock::now() + kLongestRestartDelay;
    return {};
  }
  return started;
}

Status Supervisor::start() {
  ::unlink(server_.address().c_str());
  SC_ASSIGN(launch_.command, ServerCommand::parse(settings_.command));
  const ServerCommand& command = launch_.command;
  provenance_.note_start(command.possible_paths());
  const std::vector<std::string> line =
      obstacle_ ? command.plain_line(server_.address())
                : command.cached_line(server_.address(), server_.slot_directory().path);
  SC_ASSIGN(child_, Child::start(line, fmt::format("replica {}: ", replica_)));
  launch_.pid = child_->pid();
  has_checked_options_ = false;
  log::info("replica {} has pid {}", replica_, child_->pid());
  return {};
}

void Supervisor::restart(const std::string& cause) {
  withdraw(cause);
  child_.reset();
}

void Supervisor::withdraw(const std::string& cause) {
  pool_.withdraw(replica_);
  instance_.reset();
  if (std::exchange(is_up_, false) || (last_report_.empty() && server_.is_upstream())) {
    last_report_ = fmt::format("replica {} is down: {}", replica_, cause);
    log::warning("{}", last_report_);
  }
}

void Supervisor::watch() {
  if (const Result<Json> healthy = server_.get("/health", kHealthTime); !healthy) {
    withdraw(healthy.error().message);
    return;
  }
  was_ever_up_ = is_up_ = true;
  const ReplicaStatus status = pool_.status(replica_);
  if (status.is_ready && (status.admission.cache || child_ || !is_another_run())) {
    if (Clock::now() > next_start_ + 2 * kLongestRestartDelay) {
      restart_delay_ = 0s;
    }
    return;
  }
  pool_.withdraw(replica_, true);
  if (pool_.wait_until_unused(replica_, Clock::now() + kTick)) {
    admit();
  }
}

Status Supervisor::send_lora_scales(const Request& request) const {
  SC_ASSIGN(const Response answer, fetch(server_.address(), request, kCallTime));
  if (answer.status != 200) {
    return util::fail(ErrorCode::Refused, "it refuses the latest LoRA scales, with status {}", answer.status);
  }
  return {};
}

// A quick restart can fall between two checks of its health.
bool Supervisor::is_another_run() const {
  const Result<ServerFacts> facts = server_.facts();
  return facts && facts->instance != instance_;
}

void Supervisor::note_run(const std::string& instance) {
  if (std::exchange(instance_, instance) == instance) {
    return;
  }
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
  Result<Examined> examined = examine_server();
  if (!examined && examined.error().code == ErrorCode::Unavailable) {
    withdraw(examined.error().message);
    return;
  }
  if (!examined && child_ && !obstacle_) {
    // Files that changed under it call for a plain restart. Anything else would fail again.
    if (examined.error().code != ErrorCode::Busy) {
      obstacle_ = examined.error();
      is_up_ = false;  // so only the reason is logged, once it is back
    }
    restart(examined.error().message);
    return;
  }
  Admission admission{.takes_message_fields = takes_message_fields(server_), .lora_scales = scales};
  if (!examined) {
    report(fmt::format("replica {} runs uncached{}: {}", replica_, child_ ? ", with your flags alone" : "",
                       examined.error().message));
  } else {
    last_report_ = fmt::format("replica {} is ready, with {} slots and manifest {}", replica_,
                               examined->facts.slots, to_hex(examined->translator.manifest().id()));
    log::info("{}", last_report_);
    admission.ram_cache =
        std::make_shared<RamCache>(ram_cache_bytes(*examined, server_.slot_directory(), pool_.size()));
    admission.copies = std::make_shared<SlotCopies>();
    admission.cache = std::make_shared<const Examined>(*std::move(examined));
  }
  pool_.make_ready(replica_, std::move(admission));
}

Result<Examined> Supervisor::examine_server() {
  if (obstacle_) {
    return *obstacle_;
  }
  const Result<ServerFacts> facts = server_.facts();
  note_run(facts ? facts->instance : "");
  if (!facts) {
    return facts.error();
  }
  if (child_ && !std::exchange(has_checked_options_, true)) {
    SC_ASSIGN(const ServerCommand now, ServerCommand::parse(settings_.command));
    if (now != launch_.command) {
      return util::fail(ErrorCode::Busy, "a config.ini changed while it started");
    }
  }
  SC_ASSIGN(Examined examined, examine(server_, *facts, settings_, child_ ? &launch_ : nullptr));
  SC_TRY(provenance_.check(examined.files));
  return examined;
}

void Supervisor::report(const std::string& trouble) {
  if (std::exchange(last_report_, trouble) != trouble) {
    log::warning("{}", trouble);
  }
}

}  // namespace statecache::proxy
