// Reads the index into the tree while the store already serves. A lookup or a put that needs an extent before
// the scan has reached it reads that record itself, on its own thread. Thread-safe.
#pragma once

#include "store/index/index_reader.h"
#include "store/write/committer.h"

namespace statecache::store {

class IndexLoader final : public NodeLoader {
 public:
  // It borrows them all.
  IndexLoader(const Database& database, Committer& committer, const std::atomic<bool>& is_stopping)
      : index_(database), committer_(committer), is_stopping_(is_stopping) {}

  bool is_loading() const override { return state_ != State::Loaded; }
  Status load(const Digest& key) override;

  // Reads the rest. After a failure it can be called again. For one thread at a time.
  Status scan();
  // The index is of no use, so load() fails until the tree has been rebuilt from the files.
  void give_up() { state_ = State::Rebuilding; }
  bool has_given_up() const { return state_ == State::Rebuilding; }
  bool is_stopping() const { return is_stopping_; }

  // Once the tree is whole and eviction may begin.
  void finish() { state_ = State::Loaded; }
  // Fails with Busy after kMaxWait, or once the store is stopping.
  Status wait_until_loaded();

 private:
  enum class State : uint8_t { Loading, Rebuilding, Loaded };

  const IndexReader index_;
  Committer& committer_;
  const std::atomic<bool>& is_stopping_;
  std::atomic<State> state_ = State::Loading;
  std::optional<Digest> scanned_to_;
};

// Fails with Busy once the store is stopping, so that long work gives up.
inline Status check_running(const std::atomic<bool>& is_stopping) {
  return is_stopping ? Error{ErrorCode::Busy, "the store is closing"} : Status();
}

}  // namespace statecache::store
