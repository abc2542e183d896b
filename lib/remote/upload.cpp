#include "remote/upload.h"

#include <cstring>

#include "remote/ancestry.h"
#include "remote/envelope.h"
#include "remote/parallel.h"
#include "tensor/prompt_archive.h"
#include "util/archive.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

using store::Outline;

// An object's bytes: an envelope, and then the segments of some block files.
class Pack {
 public:
  // It reads the files through, so that a rotten disk never reaches the bucket.
  static Result<Pack> of_files(store::Exchange& store, const std::string& name,
                               std::span<const Outline::Part> parts) {
    std::vector<store::Footer> footers;
    for (const Outline::Part& part : parts) {
      SC_ASSIGN(footers.emplace_back(), store.verify(part));
    }
    Pack pack(store, seal(name, util::encode(footers)));
    for (size_t i = 0; i < parts.size(); ++i) {
      pack.files_.push_back({parts[i].file, pack.bytes_, store::segment_bytes_of(footers[i])});
      pack.bytes_ += pack.files_.back().bytes;
    }
    if (pack.envelope_.size() > kMaxEnvelopeBytes || pack.bytes_ > s3::kMaxObjectBytes) {
      return util::fail(ErrorCode::NoSpace, "a block or checkpoint of {} is too large for one object",
                        util::format_bytes(pack.bytes_));
    }
    return pack;
  }

  Pack(store::Exchange& store, std::string envelope)
      : store_(&store), envelope_(std::move(envelope)), bytes_(envelope_.size()) {}

  uint64_t bytes() const { return bytes_; }

  Status read(uint64_t offset, util::MutableBytes output) const {
    const store::Range wanted{offset, offset + output.size()};
    if (const store::Range part = wanted.clip({0, envelope_.size()}); !part.empty()) {
      std::memcpy(output.data(), envelope_.data() + offset, part.size());
    }
    for (const Run& run : files_) {
      if (const store::Range part = wanted.clip({run.offset, run.offset + run.bytes}); !part.empty()) {
        SC_ASSIGN(const util::File file, store_->open(run.file));
        SC_TRY(file.read_at(part.begin - run.offset, output.subspan(part.begin - offset, part.size())));
      }
    }
    return {};
  }

 private:
  struct Run {
    store::FileInfo file;
    uint64_t offset = 0;
    uint64_t bytes = 0;
  };

  store::Exchange* store_;
  std::string envelope_;
  uint64_t bytes_;
  std::vector<Run> files_;
};

// The objects of one stored prefix.
class Uploader {
 public:
  // It borrows them all.
  Uploader(Context& context, const View& view, const Outline& outline)
      : context_(context), view_(view), outline_(outline), time_to_live_(context.store.time_to_live()) {}

  // It holds no prompt, so it neither expires nor is evicted.
  Status ensure_manifest() {
    const std::string name = view_.folder.manifest();
    return ensure(name, {}, Label::make(view_.generation, util::now_us(), {}), 0);
  }

  // `tokens` is the length of the prefix that the files end.
  Status ensure_files(const std::string& name, std::span<const Outline::Part> parts, uint64_t tokens) {
    const int64_t used_us = std::ranges::min(parts, {}, &Outline::Part::last_used_us).last_used_us;
    const Label label = Label::make(view_.generation, used_us, time_to_live_);
    return label.has_expired() ? Status() : ensure(name, parts, label, tokens);
  }

