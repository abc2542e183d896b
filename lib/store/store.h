// The store, as the daemon sees it. It only creates the store's parts and connects them; docs/architecture.md
// shows what each one owns. Thread-safe. Unless it says otherwise, a call may wait for the disk, and so
// doesn't belong on a thread that moves messages. Puts, feeds, imports and ReadBatches must be destroyed
// before their Store.
#pragma once

#include <memory>

#include "statecache/admission.h"
#include "store/index/records.h"
#include "store/requests.h"
#include "store/settings.h"
#include "store/stats.h"

namespace statecache::store {

class Exporter;
class HitExporter;
class Holdings;
class Importer;
class Inspector;
class Remover;
class TierFile;

struct StoreOptions {
  Directories directories;
  Settings settings;
  bool loads_all = false;  // open() returns only once the whole index is loaded
};

class Store {
 public:
  // Returns once it can serve lookups and puts.
  static Result<std::unique_ptr<Store>> open(const StoreOptions& options);
  // Syncs everything, recency too, and saves the memory tier as far as time allows.
  ~Store();

  // A hit below `min_tokens` takes no lease and counts for nothing, since the caller will ask again.
  Result<LookupResult> lookup(const Caller& caller, const LookupRequest& request, uint64_t min_tokens = 0);
  // It never waits. Where the answer needs the disk, or is below `min_tokens`, it gives nothing and has no
  // effect.
  Result<std::optional<LookupResult>> lookup_in_memory(const Caller& caller, const LookupRequest& request,
                                                       uint64_t min_tokens = 0);
  // A result for each key, with a lease of its own. A block is found whole or not at all.
  Result<std::vector<LookupResult>> lookup_blocks(const Caller& caller, const BlockLookupRequest& request);

  // These three never wait.
  Result<LookupResult> attach(const Caller& caller, const LeaseId& lease, const Digest& manifest);
  void release(const Caller& caller, std::span<const LeaseId> leases);
  void disconnect(const Caller& caller);

  // A file that turns out to be missing or cut short is dropped, and the read fails with Damaged.
  Result<ReadBatch> read(const Caller& caller, ReadRequest request);
  // As many of the first leases' hits as fit in a batch, up to one with a fault. Of the request, it uses the
  // manifest, the tensors and `warm`.
  Result<WholeBlocks> read_blocks(const Caller& caller, std::span<const LeaseId> leases, ReadRequest request);
  // Those of lookup_blocks()'s hits that are small and in the page cache, whole. None for a caller that would
  // need them unpacked.
  WholeBlocks read_small_blocks(const Caller& caller, std::span<const LookupResult> results);
  // Drops the file if it really is damaged.
  Status report_damage(const Caller& caller, const LeaseId& lease, uint64_t file_id);

  // Only if the caller's namespace holds state under it.
  std::optional<Manifest> find_manifest(const Caller& caller, const Digest& id);
  // Checks the offers, and reserves the space. It doesn't wait for that to be evicted.
  Result<std::unique_ptr<Put>> begin_put(const Caller& caller, const Manifest& manifest, PutSubject subject,
                                         std::span<const model::Offer> offers, const Terms& terms);
  // The same for different keyed blocks, each with all of its tensors, which must be append-only rows.
  Result<std::unique_ptr<Put>> begin_blocks(const Caller& caller, const Manifest& manifest,
                                            std::span<const model::BlockName> blocks, const Terms& terms);
  // Whether the state of such a request would be taken now. It evicts and reserves nothing.
  Result<Admission> admit(const Caller& caller, const Manifest& manifest, const CaptureRequestShape& request);

  // Follows the caller's namespace under those manifests. Only prompts with that salt show their tokens.
  Result<std::unique_ptr<Feed>> open_feed(const Caller& caller, std::span<const Digest> manifests,
                                          std::string salt);
  // Hints. The first two give the tokens of the hits that they applied to.
  Result<uint64_t> prefetch(const Caller& caller, const HintSubject& subject);
  Result<uint64_t> retain(const Caller& caller, const HintSubject& subject, const std::string& name,
                          std::chrono::milliseconds duration);
  Status end_retention(const Caller& caller, const std::string& name);

  // It never waits.
  Stats stats();
  // The calls that a stalled disk holds, each with its caller's thread. It never waits.
  size_t stalled_calls() const;

  // An operator's commands. Any may take long, and most wait for the index to be loaded.
  Inspector& inspector();
  Remover& remover();
  TierFile& tier_file();
  // Pins the longest hit of up to `max_tokens` that ends in that node or above it.
  Result<PinRecord> pin(const Digest& prefix, uint64_t max_tokens,
                        std::optional<std::chrono::milliseconds> life);
  Result<size_t> unpin(const Digest& prefix);
  // Checks every file, and drops those that are damaged.
  Result<Verified> verify(const Progress& progress);
  // Syncs everything, and writes what is worth it from the memory tier to the disks.
  Status flush();
  // Starts or stops moving a disk's files to the others, and gives its path. It never waits.
  Result<std::string> set_draining(const std::string& disk, bool is_draining);
  // Copies the store as it is at one moment into a directory that is missing or empty.
  Result<Totals> snapshot(const std::string& directory, const Progress& progress);
  // Returns once what a lower capacity displaces is gone. It refuses one that the pins wouldn't fit.
  Status configure(const Settings& settings);
  // Makes long calls give up.
  void interrupt();

  // For the shared tier.
  Exporter& exporter();
  HitExporter& hit_exporter();
  Holdings& holdings();
  Importer& importer();
  // For a small file of the caller's own, beside the index.
  std::string path_of(std::string_view name) const;

 private:
  struct Wiring;
  explicit Store(std::unique_ptr<Wiring> wiring);

  const std::unique_ptr<Wiring> wiring_;
};

}  // namespace statecache::store
