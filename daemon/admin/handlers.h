// What each admin command does. Its result is the fields that follow "ok".
#pragma once

#include <nlohmann/json.hpp>

#include "daemon/admin/commands.h"

namespace statecache::daemon::admin {

constexpr uint64_t kMaxListLimit = 10000;

// inspect.cpp
Result<Json> help(Service& service, const Request& request);
Result<Json> status(Service& service, const Request& request);
Result<Json> stats(Service& service, const Request& request);
Result<Json> manifests(Service& service, const Request& request);
Result<Json> list(Service& service, const Request& request);
Result<Json> clients(Service& service, const Request& request);
Result<Json> config(Service& service, const Request& request);

// report.cpp
Result<Json> report(Service& service, const Request& request);
Json losses_of(const usage::Totals& totals);

// change.cpp
Result<Json> pin(Service& service, const Request& request);
Result<Json> unpin(Service& service, const Request& request);
Result<Json> evict(Service& service, const Request& request);
Result<Json> clear(Service& service, const Request& request);
Result<Json> gc(Service& service, const Request& request);
Result<Json> verify(Service& service, const Request& request);
Result<Json> flush(Service& service, const Request& request);
Result<Json> snapshot(Service& service, const Request& request);
Result<Json> set(Service& service, const Request& request);
Result<Json> reload(Service& service, const Request& request);
Result<Json> drain(Service& service, const Request& request);
Result<Json> resume(Service& service, const Request& request);
Result<Json> shutdown(Service& service, const Request& request);

// From --manifest and --namespace.
Result<store::ModelFilter> filter_of(Service& service, const Request& request);
// A flag's number, or `fallback` without the flag.
Result<uint64_t> count_of(const Request& request, std::string_view flag, uint64_t fallback, uint64_t maximum);
// Nothing without the flag. It refuses zero.
Result<std::optional<std::chrono::milliseconds>> duration_of(const Request& request, std::string_view flag);
// Whether --namespace allows it.
bool is_shown(const Request& request, const std::string& namespace_name);

Json json_of(const store::PinRecord& pin);
Json text_or_null(const std::string& text);
// Both to four decimals.
double rounded(double value);
double share_of(uint64_t part, uint64_t whole);

}  // namespace statecache::daemon::admin
