#include "eviction/write_budget.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace statecache::eviction {
namespace {

constexpr double kDaySeconds = 86400;

}  // namespace

double WriteBudget::allowance_of(double seconds) const {
  return static_cast<double>(daily_limit_) * seconds / kDaySeconds;
}

void WriteBudget::advance(double now) {
  const double elapsed = std::max(now - time_, 0.0);
  time_ = now;
  balance_ = std::min(balance_ + allowance_of(elapsed), allowance_of(kMaxSavedSeconds));
  const double kept = std::exp(-elapsed / kHorizonSeconds);
  for (double& amount : offered_) {
    amount *= kept;
  }
}

void WriteBudget::set_daily_limit(uint64_t amount, double now) {
  advance(now);
  const bool was_limited = is_limited();
  daily_limit_ = amount;
  balance_ = was_limited ? std::max(balance_, -allowance_of(kDaySeconds)) : allowance_of(kHorizonSeconds);
}

bool WriteBudget::consider(uint64_t amount, float chance, double now) {
  if (!is_limited()) {
    return true;
  }
  advance(now);
  // Finer where chances are small, as most are.
  const auto grade = std::min(static_cast<size_t>(std::sqrt(std::max(chance, 0.0F)) * kGrades), kGrades - 1);
  offered_[grade] += static_cast<double>(amount);
  return std::accumulate(offered_.begin() + grade + 1, offered_.end(), 0.0) < balance_ &&
         can_borrow(amount, now);
}

bool WriteBudget::can_borrow(uint64_t amount, double now) {
  return !is_limited() || balance(now) - static_cast<double>(amount) >= -allowance_of(kDaySeconds);
}

void WriteBudget::spend(uint64_t amount, double now) {
  balance_ = is_limited() ? balance(now) - static_cast<double>(amount) : 0;
}

double WriteBudget::balance(double now) {
  advance(now);
  return balance_;
}

void WriteBudget::restore_balance(double balance, double then) {
  balance_ = std::max(balance, -allowance_of(kDaySeconds));
  time_ = then;
}

}  // namespace statecache::eviction
