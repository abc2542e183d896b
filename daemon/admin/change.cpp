// The admin commands that change the store or the daemon.
#include <unistd.h>

#include <csignal>

#include "daemon/admin/handlers.h"
#include "store/admin/inspector.h"
#include "store/admin/remover.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"
#include "util/units.h"

namespace statecache::daemon::admin {
namespace {

Result<Json> removal_of(std::string_view what, const Result<store::Removed>& removed) {
  if (!removed) {
    return removed.error();
  }
  log::info("{}: {} files, {}", what, removed->files, util::format_bytes(removed->disk_bytes));
  return Json{{"removed_files", removed->files},
              {"removed_bytes", removed->disk_bytes},
              {"bucket", nullptr},
              {"directory", nullptr}};
}

Result<Json> removal_of(std::string_view what, const remote::Tier& tier,
                        const Result<remote::Cleared>& cleared) {
  if (!cleared) {
    return cleared.error();
  }
  SC_ASSIGN(Json fields, removal_of(what, cleared->local));
  if (!cleared->reached) {
    log::warning("that hasn't reached the {}, and will be sent again: {}",
                 tier.has_bucket() ? "bucket" : "directory", cleared->error);
  } else if (!cleared->error.empty()) {
    log::warning("removed state is left in the {}: {}", tier.has_bucket() ? "bucket" : "fleet",
                 cleared->error);
  }
  const Json error = cleared->error.empty() ? Json() : Json(cleared->error);
  if (!tier.has_bucket()) {
    fields["directory"] = {{"reached", cleared->reached}, {"error", error}};
    return fields;
  }
  fields["bucket"] = {{"reached", cleared->reached},
                      {"removed_objects", cleared->swept.removed_objects},
                      {"removed_bytes", cleared->swept.removed_bytes},
                      {"error", error}};
  return fields;
}

// Null if the request is for this daemon alone.
remote::Tier* tier_of(const Service& service, const Request& request) {
  return request.has("--local") ? nullptr : service.tier();
}

Result<Json> clear_salt(Service& service, const Request& request) {
  if (request.has("--manifest")) {
    return usage_error(*request.command, "--salt covers every model, so it takes no --manifest");
  }
  SC_ASSIGN(const store::ModelFilter filter, filter_of(service, request));
  store::Remover& remover = service.store().remover();
  SC_ASSIGN(const std::vector<uint64_t> marks,
            remover.marks_of_salt(request.text("--salt"), filter.namespace_name));
  // A salt may be a secret, so the log doesn't get it.
  const std::string what =
      "cleared a salt in " +
      (filter.namespace_name ? "namespace " + util::quote(*filter.namespace_name) : "every namespace");
  if (remote::Tier* tier = tier_of(service, request)) {
    return removal_of(what, *tier, tier->evict_salt(marks));
  }
  store::SaltMarks all;
  for (const uint64_t mark : marks) {
    all.emplace(mark, INT64_MAX);
  }
  return removal_of(what, remover.evict_salts(all));
}

Result<Json> set_disk_draining(Service& service, const std::string& disk, bool is_draining) {
  SC_ASSIGN(const std::string path, service.store().set_draining(disk, is_draining));
  log::info("{} {}", util::printable(path),
            is_draining ? "is draining to the other disks" : "takes files again");
  return Json{{"disk", path}, {"draining", is_draining}};
}

// Runs a long call of the store, whose progress `status` shows meanwhile.
template <class Call>
auto as_job(Service& service, const Request& request, const Call& call) {
  std::optional<decltype(call(store::Progress()))> result;
  service.run_job(request.command->name, [&](const store::Progress& progress) { result = call(progress); });
  return *std::move(result);
}

}  // namespace

Result<Json> pin(Service& service, const Request& request) {
  SC_ASSIGN(const uint64_t max_tokens, count_of(request, "--max-tokens", UINT64_MAX, UINT64_MAX));
  SC_ASSIGN(const auto life, duration_of(request, "--for"));
  SC_ASSIGN(const Digest id, service.store().inspector().find_prefix(request.words.front()));
  SC_ASSIGN(const store::PinRecord pinned, service.store().pin(id, max_tokens, life));
  log::info("pinned {} tokens at {}", pinned.tokens, to_hex(pinned.node));
  Json fields = json_of(pinned);
  fields["pinned_bytes"] = service.store().stats().pinned_bytes;
  return fields;
}

Result<Json> unpin(Service& service, const Request& request) {
  SC_ASSIGN(const Digest id, service.store().inspector().find_prefix(request.words.front()));
  SC_ASSIGN(const size_t removed, service.store().unpin(id));
  if (removed == 0) {
    return util::invalid("prefix {} isn't pinned; `list --pinned` shows those that are", to_hex(id));
  }
  log::info("unpinned {}", to_hex(id));
  return Json{{"removed_pins", removed}, {"pinned_bytes", service.store().stats().pinned_bytes}};
}

Result<Json> evict(Service& service, const Request& request) {
  if (request.has("--writer") == !request.words.empty()) {
    return usage_error(*request.command, "expected either a prefix or a writer");
  }
  remote::Tier* tier = tier_of(service, request);
  if (request.has("--writer")) {
    const std::string& writer = request.text("--writer");
    const std::string what = "evicted writer " + util::quote(writer);
    return tier == nullptr ? removal_of(what, service.store().remover().evict_writer(writer))
                           : removal_of(what, *tier, tier->evict_writer(writer));
  }
  SC_ASSIGN(const Digest id, service.store().inspector().find_prefix(request.words.front()));
  const std::string what = "evicted prefix " + to_hex(id);
  return tier == nullptr ? removal_of(what, service.store().remover().evict(id))
                         : removal_of(what, *tier, tier->evict(id));
}

Result<Json> clear(Service& service, const Request& request) {
  const bool has_filter = request.has("--salt") || request.has("--manifest") || request.has("--namespace");
  if (request.has("--all") == has_filter) {
    return usage_error(*request.command, has_filter ? "--all goes with no other flag" : "say what to clear");
  }
  if (request.has("--salt")) {
    return clear_salt(service, request);
  }
  SC_ASSIGN(const store::ModelFilter filter, filter_of(service, request));
  const std::string what = fmt::format(
      "cleared {} in {}", filter.manifest ? "manifest " + to_hex(*filter.manifest) : "every manifest",
      filter.namespace_name ? "namespace " + util::quote(*filter.namespace_name) : "every namespace");
  remote::Tier* tier = tier_of(service, request);
  return tier == nullptr ? removal_of(what, service.store().remover().clear(filter))
                         : removal_of(what, *tier, tier->clear(filter));
}

Result<Json> gc(Service& service, const Request& request) {
  const auto max_bytes =
      request.has("--max-size") ? util::parse_size(request.text("--max-size")) : UINT64_MAX;
  if (!max_bytes) {
    return util::invalid("--max-size is {}: {}", util::quote(request.text("--max-size")),
                         max_bytes.error().message);
  }
  if (service.tier() == nullptr || !service.tier()->has_bucket()) {
    return util::invalid("gc works on a bucket, and s3_url is off");
  }
  SC_ASSIGN(const remote::Swept swept, service.tier()->collect_garbage(*max_bytes));
  log::info("gc deleted {} objects, {}", swept.removed_objects, util::format_bytes(swept.removed_bytes));
  return Json{{"removed_objects", swept.removed_objects},
              {"removed_bytes", swept.removed_bytes},
              {"objects", swept.objects},
              {"bytes", swept.bytes}};
}

Result<Json> verify(Service& service, const Request& request) {
  SC_ASSIGN(const store::Verified verified,
            as_job(service, request, [&](const auto& progress) { return service.store().verify(progress); }));
  return Json{{"checked_files", verified.files},
              {"checked_bytes", verified.bytes},
              {"damaged_files", verified.damaged_files}};
}

Result<Json> flush(Service& service, const Request&) {
  SC_TRY(service.store().flush());
  service.ledger().save();
  return Json{{"memory_only_bytes", service.store().stats().memory_only_bytes}};
}

Result<Json> snapshot(Service& service, const Request& request) {
  const std::string& directory = request.words.front();
  SC_ASSIGN(const store::Totals copied, as_job(service, request, [&](const auto& progress) {
              return service.store().snapshot(directory, progress);
            }));
  log::info("wrote a snapshot of {} to {}", util::format_bytes(copied.disk_bytes),
            util::printable(directory));
  return Json{{"directory", directory},
              {"files", copied.files()},
              {"tokens", copied.tokens},
              {"disk_bytes", copied.disk_bytes}};
}

Result<Json> set(Service& service, const Request& request) {
  // Also as `set capacity 20 GiB` and `set capacity=20G`.
  std::string line;
  for (const std::string& word : request.words) {
    line += (line.empty() ? "" : " ") + word;
  }
  const size_t key_end = line.find_first_of(" =");
  const size_t value_begin = line.find_first_not_of(" =", key_end);
  if (value_begin == std::string::npos) {
    return usage_error(*request.command, "the value is missing");
  }
  SC_ASSIGN(const Setting* setting, service.set(line.substr(0, key_end), line.substr(value_begin)));
  return Json{{"key", setting->key}, {"value", setting->print(*service.config())}};
}

Result<Json> reload(Service& service, const Request&) {
  SC_ASSIGN(const Reloaded reloaded, service.reload());
  return Json{{"changed", reloaded.changed}, {"needs_restart", reloaded.needs_restart}};
}

Result<Json> drain(Service& service, const Request& request) {
  if (request.has("--disk")) {
    return set_disk_draining(service, request.text("--disk"), true);
  }
  service.draining = true;
  log::info("draining: new puts are refused");
  return Json{{"draining", true}, {"puts_in_flight", service.puts_in_flight.load()}};
}

Result<Json> resume(Service& service, const Request& request) {
  if (request.has("--disk")) {
    return set_disk_draining(service, request.text("--disk"), false);
  }
  service.draining = false;
  log::info("taking puts again");
  return Json{{"draining", false}};
}

Result<Json> shutdown(Service&, const Request&) {
  // The main thread waits for it, and lets this answer go out first.
  ::kill(::getpid(), SIGTERM);
  return Json{{"pid", ::getpid()}};
}

}  // namespace statecache::daemon::admin
