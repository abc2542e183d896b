#include "store/store.h"

#include "store/admin/inspector.h"
#include "store/admin/maintenance.h"
#include "store/admin/remover.h"
#include "store/read/lookups.h"
#include "store/read/read_ahead.h"
#include "store/read/reader.h"
#include "store/recovery/snapshot.h"
#include "store/transfer/exporter.h"
#include "store/transfer/feeds.h"
#include "store/transfer/hit_export.h"
#include "store/transfer/holdings.h"
#include "store/transfer/importer.h"
#include "store/write/hints.h"
#include "store/write/merger.h"
#include "store/write/puts.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::store {
namespace {

// The index's log grows to this size, which counts against the capacity.
uint64_t write_buffer_bytes(const Settings& settings) {
  return std::clamp<uint64_t>(settings.capacity_bytes / 64, 256 << 10, 8 << 20);
}

size_t max_removals(const Settings& settings) {
  return std::clamp<uint64_t>(settings.capacity_bytes / 4096, 1024, 262144);
}

std::vector<VolumeId> volume_ids(const DataDir& dir) {
  std::vector<VolumeId> ids(dir.volumes().size());
  std::ranges::transform(dir.volumes(), ids.begin(), &Volume::id);
  return ids;
}

}  // namespace

// Each part is declared after the parts that it uses, so they are destroyed in a safe order.
struct Store::Wiring {
  Wiring(std::unique_ptr<DataDir> directories, const Settings& initial)
      : owned_dir(std::move(directories)),
        settings(std::make_shared<const Settings>(initial)),
        database(dir.index_path(), write_buffer_bytes(initial)),
        history(max_removals(initial)) {}

  const std::unique_ptr<DataDir> owned_dir;
  DataDir& dir = *owned_dir;
  SharedSettings settings;
  SharedCounters counters;
  std::atomic<bool> is_stopping = false;

  // index/
  Database database;
  RemovalHistory history;
  ManifestRegistry manifests{[this] { return dir.manifests_path(); }};
  ExtentMap map;

  // disk/ and space/
  DiskHealth health{counters};
  FileIds file_ids;
  FooterCache footers{dir};
  TierFile tier_file{dir};
  SpaceBudget budget{settings.get(), volume_ids(dir)};
  FileDeleter deleter{dir, [this](const DeadFile& file) {
                        footers.forget(file.id);
                        budget.note_deleted(file.volume, file.disk_bytes);
                      }};
  util::Event wake_committer;
  RefTracker refs{budget, wake_committer};
  AccessLog accesses{wake_committer};

  // write/
  Catalog catalog{map, history, manifests, budget, refs, counters, *settings.get()};
  Committer committer{catalog, database, wake_committer, accesses, refs, deleter, health, counters};
  const DropDamaged drop_damaged = std::bind_front(&Committer::drop_damaged, &committer);
  IndexLoader loader{database, committer, is_stopping};
  StoredExtents extents{dir, map, footers, &loader, drop_damaged, StoredExtents::Unusable::Hidden};
  StoredExtents writers_extents{dir, map, footers, &loader, drop_damaged, StoredExtents::Unusable::Dropped};
  Syncer syncer{dir, settings, committer, health};
  FileAllocator allocator{dir, file_ids, budget, committer, syncer, deleter, health};
  Mover mover{dir, map, budget, refs, allocator, committer, deleter, health};
  Publisher publisher{dir, manifests, writers_extents, refs, committer, syncer, mover, health};
  Puts puts{settings, writers_extents, budget, allocator, publisher, counters};
  ExtentCopier copier{dir, manifests, extents, refs, allocator, committer, syncer};
  Merger merger{settings, loader, copier, counters};

  // read/
  LeaseTable leases{settings, counters};
  ReadAhead read_ahead{dir};
  Reader reader{dir, footers, drop_damaged, counters};
  Lookups lookups{settings,
                  manifests,
                  map,
                  extents,
                  history,
                  refs,
                  leases,
                  accesses,
                  counters,
                  [this](const LeasePtr& hit) {
                    read_ahead.start(hit);
                    merger.consider(*hit);
                  }};
  Hints hints{settings, lookups, read_ahead, committer};

