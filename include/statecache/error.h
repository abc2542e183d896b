// Errors are values: no function of the library throws, except for std::bad_alloc.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>

namespace statecache {

// The numbers travel on the wire. A miss is not an error.
enum class ErrorCode : uint8_t {
  InvalidArgument = 1,  // the input is wrong, and will be wrong again
  UnknownManifest = 2,  // the daemon holds nothing under that manifest id
  MissingPrefix = 3,    // a put needs rows that are neither stored nor offered
  LeaseGone = 4,        // the lease or put was released, expired or lost with its connection
  Damaged = 5,          // stored bytes failed their checksum: discard the restore and look up again
  NoSpace = 6,          // the budget or the disk can't take the put
  Refused = 7,          // the daemon won't do this now, such as a put while it drains
  Busy = 8,             // a limit is reached for the moment
  Unavailable = 9,      // no daemon answers, or the connection broke
  DeadlineExceeded = 10,
  Io = 11,
  Protocol = 12,         // the peer sent something malformed
  VersionMismatch = 13,  // a peer, a store or a manifest is newer than this build
  Internal = 14,
};

// The name in JSON output and logs, such as "missing_prefix".
std::string_view to_string(ErrorCode code);

struct Error {
  ErrorCode code = ErrorCode::Internal;
  std::string message;  // names the cause; safe to print on a terminal

  bool operator==(const Error&) const = default;
};

// A value or an error, with the accessors of C++23's std::expected. Reading the side that isn't there
// is a bug in the caller, and throws std::bad_variant_access.
template <class T, class E = Error>
class [[nodiscard]] Result {
 public:
  template <class U = T>
  requires(std::is_convertible_v<U, T> && !std::is_same_v<std::remove_cvref_t<U>, E> &&
           !std::is_same_v<std::remove_cvref_t<U>, Result>)
      Result(U&& value)  // NOLINT(bugprone-forwarding-reference-overload): the constraint excludes Result
      : state_(std::in_place_index<0>, std::forward<U>(value)) {}
  Result(E error) : state_(std::in_place_index<1>, std::move(error)) {}

  bool has_value() const { return state_.index() == 0; }
  explicit operator bool() const { return has_value(); }

  T& value() & { return std::get<0>(state_); }
  const T& value() const& { return std::get<0>(state_); }
  T value() && { return std::get<0>(std::move(state_)); }
  T& operator*() & { return value(); }
  const T& operator*() const& { return value(); }
  T operator*() && { return std::move(*this).value(); }
  T* operator->() { return &value(); }
  const T* operator->() const { return &value(); }
  const E& error() const { return std::get<1>(state_); }

 private:
  std::variant<T, E> state_;
};

template <class E>
class [[nodiscard]] Result<void, E> {
 public:
  Result() = default;
  Result(E error) : state_(std::move(error)) {}

  bool has_value() const { return state_.index() == 0; }
  explicit operator bool() const { return has_value(); }
  const E& error() const { return std::get<1>(state_); }

 private:
  std::variant<std::monostate, E> state_;
};

using Status = Result<void>;

}  // namespace statecache
