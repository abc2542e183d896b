// The hits that other daemons are reading from this one. Thread-safe, and any call may wait for the disk.
//
// Only a few are open at once. The other daemons are told to try again, and by then the first have the hit
// too.
#pragma once

#include "protocol/messages.h"
#include "remote/clears/clear_log.h"
#include "remote/peers/announcer.h"
#include "remote/results.h"
#include "store/transfer/hit_export.h"

namespace statecache::remote {

constexpr std::chrono::minutes kMaxExportTime{10};

// Two daemons have the same proof if they have the secret, and have applied the same clears and evictions to
// those scopes. So removed state never comes back from a daemon that hasn't heard yet.
Digest proof_of(const peers::FleetKey& key, std::span<const View> views);

// How long moving that many bytes between daemons may take.
std::chrono::milliseconds transfer_time_of(uint64_t bytes);

class Exports {
 public:
  struct Batch {
    protocol::ExportBatch message;
    std::vector<store::HitExport::Block> blocks;  // for their files and runs
    uint64_t bytes = 0;
  };

  // It borrows them all.
  Exports(const peers::FleetKey& key, const ClearLog& clears, store::HitExporter& store,
          peers::Announcer& announcer)
      : key_(key), clears_(clears), store_(store), announcer_(announcer) {}

  // It ends the connection's last one. Fails with Busy at `max_open`, and with Refused for another proof.
  Result<protocol::Export> open(const store::Caller& caller, protocol::OpenExport request, size_t max_open);
  Result<Batch> read(const store::Caller& caller, const protocol::ReadExport& request);
  // Ends the one that the connection opened, if any.
  void close(const store::Caller& caller, std::optional<uint32_t> damaged_batch = std::nullopt);
  // Ends those whose reader has stalled.
  void expire();

  void report(PeerStats& stats) const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Open {
    store::LeaseId id{};
    std::string namespace_name;
    std::shared_ptr<const store::HitExport> hit;  // null while it is being looked up
    Clock::time_point opened_at;
    Clock::time_point expires_at;
  };

  Status check_proof(const store::Caller& caller, const protocol::OpenExport& request) const;
  Result<store::HitExport> find_hit(const store::Caller& caller, protocol::OpenExport request);
  // Gives its hit, and keeps it open for that long. Null if it has ended.
  std::shared_ptr<const store::HitExport> keep_open(const store::Caller& caller, const store::LeaseId& id,
                                                    Clock::duration time);

  const peers::FleetKey& key_;
  const ClearLog& clears_;
  store::HitExporter& store_;
  peers::Announcer& announcer_;
  util::Guarded<std::map<uint64_t, Open>> open_;  // by connection
  std::atomic<uint64_t> served_hits_ = 0;
  std::atomic<uint64_t> served_bytes_ = 0;
  std::atomic<uint64_t> busy_answers_ = 0;
};

}  // namespace statecache::remote
