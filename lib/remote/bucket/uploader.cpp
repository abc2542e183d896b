#include "remote/bucket/uploader.h"

#include "remote/bucket/ancestry.h"
#include "remote/bucket/bundle_writer.h"
#include "remote/bucket/ends.h"
#include "remote/bucket/outgoing_object.h"
#include "remote/envelope.h"
#include "remote/parallel.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

using store::ExportPlan;

constexpr size_t kThreads = 4;
constexpr size_t kMaxRecentUploads = 65536;

// It counts as used when the least recent of them was.
Label label_of(const View& view, std::span<const ExportPlan::Part> parts,
               std::chrono::milliseconds time_to_live) {
  const int64_t used_us = std::ranges::min(parts, {}, &ExportPlan::Part::last_used_us).last_used_us;
  return Label::make(view.generation, used_us, time_to_live);
}

bool is_worth_retrying(const Error& error) {
  return error.code == ErrorCode::Unavailable || error.code == ErrorCode::Busy ||
         error.code == ErrorCode::VersionMismatch;
}

// The bucket can't honour a put's own time to live.
bool has_own_time_to_live(const ExportPlan::Part& part) {
  return part.node.extent->terms.time_to_live_ms > 0;
}

}  // namespace

struct Uploader::Planned {
  store::PrefixRef prefix;
  View view;
  ExportPlan plan;
};

// The objects of one stored prefix.
class Uploader::PrefixUpload {
 public:
  // It borrows them all.
  PrefixUpload(Uploader& uploader, const View& view, const ExportPlan& plan)
      : uploader_(uploader),
        shared_(uploader.shared_),
        store_(uploader.store_),
        view_(view),
        plan_(plan),
        time_to_live_(shared_.time_to_live(view.scope)) {}

  // It holds no prompt, so it neither expires nor is evicted.
  Status ensure_manifest() {
    const std::string name = view_.folder.manifest();
    return ensure(name, {}, Label::make(view_.generation, util::now_us(), {}), 0);
  }

  // `tokens` is the length of the prefix that the files end.
  Status ensure_files(const std::string& name, std::span<const ExportPlan::Part> parts, uint64_t tokens) {
    const Label label = label_of(view_, parts, time_to_live_);
    return label.has_expired() ? Status() : ensure(name, parts, label, tokens);
  }

  Status ensure_end(const UploadQueue::Item& item) {
    SC_ASSIGN(const std::string name, name_of_end(store_, view_.folder, plan_, item.prefix.tokens));
    Label label = label_of(view_, plan_.rest, time_to_live_);
    label.is_replaceable = is_replaceable(plan_.manifest, item.reused_tokens, item.prefix.tokens);
    return label.has_expired() ? Status()
                               : ensure(name, plan_.rest, label, item.prefix.tokens, item.is_renewal);
  }

  // Deletes the end at that length of the prefix, if its own put left it to be replaced.
  Status replace_end(uint64_t tokens) {
    SC_ASSIGN(const std::string name, name_of_end(store_, view_.folder, plan_, tokens));
    const auto claim = shared_.claim(name);
    SC_ASSIGN(const auto version, shared_.bucket().head(name));
    if (version && !Label::of(*version, {}).is_replaceable) {
      return {};
    }
    uploader_.replaced_ends_.add(name, view_.generation, {});
    shared_.forget(name);
    return version ? shared_.bucket().remove(name) : Status();
  }

