#include "remote/uploader.h"

#include "remote/ancestry.h"
#include "remote/envelope.h"
#include "remote/outgoing_object.h"
#include "remote/parallel.h"
#include "util/log.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

using store::ExportPlan;

constexpr size_t kThreads = 4;
constexpr size_t kMaxRecentUploads = 65536;

Result<std::string> name_of_end(store::Exporter& store, const Folder& folder, const ExportPlan& plan,
                                uint64_t tokens) {
  const uint32_t block_tokens = plan.manifest.block_tokens();
  if (tokens % block_tokens == 0) {
    const Digest& key = plan.blocks.back().end_key;
    return folder.ends(key) + End{"", tokens, key}.name();
  }
  SC_ASSIGN(const store::ExportedBlock exported, store.verify(plan.last_rows));
  const store::Block block = exported.footer.block();
  return folder.ends(block.parent_key()) +
         End{steps_of(block, block_tokens, tokens), tokens, block.key_at(tokens)}.name();
}

}  // namespace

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
        time_to_live_(shared_.time_to_live()) {}

  // It holds no prompt, so it neither expires nor is evicted.
  Status ensure_manifest() {
    const std::string name = view_.folder.manifest();
    return ensure(name, {}, Label::make(view_.generation, util::now_us(), {}), 0);
  }

  // `tokens` is the length of the prefix that the files end.
  Status ensure_files(const std::string& name, std::span<const ExportPlan::Part> parts, uint64_t tokens) {
    const int64_t used_us = std::ranges::min(parts, {}, &ExportPlan::Part::last_used_us).last_used_us;
    const Label label = Label::make(view_.generation, used_us, time_to_live_);
    return label.has_expired() ? Status() : ensure(name, parts, label, tokens);
  }

 private:
  Status ensure(const std::string& name, std::span<const ExportPlan::Part> parts, const Label& label,
                uint64_t tokens) {
    const auto claim = shared_.claim(name);
    if (shared_.is_known(name, view_.generation)) {
      return {};
    }
    SC_ASSIGN(const auto version, shared_.bucket().head(name));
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

Status Uploader::upload_now(const store::PrefixRef& prefix) {
  SC_TRY(shared_.clear_sync().sync_if_out_of_date());
  SC_ASSIGN(auto plan, store_.plan(prefix));
  if (!plan) {
    return util::fail(ErrorCode::LeaseGone, "it isn't stored any more");
  }
  SC_ASSIGN(const View view, shared_.clears().view_of(plan->scope));
  const Folder& folder = view.folder;
  // Only what is still stored now may go under that view: a clear or an eviction could have come in between.
  SC_ASSIGN(plan, store_.plan(prefix));
  if (!plan) {
    return util::fail(ErrorCode::LeaseGone, "it isn't stored any more");
  }
  const ExportPlan& stored = *plan;
  PrefixUpload upload(*this, view, stored);
  SC_TRY(upload.ensure_manifest());
  if (prefix.is_keyed) {
    return stored.is_hit ? upload.ensure_files(folder.keyed_block(prefix.node), stored.rest, prefix.tokens)
                         : Status();
  }
  SC_TRY(in_parallel(stored.blocks.size(), kTransferWidth / 2, [&](size_t i) {
    return upload.ensure_files(folder.block(stored.blocks[i].end_key), stored.blocks[i].rows,
                               (i + 1) * stored.manifest.block_tokens());
  }));
  // An end's name promises a hit.
  if (stored.rest.empty() || !stored.is_hit) {
    return {};
  }
  SC_ASSIGN(const std::string name, name_of_end(store_, folder, stored, prefix.tokens));
  return upload.ensure_files(name, stored.rest, prefix.tokens);
}

Status Uploader::start(const std::string& queue_path) {
  SC_TRY(queue_.load(queue_path));
  while (threads_.size() < kThreads) {
    threads_.emplace_back([this] { run(); });
  }
  return {};
}

void Uploader::run() {
  while (const auto item = queue_.take()) {
    const Status sent = without_exceptions([&] { return upload_now(item->prefix); });
    const ErrorCode code = sent ? ErrorCode::Internal : sent.error().code;
    if (code == ErrorCode::Unavailable || code == ErrorCode::Busy || code == ErrorCode::VersionMismatch) {
      queue_.retry(*item, uploaded_objects_);
      continue;
    }
    if (!sent) {
      log::debug("an upload was dropped: {}", sent.error().message);
    }
    queue_.finish(*item, !sent);
  }
}

void Uploader::renew(const store::PrefixRef& prefix, std::chrono::milliseconds time_to_live) {
  const std::string name = fmt::format("{} {}", to_hex(prefix.node), prefix.tokens);
  if (!renewed_hits_.has(name, 0)) {
    // More often than objects need renewing, so that one of these comes in time.
    renewed_hits_.add(name, 0,
                      Label::make(0, util::now_us(), (time_to_live + std::chrono::milliseconds(3)) / 4));
    upload(prefix);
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
