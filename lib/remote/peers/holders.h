// The other daemons, as a puller knows them: their addresses, idle connections to them, and which have lately
// failed. Thread-safe.
#pragma once

#include <list>

#include "client/connection.h"
#include "remote/peers/directory.h"

namespace statecache::peers {

class Holders {
 public:
  using ConnectionPtr = std::unique_ptr<client::Connection>;

  // One namespace on one holder.
  struct Source {
    HolderId holder;
    std::string namespace_name;

    auto operator<=>(const Source&) const = default;
  };

  // It borrows the directory.
  Holders(const Settings& settings, Directory& directory);

  // Asks the directory for those that it hasn't heard from lately. Gives those that are gone.
  Result<std::vector<HolderId>> locate(std::span<const HolderId> holders, const Deadline& deadline);
  // False unless it was located within the allowed networks, and also for a while after a failure.
  bool is_worth_asking(const Source& source) const;

  Result<ConnectionPtr> connect(const Source& source, const Deadline& deadline);
  void give_back(const Source& source, ConnectionPtr connection);
  void note_success(const Source& source);
  void note_failure(const Source& source, const Error& cause);

  // Closes connections, and forgets holders, that haven't been used for long.
  void expire();
  // The latest, while it is recent.
  std::string failure() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Located {
    std::string address;
    Clock::time_point heard_at;
  };
  struct Pause {
    std::chrono::milliseconds length{};
    Clock::time_point end;
  };
  struct Idle {
    Source source;
    ConnectionPtr connection;
    Clock::time_point since;
  };

  void show_failure(const std::string& text);
  ConnectionPtr take_idle(const Source& source);

  const Settings settings_;
  Directory& directory_;
  const client::TlsConnector tls_;

  mutable util::Mutex mutex_;
  std::map<HolderId, Located> located_ SC_GUARDED_BY(mutex_);
  std::map<Source, Pause> pauses_ SC_GUARDED_BY(mutex_);
  std::list<Idle> idle_ SC_GUARDED_BY(mutex_);  // the latest first
  std::string failure_ SC_GUARDED_BY(mutex_);
  Clock::time_point failure_ends_ SC_GUARDED_BY(mutex_);
};

}  // namespace statecache::peers
