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

Manifest packed_hybrid() {
  return manifest_of(R"(
      {"name": "key", "role": "key", "dtype": "bf16", "shape": ["batch", 2, "prefix_tokens", 64]},
      {"name": "near", "role": "value", "dtype": "f16", "window": 9, "shape": ["batch", "prefix_tokens", 64]},
      {"name": "recurrent", "role": "state", "dtype": "f32", "shape": ["batch", 2048]})");
}

Ledger::Ledger(Daemon& daemon, uint64_t seed, bool evicts, Fleet* fleet)
    : daemon_(daemon),
      fleet_(fleet),
      evicts_(evicts),
      clients_(connect(daemon)),
      peers_clients_(fleet == nullptr ? clients_ : connect(fleet->peer())),
      random_(seed),
      mirror_(clients_.lasting, manifest_) {
  const PutResult pinned = must(put_state(clients_.lasting, manifest_, pinned_));
  EXPECT_TRUE(pinned.sent_bytes == 0 || pinned.stored_bytes < pinned.sent_bytes) << "nothing is packed";
  order(daemon_, "pin " + id_of(clients_.lasting, manifest_, pinned_));
}

Ledger::Clients Ledger::connect(const Daemon& daemon) const {
  if (fleet_ != nullptr) {
    return {fleet_->client(daemon.socket()), fleet_->client(daemon.socket(), Fleet::kSecondTenant)};
  }
  return {daemon.client(), Client({.address = daemon.socket(),
                                   .namespace_name = Fleet::kSecondTenant,
                                   .lookup_timeout = kPatience})};
}

void Ledger::add_counts_to(Counts& counts) const {
  counts.reads += reads_;
  counts.owed_puts_checked += owed_puts_checked_;
  counts.reads_of_the_peers_puts += reads_of_the_peers_puts_;
  counts.reads_through_the_peer += reads_through_the_peer_;
  counts.keyed_reads += keyed_reads_;
  counts.feed_changes += mirror_.changes();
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
  return entries_.emplace_back(Entry{prompt, shared, is_clearable, picks_peer(random)});
}

void Ledger::put(std::mt19937_64& random, bool is_clearable) {
  Entry& entry = plan_put(random, is_clearable);
  const bool sync = random() % 8 == 0;
  if (put_state(clients(entry.is_the_peers).of(entry.is_clearable), manifest_, entry.prompt,
                {.sync = sync})) {
    mark({&entry}, State::Attempted, sync ? State::Synced : State::Acknowledged);
  }
}

void Ledger::read(std::mt19937_64& random) {
  std::unique_lock lock(mutex_);
  const size_t age = random() % (random() % 2 == 0 ? 20 : entries_.size() + 1);
  const Entry entry = age < entries_.size() ? *std::next(entries_.rbegin(), static_cast<ptrdiff_t>(age))
                                            : Entry{.prompt = pinned_};
  lock.unlock();
  const bool through_peer = picks_peer(random);
  const auto match = read_checked(clients(through_peer).of(entry.is_clearable), manifest_, entry.prompt);
  if (!match) {
    return;
  }
  // The peer may not have heard of the clear yet.
  EXPECT_TRUE(through_peer || entry.state != State::Cleared || match->matched_tokens == 0)
      << "cleared state came back";
  if (random() % 8 == 0) {
    const auto leaked = clients(through_peer).of(!entry.is_clearable).probe(manifest_, entry.prompt);
    EXPECT_TRUE(!leaked || leaked->matched_tokens == 0) << "a tenant finds another's state";
  }
  reads_ += match->tokens > 0 ? 1 : 0;
  if (match->tokens == entry.prompt.length() && through_peer != entry.is_the_peers) {
    ++(through_peer ? reads_through_the_peer_ : reads_of_the_peers_puts_);
  }
}

