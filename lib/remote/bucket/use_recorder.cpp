#include "remote/bucket/use_recorder.h"

#include "remote/bucket/ends.h"
#include "remote/parallel.h"
#include "util/log.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

constexpr size_t kMaxNotes = 65536;  // for one log. What is hot is among the first.

}  // namespace

void UseRecorder::start(std::chrono::milliseconds interval) {
  thread_.repeat([interval] { return interval; },
                 [this] {
                   if (const Status written = without_exceptions([this] { return write_log(); }); !written) {
                     log::debug("a use log was lost: {}", written.error().message);
                   }
                 });
}

void UseRecorder::note(std::span<const store::PrefixRef> prefixes) {
  const int64_t now_us = util::now_us();
  notes_.with([&](auto& notes) {
    for (uint32_t place = 0; place < prefixes.size(); ++place) {
      const uint64_t hash = store::short_key(prefixes[place].node) + prefixes[place].tokens;
      if (notes.size() < kMaxNotes || notes.contains(hash)) {
        notes[hash] = {prefixes[place], now_us, place};
      }
    }
  });
}

Status UseRecorder::flush() {
  return thread_.call([this] { return write_log(); });
}

Status UseRecorder::add_prompt(const Note& note, Uses& uses) {
  SC_ASSIGN(const auto plan, store_.plan(note.prefix));
  if (!plan) {
    return {};
  }
  SC_ASSIGN(const View view, shared_.clears().view_of(plan->scope));
  uint32_t position = 0;
  const auto add = [&](const std::string& name) {
    const uint64_t id = use_id_of(name);
    uses.try_emplace(id, Use{id, note.used_us, position++});
  };
  for (const store::ExportPlan::WholeBlock& block : plan->blocks) {
    add(view.folder.block(block.end_key));
  }
  if (!plan->rest.empty()) {
    SC_ASSIGN(const std::string name, name_of_end(store_, view.folder, *plan, note.prefix.tokens));
    add(name);
  }
  return {};
}

// An engine asks only for the blocks that it lacks, so those before them count as used too.
Status UseRecorder::add_keyed_block(const Note& note, Uses& uses) {
  SC_ASSIGN(std::optional<store::BlockFooter> footer, store_.footer_of(note.prefix.node));
  if (!footer) {
    return {};
  }
  SC_ASSIGN(const View view, shared_.clears().view_of(footer->metadata.scope));
  std::vector<Use*> added;  // from the block upwards
  uint32_t position = footer->keyed_parent == Digest{} ? note.place : 0;
  for (Digest node = note.prefix.node; node != Digest{} && uses.size() < kMaxLogUses;) {
    const uint64_t id = use_id_of(view.folder.path(), tag_of(node));
    const auto [use, is_new] = uses.try_emplace(id, Use{id, note.used_us});
    if (!is_new) {
      position = use->second.position + 1;
      break;
    }
    added.push_back(&use->second);
    if (node != note.prefix.node) {
      SC_ASSIGN(footer, store_.footer_of(node));
    }
    node = footer ? footer->keyed_parent : Digest{};
  }
  for (auto use = added.rbegin(); use != added.rend(); ++use) {
    (*use)->position = position++;
  }
  return {};
}

Status UseRecorder::write_log() {
  std::vector<Note> notes;
  for (const auto& [hash, note] : notes_.exchange({})) {
    notes.push_back(note);
  }
  std::ranges::sort(notes, {}, [](const Note& note) { return std::pair(-note.used_us, note.place); });
  Uses uses;
  for (size_t i = 0; i < notes.size() && uses.size() < kMaxLogUses && !is_stopping_; ++i) {
    // One that is being cleared, evicted or moved is left out.
    (void)(notes[i].prefix.is_keyed ? add_keyed_block(notes[i], uses) : add_prompt(notes[i], uses));
  }
  if (uses.empty()) {
    return {};
  }
  std::vector<Use> log;
  log.reserve(uses.size());
  for (const auto& [id, use] : uses) {
    log.push_back(use);
  }
  const std::string name = new_use_log_name();
  SC_TRY(shared_.bucket().put_text(name, seal_uses(name, log), ""));
  return {};
}

}  // namespace statecache::remote
