#include "daemon/service.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "daemon/config/listen_policy.h"
#include "daemon/logging.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::daemon {

Service::Service(ConfigSources sources, Config config, std::unique_ptr<store::Store> store,
                 std::unique_ptr<remote::Tier> tier, Addresses addresses)
    : sources_(std::move(sources)),
      store_(std::move(store)),
      tier_(std::move(tier)),
      addresses_(std::move(addresses)),
      config_(std::make_shared<const Config>(std::move(config))) {}

std::shared_ptr<const Config> Service::config() const {
  const std::lock_guard lock(mutex_);
  return config_;
}

std::shared_ptr<TraceRecorder> Service::trace() const {
  const std::lock_guard lock(mutex_);
  return trace_;
}

Status Service::follow_trace_file(const Config& config) {
  std::shared_ptr<TraceRecorder> trace;
  if (!config.trace_file.empty()) {
    SC_ASSIGN(trace, TraceRecorder::open(config.trace_file));
  }
  const std::lock_guard lock(mutex_);
  trace_.swap(trace);
  return {};
}

Status Service::adopt(Config config) {
  const std::shared_ptr<const Config> old = this->config();
  SC_TRY(complete_config(config));
  SC_TRY(addresses_.exposed.empty() ? Status() : check_listen_policy(config, addresses_.exposed));
  if (config.store.capacity_bytes != old->store.capacity_bytes) {
    ledger_.save();  // its estimate for other sizes starts anew
  }
  SC_TRY(store_->configure(config.store));
  if (const Status followed = config.trace_file == old->trace_file ? Status() : follow_trace_file(config);
      !followed) {
    (void)store_->configure(old->store);
    return followed;
  }
  configure_logging(config);
  if (config.grants.empty() && !old->grants.empty()) {
    log::warning("the config has no namespaces any more, so every client can use every namespace");
  }
  const std::lock_guard lock(mutex_);
  config_ = std::make_shared<const Config>(std::move(config));
  return {};
}

Result<Reloaded> Service::reload_sources() {
  const std::lock_guard change_lock(change_mutex_);
  SC_ASSIGN(const Config loaded, load_config(sources_));
  Config next = *config();
  Reloaded reloaded;
  for (const Setting& setting : settings()) {
    const std::string value = setting.print(loaded);
    const bool differs = value != setting.print(next);
    if (setting.change == Setting::Change::AtStart) {
      if (differs) {
        reloaded.needs_restart.emplace_back(setting.key);
      }
      continue;
    }
    const auto origin = loaded.origins.find(setting.key);
    SC_TRY(apply_setting(setting, setting.key, value,
                         origin == loaded.origins.end() ? "default" : origin->second, next));
    if (differs) {
      reloaded.changed.emplace_back(setting.key);
    }
  }
  if (next.grants != loaded.grants || next.store.namespaces != loaded.store.namespaces) {
    next.grants = loaded.grants;
    next.store.namespaces = loaded.store.namespaces;
    reloaded.changed.emplace_back("namespaces");
  }
  SC_TRY(adopt(std::move(next)));
  return reloaded;
}

Result<Reloaded> Service::reload() {
  auto reloaded = reload_sources();
  if (!reloaded) {
    ++failed_reloads;
    const Error error =
        util::fail(reloaded.error().code, "the reload failed, and the old settings are kept: {}",
                   reloaded.error().message);
    log::error("{}", error.message);
    return error;
  }
  log::info("reloaded the settings; changed: {}",
            reloaded->changed.empty() ? "none" : fmt::to_string(fmt::join(reloaded->changed, ", ")));
  if (!reloaded->needs_restart.empty()) {
    log::warning("these change only at a restart: {}",
                 fmt::to_string(fmt::join(reloaded->needs_restart, ", ")));
  }
  return reloaded;
}

Result<const Setting*> Service::set(std::string_view key, std::string_view text) {
  SC_ASSIGN(const Setting* setting, find_setting(key));
  if (setting->change == Setting::Change::AtStart) {
    return util::invalid("{} changes only at a restart", setting->key);
  }
  const std::lock_guard change_lock(change_mutex_);
  Config next = *config();
  SC_TRY(apply_setting(*setting, setting->key, text, "set", next));
  SC_TRY(adopt(next));
  log::info("set {} to {}", setting->key, setting->print(next));
  return setting;
}

void Service::run_job(std::string_view command, const std::function<void(const store::Progress&)>& work) {
  std::unique_lock lock(mutex_);
  const auto job = jobs_.insert(jobs_.end(), {std::string(command)});
  lock.unlock();
  work([&](uint64_t done, uint64_t total) {
    const std::lock_guard progress_lock(mutex_);
    job->done_bytes = done;
    job->total_bytes = total;
  });
  lock.lock();
  jobs_.erase(job);
}

std::vector<Job> Service::jobs() const {
  const std::lock_guard lock(mutex_);
  return {jobs_.begin(), jobs_.end()};
}

}  // namespace statecache::daemon
