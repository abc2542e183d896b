// Brings objects into the store, verified and in order. Thread-safe.
#pragma once

#include "tier/context.h"

namespace statecache::tier {

struct Wanted {
  std::string name;
  store::Import* import = nullptr;
  std::function<bool()> is_stored;  // another fetch or a put may have brought it meanwhile
};

class Downloads {
 public:
  explicit Downloads(Context& context) : context_(context) {}

  // Gives up once `max_absent` of them were absent or damaged.
  Status run(std::span<const Wanted> objects, size_t max_absent);

  // Nothing if it is absent or damaged.
  Result<std::optional<Manifest>> manifest(const Folder& folder, const Digest& id);

 private:
  Status run(std::span<const Wanted> objects, size_t max_absent, size_t width);
  // Null if it is absent or damaged.
  Result<std::unique_ptr<store::Arrival>> receive(const Wanted& wanted);
  void discard(const std::string& name, const Error& cause);

  Context& context_;
  Claims claims_;
};

}  // namespace statecache::tier
