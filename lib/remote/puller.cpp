#include "remote/puller.h"

#include "remote/exports.h"
#include "remote/s3/breaker.h"
#include "remote/shortfall.h"
#include "util/try.h"

namespace statecache::remote {
namespace {

using namespace std::chrono_literals;
using peers::Deadline;
using peers::HolderId;
using std::chrono::milliseconds;

constexpr size_t kMaxAskedHolders = 4;  // for one lookup, apart from those that were busy
constexpr size_t kMaxLocatedHolders = 16;
constexpr size_t kMaxStaleAnswers = 8;
constexpr milliseconds kDirectoryPause = 1s;
constexpr milliseconds kFirstBusyPause = 10ms;
constexpr milliseconds kLongestBusyPause = 160ms;

// For an answer of the directory or of a peer. It leaves time to ask another.
milliseconds step_timeout_of(milliseconds lookup_timeout) {
  return std::clamp<milliseconds>(lookup_timeout / 4, 50ms, 5s);
}

}  // namespace

// One lookup's way through the directory and its holders. For one thread at a time.
class Puller::Search {
 public:
  Search(Puller& puller, std::string namespace_name, milliseconds lookup_timeout)
      : puller_(puller),
        namespace_name_(std::move(namespace_name)),
        step_timeout_(step_timeout_of(lookup_timeout)),
        patience_(lookup_timeout / 2) {}

  // None if the fleet doesn't know one of the manifests, since a hit needs them all.
  Result<std::span<const ImportScope>> find_scopes(std::span<const Digest> manifests) {
    const auto fetch = [&](const View& view) {
      return watch(puller_.directory_.manifest_of(view.scope, Deadline(step_timeout_)));
    };
    for (const Digest& id : manifests) {
      SC_ASSIGN(auto scope,
                find_import_scope(puller_.store_, puller_.context_.clears, {namespace_name_, id}, fetch));
      if (!scope) {
        return std::span<const ImportScope>();
      }
      scopes_.push_back(*std::move(scope));
    }
    return std::span<const ImportScope>(scopes_);
  }

  Status run(Shortfall& shortfall) {
    std::vector<Shortfall::Node> nodes = shortfall.measure();
    // Another lookup's pull may have ended since this one was queued.
    if (nodes.empty()) {
      return {};
    }
    const auto claims = claim_missing(nodes, shortfall.first_missing());
    milliseconds pause = kFirstBusyPause;
    while (!(nodes = shortfall.measure()).empty() && asked_.size() < kMaxAskedHolders) {
      const size_t stale_before = stale_answers_;
      SC_ASSIGN(const std::vector<Candidate> candidates, find_candidates(nodes));
      SC_ASSIGN(const Pull::Outcome outcome, ask(candidates, shortfall));
      // The holders that were gone may have hidden one that lives.
      const bool may_have_others = stale_answers_ > stale_before && stale_answers_ <= kMaxStaleAnswers;
      if ((outcome == Pull::Outcome::Nothing && !may_have_others) ||
          (outcome == Pull::Outcome::Busy && patience_.left() < pause)) {
        break;
      }
      // Those that the holders are serving will soon be holders too.
      if (outcome == Pull::Outcome::Busy) {
        std::this_thread::sleep_for(s3::with_jitter(pause));
        pause = std::min(2 * pause, kLongestBusyPause);
      }
    }
    return {};
  }

 private:
  struct Candidate {
    HolderId holder;
    bool is_long_shot = false;
    std::vector<Digest> listed_nodes;
  };

  // Waits for other lookups that are pulling the same blocks. One that comes during a pull lacks only its
  // later blocks, so those are claimed too. All claim from the start of the prompt, so none wait for each
  // other.
  std::map<std::string, std::shared_ptr<void>> claim_missing(std::span<const Shortfall::Node> nodes,
                                                             const std::string& first_missing) {
    std::map<std::string, std::shared_ptr<void>> claims;
    for (auto node = nodes.rbegin(); node != nodes.rend() && (claims.empty() || !patience_.passed());
         ++node) {
      if (const std::string name = to_hex(node->key);
          claims.empty() ? name == first_missing : !claims.contains(name)) {
        claims.emplace(name, puller_.claims_.claim(name));
      }
    }
    return claims;
  }

  // Later lookups don't wait for a directory that has just failed.
  template <class T>
  Result<T> watch(Result<T> answer) {
    if (!answer) {
      puller_.paused_until_ = FetchQueue::Clock::now() + kDirectoryPause;
    }
    return answer;
  }

