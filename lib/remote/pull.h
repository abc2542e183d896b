// Moves one hit from one peer into the store, over a few connections. For one thread at a time.
#pragma once

#include "remote/exports.h"
#include "remote/peers/holders.h"
#include "store/transfer/importer.h"

namespace statecache::remote {

constexpr size_t kPullWidth = 4;  // connections

// Where the blocks of one manifest or one key go. It borrows both.
struct Destination {
  const View* view = nullptr;
  store::Import* import = nullptr;
};

class Pull {
 public:
  // What the pulls of one daemon share. It borrows them all.
  struct Context {
    peers::Holders& holders;
    ClearLog& clears;
    std::atomic<bool> is_stopping = false;
    std::atomic<uint64_t> pulled_bytes = 0;
  };

  enum class Outcome : uint8_t {
    Pulled,
    Nothing,  // that is of use
    Busy,
    Failed,  // by the peer's fault; some may have arrived
  };

  // It borrows the context and the destinations, which are in the order of the request's manifests or keys.
  Pull(Context& context, peers::Holders::Source source, std::span<const Destination> destinations)
      : context_(context), source_(std::move(source)), destinations_(destinations) {}

  // The peer must say what it has within `timeout`. An error is this daemon's own, such as a full store.
  Result<Outcome> run(const protocol::OpenExport& request, std::chrono::milliseconds timeout);

 private:
  using ConnectionPtr = peers::Holders::ConnectionPtr;

  struct Received {
    std::vector<std::pair<const Destination*, std::unique_ptr<store::IncomingFiles>>> files;
    int64_t last_used_us = 0;
  };

  Status move_batches(size_t width);
  Status move_batch(uint32_t batch);
  Result<Received> receive_batch(client::Connection& connection, uint32_t batch);
  Status receive_files(client::Connection& connection, store::IncomingFiles& files,
                       const peers::Deadline& deadline);
  Status place_in_turn(uint32_t batch, Result<Received> received);
  // Notes that the peer is at fault, and gives the error back.
  Error blame(Error error);
  void close();

  Context& context_;
  const peers::Holders::Source source_;
  const std::span<const Destination> destinations_;
  const peers::Deadline deadline_{kMaxExportTime};
  protocol::Export export_;
  const client::Connection* opener_ = nullptr;  // the export ends with this connection

  // For the threads that move batches.
  util::Mutex mutex_;
  util::CondVar turn_;
  std::vector<ConnectionPtr> idle_ SC_GUARDED_BY(mutex_);
  uint32_t placed_batches_ SC_GUARDED_BY(mutex_) = 0;
  Status stopped_by_ SC_GUARDED_BY(mutex_);
  std::optional<Error> peer_fault_ SC_GUARDED_BY(mutex_);
  std::optional<uint32_t> damaged_batch_ SC_GUARDED_BY(mutex_);
};

}  // namespace statecache::remote
