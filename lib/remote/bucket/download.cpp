#include "remote/bucket/download.h"

#include "remote/bucket/object_body.h"
#include "remote/envelope.h"
#include "remote/parallel.h"
#include "util/log.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

// Takes an object as it streams in.
class Unpacker {
 public:
  explicit Unpacker(const Wanted& wanted) : wanted_(wanted) {}

  Status write(uint64_t offset, util::Bytes bytes) {
    if (offset == 0) {
      envelope_.clear();
      files_.reset();
    }
    if (files_) {
      return write_body(bytes);
    }
    envelope_ += util::as_text(bytes);
    if (envelope_.size() < kEnvelopeHeadBytes) {
      return {};
    }
    SC_ASSIGN(const uint64_t size, envelope_bytes(envelope_));
    if (envelope_.size() < size) {
      return {};
    }
    const std::string_view received = envelope_;
    SC_ASSIGN(const std::string_view record, unseal(wanted_.name, received.substr(0, size), kPackedVersion));
    SC_ASSIGN(auto footers, store::decode_blocks(util::as_bytes(record)));
    SC_ASSIGN(files_, wanted_.import->receive(std::move(footers)));
    body_.emplace(version_of(received) == kPackedVersion ? code_planes_of(files_->footers())
                                                         : std::vector<store::Range>());
    return write_body(util::as_bytes(received.substr(size)));
  }

  Result<std::unique_ptr<store::IncomingFiles>> finish() {
    if (!files_ || !files_->is_whole()) {
      return util::fail(ErrorCode::Damaged, "it is cut short");
    }
    return std::move(files_);
  }

 private:
  Status write_body(util::Bytes bytes) {
    return body_.value().write(bytes, std::bind_front(&store::IncomingFiles::write, files_.get()));
  }

  const Wanted& wanted_;
  std::optional<BodyExpander> body_;
  std::string envelope_;
  std::unique_ptr<store::IncomingFiles> files_;
};

Result<bool> is_evicted(const Wanted& wanted, const Label& label,
                        std::span<const store::BlockFooter> footers) {
  const View& view = *wanted.view;
  if (label.generation >= view.generation) {
    return false;
  }
  uint64_t tokens_before = 0;
  for (const store::BlockFooter& footer : footers) {
    tokens_before = std::max(tokens_before, footer.block_begin);
  }
  if (label.generation < view.evictions->latest_of_files(footers) ||
      label.generation < view.evictions->latest_of_prefix(view.scope, *wanted.prompt, tokens_before)) {
    return true;
  }
  return wanted.ancestry->builds_on_evicted(wanted.name,
                                            {label.generation, {footers.begin(), footers.end()}});
}

}  // namespace

// Its name is then free for the next put.
void Downloads::discard(const std::string& name, const Error& cause) {
  ++damaged_objects_;
  shared_.forget(name);
  log::warning("{} the damaged object {}: {}", shared_.bucket().is_read_only() ? "skipping" : "deleting",
               name, cause.message);
  (void)shared_.bucket().remove(name);
}

Result<Downloads::Received> Downloads::receive(const Wanted& wanted) {
  if (wanted.bundles != nullptr) {
    for (const std::string& name : wanted.bundles->names_of(wanted.node)) {
      const Get get = [&](const s3::Sink& sink) { return wanted.bundles->get(name, wanted.node, sink); };
      if (auto received = receive(wanted, name, get); !received || received->files) {
        return received;
      }
    }
  }
  return receive(wanted, wanted.name,
                 [&](const s3::Sink& sink) { return shared_.bucket().get(wanted.name, sink); });
}

Result<Downloads::Received> Downloads::receive(const Wanted& wanted, const std::string& name,
                                               const Get& get) {
  Unpacker unpacker(wanted);
  const auto version = get(std::bind_front(&Unpacker::write, &unpacker));
  const auto label = version ? shared_.note(*wanted.view, name, *version) : std::nullopt;
  if (version && !label) {
    return Received();
  }
  auto files = version ? unpacker.finish() : version.error();
  if (!files && files.error().code == ErrorCode::Damaged) {
    discard(name, files.error());
    return Received();
  }
  if (!files) {
    return files.error();
  }
  SC_ASSIGN(const bool is_void, label ? is_evicted(wanted, *label, (*files)->footers()) : true);
  if (is_void) {
    wanted.note_void();
    return Received();
  }
  return Received{*std::move(files), label->expires_us == Label::kNever ? INT64_MAX : label->used_us};
}

Status Downloads::run(std::span<const Wanted> objects, size_t max_absent, size_t width) {
  const Status done = run_once(objects, max_absent, width);
  // Later objects may have taken the room that an earlier one needed.
  return !done && done.error().code == ErrorCode::NoSpace ? run_once(objects, max_absent, 1) : done;
}

Status Downloads::run_once(std::span<const Wanted> objects, size_t max_absent, size_t width) {
  struct Slot {
    std::shared_ptr<void> claim;
    Received received;
    bool is_done = false;
  };
  struct Progress {
    std::vector<Slot> slots;
    size_t placed = 0;
    bool is_placing = false;  // one thread at a time, so that the order holds
  };
  util::Guarded<Progress> progress({std::vector<Slot>(objects.size())});
  // The next object that is due, with its place, unless it is yet to come or another thread is placing.
  const auto take_next = [&](bool has_turn) {
    return progress.with([&](Progress& now) -> std::optional<std::pair<size_t, Slot>> {
      if (now.is_placing && !has_turn) {
        return std::nullopt;
      }
      now.is_placing = now.placed < now.slots.size() && now.slots[now.placed].is_done;
      if (!now.is_placing) {
        return std::nullopt;
      }
      const size_t place = now.placed++;
      return std::pair(place, std::move(now.slots[place]));
    });
  };
  std::atomic<size_t> absent = 0;
  std::atomic<size_t> last_wanted = objects.size();
  return in_parallel(objects.size(), width, [&](size_t i) -> Status {
    Slot slot{.is_done = true};
    if (i <= last_wanted) {
      slot.claim = claims_.claim(objects[i].name);
      if (!objects[i].is_stored()) {
        SC_ASSIGN(slot.received, receive(objects[i]));
        if (!slot.received.files && ++absent == max_absent) {
          last_wanted = i;
        }
      }
    }
    // Each is placed as soon as those before it are, so that a lookup which can't wait gets a part.
    progress.with([&](Progress& now) { now.slots[i] = std::move(slot); });
    for (bool has_turn = false; const auto next = take_next(has_turn); has_turn = true) {
      const Wanted& wanted = objects[next->first];
      if (const Received& received = next->second.received; received.files) {
        SC_TRY(shared_.clears().unless_evicted_since(
            *wanted.view, [&] { return wanted.import->place(*received.files, received.last_used_us); }));
        ++fetched_objects_;
      }
    }
    return {};
  });
}

Result<std::optional<Manifest>> Downloads::manifest(const Folder& folder, const Digest& id) {
  const std::string name = folder.manifest();
  const auto object = shared_.bucket().get_text(name, kMaxEnvelopeBytes);
  if (object && !*object) {
    shared_.forget(name);
    return std::nullopt;
  }
  const auto json = object ? unseal(name, (*object)->content) : object.error();
  if (!json && json.error().code == ErrorCode::Damaged) {
    discard(name, json.error());
    return std::nullopt;
  }
  // One that doesn't parse may be a later release's.
  SC_ASSIGN(Manifest manifest, json ? Manifest::parse(*json) : json.error());
  return manifest.id() == id ? std::optional(std::move(manifest)) : std::nullopt;
}

}  // namespace statecache::remote
