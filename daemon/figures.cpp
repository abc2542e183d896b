#include "daemon/figures.h"

namespace statecache::daemon {

std::vector<Figure> figures_of(const Service& service, const store::Stats& stats) {
  using enum Figure::Kind;
  const store::Totals& held = stats.held;
  const store::Counters& counted = stats.counters;
  return {
      {"stored_bytes", Gauge, held.stored_bytes, "Tensor payload held, after quantization."},
      {"raw_bytes", Gauge, held.raw_bytes, "Tensor payload held, before quantization."},
      {"saved_bytes", Gauge, held.raw_bytes - std::min(held.raw_bytes, held.stored_bytes),
       "What quantization saves on the payload held."},
      {"used_bytes", Gauge, stats.used_bytes, "All that counts against the capacity."},
      {"capacity_bytes", Gauge, stats.capacity_bytes, "The most that the store takes on disk."},
      {"held_bytes", Gauge, stats.held_bytes, "What leases, pins and puts keep from eviction."},
      {"pinned_bytes", Gauge, stats.pinned_bytes, "What pins keep from eviction."},
      {"unsynced_bytes", Gauge, stats.unsynced_bytes, "What power loss could still take."},
      {"disk_free_bytes", Gauge, stats.free_bytes, "Free space on the store's file system."},
      {"min_free_bytes", Gauge, stats.min_free_bytes, "Free space that the store leaves there."},
      {"tokens", Gauge, held.tokens, "Tokens held, with a shared prefix counted once."},
      {"blocks", Gauge, held.blocks, "Blocks held."},
      {"windows", Gauge, held.windows, "Files of window rows held."},
      {"checkpoints", Gauge, held.checkpoints, "Checkpoints held."},
      {"manifests", Gauge, stats.manifests, "Manifests that the store knows."},
      {"leases", Gauge, stats.leases, "Hits that may still be read."},
      {"pins", Gauge, stats.pins, "Pinned prefixes."},
      {"connections", Gauge, service.connections, "Connections from engines."},
      {"puts_in_flight", Gauge, service.puts_in_flight, "Puts that have begun and not ended."},
      {"probes", Counter, counted.probes, "Lookups that took no lease."},
      {"lookups", Counter, counted.lookups, "Lookups, without probes."},
      {"hits", Counter, counted.hits, "Lookups that found at least one token."},
      {"lookup_tokens", Counter, counted.lookup_tokens, "The most tokens that lookups could have found."},
      {"hit_tokens", Counter, counted.hit_tokens, "Tokens that lookups found."},
      {"read_bytes", Counter, counted.read_bytes, "Bytes handed to readers, as stored."},
      {"puts", Counter, counted.puts, "Puts committed."},
      {"refused_puts", Counter, counted.refused_puts, "Puts refused for lack of space."},
      {"non_finite_puts", Counter, service.non_finite_puts, "Puts that held NaN or infinity."},
      {"put_raw_bytes", Counter, counted.put_raw_bytes, "Payload added, before quantization."},
      {"put_stored_bytes", Counter, counted.put_stored_bytes, "Payload added, after quantization."},
      {"exact_segments", Counter, counted.exact_segments,
       "Segments stored exact because their type couldn't hold them."},
      {"evicted_files", Counter, counted.evicted_files, "Files evicted to make room."},
      {"evicted_bytes", Counter, counted.evicted_bytes, "Bytes evicted to make room."},
      {"expired_files", Counter, counted.expired_files, "Files that outlived time_to_live."},
      {"damaged_files", Counter, counted.damaged_files,
       "Files dropped because they were damaged or missing."},
      {"scrubbed_bytes", Counter, counted.scrubbed_bytes, "Bytes that the scrubber has checked."},
      {"index_rebuilds", Counter, counted.index_rebuilds, "Rebuilds of the index from the block files."},
      {"disk_errors", Counter, counted.disk_errors, "Writes and syncs that failed."},
      {"expired_leases", Counter, counted.expired_leases, "Leases that ran out before their release."},
      {"refused_connections", Counter, service.refused_connections,
       "Connections refused at max_connections."},
      {"denied_requests", Counter, service.refusals().count(),
       "Connections and calls refused for lack of a grant."},
      {"failed_reloads", Counter, service.failed_reloads, "Reloads that kept the old settings."},
  };
}

}  // namespace statecache::daemon
