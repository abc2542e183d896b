#include "cli/parts.h"

#include "cli/admin.h"
#include "cli/manifests.h"
#include "cli/request.h"
#include "manifest/limits.h"
#include "tensor/paging.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

std::string whole_of(const Manifest& manifest) {
  const auto& extra = manifest.identity().extra;
  const auto found = extra.find(std::string(model::kPartOf));
  return found == extra.end() ? "" : found->second;
}

}  // namespace

Result<std::vector<Manifest>> parts_of(const Arguments& arguments, const Manifest& manifest) {
  std::vector<Manifest> parts = {manifest};
  const std::string whole = whole_of(manifest);
  if (whole.empty()) {
    return parts;
  }
  SC_ASSIGN(const Answer listed,
            ask(arguments, "manifests --namespace" + admin_word(namespace_of(arguments))));
  for (const Answer& stored : listed["manifests"].items()) {
    if (stored["id"].text() == to_hex(manifest.id()) || parts.size() == model::kMaxLookupManifests ||
        stored["weights"].text() != util::printable(manifest.identity().weights)) {
      continue;
    }
    // It may have been evicted since it was listed.
    if (const Result<Manifest> other = stored_manifest(arguments, stored["id"].text());
        other && whole_of(*other) == whole) {
      parts.push_back(*other);
    }
  }
  return parts;
}

}  // namespace statecache::cli