 private:
  Status ensure(const std::string& name, std::span<const ExportPlan::Part> parts, Label label,
                uint64_t tokens, bool is_renewal = false) {
    const auto claim = shared_.claim(name);
    const bool is_replaced =
        (label.is_replaceable || is_renewal) && uploader_.replaced_ends_.has(name, view_.generation);
    if (is_replaced || shared_.is_known(name, view_.generation)) {
      return {};
    }
    SC_ASSIGN(const auto version, shared_.bucket().head(name));
    if (version && is_renewal) {
      label.is_replaceable = Label::of(*version, {}).is_replaceable;
    }
    if (version && version->age_s < kRenewalAgeS) {
      const Label found = parts.empty() ? label : Label::of(*version, time_to_live_);
      if (!found.has_expired() && label.used_us < found.renewal_us()) {
        SC_ASSIGN(const bool is_void, is_evicted(name, found, tokens));
        if (!is_void) {
          shared_.remember(name, view_.generation, found);
          return {};
        }
      }
    }
    SC_ASSIGN(const OutgoingObject object, parts.empty()
                                               ? OutgoingObject(seal(name, plan_.manifest.to_json()))
                                               : OutgoingObject::of_blocks(store_, name, parts));
    const auto is_written =
        shared_.bucket().put(name, object.bytes(), std::bind_front(&OutgoingObject::read, &object),
                             version ? "" : s3::if_absent(), label.metadata());
    if (!is_written || *is_written) {  // a failure may have lost only the answer
      RecentUpload upload{name, view_.generation};
      std::ranges::transform(parts, std::back_inserter(upload.parts), &ExportPlan::Part::node);
      uploader_.add_recent(std::move(upload));
    }
    if (!is_written) {
      return is_written.error();
    }
    if (*is_written) {
      ++uploader_.uploaded_objects_;
      shared_.remember(name, view_.generation, label);
    }
    return {};
  }

  Result<bool> is_evicted(const std::string& name, const Label& found, uint64_t tokens) {
    const Evictions& evictions = *view_.evictions;
    if (found.generation >= view_.generation || !evictions.may_affect(view_.scope)) {
      return false;
    }
    for (const auto& [cut, generation] : evictions.cuts_in(view_.scope)) {
      if (found.generation < generation && cut.tokens <= tokens) {
        SC_ASSIGN(const bool is_on_path, goes_through(cut));
        if (is_on_path) {
          return true;
        }
      }
    }
    SC_ASSIGN(const auto head, read_head(shared_, name));
    if (!head) {
      return false;
    }
    // Keyed blocks are uploaded one by one, and each would have to read all those before it.
    const bool has_keyed_parent = head->footers.back().keyed_parent != Digest{};
    if (head->generation < evictions.latest_of_files(head->footers) ||
        (has_keyed_parent && head->generation < evictions.latest_of_writers())) {
      return true;
    }
    return ancestry_.builds_on_evicted(name, *head);
  }

  Result<bool> goes_through(const store::Cut& cut) {
    const uint64_t block = (cut.tokens - 1) / plan_.manifest.block_tokens();
    const bool is_whole = block < plan_.blocks.size();
    const std::vector<ExportPlan::Part>& parts = is_whole ? plan_.blocks[block].rows : plan_.rest;
    if (parts.empty() || parts.front().node.extent->kind != store::ExtentKind::Rows ||
        parts.front().node.key() != cut.block_node) {
      return false;
    }
    SC_ASSIGN(const store::ExportedBlock exported, store_.verify(is_whole ? parts.back() : plan_.last_rows));
    return cut.lies_in(exported.footer.block());
  }

  Uploader& uploader_;
  SharedObjects& shared_;
  store::Exporter& store_;
  const View& view_;
  const ExportPlan& plan_;
  const std::chrono::milliseconds time_to_live_;
  Ancestry ancestry_{shared_, view_};
};

Result<Uploader::Planned> Uploader::plan(const store::PrefixRef& prefix) {
  SC_ASSIGN(auto plan, store_.plan(prefix));
  if (!plan) {
    return util::fail(ErrorCode::LeaseGone, "it isn't stored any more");
  }
  SC_ASSIGN(View view, shared_.clears().view_of(plan->scope));
  // Only what is still stored now may go under that view: a clear or an eviction could have come in between.
  SC_ASSIGN(plan, store_.plan(prefix));
  if (!plan) {
    return util::fail(ErrorCode::LeaseGone, "it isn't stored any more");
  }
  return Planned{prefix, std::move(view), *std::move(plan)};
}

