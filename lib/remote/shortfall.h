// What the store lacks of one lookup, in the terms of the directory and of a peer. It keeps what the store
// has from eviction. For one thread at a time.
#pragma once

#include "remote/imports.h"
#include "remote/pull.h"
#include "store/requests.h"

namespace statecache::remote {

class Shortfall {
 public:
  struct Node {
    Digest key{};
    // The store has this node too, so its holders may have nothing more. Only the first is asked.
    bool is_long_shot = false;
  };

  virtual ~Shortfall() = default;

  // Looks at the store again. Gives the nodes whose holders may help, the best first; none if it has enough.
  virtual std::vector<Node> measure() = 0;
  // As of the last measure().
  virtual std::string first_missing() const = 0;
  virtual protocol::OpenExport request() const = 0;
  virtual std::span<const Destination> destinations() = 0;
};

// Each borrows its arguments, except the keys. Every measure() sets `hit_tokens`.
Result<std::unique_ptr<Shortfall>> shortfall_of(store::Importer& store, std::span<const ImportScope> scopes,
                                                const store::LookupRequest& request, uint64_t enough_tokens,
                                                uint64_t& hit_tokens);
std::unique_ptr<Shortfall> shortfall_of(store::Importer& store, const ImportScope& scope,
                                        std::span<const std::string> keys);

}  // namespace statecache::remote
