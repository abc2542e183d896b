#include "remote/s3/conditions.h"

#include "remote/s3/breaker.h"
#include "util/fail.h"
#include "util/log.h"
#include "util/try.h"

namespace statecache::s3 {
namespace {

bool is_quoted(std::string_view etag) {
  return etag.size() > 2 && etag.starts_with('"') && etag.ends_with('"');
}

std::string if_match(const std::string& etag, bool in_other_form) {
  const std::string other = is_quoted(etag) ? etag.substr(1, etag.size() - 2) : '"' + etag + '"';
  return std::string(kIfMatch) + (in_other_form ? other : etag);
}

// Of the same shape, so that a server can object only to its value.
std::string another_etag(std::string etag) {
  char& first = etag[is_quoted(etag) ? 1 : 0];
  first = first == '0' ? '1' : '0';
  return etag;
}

}  // namespace

Result<bool> Conditions::put(const ObjectRequests& object, const std::string& condition) {
  if (!condition.starts_with(kIfMatch)) {
    SC_ASSIGN(const Response response, object.put(condition));
    return response.status < 300;
  }
  SC_ASSIGN(const Outcome outcome, put_if_match(object, condition.substr(kIfMatch.size())));
  if (outcome == Outcome::Refused) {
    return util::fail(ErrorCode::Unavailable,
                      "the server answers 412 to If-Match, quoted or not, although the object is unchanged");
  }
  return outcome == Outcome::Written;
}

Result<Conditions::Outcome> Conditions::put_if_match(const ObjectRequests& object, const std::string& etag) {
  const bool usual = wants_other_form_;
  for (const bool in_other_form : {usual, !usual}) {
    SC_ASSIGN(const Response response, object.put(if_match(etag, in_other_form)));
    if (response.status < 300) {
      if (in_other_form != usual && wants_other_form_.exchange(in_other_form) == usual) {
        log::info("the bucket wants ETags in If-Match {} quotes",
                  is_quoted(etag) == in_other_form ? "without" : "with");
      }
      return Outcome::Written;
    }
    SC_ASSIGN(const Response now, object.head());
    if (now.status == 404 || now.etag != etag) {
      return Outcome::Changed;
    }
  }
  return Outcome::Refused;
}

Result<ConditionalWrites> Conditions::find_verdict() {
  // The first put may rightly create the object. The second must not.
  SC_ASSIGN(Response absent, trial_.put(std::string(kIfAbsent)));
  if (absent.status < 300) {
    SC_ASSIGN(absent, trial_.put(std::string(kIfAbsent)));
  }
  if (absent.status < 300) {
    return ConditionalWrites::Ignored;
  }
  SC_ASSIGN(const Response found, trial_.head());
  if (found.status == 404) {
    return util::fail(ErrorCode::Unavailable, "the object of the check is missing");
  }
  if (found.etag.empty()) {
    return ConditionalWrites::Ignored;  // there is nothing to make a put depend on
  }
  SC_ASSIGN(const Outcome outcome, put_if_match(trial_, found.etag));
  if (outcome == Outcome::Changed) {
    return util::fail(ErrorCode::Busy, "another daemon is checking them too");
  }
  if (outcome == Outcome::Refused) {
    return ConditionalWrites::Refused;
  }
  SC_ASSIGN(const Response stale, trial_.put(if_match(another_etag(found.etag), wants_other_form_)));
  return stale.status < 300 ? ConditionalWrites::Ignored : ConditionalWrites::Hold;
}

void Conditions::check() {
  const auto found = [this]() -> Result<ConditionalWrites> {
    try {
      return find_verdict();
    } catch (const std::exception& exception) {
      return Error{ErrorCode::Internal, exception.what()};
    }
  }();
  if (!found && found.error().code != ErrorCode::Refused) {
    log::debug("conditional writes will be checked later: {}", found.error().message);
    next_check_ = Clock::now() + with_jitter(pause_);
    pause_ = std::min(2 * pause_, kLongestPause);
    return;
  }
  const ConditionalWrites verdict = found ? *found : ConditionalWrites::Refused;
  if (verdict == ConditionalWrites::Ignored) {
    log::warning("the bucket ignores conditional writes, so clear and evict from one daemon at a time");
  } else if (verdict == ConditionalWrites::Refused) {
    log::warning("the bucket refuses conditional writes, which uploads, clears and evictions need");
  }
  verdict_ = verdict;
}

void Conditions::check_if_due() {
  Clock::time_point due = next_check_;
  if (Clock::now() >= due && next_check_.compare_exchange_strong(due, Clock::time_point::max())) {
    thread_.post([this] { check(); });
  }
}

}  // namespace statecache::s3
