// The real statecached, on a temporary directory of its own. Failures throw. For one thread at a time.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "statecache/client.h"
#include "support/process.h"

namespace statecache::test {

struct DaemonOptions {
  bool tcp = false;  // also listen on a free loopback port, which a restart keeps
  std::vector<std::string> arguments;
  std::vector<std::string> environment;
  std::string program = program_path("statecached");
  bool started = true;
  std::vector<std::string> disks;  // names within data_dir(); none means data_dir() itself
  std::string memory_capacity;     // of a memory tier in memory_dir()
};

class Daemon {
 public:
  // Returns once it answers. The destructor kills it.
  explicit Daemon(DaemonOptions options = {});

  void start();
  bool try_start();                              // false if it exits instead
  void launch();                                 // without waiting for it
  DaemonOptions& options() { return options_; }  // for the next start
  ProcessResult stop();                          // SIGTERM
  void kill();                                   // SIGKILL, which leaves its sockets behind
  void pause();                                  // SIGSTOP, and waits until every thread has stopped
  void resume();

  const TempDir& dir() const { return dir_; }
  std::string data_dir() const { return dir_.path("data"); }
  std::string disk(std::string_view name) const { return data_dir() + "/" + std::string(name); }
  std::string memory_dir() const { return memory_.value().path(); }
  std::vector<std::string> store_flags() const;  // those that name its directories
  void empty_memory() const;                     // as a reboot does
  std::string socket() const { return dir_.path("data.sock"); }
  std::string admin_socket() const { return dir_.path("admin.sock"); }
  const std::string& tcp_address() const { return tcp_address_; }
  Process& process() { return process_.value(); }

  Client client() const { return Client(client_options(socket())); }
  static ClientOptions client_options(std::string address);  // with timeouts that suit a busy machine

  std::string admin(std::string_view line) const;  // the JSON answer
  uint64_t stat(std::string_view name) const;      // a number from `stats`
  std::vector<std::string> block_files() const { return files_under(data_dir() + "/blocks"); }

 private:
  DaemonOptions options_;
  TempDir dir_;
  std::optional<TempDir> memory_;
  std::string tcp_address_;
  std::optional<Process> process_;
};

}  // namespace statecache::test
