#include "store/leases.h"

#include <sys/random.h>

#include "store/tenancy.h"
#include "util/fail.h"
#include "util/try.h"

namespace statecache::store {

Result<LeaseId> make_lease_id() {
  LeaseId id{};
  if (::getrandom(id.data(), id.size(), 0) != static_cast<ssize_t>(id.size())) {
    return util::os_error(ErrorCode::Internal, "can't make a lease id", errno);
  }
  return id;
}

Leases::~Leases() {
  while (!leases_.empty()) {
    end_lease(leases_.begin());
  }
}

Status Leases::check_shared_limits(const std::string& namespace_name) const {
  const auto found = by_namespace_.find(namespace_name);
  const Tally own = found == by_namespace_.end() ? Tally() : found->second;
  if (!is_at_limit(settings_, own.leases, leases_.size(), kMaxLeases) &&
      !is_at_limit(settings_, own.files, held_entries_, kMaxLeasedFiles)) {
    return {};
  }
  if (!settings_.namespaces.empty()) {
    return util::fail(ErrorCode::Busy, "the namespace holds {} leases on {} files, and may have no more",
                      own.leases, own.files);
  }
  return util::fail(ErrorCode::Busy, "there are {} leases on {} files, and the limits are {} and {}",
                    leases_.size(), held_entries_, kMaxLeases, kMaxLeasedFiles);
}

Result<const Lease*> Leases::take(const LeaseId& id, const Caller& caller,
                                  std::span<const Candidate> candidates, const Match& match,
                                  std::chrono::milliseconds duration, int64_t now_us) {
  const auto own = by_connection_.find(caller.connection);
  if (own != by_connection_.end() &&
      (own->second.leases.size() >= kMaxConnectionLeases || own->second.files >= kMaxConnectionLeasedFiles)) {
    return util::fail(
        ErrorCode::Busy, "the connection holds {} leases on {} files, and the limits are {} and {}",
        own->second.leases.size(), own->second.files, kMaxConnectionLeases, kMaxConnectionLeasedFiles);
  }
  SC_TRY(check_shared_limits(caller.namespace_name));
  const auto now = std::chrono::steady_clock::now();
  duration = std::min(duration, kMaxLeaseTime);
  Lease& lease = leases_[id] = {.connection = caller.connection,
                                .namespace_name = caller.namespace_name,
                                .match = match,
                                .duration = duration,
                                .expires = now + duration,
                                .last_expiry = now + kMaxLeaseTime};
  Owned& owned = by_connection_[caller.connection];
  owned.leases.insert(id);
  for (const Candidate& candidate : candidates) {
    LeasePart part{.manifest = candidate.manifest};
    const std::vector<Share> shares = shares_of(candidate.manifest, candidate.path, match.tokens);
    part.sources.reserve(shares.size());
    for (const auto& [entry, tokens] : shares) {
      lease.held.push_back(entry);
      tree_.hold(*entry, false);
      tree_.touch(*entry, now_us);
      part.sources.push_back({entry->ref(), entry->file, tokens, entry->window});
      if (entry->kind == EntryKind::Checkpoint) {
        part.omitted = entry->omitted;
      }
    }
    lease.parts.push_back(std::make_shared<const LeasePart>(std::move(part)));
  }
  held_entries_ += lease.held.size();
  owned.files += lease.held.size();
  Tally& tally = by_namespace_[caller.namespace_name];
  ++tally.leases;
  tally.files += lease.held.size();
  return &lease;
}

Result<const Lease*> Leases::renew(const Caller& caller, const LeaseId& id) {
  const auto found = leases_.find(id);
  const auto now = std::chrono::steady_clock::now();
  if (found == leases_.end() || found->second.namespace_name != caller.namespace_name ||
      found->second.expires < now) {
    return util::fail(ErrorCode::LeaseGone,
                      "the lease has expired, was released or ended with its connection");
  }
  Lease& lease = found->second;
  lease.expires = std::min(now + lease.duration, lease.last_expiry);
  return &lease;
}

Leases::Table::iterator Leases::end_lease(Table::iterator lease) {
  for (Entry* entry : lease->second.held) {
    tree_.release(*entry, false);
  }
  held_entries_ -= lease->second.held.size();
  const auto own = by_connection_.find(lease->second.connection);
  own->second.leases.erase(lease->first);
  own->second.files -= lease->second.held.size();
  if (own->second.leases.empty()) {
    by_connection_.erase(own);
  }
  const auto tally = by_namespace_.find(lease->second.namespace_name);
  tally->second.files -= lease->second.held.size();
  if (--tally->second.leases == 0) {
    by_namespace_.erase(tally);
  }
  return leases_.erase(lease);
}

void Leases::release(const Caller& caller, const LeaseId& id) {
  if (const auto found = leases_.find(id);
      found != leases_.end() && found->second.namespace_name == caller.namespace_name) {
    end_lease(found);
  }
}

void Leases::release_all(uint64_t connection) {
  for (auto own = by_connection_.find(connection); own != by_connection_.end();
       own = by_connection_.find(connection)) {
    end_lease(leases_.find(*own->second.leases.begin()));
  }
}

void Leases::release_expired() {
  const auto now = std::chrono::steady_clock::now();
  for (auto lease = leases_.begin(); lease != leases_.end();) {
    if (lease->second.expires < now) {
      ++counters_.expired_leases;
      lease = end_lease(lease);
    } else {
      ++lease;
    }
  }
}

Result<std::shared_ptr<const LeasePart>> part_of(const Lease& lease, const Digest& manifest) {
  for (const auto& part : lease.parts) {
    if (part->manifest.id() == manifest) {
      return part;
    }
  }
  return util::invalid("the lease wasn't taken under manifest {}", to_hex(manifest));
}

}  // namespace statecache::store
