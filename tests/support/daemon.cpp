#include "support/daemon.h"

#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "statecache/admin.h"
#include "support/must.h"

namespace statecache::test {

Daemon::Daemon(DaemonOptions options) : options_(std::move(options)) {
  if (!options_.memory_capacity.empty()) {
    memory_.emplace("/dev/shm");
  }
  if (options_.started) {
    start();
  }
}

std::vector<std::string> Daemon::store_flags() const {
  std::vector<std::string> flags;
  for (const std::string& name : options_.disks) {
    flags.insert(flags.end(), {"--data-dir", disk(name)});
  }
  if (flags.empty()) {
    flags = {"--data-dir", data_dir()};
  }
  if (memory_) {
    flags.insert(flags.end(), {"--memory-dir", memory_dir(), "--memory-capacity", options_.memory_capacity});
  }
  return flags;
}

void Daemon::empty_memory() const {
  for (const auto& item : std::filesystem::directory_iterator(memory_dir())) {
    std::filesystem::remove_all(item);
  }
}

void Daemon::launch() {
  std::vector<std::string> arguments = store_flags();
  arguments.insert(arguments.begin(),
                   {options_.program, "--socket", socket(), "--admin-socket", admin_socket()});
  if (options_.tcp) {
    arguments.insert(arguments.end(), {"--listen", tcp_address_.empty() ? "127.0.0.1:0" : tcp_address_});
    arguments.emplace_back("--allow-insecure-listen");
  }
  arguments.insert(arguments.end(), options_.arguments.begin(), options_.arguments.end());
  process_.emplace(std::move(arguments), ProcessOptions{.environment = options_.environment});
}

void Daemon::start() {
  if (!try_start()) {
    throw std::runtime_error("statecached didn't start; it said: " + process().errors());
  }
}

bool Daemon::try_start() {
  launch();
  const auto answers = [&] { return admin_command("status", {.socket = admin_socket()}).has_value(); };
  if (!eventually([&] { return !process().is_running() || answers(); }) || !process().is_running()) {
    return false;
  }
  if (options_.tcp) {
    tcp_address_ = nlohmann::json::parse(admin("status")).at("listen").get<std::string>();
  }
  return true;
}

ProcessResult Daemon::stop() {
  process().signal(SIGTERM);
  return process().wait();
}

void Daemon::kill() {
  process().signal(SIGKILL);
  process().wait();
}

void Daemon::pause() {
  process().signal(SIGSTOP);
  siginfo_t info{};
  ::waitid(P_PID, static_cast<id_t>(process().pid()), &info, WSTOPPED | WEXITED | WNOWAIT);
}

void Daemon::resume() {
  process().signal(SIGCONT);
}

ClientOptions Daemon::client_options(std::string address) {
  return {.address = std::move(address), .namespace_name = "default", .lookup_timeout = kPatience};
}

std::string Daemon::admin(std::string_view line) const {
  return must(admin_command(line, {.socket = admin_socket()}));
}

uint64_t Daemon::stat(std::string_view name) const {
  return nlohmann::json::parse(admin("stats")).at(std::string(name)).get<uint64_t>();
}

}  // namespace statecache::test