Status Uploader::upload_prompt(const UploadQueue::Item& item, const Planned& planned) {
  const ExportPlan& stored = planned.plan;
  PrefixUpload upload(*this, planned.view, stored);
  SC_TRY(upload.ensure_manifest());
  SC_TRY(in_parallel(stored.blocks.size(), kTransferWidth / 2, [&](size_t i) {
    return upload.ensure_files(planned.view.folder.block(stored.blocks[i].end_key), stored.blocks[i].rows,
                               (i + 1) * stored.manifest.block_tokens());
  }));
  // An end's name promises a hit.
  if (!stored.is_hit) {
    return {};
  }
  // A put with a time to live may have added only a checkpoint or a window to rows that last.
  if (std::ranges::any_of(stored.rest, [](const ExportPlan::Part& part) {
        return part.node.extent->kind != store::ExtentKind::Rows && has_own_time_to_live(part);
      })) {
    return {};
  }
  if (!stored.rest.empty()) {
    SC_TRY(upload.ensure_end(item));
  }
  // No put can have left a replaceable end there unless one of a single token would have.
  const uint64_t reused = item.reused_tokens;
  if (reused > 0 && reused < item.prefix.tokens && is_replaceable(stored.manifest, reused - 1, reused)) {
    (void)upload.replace_end(reused);  // the put is shared all the same, and `gc` takes what is left
  }
  return {};
}

Status Uploader::upload_keyed(std::span<const Planned> blocks, std::span<Status> results) {
  const View& view = blocks.front().view;
  SC_TRY(PrefixUpload(*this, view, blocks.front().plan).ensure_manifest());
  std::vector<BundleWriter::Block> wanted;
  std::vector<size_t> places;  // of those, among the blocks
  for (size_t i = 0; i < blocks.size(); ++i) {
    const ExportPlan& stored = blocks[i].plan;
    if (const Label label = label_of(view, stored.rest, shared_.time_to_live(view.scope));
        stored.is_hit && !label.has_expired()) {
      wanted.push_back({blocks[i].prefix.node, stored.rest, label});
      places.push_back(i);
    }
  }
  if (has_bundles(blocks.front().plan.manifest)) {
    const auto note_bundle = [&](const std::string& name, std::span<const BundleWriter::Block* const> bundled,
                                 bool is_certain) {
      RecentUpload upload{name, view.generation};
      for (const BundleWriter::Block* block : bundled) {
        std::ranges::transform(block->parts, std::back_inserter(upload.parts), &ExportPlan::Part::node);
      }
      add_recent(std::move(upload));
      uploaded_objects_ += is_certain ? 1 : 0;
    };
    SC_ASSIGN(std::vector<size_t> left, BundleWriter(shared_, store_, view, note_bundle).write(wanted));
    std::ranges::transform(left, left.begin(), [&](size_t i) { return places[i]; });
    places = std::move(left);
  }
  return in_parallel(places.size(), kTransferWidth / 2, [&](size_t i) {
    const Planned& block = blocks[places[i]];
    Status& result = results[places[i]];
    result =
        PrefixUpload(*this, view, block.plan)
            .ensure_files(view.folder.keyed_block(block.prefix.node), block.plan.rest, block.prefix.tokens);
    return Status();
  });
}

