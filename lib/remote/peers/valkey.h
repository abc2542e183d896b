// A client of one Valkey server, or of a cluster. Thread-safe. Every call ends by its deadline.
#pragma once

#include <atomic>
#include <map>

#include "client/socket.h"
#include "client/tls_connector.h"
#include "remote/peers/resp.h"
#include "remote/peers/settings.h"
#include "util/mutex.h"

namespace statecache::peers {

using client::Deadline;

class Valkey {
 public:
  struct Counters {
    std::atomic<uint64_t> commands = 0;
    std::atomic<uint64_t> sent_bytes = 0;
    std::atomic<uint64_t> received_bytes = 0;
  };

  explicit Valkey(const Settings& settings);

  // Gives a reply for each command, in one round trip unless a cluster has moved a key. A command that was
  // refused has an Error as its reply.
  Result<std::vector<Value>> run(std::span<const Command> commands, const Deadline& deadline);

  const Counters& counters() const { return counters_; }

 private:
  static constexpr size_t kMaxIdleSockets = 256;

  using Servers = std::map<uint16_t, std::string>;  // by the last slot of each range

  Result<client::Socket> connect(const std::string& address, const Deadline& deadline);
  Status send(client::Socket& socket, std::span<const Command* const> commands, const Deadline& deadline);
  Result<std::vector<Value>> receive(client::Socket& socket, size_t count, const Deadline& deadline);
  Result<std::vector<Value>> run_on(const Servers& servers, std::span<const Command> commands,
                                    const Deadline& deadline);
  // Asks one of those that it knows, and another at the next call.
  Result<Servers> find_servers(const Deadline& deadline);

  const DirectoryUrl url_;
  const std::string address_;
  const Networks networks_;
  const client::TlsConnector tls_;
  Counters counters_;
  std::atomic<bool> has_failed_ = false;  // so another server may have taken the place of one
  std::atomic<size_t> searches_ = 0;
  util::Guarded<std::shared_ptr<const Servers>> servers_{
      std::make_shared<const Servers>()};  // none: the URL's
  util::Guarded<std::multimap<std::string, client::Socket>> idle_;
};

// Fails for an Error, with its text.
Status check_reply(const Value& reply);

}  // namespace statecache::peers
