#include "daemon/serve.h"

#include <fmt/ranges.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>

#include <csignal>
#include <future>

#include "daemon/server/servers.h"
#include "daemon/server/sockets.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::daemon {
namespace {

using namespace std::chrono_literals;

// Keeps the signals for the main thread to wait for.
class Signals {
 public:
  Signals() {
    std::signal(SIGPIPE, SIG_IGN);
    std::signal(SIGXFSZ, SIG_IGN);
    ::sigemptyset(&set_);
    for (const int number : {SIGTERM, SIGINT, SIGHUP}) {
      ::sigaddset(&set_, number);
    }
    ::pthread_sigmask(SIG_BLOCK, &set_, nullptr);
  }

  // 0 if none came in that time.
  int wait(std::chrono::microseconds time) const {
    const timespec limit{time / 1s, (time % 1s) / 1ns};
    return std::max(0, ::sigtimedwait(&set_, nullptr, &limit));
  }

 private:
  sigset_t set_{};
};

void raise_descriptor_limit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &limit);
  }
}

// Rebuilding an index can take minutes. The service manager hears that it goes on, and it can be stopped.
Result<std::unique_ptr<store::Store>> open_store(const Config& config, const Signals& signals) {
  if (config.directories.disks.front().starts_with(fallback_data_parent() + "/")) {
    SC_TRY(make_private_dir(fallback_data_parent()));
  }
  auto opening = std::async(std::launch::async, [&] {
    return store::Store::open({config.directories, config.store});
  });
  while (opening.wait_for(250ms) != std::future_status::ready) {
    ::sd_notify(0, "EXTEND_TIMEOUT_USEC=10000000\nSTATUS=Opening the store");
    if (const int number = signals.wait(0s); number == SIGTERM || number == SIGINT) {
      log::info("stopped while opening the store");
      std::_Exit(0);  // the store is made to survive that
    }
  }
  return opening.get();
}

void run_until_stopped(Service& service, const Signals& signals,
                       std::span<const std::unique_ptr<Server>> servers) {
  uint64_t watchdog_us = 0;
  const bool has_watchdog = ::sd_watchdog_enabled(0, &watchdog_us) > 0;
  std::future<void> reloading;  // apart from this thread, since a lower capacity takes a while
  bool must_reload = false;
  while (true) {
    if (must_reload && (!reloading.valid() || reloading.wait_for(0s) == std::future_status::ready)) {
      must_reload = false;
      reloading = std::async(std::launch::async, [&] { (void)service.reload(); });
    }
    const std::chrono::microseconds interval = has_watchdog ? std::chrono::microseconds(watchdog_us / 4) : 1h;
    const int number =
        signals.wait(must_reload ? std::min<std::chrono::microseconds>(interval, 50ms) : interval);
    if (number == SIGTERM || number == SIGINT) {
      return;
    }
    must_reload |= number == SIGHUP;
    if (has_watchdog && std::ranges::all_of(servers, &Server::is_responsive)) {
      service.store().stats();  // it needs the store's lock, so a deadlock stops the pings
      ::sd_notify(0, "WATCHDOG=1");
    }
  }
}

}  // namespace

Status serve(const ConfigSources& sources, const Config& config) {
  ::umask(0077);  // the store holds prompts
  raise_descriptor_limit();
  const Signals signals;
  SC_ASSIGN(const std::unique_ptr<TlsIdentity> tls, TlsIdentity::load(config));
  SC_TRY(remote::check_settings(config.tier));
  SC_ASSIGN(Sockets sockets, Sockets::prepare(config));

  // In this order, so that the servers end before what they use.
  std::optional<Service> service;
  std::atomic<Service*> opened = nullptr;
  std::vector<std::unique_ptr<Server>> servers;
  if (!sockets.http.empty()) {
    servers.push_back(serve_http(opened, sockets.http));
  }
  SC_ASSIGN(auto store, open_store(config, signals));
  std::unique_ptr<remote::Tier> tier;
  if (config.tier.is_on()) {
    SC_ASSIGN(tier, remote::Tier::open(config.tier, *store));
  }
  SC_TRY(sockets.open(config));
  const Addresses addresses = sockets.addresses();
  if (tier != nullptr) {
    SC_TRY(tier->announce(addresses.listen));
  }
  service.emplace(sources, config, std::move(store), std::move(tier), addresses);
  SC_TRY(service->follow_trace_file(config));
  servers.push_back(serve_data(*service, sockets.data, tls.get()));
  servers.push_back(serve_admin(*service, sockets.admin));
  opened = &*service;

  log::info("statecached {} is serving {} with a capacity of {}", STATECACHE_VERSION,
            util::printable(fmt::to_string(fmt::join(config.directories.disks, ", "))),
            util::format_bytes(config.store.capacity_bytes));
  if (const store::VolumeStats last = service->store().stats().volumes.back(); last.is_memory) {
    log::info("puts land in {} of memory, at {}", util::format_bytes(last.capacity_bytes),
              util::printable(last.path));
    if (last.used_bytes + last.free_bytes < last.capacity_bytes) {
      log::warning("that tmpfs has only {} free, so the memory tier stays smaller",
                   util::format_bytes(last.free_bytes));
    }
  }
  log::info("engines connect to {}{}, and operators to {}", util::printable(addresses.socket),
            addresses.listen.empty() ? "" : (tls ? " or tls://" : " or ") + addresses.listen,
            util::printable(addresses.admin_socket));
  if (!addresses.metrics_listen.empty()) {
    log::info("metrics are at http://{}/metrics", addresses.metrics_listen);
  }
  ::sd_notify(0, "READY=1\nSTATUS=Serving");
  run_until_stopped(*service, signals, servers);

  log::info("stopping");
  ::sd_notify(0, "STOPPING=1");
  if (config.store.memory_bytes > 0) {
    const std::chrono::microseconds needed = service->config()->store.memory_save_time + 1min;
    ::sd_notify(0, fmt::format("EXTEND_TIMEOUT_USEC={}", needed.count()).c_str());
  }
  service->store().interrupt();
  if (service->tier() != nullptr) {
    service->tier()->interrupt();
  }
  servers.clear();
  service.reset();
  log::info("stopped");
  return {};
}

}  // namespace statecache::daemon