std::vector<Status> Uploader::upload_now(std::span<const UploadQueue::Item> items) {
  std::vector<Status> results(items.size(),
                              without_exceptions([&] { return shared_.clear_sync().sync_if_out_of_date(); }));
  if (!results.front()) {
    return results;
  }
  struct Batch {
    std::vector<Planned> planned;
    std::vector<size_t> places;  // among the items
  };
  std::map<std::pair<std::string, int64_t>, Batch> by_view;
  for (size_t i = 0; i < items.size(); ++i) {
    results[i] = without_exceptions([&]() -> Status {
      SC_ASSIGN(Planned planned, plan(items[i].prefix));
      if (has_own_time_to_live(planned.plan.last_rows)) {
        return {};
      }
      if (!items[i].prefix.is_keyed) {
        return upload_prompt(items[i], planned);
      }
      Batch& batch = by_view[{planned.view.folder.path(), planned.view.generation}];
      batch.planned.push_back(std::move(planned));
      batch.places.push_back(i);
      return {};
    });
  }
  for (const auto& entry : by_view) {
    const Batch& batch = entry.second;
    std::vector<Status> own(batch.planned.size());
    const Status sent = without_exceptions([&] { return upload_keyed(batch.planned, own); });
    for (size_t i = 0; i < batch.places.size(); ++i) {
      results[batch.places[i]] = sent ? own[i] : sent;
    }
  }
  return results;
}

Status Uploader::start(const std::string& queue_path) {
  SC_TRY(queue_.load(queue_path));
  while (threads_.size() < kThreads) {
    threads_.emplace_back([this] { run(); });
  }
  return {};
}

void Uploader::run() {
  for (auto items = queue_.take(); !items.empty(); items = queue_.take()) {
    const std::vector<Status> results = upload_now(items);
    std::vector<UploadQueue::Item> failed;
    std::string reason;
    for (size_t i = 0; i < items.size(); ++i) {
      if (results[i]) {
        queue_.finish(items[i]);
      } else if (is_worth_retrying(results[i].error())) {
        failed.push_back(items[i]);
        reason = results[i].error().message;
      } else {
        queue_.drop(items[i], results[i].error().message);
      }
    }
    queue_.retry(std::move(failed), uploaded_objects_, reason);
  }
}

void Uploader::upload(std::span<const store::PrefixRef> prefixes, uint64_t reused_tokens,
                      std::chrono::milliseconds time_to_live) {
  // A renewal that overtook the put wouldn't know that its end is replaceable.
  if (time_to_live.count() > 0 && prefixes.size() == 1 && !prefixes.front().is_keyed) {
    start_renewal(prefixes.front(), time_to_live);
  }
  queue_.push(prefixes, reused_tokens);
}

bool Uploader::start_renewal(const store::PrefixRef& prefix, std::chrono::milliseconds time_to_live) {
  const std::string name = fmt::format("{} {}", to_hex(prefix.node), prefix.tokens);
  if (renewed_hits_.has(name, 0)) {
    return false;
  }
  // More often than objects need renewing, so that one of these comes in time.
  renewed_hits_.add(name, 0,
                    Label::make(0, util::now_us(), (time_to_live + std::chrono::milliseconds(3)) / 4));
  return true;
}

void Uploader::renew(const store::PrefixRef& prefix, std::chrono::milliseconds time_to_live) {
  if (start_renewal(prefix, time_to_live)) {
    queue_.push_renewal(prefix);
  }
}

void Uploader::add_recent(RecentUpload upload) {
  recent_.with([&](std::vector<RecentUpload>& recent) {
    if (recent.size() < kMaxRecentUploads) {
      recent.push_back(std::move(upload));
    }
  });
}

Status Uploader::remove_late(std::span<const RecentUpload> uploads) {
  const int64_t generation = shared_.clears().generation();
  const auto is_gone = [&](const store::NodeRef& part) { return !store_.has(part); };
  for (const RecentUpload& upload : uploads) {
    if (upload.generation < generation && std::ranges::any_of(upload.parts, is_gone)) {
      SC_TRY(remove_own_upload(shared_, upload.name, upload.generation));
    }
  }
  return {};
}

void Uploader::report(Stats& stats) const {
  stats.queued_uploads = queue_.size();
  stats.uploaded_objects = uploaded_objects_;
  stats.dropped_uploads = queue_.dropped();
}

}  // namespace statecache::remote