  // The best first.
  Result<std::vector<Candidate>> find_candidates(std::span<const Shortfall::Node> nodes) {
    std::vector<Digest> keys;
    std::ranges::transform(nodes, std::back_inserter(keys), &Shortfall::Node::key);
    const Deadline deadline(step_timeout_);
    SC_ASSIGN(const auto holders, watch(puller_.directory_.holders_of(keys, deadline)));
    std::vector<Candidate> candidates;
    std::vector<HolderId> ids;
    for (size_t node = 0; node < nodes.size(); ++node) {
      for (const HolderId& holder : holders[node]) {
        if (const auto known = std::ranges::find(candidates, holder, &Candidate::holder);
            known != candidates.end()) {
          known->listed_nodes.push_back(keys[node]);
        } else if (holder != puller_.own_id_ && !asked_.contains(holder) && ids.size() < kMaxLocatedHolders) {
          candidates.push_back({holder, nodes[node].is_long_shot, {keys[node]}});
          ids.push_back(holder);
        }
      }
    }
    SC_ASSIGN(const std::vector<HolderId> gone, watch(puller_.context_.holders.locate(ids, deadline)));
    // The entries of a daemon that died would otherwise crowd out the living. It announces again if it
    // returns.
    std::vector<peers::Entry> stale;
    for (const HolderId& holder : gone) {
      for (const Digest& node : std::ranges::find(candidates, holder, &Candidate::holder)->listed_nodes) {
        stale.push_back({node, holder, false});
      }
    }
    stale_answers_ += stale.empty() ? 0 : 1;
    (void)puller_.directory_.write_entries(stale, deadline);
    return candidates;
  }

  // Asks until one has sent something. Gives Busy if only a busy one may have more.
  Result<Pull::Outcome> ask(std::span<const Candidate> candidates, Shortfall& shortfall) {
    size_t busy = 0;
    for (const Candidate& candidate : candidates) {
      const peers::Holders::Source source{candidate.holder, namespace_name_};
      if (asked_.size() + busy >= kMaxAskedHolders || puller_.context_.is_stopping ||
          (candidate.is_long_shot && asked_.size() + busy > 0)) {
        break;
      }
      if (!puller_.context_.holders.is_worth_asking(source)) {
        continue;
      }
      protocol::OpenExport request = shortfall.request();
      request.proof = proof();
      request.listed_nodes = candidate.listed_nodes;
      const auto outcome =
          Pull(puller_.context_, source, shortfall.destinations()).run(request, step_timeout_);
      if (outcome && *outcome == Pull::Outcome::Busy) {
        if (candidate.is_long_shot) {
          break;
        }
        ++busy;
        continue;
      }
      asked_.insert(candidate.holder);
      if (!outcome || *outcome != Pull::Outcome::Nothing) {
        ++(outcome && *outcome == Pull::Outcome::Pulled ? puller_.pulls_ : puller_.failed_pulls_);
        puller_.announcer_.note_change();
        return outcome;
      }
    }
    return busy > 0 ? Pull::Outcome::Busy : Pull::Outcome::Nothing;
  }

  Digest proof() const {
    std::vector<View> views;
    std::ranges::transform(scopes_, std::back_inserter(views), &ImportScope::view);
    return proof_of(puller_.directory_.key(), views);
  }

  Puller& puller_;
  const std::string namespace_name_;
  const milliseconds step_timeout_;
  const Deadline patience_;  // with busy holders
  std::vector<ImportScope> scopes_;
  std::set<HolderId> asked_;
  size_t stale_answers_ = 0;
};

bool Puller::start(const std::function<Status(Search&)>& work, const std::string& namespace_name,
                   uint64_t bytes, milliseconds timeout, const std::function<void()>& then) {
  if (!sync_.is_reachable() || FetchQueue::Clock::now() < paused_until_.load()) {
    return false;
  }
  ++lookups_;
  const auto run = [this, work, namespace_name, timeout](const std::function<void()>& searched) {
    // Each step has a deadline of its own, so only a wait in the queue makes a pull late.
    searched();
    Search search(*this, namespace_name, timeout);
    return context_.is_stopping ? Status() : work(search);
  };
  const bool is_in_time = queue_.start(run, bytes, timeout, then) != nullptr;
  late_lookups_ += is_in_time ? 0 : 1;
  return is_in_time;
}

bool Puller::pull(const std::string& namespace_name,
                  const std::shared_ptr<const store::LookupRequest>& request, uint64_t hit_tokens,
                  uint64_t enough_tokens, milliseconds timeout, const Then& then) {
  const auto hit = std::make_shared<uint64_t>(hit_tokens);
  const auto work = [this, request, enough_tokens, hit](Search& search) -> Status {
    SC_ASSIGN(const std::span<const ImportScope> scopes, search.find_scopes(request->manifests));
    if (scopes.empty()) {
      return {};
    }
    SC_ASSIGN(const auto shortfall, shortfall_of(store_, scopes, *request, enough_tokens, *hit));
    return search.run(*shortfall);
  };
  return start(work, namespace_name, fetch_bytes_of(request->prompt), timeout, [then, hit] { then(*hit); });
}

bool Puller::pull_blocks(const store::ModelNamespace& scope, std::vector<std::string> keys,
                         milliseconds timeout, const std::function<void()>& then) {
  const uint64_t bytes = fetch_bytes_of(keys);
  const auto work = [this, manifest = scope.manifest, keys = std::move(keys)](Search& search) -> Status {
    SC_ASSIGN(const std::span<const ImportScope> scopes, search.find_scopes({&manifest, 1}));
    return scopes.empty() ? Status() : search.run(*shortfall_of(store_, scopes.front(), keys));
  };
  return start(work, scope.namespace_name, bytes, timeout, then);
}

void Puller::report(PeerStats& stats) const {
  stats.lookups = lookups_;
  stats.late_lookups = late_lookups_;
  stats.pulls = pulls_;
  stats.failed_pulls = failed_pulls_;
  stats.pulled_bytes = context_.pulled_bytes;
}

}  // namespace statecache::remote
