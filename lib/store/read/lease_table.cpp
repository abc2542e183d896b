#include "store/read/lease_table.h"

#include <openssl/rand.h>

#include "util/fail.h"

namespace statecache::store {

Result<const LeasePart*> Lease::part_of(const Digest& manifest) const {
  for (const LeasePart& part : parts) {
    if (part.manifest.id() == manifest) {
      return &part;
    }
  }
  return util::invalid("the lease wasn't taken under manifest {}", to_hex(manifest));
}

uint64_t Lease::note_read(Range tokens) const {
  tokens = tokens.clip({0, match.tokens});
  for (uint64_t word = read_tokens; !tokens.empty();) {
    const Range before{word >> 32U, word & UINT32_MAX};
    const Range after = before.empty()
                            ? tokens
                            : Range{std::min(before.begin, tokens.begin), std::max(before.end, tokens.end)};
    if (read_tokens.compare_exchange_weak(word, after.begin << 32U | after.end)) {
      return after.size() - before.size();
    }
  }
  return 0;
}

Status LeaseTable::check_limits(const Caller& caller, const Settings& settings) const {
  if (const auto own = connections_.find(caller.connection);
      own != connections_.end() &&
      (own->second.leases.size() >= kMaxConnectionLeases || own->second.files >= kMaxConnectionLeasedFiles)) {
    return util::fail(
        ErrorCode::Busy, "the connection holds {} leases on {} files, and the limits are {} and {}",
        own->second.leases.size(), own->second.files, kMaxConnectionLeases, kMaxConnectionLeasedFiles);
  }
  const auto found = namespaces_.find(caller.namespace_name);
  const Count own = found == namespaces_.end() ? Count() : found->second;
  if (!is_at_limit(settings, own.leases, entries_.size(), kMaxLeases) &&
      !is_at_limit(settings, own.files, files_, kMaxLeasedFiles)) {
    return {};
  }
  if (!settings.namespaces.empty()) {
    return util::fail(ErrorCode::Busy, "the namespace holds {} leases on {} files, and may have no more",
                      own.leases, own.files);
  }
  return util::fail(ErrorCode::Busy, "there are {} leases on {} files, and the limits are {} and {}",
                    entries_.size(), files_, kMaxLeases, kMaxLeasedFiles);
}

Result<std::vector<LeaseId>> LeaseTable::add(const Caller& caller, std::span<const LeasePtr> leases,
                                             std::chrono::milliseconds duration) {
  std::vector<LeaseId> ids(leases.size());
  if (!ids.empty() && RAND_bytes(ids.front().data(), static_cast<int>(std::span(ids).size_bytes())) != 1) {
    return util::fail(ErrorCode::Internal, "can't make a lease id");
  }
  const auto settings = settings_.get();
  const Time now = std::chrono::steady_clock::now();
  duration = std::min(duration, kMaxLeaseTime);
  const util::MutexLock lock(mutex_);
  for (size_t i = 0; i < leases.size(); ++i) {
    if (const Status allowed = check_limits(caller, *settings); !allowed) {
      // The caller still has these, so none is destroyed under the lock.
      while (i-- > 0) {
        remove(ids[i]);
      }
      return allowed.error();
    }
    entries_.emplace(ids[i],
                     Entry{leases[i], caller.connection, duration, now + duration, now + kMaxLeaseTime});
    const uint64_t files = leases[i]->refs.extents().size();
    Connection& connection = connections_[caller.connection];
    connection.namespace_name = caller.namespace_name;
    connection.leases.insert(ids[i]);
    connection.files += files;
    Count& count = namespaces_[caller.namespace_name];
    count = {count.leases + 1, count.files + files};
    files_ += files;
  }
  return ids;
}

LeaseTable::Entry* LeaseTable::find(const Caller& caller, const LeaseId& id) {
  const auto found = entries_.find(id);
  if (found == entries_.end() ||
      connections_.at(found->second.connection).namespace_name != caller.namespace_name) {
    return nullptr;
  }
  return &found->second;
}

Result<LeasePtr> LeaseTable::renew(const Caller& caller, const LeaseId& id) {
  const Time now = std::chrono::steady_clock::now();
  const util::MutexLock lock(mutex_);
  Entry* entry = find(caller, id);
  if (entry == nullptr || entry->expires < now) {
    return util::fail(ErrorCode::LeaseGone,
                      "the lease has expired, was released or ended with its connection");
  }
  entry->expires = std::min(now + entry->duration, entry->last_expiry);
  return entry->lease;
}

LeasePtr LeaseTable::remove(LeaseId id) {
  const auto entry = entries_.find(id);
  LeasePtr lease = std::move(entry->second.lease);
  const uint64_t files = lease->refs.extents().size();
  const auto connection = connections_.find(entry->second.connection);
  const auto count = namespaces_.find(connection->second.namespace_name);
  entries_.erase(entry);
  files_ -= files;
  count->second.files -= files;
  if (--count->second.leases == 0) {
    namespaces_.erase(count);
  }
  connection->second.files -= files;
  connection->second.leases.erase(id);
  if (connection->second.leases.empty()) {
    connections_.erase(connection);
  }
  return lease;
}

void LeaseTable::release(const Caller& caller, std::span<const LeaseId> ids) {
  std::vector<LeasePtr> ended;
  const util::MutexLock lock(mutex_);
  for (const LeaseId& id : ids) {
    if (find(caller, id) != nullptr) {
      ended.push_back(remove(id));
    }
  }
}

void LeaseTable::release_all(uint64_t connection) {
  std::vector<LeasePtr> ended;
  const util::MutexLock lock(mutex_);
  if (const auto own = connections_.find(connection); own != connections_.end()) {
    for (const LeaseId& id : std::vector(own->second.leases.begin(), own->second.leases.end())) {
      ended.push_back(remove(id));
    }
  }
}

void LeaseTable::release_expired() {
  const Time now = std::chrono::steady_clock::now();
  std::vector<LeasePtr> ended;
  {
    const util::MutexLock lock(mutex_);
    std::vector<LeaseId> expired;
    for (const auto& [id, entry] : entries_) {
      if (entry.expires < now) {
        expired.push_back(id);
      }
    }
    for (const LeaseId& id : expired) {
      ended.push_back(remove(id));
    }
  }
  const size_t count = ended.size();
  ended.clear();
  counters_.add(&Counters::expired_leases, count);
}

size_t LeaseTable::size() const {
  const util::MutexLock lock(mutex_);
  return entries_.size();
}

}  // namespace statecache::store
