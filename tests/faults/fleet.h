// Turns everything on for a daemon under test: memory, three disks, tenants, a bucket, and a peer that is
// never harmed. The suite provides the bucket and the peers' directory. Failures throw.
#pragma once

#include "faults/faulty_disk.h"

namespace statecache::test {

class Fleet {
 public:
  static constexpr const char* kSecondTenant = "clearable";

  // For the daemon under test. The capacity is that of each disk.
  static DaemonOptions options(const std::string& capacity, const std::string& memory_capacity);

  // The daemon joins at its next start. No other fleet shares this one's state.
  explicit Fleet(Daemon& daemon, const std::string& second_tenants_quota = "1G");

  // With the tenant's token. Any thread may call this.
  Client client(const std::string& address, const std::string& tenant = "default") const;
  Daemon& peer() { return peer_; }
  // Waits until the peer has uploaded and announced all that it holds.
  void settle_peer() const;

 private:
  TempDir files_;
  Daemon peer_{{.tcp = true, .started = false}};
};

// While this exists, the daemon answers lookups from its own store alone, and refuses puts.
class LocalLookups {
 public:
  explicit LocalLookups(const Daemon& daemon) : daemon_(daemon) { order(daemon_, "drain"); }
  LocalLookups(const LocalLookups&) = delete;
  LocalLookups& operator=(const LocalLookups&) = delete;
  ~LocalLookups();

 private:
  const Daemon& daemon_;
};

}  // namespace statecache::test