// Only their bytes are checked. A fleet uploads them in bundles.
void Ledger::use_keyed_blocks(std::mt19937_64& random) {
  constexpr uint32_t kBatch = 4;
  constexpr uint64_t kTokens = 4;
  const bool puts = last_keyed_seed_ == 0 || random() % 3 == 0;
  last_keyed_seed_ += puts ? kBatch : 0;
  const uint32_t last = last_keyed_seed_ - (puts ? 0 : random() % std::min(100U, last_keyed_seed_));
  std::vector<std::string> keys;
  std::vector<Tensors> states;
  for (uint32_t i = 0; i < kBatch; ++i) {
    keys.push_back(std::to_string(last + i));
    states.push_back(make_state(keyed_manifest_, make_prompt(kTokens, last + i)));
  }
  const Client& client = clients(picks_peer(random)).lasting;
  if (puts) {
    std::array<std::vector<TensorSource>, kBatch> sources;
    std::vector<KeyedBlock> blocks;
    for (uint32_t i = 0; i < kBatch; ++i) {
      sources.at(i) = sources_of(states[i]);
      blocks.push_back({keys[i], i == 0 ? "" : keys[i - 1], kTokens, sources.at(i)});
    }
    (void)client.put_blocks(keyed_manifest_, blocks);
  } else if (const auto hits = client.get_blocks(keyed_manifest_, keys)) {
    for (uint32_t i = 0; i < kBatch; ++i) {
      if ((*hits)[i].tokens() == 0) {
        continue;
      }
      if (const auto actual = read_like((*hits)[i], states[i])) {
        EXPECT_EQ(*actual, states[i]) << "wrong bytes";
        ++keyed_reads_;
      }
    }
  }
}

// On the one thread that puts in that namespace.
void Ledger::clear() {
  const auto doomed = entries_where([](const Entry& entry) { return entry.is_clearable; });
  for (const State state : {State::Attempted, State::Acknowledged, State::Synced}) {
    mark(doomed, state, State::Unknown);
  }
  const auto answer = admin_command(fmt::format("clear --namespace {}", Fleet::kSecondTenant),
                                    {.socket = daemon_.admin_socket()});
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
      [&](auto& random) {
        mirror_.catch_up();
        use_keyed_blocks(random);
      },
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
  const Client& client = clients_.of(entry.is_clearable);
  const bool must_keep = !evicts_ && !entry.is_the_peers;
  const bool is_owed = must_keep && (entry.state == State::Synced ||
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
  } else if (must_keep && !aftermath.rebuilt && !aftermath.lost_memory && entry.state != State::Unknown &&
             match->tokens != length) {
    EXPECT_LE(match->matched_tokens, entry.shared_tokens)
        << "a put is neither whole nor absent: " << to_string(match->reason);
  }
  if (entry.state == State::Attempted) {
    entry.state = State::Acknowledged;
  }
  return match->tokens == length;
}

// The store may still be moving or fetching something, so the two need only come to agree.
void Ledger::audit_feed() {
  constexpr size_t kNewest = 30;
  std::vector<Prompt> prompts = {pinned_};
  for (auto entry = entries_.rbegin(); entry != entries_.rend() && prompts.size() < kNewest; ++entry) {
    if (!entry->is_clearable) {
      prompts.push_back(entry->prompt);
    }
  }
  std::vector<uint64_t> stored;
  std::vector<uint64_t> announced;
  EXPECT_TRUE(eventually([&] {
    stored.clear();
    for (const Prompt& prompt : prompts) {
      stored.push_back(must(clients_.lasting.probe(manifest_, prompt)).matched_tokens);
    }
    announced = mirror_.catch_up() ? mirror_.matched_tokens(prompts) : std::vector<uint64_t>();
    return announced == stored;
  })) << "the feed announces "
      << ::testing::PrintToString(announced) << ", and the store holds " << ::testing::PrintToString(stored);
}

void Ledger::audit(const Aftermath& aftermath) {
  const LocalLookups local(daemon_);
  const auto pinned = read_checked(clients_.lasting, manifest_, pinned_);
  EXPECT_TRUE(pinned && pinned->tokens == pinned_.length()) << "a put that was owed is lost: the pinned one";
  if (!::testing::Test::HasFailure()) {
    audit_feed();
  }
  for (auto entry = entries_.begin(); entry != entries_.end() && !::testing::Test::HasFailure();) {
    entry = audit_entry(*entry, aftermath) ? std::next(entry) : entries_.erase(entry);
  }
}

void Ledger::audit_peer() {
  const auto cleared = entries_where([](const Entry& entry) { return entry.state == State::Cleared; });
  EXPECT_TRUE(eventually([&] {
    return std::ranges::all_of(cleared, [&](const Entry* entry) {
      return must(peers_clients_.clearable.probe(manifest_, entry->prompt)).matched_tokens == 0;
    });
  })) << "the peer keeps cleared state";
}

}  // namespace statecache::test
