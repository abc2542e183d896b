// A client's connections. The Client, its Hits and its Puts share one Pool, from any thread.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "client/connection.h"
#include "statecache/client.h"

namespace statecache::client {

enum class Use : uint8_t { Put, Other };

class Pool {
 public:
  explicit Pool(ClientOptions options);

  Deadline lookup_deadline(Timeout timeout) const {
    return Deadline(timeout.value_or(options_.lookup_timeout));
  }
  Deadline transfer_deadline(Timeout timeout) const {
    return Deadline(timeout.value_or(options_.transfer_timeout));
  }

  const std::string& address() const { return route_.address(); }

  // A new connection, which the pool doesn't keep.
  Result<std::unique_ptr<Connection>> open(const Deadline& deadline) const;

  // Never waits. If every connection is in use, the next one to come back carries the message.
  void release_leases(std::span<const LeaseId> leases) noexcept;
  // The same for an outcome, which is dropped if many wait.
  void report(const protocol::ReportOutcome& outcome) noexcept;

 private:
  friend class Channel;

  std::unique_ptr<Connection> take_idle(Use use);  // null if none is alive
  void give_back(std::unique_ptr<Connection> connection) noexcept;
  // After a fork, drops the releases and outcomes that the parent has yet to send.
  void forget_parents_messages();
  // Whether a new connection may succeed where this one, which lay idle, failed.
  bool is_stale(const Connection& connection, const Error& error) const;

  ClientOptions options_;
  Route route_;
  protocol::Hello hello_;
  const ptrdiff_t max_spare_connections_;  // those that hold leases are kept as well

  // Under lock_process().
  std::vector<std::unique_ptr<Connection>> idle_;
  std::vector<LeaseId> releases_;
  std::deque<protocol::ReportOutcome> outcomes_;
  uint64_t messages_generation_ = process_generation();
};

// A connection on loan, for one thread at a time. It goes back to the pool unless it is spoilt.
class Channel {
 public:
  static Result<Channel> borrow(std::shared_ptr<Pool> pool, const Deadline& deadline, Use use = Use::Other);
  Channel(Channel&&) noexcept = default;
  Channel& operator=(Channel&&) = delete;
  ~Channel();

  // As Connection::call. An idle connection can die unnoticed or outlive its token, and then its first
  // request is sent again on a new connection. No request that comes first changes the store.
  template <class Request>
  Result<typename Request::Reply> call(const Request& request, const Deadline& deadline,
                                       PassedFds* passed = nullptr) {
    auto reply = connection_->call(request, deadline, passed);
    if (std::exchange(was_idle_, false) && !reply && pool_->is_stale(*connection_, reply.error())) {
      SC_ASSIGN(connection_, pool_->open(deadline));
      if (passed != nullptr) {
        *passed = {};
      }
      return connection_->call(request, deadline, passed);
    }
    return reply;
  }

  // For a request that carries the manifest's JSON only if the daemon doesn't know its id.
  template <class Request>
  Result<typename Request::Reply> call_with_manifest(Request& request, const Manifest& manifest,
                                                     const Deadline& deadline) {
    auto reply = call(request, deadline);
    if (reply || reply.error().code != ErrorCode::UnknownManifest) {
      return reply;
    }
    request.manifest_json = manifest.to_json();
    return call(request, deadline);
  }

  Connection* operator->() const { return connection_.get(); }

 private:
  Channel(std::shared_ptr<Pool> pool, std::unique_ptr<Connection> connection, bool was_idle)
      : pool_(std::move(pool)), connection_(std::move(connection)), was_idle_(was_idle) {}

  std::shared_ptr<Pool> pool_;
  std::unique_ptr<Connection> connection_;
  bool was_idle_;
};

}  // namespace statecache::client
