#include "tier/upload.h"

#include <cstring>

#include "model/prompt_archive.h"
#include "tier/envelope.h"
#include "tier/parallel.h"
#include "util/archive.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::tier {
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
        SC_ASSIGN(const store::File file, store_->open(run.file));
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

Status ensure(Context& context, const std::string& name, const std::function<Result<Pack>()>& make_pack) {
  const auto claim = context.uploading.claim(name);
  if (context.seen.has(name)) {
    return {};
  }
  SC_ASSIGN(const auto version, context.bucket.head(name));
  if (!version || version->age_s >= kRenewalAgeS) {
    SC_ASSIGN(const Pack pack, make_pack());
    SC_ASSIGN(const bool is_written,
              context.bucket.put(name, pack.bytes(), std::bind_front(&Pack::read, &pack),
                                 version ? "" : s3::if_absent()));
    context.uploaded_objects += is_written ? 1 : 0;
  }
  context.seen.add(name);
  return {};
}

Status ensure_files(Context& context, const std::string& name, std::span<const Outline::Part> parts) {
  return ensure(context, name, [&] { return Pack::of_files(context.store, name, parts); });
}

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
  SC_ASSIGN(const Folder folder, context.clears.folder_of(outline->scope));
  // Only what is still stored once the folder is known may go there: a clear could have come in between.
  SC_ASSIGN(outline, context.store.outline(prefix));
  if (!outline) {
    return util::fail(ErrorCode::LeaseGone, "it isn't stored any more");
  }
  const Outline& stored = *outline;
  SC_TRY(ensure(context, folder.manifest(),
                [&] { return Pack(context.store, seal(folder.manifest(), stored.manifest.to_json())); }));
  if (prefix.is_keyed) {
    return stored.is_hit ? ensure_files(context, folder.keyed_block(prefix.node), stored.rest) : Status();
  }
  SC_TRY(in_parallel(stored.blocks.size(), kTransferWidth / 2, [&](size_t i) {
    return ensure_files(context, folder.block(stored.blocks[i].end_key), stored.blocks[i].rows);
  }));
  // An end's name promises a hit.
  if (stored.rest.empty() || !stored.is_hit) {
    return {};
  }
  SC_ASSIGN(const std::string name, name_of_end(context, folder, stored, prefix.tokens));
  return ensure_files(context, name, stored.rest);
}

}  // namespace statecache::tier