  // transfer/ and recovery/
  Feeds feeds{dir, settings, map, manifests, extents, refs, loader, committer};
  Exporter exporter{dir, settings, manifests, extents, loader, committer};
  HitExporter hit_exporter{dir, settings, extents, lookups, committer};
  Holdings holdings{map, manifests, loader, committer};
  Importer importer{dir, manifests, map, writers_extents, refs, allocator, publisher, committer};
  IndexRebuilder rebuilder{dir, map, manifests, footers, file_ids, committer, health, counters, is_stopping};
  Recovery recovery{dir, database, map, file_ids, committer, loader, rebuilder, health, counters};
  Scrubber scrubber{dir, settings, map, committer, counters, is_stopping};
  Snapshotter snapshotter{dir, tier_file, manifests, refs, committer, is_stopping};

  // admin/
  Inspector inspector{map, manifests, loader, committer};
  PinKeeper pins{dir, settings, map, manifests, committer, syncer, mover};
  Remover remover{dir, map, history, manifests, extents, loader, committer, deleter, copier, pins};
  DiskKeeper disks{dir, database, map, manifests, committer, counters, pins, remover, deleter, tier_file};
  Maintenance maintenance{dir,       settings,  database, map,       history, manifests, budget,
                          leases,    committer, syncer,   deleter,   health,  loader,    recovery,
                          rebuilder, pins,      scrubber, allocator, disks};
};

Store::Store(std::unique_ptr<Wiring> wiring) : wiring_(std::move(wiring)) {}

Result<std::unique_ptr<Store>> Store::open(const StoreOptions& options) {
  SC_ASSIGN(auto dir, DataDir::open(options.directories, options.settings.memory_bytes > 0));
  auto wiring = std::make_unique<Wiring>(std::move(dir), options.settings);
  SC_TRY(wiring->tier_file.load());
  SC_TRY(wiring->maintenance.start(options.loads_all));
  return std::unique_ptr<Store>(new Store(std::move(wiring)));
}

Store::~Store() {
  interrupt();
  const auto deadline = std::chrono::steady_clock::now() + wiring_->settings.get()->memory_save_time;
  // This comes first, since a service manager may not wait for the rest.
  if (const Status flushed = wiring_->maintenance.flush(); !flushed) {
    log::error("the last puts may not have reached the disk: {}", flushed.error().message);
  }
  if (wiring_->dir.has_memory() && !wiring_->loader.is_loading()) {
    wiring_->mover.save_memory([&] { return std::chrono::steady_clock::now() < deadline; });
    (void)wiring_->maintenance.flush();
    log::info("{} is only in memory, until the next start or reboot",
              util::format_bytes(stats().memory_only_bytes));
  }
}

Result<LookupResult> Store::lookup(const Caller& caller, const LookupRequest& request, uint64_t min_tokens) {
  return wiring_->lookups.lookup(caller, request, min_tokens);
}

Result<std::optional<LookupResult>> Store::lookup_in_memory(const Caller& caller,
                                                            const LookupRequest& request,
                                                            uint64_t min_tokens) {
  return wiring_->lookups.lookup_in_memory(caller, request, min_tokens);
}

Result<std::vector<LookupResult>> Store::lookup_blocks(const Caller& caller,
                                                       const BlockLookupRequest& request) {
  return wiring_->lookups.lookup_blocks(caller, request);
}

Result<LookupResult> Store::attach(const Caller& caller, const LeaseId& lease, const Digest& manifest) {
  SC_ASSIGN(const LeasePtr found, wiring_->leases.renew(caller, lease));
  SC_ASSIGN(const LeasePart* part, found->part_of(manifest));
  return LookupResult{found->match, lease, {part->omitted()}};
}

void Store::release(const Caller& caller, std::span<const LeaseId> leases) {
  wiring_->leases.release(caller, leases);
}

void Store::disconnect(const Caller& caller) {
  wiring_->leases.release_all(caller.connection);
}

Result<ReadBatch> Store::read(const Caller& caller, ReadRequest request) {
  request.unpacks = !caller.knows_packing;
  SC_ASSIGN(const LeasePtr lease, wiring_->leases.renew(caller, request.lease));
  SC_ASSIGN(const LeasePart* part, lease->part_of(request.manifest));
  wiring_->read_ahead.follow(*part, request);
  auto batch = wiring_->reader.read(*part, request);
  (void)wiring_->leases.renew(caller, request.lease);  // the wait for the disk doesn't count against it
  if (batch && part == &lease->parts.front()) {
    batch->restored_tokens = lease->note_read(request.tokens);
  }
  return batch;
}

