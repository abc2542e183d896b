// What each namespace takes of the store. Not thread-safe: the tree's lock guards it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>

namespace statecache::store {

struct Account {
  uint64_t file_bytes = 0;  // removed files too, while they are held
  uint64_t held_bytes = 0;  // the part of that which leases, pins and puts hold
  uint64_t put_bytes = 0;   // reserved by puts in flight
  uint64_t scopes = 0;
  uint64_t largest_file_bytes = 0;  // that it has had

  uint64_t used_bytes() const { return file_bytes + put_bytes; }
  uint64_t kept_bytes() const { return held_bytes + put_bytes; }  // what no eviction can free
};

class Accounts {
 public:
  using Field = uint64_t Account::*;

  Account of(std::string_view name) const {
    const auto found = accounts_.find(name);
    return found == accounts_.end() ? Account() : found->second;
  }
  const Account& total() const { return total_; }

  // The account stays where it is while it has a scope.
  Account& add(const std::string& name, Field field, uint64_t amount) {
    Account& account = accounts_[name];
    add(account, field, amount);
    return account;
  }
  void subtract(const std::string& name, Field field, uint64_t amount) {
    Account& account = accounts_[name];
    subtract(account, field, amount);
    if (account.scopes == 0 && account.put_bytes == 0) {
      accounts_.erase(name);
    }
  }

  // The same without a search, for an account that has a scope.
  void add(Account& account, Field field, uint64_t amount) {
    account.*field += amount;
    total_.*field += amount;
  }
  void subtract(Account& account, Field field, uint64_t amount) {
    account.*field -= amount;
    total_.*field -= amount;
  }

  void add_file(Account& account, uint64_t bytes) {
    add(account, &Account::file_bytes, bytes);
    account.largest_file_bytes = std::max(account.largest_file_bytes, bytes);
  }

 private:
  std::map<std::string, Account, std::less<>> accounts_;
  Account total_;
};

}  // namespace statecache::store
