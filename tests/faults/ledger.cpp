#include "faults/ledger.h"

#include "statecache/admin.h"
#include "util/try.h"

namespace statecache::test {

Result<Match> read_checked(const Client& client, const Manifest& manifest, const Prompt& prompt) {
  SC_ASSIGN(const Hit hit, client.lookup(manifest, prompt));
  if (hit.tokens() > 0) {
    const Tensors expected = make_state(manifest, prompt, hit.tokens());
    SC_ASSIGN(const Tensors actual, read_like(hit, expected));
    EXPECT_EQ(actual, expected) << "wrong bytes";
  }
  return hit.match();
}

Ledger::Ledger(Daemon& daemon, uint64_t seed, bool evicts)
    : daemon_(daemon),
      evicts_(evicts),
      client_(daemon.client()),
      clearable_client_(
          {.address = daemon.socket(), .namespace_name = "clearable", .lookup_timeout = kPatience}),
      random_(seed) {
  must(put_state(client_, manifest_, pinned_));
  order(daemon_, "pin " + id_of(client_, manifest_, pinned_));
}

std::vector<Ledger::Entry*> Ledger::entries_where(const std::function<bool(const Entry&)>& wanted) {
  const std::lock_guard lock(mutex_);
  std::vector<Entry*> found;
  for (Entry& entry : entries_) {
    if (wanted(entry)) {
      found.push_back(&entry);
    }
  }
  return found;
}

void Ledger::mark(const std::vector<Entry*>& entries, State from, State to) {
  const std::lock_guard lock(mutex_);
  for (Entry* entry : entries) {
    entry->state = entry->state == from ? to : entry->state;
  }
}

Ledger::Entry& Ledger::plan_put(std::mt19937_64& random, bool is_clearable) {
  const auto bases = entries_where([&](const Entry& entry) {
    return !is_clearable && !entry.is_clearable &&
           (entry.state == State::Acknowledged || entry.state == State::Synced);
  });
  // Recent ones, so that puts build on what isn't synced yet.
  const Entry* base = bases.empty() || random() % 3 == 0
                          ? nullptr
                          : bases[bases.size() - 1 - random() % std::min<size_t>(4, bases.size())];
  const uint64_t shared = base == nullptr ? 0 : 1 + random() % base->prompt.length();
  const std::lock_guard lock(mutex_);
  const Prompt prompt = branch(base == nullptr ? make_prompt(0) : base->prompt, shared,
                               shared + 1 + random() % 40, ++last_seed_);
  return entries_.emplace_back(Entry{prompt, shared, is_clearable});
}

void Ledger::put(std::mt19937_64& random, bool is_clearable) {
  Entry& entry = plan_put(random, is_clearable);
  const bool sync = random() % 8 == 0;
  if (put_state(client_of(entry), manifest_, entry.prompt, {.sync = sync})) {
    mark({&entry}, State::Attempted, sync ? State::Synced : State::Acknowledged);
  }
}

void Ledger::read(std::mt19937_64& random) {
  const auto all = entries_where([](const Entry&) { return true; });
  const Entry* entry = all.empty() ? nullptr : all[random() % all.size()];
  const auto match = entry == nullptr ? read_checked(client_, manifest_, pinned_)
                                      : read_checked(client_of(*entry), manifest_, entry->prompt);
  reads_ += match && match->tokens > 0 ? 1 : 0;
}

// On the one thread that puts in that namespace.
void Ledger::clear() {
  const auto doomed = entries_where([](const Entry& entry) { return entry.is_clearable; });
  for (const State state : {State::Attempted, State::Acknowledged, State::Synced}) {
    mark(doomed, state, State::Unknown);
  }
  const auto answer = admin_command("clear --namespace clearable", {.socket = daemon_.admin_socket()});
  if (answer && is_ok(*answer)) {
    mark(doomed, State::Unknown, State::Cleared);
  }
}

// A moment with nothing unsynced covers every put that was acknowledged before it.
void Ledger::watch_sync() {
  const auto acknowledged =
      entries_where([](const Entry& entry) { return entry.state == State::Acknowledged; });
  const auto answer = admin_command("stats", {.socket = daemon_.admin_socket()});
  if (answer && contains(*answer, R"("unsynced_bytes":0,)") &&
      contains(*answer, R"("memory_only_bytes":0,)")) {
    mark(acknowledged, State::Acknowledged, State::Synced);
  }
}

void Ledger::run_during(const std::function<void()>& crash) {
  using Step = std::function<void(std::mt19937_64&)>;
  const Step steps[] = {
      [&](auto& random) { put(random, false); },
      [&](auto& random) { put(random, false); },
      [&](auto& random) { random() % 4 == 0 ? watch_sync() : read(random); },
      [&](auto& random) { random() % 5 == 0 ? clear() : put(random, true); },
  };
  std::vector<std::jthread> threads;
  for (const Step& step : steps) {
    threads.emplace_back([&step, seed = random_()](const std::stop_token& stop) {
      for (std::mt19937_64 random(seed); !stop.stop_requested();) {
        step(random);
        std::this_thread::sleep_for(std::chrono::microseconds(random() % 2000));
      }
    });
  }
  crash();
  std::ranges::for_each(threads, &std::jthread::request_stop);
}

// Returns whether it is worth remembering.
bool Ledger::audit_entry(Entry& entry, const Aftermath& aftermath) {
  const uint64_t length = entry.prompt.length();
  const Client& client = client_of(entry);
  const bool is_owed = !evicts_ && (entry.state == State::Synced ||
                                    (entry.state == State::Acknowledged && !aftermath.lost_power));
  // What has been read once is mostly only probed.
  const bool reads = !std::exchange(entry.audited, true) || aftermath.lost_power || random_() % 16 == 0;
  const auto match =
      reads ? read_checked(client, manifest_, entry.prompt) : client.probe(manifest_, entry.prompt);
  if (!match) {
    EXPECT_TRUE(aftermath.rebuilt && !is_owed)
        << "a put is neither whole nor absent: " << match.error().message;
    return false;
  }
  reads_ += reads && match->tokens > 0 ? 1 : 0;
  if (entry.state == State::Cleared) {
    EXPECT_EQ(match->matched_tokens, 0) << "cleared state came back";
    return true;
  }
  if (is_owed) {
    ++owed_puts_checked_;
    EXPECT_EQ(match->tokens, length) << "a put that was owed is lost: " << to_string(match->reason);
  } else if (!evicts_ && !aftermath.rebuilt && !aftermath.lost_memory && entry.state != State::Unknown &&
             match->tokens != length) {
    EXPECT_LE(match->matched_tokens, entry.shared_tokens)
        << "a put is neither whole nor absent: " << to_string(match->reason);
  }
  if (entry.state == State::Attempted) {
    entry.state = State::Acknowledged;
  }
  return match->tokens == length;
}

void Ledger::audit(const Aftermath& aftermath) {
  const auto pinned = read_checked(client_, manifest_, pinned_);
  EXPECT_TRUE(pinned && pinned->tokens == pinned_.length()) << "a put that was owed is lost: the pinned one";
  for (auto entry = entries_.begin(); entry != entries_.end() && !::testing::Test::HasFailure();) {
    entry = audit_entry(*entry, aftermath) ? std::next(entry) : entries_.erase(entry);
  }
}

}  // namespace statecache::test
