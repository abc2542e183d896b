#include "client/pool.h"

#include <algorithm>
#include <cerrno>

namespace statecache::client {
namespace {

constexpr uint32_t kMinSpareConnections = 16;
constexpr ptrdiff_t kMaxReleasesAtOnce = 512;  // so that the frame fits in the socket's buffer
constexpr size_t kMaxWaitingOutcomes = 128;    // the same, for a frame each

bool is_spare(const std::unique_ptr<Connection>& connection) {
  return !connection->holds_leases();
}

}  // namespace

Pool::Pool(ClientOptions options)
    : options_(std::move(options)),
      route_(options_),
      max_spare_connections_(std::max(kMinSpareConnections, std::thread::hardware_concurrency())) {
  hello_.features = (route_.is_unix() ? protocol::kFeatureDescriptors | protocol::kFeatureRing : 0) |
                    protocol::kFeatureSharedDescriptors | protocol::kFeatureBlockBatches |
                    protocol::kFeatureFeedsAndHints | protocol::kFeaturePacking | protocol::kFeatureOutcomes |
                    protocol::kFeaturePutTerms;
  hello_.client_name = option_or_variable(options_.name, "STATECACHE_CLIENT_NAME");
  if (hello_.client_name.empty()) {
    hello_.client_name = util::printable(std::string_view(program_invocation_short_name).substr(0, 32));
  }
  hello_.namespace_name = option_or_variable(options_.namespace_name, "STATECACHE_NAMESPACE");
}

Result<std::unique_ptr<Connection>> Pool::open(const Deadline& deadline) const {
  return Connection::open(route_, hello_, deadline);
}

bool Pool::is_stale(const Connection& connection, const Error& error) const {
  if (error.code != ErrorCode::Refused) {
    return error.code == ErrorCode::Unavailable;
  }
  const auto token = route_.token();
  return token && *token != connection.credential();
}

std::unique_ptr<Connection> Pool::take_idle(Use use) {
  while (true) {
    std::unique_ptr<Connection> connection;
    {
      const auto lock = lock_process();
      if (idle_.empty()) {
        return nullptr;
      }
      // A timeout on a spare connection costs no one a lease. Puts keep to the rings that there are.
      const auto chosen = std::ranges::min_element(idle_, {}, [use](const auto& each) {
        return std::pair(!is_spare(each), each->has_ring() != (use == Use::Put));
      });
      connection = std::move(*chosen);
      idle_.erase(chosen);
    }
    if (connection->is_alive()) {
      return connection;
    }
  }
}

void Pool::forget_parents_messages() {
  if (std::exchange(messages_generation_, process_generation()) != process_generation()) {
    releases_.clear();
    outcomes_.clear();
  }
}

void Pool::give_back(std::unique_ptr<Connection> connection) noexcept {
  // A release that is lost only makes its lease last until it expires.
  (void)without_exceptions([&]() -> Status {
    while (connection != nullptr && connection->is_reusable()) {
      auto lock = lock_process();
      forget_parents_messages();
      if (!outcomes_.empty()) {
        const protocol::ReportOutcome outcome = outcomes_.front();
        outcomes_.pop_front();
        lock.unlock();
        if (connection->takes_outcomes()) {
          SC_TRY(connection->send(outcome, Deadline::now()));
        }
        continue;
      }
      if (releases_.empty()) {
        if (connection->holds_leases() || std::ranges::count_if(idle_, is_spare) < max_spare_connections_) {
          idle_.push_back(std::move(connection));
        }
        break;
      }
      if (releases_.size() > 1 && connection->takes_block_batches()) {
        const auto first = releases_.end() - std::min(std::ssize(releases_), kMaxReleasesAtOnce);
        const protocol::ReleaseAll release{{first, releases_.end()}};
        releases_.erase(first, releases_.end());
        lock.unlock();
        SC_TRY(connection->send(release, Deadline::now()));
        continue;
      }
      const protocol::Release release{releases_.back()};
      releases_.pop_back();
      lock.unlock();
      SC_TRY(connection->send(release, Deadline::now()));
    }
    return {};
  });
}

void Pool::release_leases(std::span<const LeaseId> leases) noexcept {
  (void)without_exceptions([&]() -> Status {
    {
      const auto lock = lock_process();
      forget_parents_messages();
      releases_.insert(releases_.end(), leases.begin(), leases.end());
    }
    give_back(take_idle(Use::Other));
    return {};
  });
}

void Pool::report(const protocol::ReportOutcome& outcome) noexcept {
  (void)without_exceptions([&]() -> Status {
    {
      const auto lock = lock_process();
      forget_parents_messages();
      if (outcomes_.size() < kMaxWaitingOutcomes) {
        outcomes_.push_back(outcome);
      }
    }
    give_back(take_idle(Use::Other));
    return {};
  });
}

Result<Channel> Channel::borrow(std::shared_ptr<Pool> pool, const Deadline& deadline, Use use) {
  // Starting a call that can't finish would only spoil a connection.
  SC_TRY(deadline.check("starting the call"));
  std::unique_ptr<Connection> connection = pool->take_idle(use);
  const bool was_idle = connection != nullptr;
  if (!was_idle) {
    SC_ASSIGN(connection, pool->open(deadline));
  }
  return Channel(std::move(pool), std::move(connection), was_idle);
}

Channel::~Channel() {
  if (connection_ != nullptr) {
    pool_->give_back(std::move(connection_));
  }
}

}  // namespace statecache::client
