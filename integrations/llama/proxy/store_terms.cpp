#include "llama/proxy/store_terms.h"

#include "util/fail.h"
#include "util/text.h"

namespace statecache::proxy {
namespace {

constexpr std::chrono::duration<double> kMaxTimeToLive = std::chrono::days(100 * 365);

}  // namespace

Result<StoreTerms> StoreTerms::parse(const Json& options) {
  StoreTerms terms;
  if (options.is_null()) {
    return terms;
  }
  if (!options.is_object()) {
    return util::invalid("statecache is {}, expected an object", util::quote(to_text(options)));
  }
  for (const auto& [name, value] : options.items()) {
    if (name == "store") {
      if (!value.is_boolean()) {
        return util::invalid("statecache.store is {}, expected true or false", util::quote(to_text(value)));
      }
      terms.may_store = value.get<bool>();
    } else if (name != "time_to_live") {
      return util::invalid("statecache has {}, expected store or time_to_live", util::quote(name));
    } else if (!value.is_null()) {
      const std::chrono::duration<double> time(value.is_number() ? value.get<double>() : 0);
      if (time.count() <= 0 || time > kMaxTimeToLive) {
        return util::invalid("statecache.time_to_live is {}, expected seconds above 0, up to 100 years",
                             util::quote(to_text(value)));
      }
      terms.time_to_live = std::chrono::ceil<std::chrono::milliseconds>(time);
    }
  }
  return terms;
}

}  // namespace statecache::proxy