 private:
  Status ensure(const std::string& name, std::span<const Outline::Part> parts, const Label& label,
                uint64_t tokens) {
    const auto claim = context_.uploading.claim(name);
    if (context_.seen.has(name, view_.generation)) {
      return {};
    }
    SC_ASSIGN(const auto version, context_.bucket.head(name));
    if (version && version->age_s < kRenewalAgeS) {
      const Label found = parts.empty() ? label : Label::of(*version, time_to_live_);
      if (!found.has_expired() && label.used_us < found.renewal_us()) {
        SC_ASSIGN(const bool is_void, is_evicted(name, found, tokens));
        if (!is_void) {
          context_.seen.add(name, view_.generation, found);
          return {};
        }
      }
    }
    SC_ASSIGN(const Pack pack, parts.empty() ? Pack(context_.store, seal(name, outline_.manifest.to_json()))
                                             : Pack::of_files(context_.store, name, parts));
    const auto is_written = context_.bucket.put(name, pack.bytes(), std::bind_front(&Pack::read, &pack),
                                                version ? "" : s3::if_absent(), label.metadata());
    if (!is_written || *is_written) {  // a failure may have lost only the answer
      RecentUploads::Upload upload{name, view_.generation};
      std::ranges::transform(parts, std::back_inserter(upload.entries), &Outline::Part::entry);
      context_.recent_uploads.add(std::move(upload));
    }
    if (!is_written) {
      return is_written.error();
    }
    if (*is_written) {
      ++context_.uploaded_objects;
      context_.seen.add(name, view_.generation, label);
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
    SC_ASSIGN(const auto head, read_head(context_, name));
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
    const uint64_t block = (cut.tokens - 1) / outline_.manifest.block_tokens();
    const bool is_whole = block < outline_.blocks.size();
    const std::vector<Outline::Part>& parts = is_whole ? outline_.blocks[block].rows : outline_.rest;
    if (parts.empty() || parts.front().entry.node != cut.block_node) {
      return false;
    }
    SC_ASSIGN(const store::Footer footer,
              context_.store.verify(is_whole ? parts.back() : outline_.last_node));
    return cut.lies_in(footer.block());
  }

  Context& context_;
  const View& view_;
  const Outline& outline_;
  const std::chrono::milliseconds time_to_live_;
  Ancestry ancestry_{context_, view_};
};

Result<std::string> name_of_end(Context& context, const Folder& folder, const Outline& outline,
                                uint64_t tokens) {
  const uint32_t block_tokens = outline.manifest.block_tokens();
  if (tokens % block_tokens == 0) {
    const Digest& key = outline.blocks.back().end_key;
    return folder.ends(key) + End{"", tokens, key}.name();
  }
  SC_ASSIGN(const store::Footer footer, context.store.verify(outline.last_node));
  const store::Block block = footer.block();
  return folder.ends(footer.parent_key) +
         End{steps_of(block, block_tokens, tokens), tokens, block.key_at(tokens)}.name();
}

}  // namespace

Status upload_prefix(Context& context, const store::PrefixRef& prefix) {
  SC_TRY(context.clears.sync_if_out_of_date());
  SC_ASSIGN(auto outline, context.store.outline(prefix));
  if (!outline) {
    return util::fail(ErrorCode::LeaseGone, "it isn't stored any more");
  }
  SC_ASSIGN(const View view, context.clears.view_of(outline->scope));
  const Folder& folder = view.folder;
  // Only what is still stored now may go under that view: a clear or an eviction could have come in between.
  SC_ASSIGN(outline, context.store.outline(prefix));
  if (!outline) {
    return util::fail(ErrorCode::LeaseGone, "it isn't stored any more");
  }
  const Outline& stored = *outline;
  Uploader uploader(context, view, stored);
  SC_TRY(uploader.ensure_manifest());
  if (prefix.is_keyed) {
    return stored.is_hit ? uploader.ensure_files(folder.keyed_block(prefix.node), stored.rest, prefix.tokens)
                         : Status();
  }
  SC_TRY(in_parallel(stored.blocks.size(), kTransferWidth / 2, [&](size_t i) {
    return uploader.ensure_files(folder.block(stored.blocks[i].end_key), stored.blocks[i].rows,
                                 (i + 1) * stored.manifest.block_tokens());
  }));
  // An end's name promises a hit.
  if (stored.rest.empty() || !stored.is_hit) {
    return {};
  }
  SC_ASSIGN(const std::string name, name_of_end(context, folder, stored, prefix.tokens));
  return uploader.ensure_files(name, stored.rest, prefix.tokens);
}

}  // namespace statecache::remote
