// Spends a day's allowance of disk writes on the state that is likeliest to be used again. Amounts are in any
// one unit, and times in seconds on any one clock. Not thread-safe.
//
// It is a token bucket that also remembers how much was lately offered to it, at each chance of a reuse. An
// offer is taken if all better ones together wouldn't empty the bucket. So the bar rises and falls with the
// traffic, until what passes it is what the budget pays for.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace statecache::eviction {

class WriteBudget {
 public:
  // It starts with this long's allowance, and forgets offers over about as long.
  static constexpr double kHorizonSeconds = 900;
  // The most allowance that it saves up.
  static constexpr double kMaxSavedSeconds = 3600;

  // Zero is no limit. Changing it keeps the balance.
  void set_daily_limit(uint64_t amount, double now);
  bool is_limited() const { return daily_limit_ > 0; }

  // Whether the policy should write that much, with that chance of a reuse. It spends nothing.
  bool consider(uint64_t amount, float chance, double now);
  // Whether a write that someone insists on may go ahead. Those can borrow one day's allowance.
  bool can_borrow(uint64_t amount, double now);
  void spend(uint64_t amount, double now);
  void refund(uint64_t amount) { balance_ += static_cast<double>(amount); }

  // Negative while it is in debt.
  double balance(double now);
  void restore_balance(double balance, double then);

 private:
  static constexpr size_t kGrades = 64;

  double allowance_of(double seconds) const;
  void advance(double now);

  uint64_t daily_limit_ = 0;
  double balance_ = 0;
  double time_ = 0;
  std::array<double, kGrades> offered_{};  // by the chance of a reuse
};

}  // namespace statecache::eviction