Result<WholeBlocks> Store::read_blocks(const Caller& caller, std::span<const LeaseId> leases,
                                       ReadRequest request) {
  if (leases.size() > model::kMaxBlockKeys) {
    return util::invalid("the read has {} leases; the limit is {}", leases.size(), model::kMaxBlockKeys);
  }
  std::vector<LeasePtr> held;
  std::vector<const LeasePart*> parts;
  for (const LeaseId& id : leases) {
    auto lease = wiring_->leases.renew(caller, id);
    const auto part = lease ? (*lease)->part_of(request.manifest) : lease.error();
    if (!part) {
      break;
    }
    held.push_back(*std::move(lease));
    parts.push_back(*part);
  }
  request.unpacks = !caller.knows_packing;
  const bool may_wait = request.warm;
  auto blocks = wiring_->reader.read_blocks(parts, std::move(request));
  for (const LeaseId& id : leases.first(may_wait ? held.size() : 0)) {
    (void)wiring_->leases.renew(caller, id);
  }
  for (const LeasePtr& lease : std::span(held).first(blocks ? blocks->blocks : 0)) {
    blocks->batch.restored_tokens += lease->note_read({0, UINT64_MAX});
  }
  return blocks;
}

WholeBlocks Store::read_small_blocks(const Caller& caller, std::span<const LookupResult> results) {
  if (!caller.knows_packing) {
    return {};
  }
  std::vector<LeasePtr> leases;
  for (const LookupResult& result : results) {
    auto lease = result.match.tokens > 0 ? wiring_->leases.renew(caller, result.lease) : LeasePtr();
    leases.push_back(lease ? *std::move(lease) : nullptr);
  }
  WholeBlocks small = wiring_->reader.read_small_blocks(leases);
  for (const uint32_t block : small.block_of) {
    small.batch.restored_tokens += leases[block]->note_read({0, UINT64_MAX});
  }
  return small;
}

Status Store::report_damage(const Caller& caller, const LeaseId& lease, uint64_t file_id) {
  SC_ASSIGN(const LeasePtr found, wiring_->leases.renew(caller, lease));
  return wiring_->reader.report_damage(*found, file_id);
}

std::optional<Manifest> Store::find_manifest(const Caller& caller, const Digest& id) {
  return wiring_->map.has_model({caller.namespace_name, id}) ? wiring_->manifests.find_readable(id)
                                                             : std::nullopt;
}

Result<std::unique_ptr<Put>> Store::begin_put(const Caller& caller, const Manifest& manifest,
                                              PutSubject subject, std::span<const model::Offer> offers,
                                              const Terms& terms) {
  return wiring_->puts.begin(caller, manifest, std::move(subject), offers, terms);
}

Result<std::unique_ptr<Put>> Store::begin_blocks(const Caller& caller, const Manifest& manifest,
                                                 std::span<const model::BlockName> blocks,
                                                 const Terms& terms) {
  return wiring_->puts.begin_blocks(caller, manifest, blocks, terms);
}

Result<Admission> Store::admit(const Caller& caller, const Manifest& manifest,
                               const CaptureRequestShape& request) {
  return wiring_->puts.admit(caller, manifest, request);
}

Result<std::unique_ptr<Feed>> Store::open_feed(const Caller& caller, std::span<const Digest> manifests,
                                               std::string salt) {
  return wiring_->feeds.open(caller, manifests, std::move(salt));
}

Result<uint64_t> Store::prefetch(const Caller& caller, const HintSubject& subject) {
  return wiring_->hints.prefetch(caller, subject);
}

Result<uint64_t> Store::retain(const Caller& caller, const HintSubject& subject, const std::string& name,
                               std::chrono::milliseconds duration) {
  return wiring_->hints.retain(caller, subject, name, duration);
}

Status Store::end_retention(const Caller& caller, const std::string& name) {
  return wiring_->hints.release(caller, name);
}

