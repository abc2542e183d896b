#include "remote/peers/holders.h"

#include <boost/algorithm/string/replace.hpp>

#include "protocol/address.h"
#include "protocol/credential_file.h"
#include "util/log.h"

namespace statecache::peers {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxIdleConnections = 64;
constexpr size_t kMaxPauses = 16384;
constexpr auto kIdleTime = 60s;
constexpr std::chrono::milliseconds kFirstPause = 1s;
constexpr std::chrono::milliseconds kLongestPause = 60s;
constexpr auto kFailureShownTime = 60s;  // and no other is logged meanwhile

}  // namespace

Holders::Holders(const Settings& settings, Directory& directory)
    : settings_(settings),
      directory_(directory),
      tls_(settings.ca.empty() ? settings.client_ca : settings.ca, settings.certificate, settings.key) {}

Result<std::vector<HolderId>> Holders::locate(std::span<const HolderId> holders, const Deadline& deadline) {
  std::vector<HolderId> unknown;
  {
    const util::MutexLock lock(mutex_);
    for (const HolderId& holder : holders) {
      const auto found = located_.find(holder);
      if (found == located_.end() || Clock::now() > found->second.heard_at + kAddressLife) {
        unknown.push_back(holder);
      }
    }
  }
  SC_ASSIGN(const std::vector<std::string> addresses, directory_.addresses_of(unknown, deadline));
  std::vector<HolderId> gone;
  for (size_t i = 0; i < unknown.size(); ++i) {
    const auto address = protocol::parse_tcp_address(addresses[i]);
    const bool is_allowed = address && settings_.networks.contains(address->host);
    if (!address) {
      gone.push_back(unknown[i]);
    } else if (!is_allowed) {
      show_failure(fmt::format("the holder at {} lies outside peer_networks", addresses[i]));
    }
    const util::MutexLock lock(mutex_);
    if (is_allowed) {
      located_[unknown[i]] = {addresses[i], Clock::now()};
    } else {
      located_.erase(unknown[i]);
    }
  }
  return gone;
}

bool Holders::is_worth_asking(const Source& source) const {
  const util::MutexLock lock(mutex_);
  const auto pause = pauses_.find(source);
  return located_.contains(source.holder) && (pause == pauses_.end() || Clock::now() >= pause->second.end);
}

Holders::ConnectionPtr Holders::take_idle(const Source& source) {
  const util::MutexLock lock(mutex_);
  const auto idle = std::ranges::find(idle_, source, &Idle::source);
  if (idle == idle_.end()) {
    return nullptr;
  }
  ConnectionPtr connection = std::move(idle->connection);
  idle_.erase(idle);
  return connection;
}

Result<Holders::ConnectionPtr> Holders::connect(const Source& source, const Deadline& deadline) {
  while (ConnectionPtr idle = take_idle(source)) {
    if (idle->is_alive()) {
      return idle;
    }
  }
  client::Endpoint endpoint{.is_unix = false, .server = "the peer"};
  {
    const util::MutexLock lock(mutex_);
    const auto found = located_.find(source.holder);
    endpoint.address = found == located_.end() ? "" : found->second.address;
  }
  SC_ASSIGN(const protocol::TcpAddress address, protocol::parse_tcp_address(endpoint.address));
  protocol::Hello hello{
      .features = protocol::kFeatureExports, .client_name = "peer", .namespace_name = source.namespace_name};
  if (!settings_.token_file.empty()) {
    SC_ASSIGN(hello.credential, protocol::read_token(settings_.token_file));
  }
  SC_ASSIGN(client::ProcessFd fd, client::dial(endpoint, deadline));
  client::Socket socket(std::move(fd), endpoint);
  if (settings_.has_tls()) {
    SC_ASSIGN(auto session, tls_.begin(settings_.tls_name.empty() ? address.host : settings_.tls_name));
    SC_TRY(socket.start_tls(std::move(session), deadline));
  }
  SC_ASSIGN(ConnectionPtr connection,
            client::Connection::open(std::move(socket), std::move(hello), deadline));
  if (!connection->has_exports()) {
    return util::fail(ErrorCode::Unavailable, "{} has no directory", endpoint.name());
  }
  return connection;
}

void Holders::give_back(const Source& source, ConnectionPtr connection) {
  if (connection == nullptr || !connection->is_reusable()) {
    return;
  }
  const util::MutexLock lock(mutex_);
  idle_.push_front({source, std::move(connection), Clock::now()});
  if (idle_.size() > kMaxIdleConnections) {
    connection = std::move(idle_.back().connection);  // closed once the lock is released
    idle_.pop_back();
  }
}

void Holders::note_success(const Source& source) {
  const util::MutexLock lock(mutex_);
  pauses_.erase(source);
  if (const auto found = located_.find(source.holder); found != located_.end()) {
    found->second.heard_at = Clock::now();
  }
}

void Holders::note_failure(const Source& source, const Error& cause) {
  const Clock::time_point now = Clock::now();
  std::string address = "a peer";
  {
    const util::MutexLock lock(mutex_);
    if (pauses_.size() >= kMaxPauses) {
      pauses_.clear();
    }
    // Pulls that fail together count as one failure.
    if (Pause& pause = pauses_[source]; now >= pause.end) {
      pause.length = std::clamp(2 * pause.length, kFirstPause, kLongestPause);
      pause.end = now + pause.length;
    }
    if (const auto found = located_.find(source.holder); found != located_.end()) {
      address = found->second.address;
    }
  }
  // The peer's advice is meant for an engine.
  show_failure(
      fmt::format("a pull from {} failed: {}", address,
                  boost::replace_all_copy(cause.message, "STATECACHE_TOKEN_FILE", "peer_token_file")));
}

void Holders::show_failure(const std::string& text) {
  {
    const util::MutexLock lock(mutex_);
    if (Clock::now() < failure_ends_) {
      return;
    }
    failure_ = text;
    failure_ends_ = Clock::now() + kFailureShownTime;
  }
  log::warning("{}", text);
}

void Holders::expire() {
  const Clock::time_point old = Clock::now() - kIdleTime;
  std::list<Idle> closed;
  const util::MutexLock lock(mutex_);
  closed.splice(closed.end(), idle_,
                std::ranges::find_if(idle_, [&](const Idle& idle) { return idle.since < old; }), idle_.end());
  std::erase_if(pauses_, [&](const auto& pause) { return pause.second.end < old; });
  std::erase_if(located_, [&](const auto& located) { return located.second.heard_at < old - 1h; });
}

std::string Holders::failure() const {
  const util::MutexLock lock(mutex_);
  return Clock::now() < failure_ends_ ? failure_ : "";
}

}  // namespace statecache::peers
