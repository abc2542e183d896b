#include "remote/exports.h"

#include <sys/random.h>

#include "manifest/limits.h"
#include "tensor/prompt_archive.h"
#include "util/archive.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

using namespace std::chrono_literals;

constexpr auto kIdleTime = 3s;
constexpr uint64_t kSlowestBytesPerMs = (4 << 20) / 1000;

}  // namespace

Digest proof_of(const peers::FleetKey& key, std::span<const View> views) {
  std::string subject;
  for (const View& view : views) {
    const auto cuts = view.evictions->cuts_in(view.scope);
    subject += util::encode(view.scope) + util::encode(view.clear_generation) +
               util::encode(Evictions{view.evictions->writers, {cuts.begin(), cuts.end()}}) +
               util::encode(view.salts_checksum);
  }
  return key.hash("proof", util::as_bytes(subject));
}

std::chrono::milliseconds transfer_time_of(uint64_t bytes) {
  return 2s + std::chrono::milliseconds(bytes / kSlowestBytesPerMs);
}

Status Exports::check_proof(const store::Caller& caller, const protocol::OpenExport& request) const {
  if (request.manifests.empty() ||
      request.manifests.size() > (request.keys.empty() ? model::kMaxLookupManifests : 1) ||
      request.listed_nodes.size() > model::kMaxBlockKeys) {
    return util::invalid("the request has {} manifests and {} nodes, which is out of bounds",
                         request.manifests.size(), request.listed_nodes.size());
  }
  std::vector<View> views;
  for (const Digest& manifest : request.manifests) {
    if (auto view = clears_.view_of({caller.namespace_name, manifest})) {
      views.push_back(*std::move(view));
    }
  }
  if (views.size() < request.manifests.size() || proof_of(key_, views) != request.proof) {
    return util::fail(ErrorCode::Refused, "this daemon has another secret, or has applied other clears");
  }
  return {};
}

Result<store::HitExport> Exports::find_hit(const store::Caller& caller, protocol::OpenExport request) {
  if (!request.keys.empty()) {
    return store_.of_blocks(caller, {request.manifests.front(), std::move(request.keys)});
  }
  return store_.of_prompt(
      caller, {std::move(request.manifests), std::move(request.prompt), request.max_tokens, request.align},
      request.held_tokens);
}

Result<protocol::Export> Exports::open(const store::Caller& caller, protocol::OpenExport request,
                                       size_t max_open) {
  close(caller);
  SC_TRY(check_proof(caller, request));
  announcer_.check_entries(request.listed_nodes);
  expire();
  const Clock::time_point now = Clock::now();
  Open opened{.namespace_name = caller.namespace_name, .opened_at = now, .expires_at = now + kMaxExportTime};
  if (::getentropy(opened.id.data(), opened.id.size()) != 0) {
    return util::fail(ErrorCode::Internal, "the system gives no random bytes");
  }
  if (!open_.with([&](auto& all) {
        return all.size() < max_open && all.emplace(caller.connection, opened).second;
      })) {
    ++busy_answers_;
    return util::fail(ErrorCode::Busy, "{} daemons are reading from this one, which is its limit", max_open);
  }
  const uint64_t min_tokens = request.min_tokens;
  auto hit = find_hit(caller, std::move(request));
  if (!hit || hit->batches() == 0 || hit->tokens() < min_tokens) {
    close(caller);
    return hit ? Result<protocol::Export>(protocol::Export()) : hit.error();
  }
  const protocol::Export reply{hit->tokens(), static_cast<uint32_t>(hit->batches()), opened.id};
  opened.hit = std::make_shared<const store::HitExport>(*std::move(hit));
  opened.expires_at = Clock::now() + kIdleTime;
  open_.with([&](auto& all) { all[caller.connection] = std::move(opened); });
  ++served_hits_;
  return reply;
}

std::shared_ptr<const store::HitExport> Exports::keep_open(const store::Caller& caller,
                                                           const store::LeaseId& id, Clock::duration time) {
  return open_.with([&](auto& all) -> std::shared_ptr<const store::HitExport> {
    for (auto& [connection, open] : all) {
      if (open.id == id && open.namespace_name == caller.namespace_name) {
        open.expires_at =
            std::min(std::max(open.expires_at, Clock::now() + time), open.opened_at + kMaxExportTime);
        return open.hit;
      }
    }
    return nullptr;
  });
}

Result<Exports::Batch> Exports::read(const store::Caller& caller, const protocol::ReadExport& request) {
  const auto hit = keep_open(caller, request.id, kIdleTime);
  if (hit == nullptr) {
    return util::fail(ErrorCode::LeaseGone, "the export has ended");
  }
  Batch batch;
  SC_ASSIGN(batch.blocks, hit->open(request.batch));
  std::vector<store::BlockFooter> footers;
  for (store::HitExport::Block& block : batch.blocks) {
    batch.bytes += store::segment_bytes_of(block.footer);
    batch.message.subjects.push_back(block.subject);
    batch.message.idle_us = std::max(batch.message.idle_us, block.idle_us);
    footers.push_back(std::move(block.footer));
  }
  batch.message.footers = store::encode_blocks(std::move(footers));
  keep_open(caller, request.id, kIdleTime + transfer_time_of(batch.bytes));
  served_bytes_ += batch.bytes;
  return batch;
}

void Exports::close(const store::Caller& caller, std::optional<uint32_t> damaged_batch) {
  const auto closed = open_.with([&](auto& all) { return all.extract(caller.connection); });
  if (closed && closed.mapped().hit != nullptr && damaged_batch) {
    closed.mapped().hit->verify(*damaged_batch);
  }
}

void Exports::expire() {
  // Their leases end once the lock is released.
  std::vector<Open> ended;
  open_.with([&, now = Clock::now()](auto& all) {
    for (auto open = all.begin(); open != all.end();) {
      const auto each = open++;
      if (each->second.expires_at < now) {
        ended.push_back(std::move(all.extract(each).mapped()));
      }
    }
  });
}

void Exports::report(PeerStats& stats) const {
  stats.served_hits = served_hits_;
  stats.served_bytes = served_bytes_;
  stats.busy_answers = busy_answers_;
}

}  // namespace statecache::remote