Stats Store::stats() {
  const Committer::Summary summary = wiring_->committer.summary();
  Stats stats{.held = summary.totals,
              .pinned_bytes = summary.pinned_bytes,
              .unsynced_bytes = summary.unsynced_bytes,
              .manifests = wiring_->manifests.size(),
              .leases = wiring_->leases.size(),
              .pins = summary.pins,
              .retentions = summary.retentions,
              .loading = wiring_->loader.is_loading(),
              .write_failure = wiring_->health.failure(),
              .counters = wiring_->counters.get()};
  wiring_->budget.report(stats);
  for (size_t place = 0; place < stats.volumes.size(); ++place) {
    const Volume& volume = *wiring_->dir.volumes()[place];
    VolumeStats& told = stats.volumes[place];
    told.path = volume.path();
    told.is_memory = volume.is_memory();
    told.has_index = &volume == &wiring_->dir.home();
    if (auto [state, failure] = volume.state(); state != "serving" || told.state.empty()) {
      told.state = std::move(state);
      told.failure = std::move(failure);
    }
  }
  return stats;
}

size_t Store::stalled_calls() const {
  size_t calls = 0;
  for (const std::unique_ptr<Volume>& volume : wiring_->dir.volumes()) {
    calls += volume->overdue_calls();
  }
  return calls;
}

Result<std::string> Store::set_draining(const std::string& disk, bool is_draining) {
  return wiring_->disks.set_draining(disk, is_draining);
}

Inspector& Store::inspector() {
  return wiring_->inspector;
}

Remover& Store::remover() {
  return wiring_->remover;
}

Result<PinRecord> Store::pin(const Digest& prefix, uint64_t max_tokens,
                             std::optional<std::chrono::milliseconds> life) {
  SC_TRY(wiring_->loader.wait_until_loaded());
  return wiring_->pins.add(prefix, max_tokens, life);
}

Result<size_t> Store::unpin(const Digest& prefix) {
  SC_TRY(wiring_->loader.wait_until_loaded());
  return wiring_->pins.remove(prefix);
}

Result<Verified> Store::verify(const Progress& progress) {
  SC_TRY(wiring_->loader.wait_until_loaded());
  const uint64_t total = wiring_->committer.summary().totals.disk_bytes;
  FileCheck check(wiring_->dir, wiring_->map, wiring_->committer);
  while (true) {
    SC_TRY(check_running(wiring_->is_stopping));
    SC_ASSIGN(const bool has_more, check.next());
    if (!has_more) {
      return check.verified();
    }
    progress(check.verified().bytes, std::max(total, check.verified().bytes));
  }
}

Status Store::flush() {
  if (wiring_->dir.has_memory()) {
    SC_TRY(wiring_->loader.wait_until_loaded());
    wiring_->mover.save_memory([&] { return !wiring_->is_stopping; });
  }
  return wiring_->maintenance.flush();
}

Result<Totals> Store::snapshot(const std::string& directory, const Progress& progress) {
  SC_TRY(wiring_->loader.wait_until_loaded());
  return wiring_->snapshotter.write(directory, progress);
}

Status Store::configure(const Settings& settings) {
  const auto shared = std::make_shared<const Settings>(settings);
  SC_TRY(wiring_->committer.call([&](Catalog& catalog) -> Status {
    const uint64_t pinned = catalog.pins().pinned_bytes();
    const uint64_t allowed = max_pinned_bytes(settings);
    if (pinned > allowed && allowed < max_pinned_bytes(*wiring_->settings.get())) {
      return util::fail(ErrorCode::Refused,
                        "pins hold {}, and these settings allow them {}; unpin some first",
                        util::format_bytes(pinned), util::format_bytes(allowed));
    }
    wiring_->settings.exchange(shared);
    wiring_->budget.configure(shared);
    catalog.configure(settings);
    return {};
  }));
  wiring_->syncer.start();
  wiring_->maintenance.enforce_limits();
  return {};
}

void Store::interrupt() {
  wiring_->is_stopping = true;
}

Exporter& Store::exporter() {
  return wiring_->exporter;
}

HitExporter& Store::hit_exporter() {
  return wiring_->hit_exporter;
}

Holdings& Store::holdings() {
  return wiring_->holdings;
}

Importer& Store::importer() {
  return wiring_->importer;
}

TierFile& Store::tier_file() {
  return wiring_->tier_file;
}

std::string Store::path_of(std::string_view name) const {
  return wiring_->dir.path_of(name);
}

}  // namespace statecache::store
