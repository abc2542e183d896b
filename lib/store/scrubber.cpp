#include "store/scrubber.h"

#include <random>

#include "store/block_file.h"
#include "util/log.h"
#include "util/try.h"

namespace statecache::store {
namespace {

constexpr double kMaxCreditSeconds = 2;

// So that a daemon that restarts often doesn't check the same files each time.
Digest random_key() {
  Digest key{};
  key[0] = static_cast<uint8_t>(std::random_device()());
  return key;
}

}  // namespace

Result<bool> FileCheck::next() {
  if (queue_.empty()) {
    SC_ASSIGN(const auto groups, pages_.next());
    for (const EntryGroup& group : groups) {
      queue_.insert(queue_.end(), group.begin(), group.end());
    }
    if (queue_.empty()) {
      return false;
    }
  }
  const EntryRecord record = std::move(queue_.front());
  queue_.pop_front();
  const Status whole = verify_block_file(core_.dir, record.file);
  if (!whole && !is_damage(whole.error())) {
    log::warning("can't check a block file: {}", whole.error().message);
    return whole.error();
  }
  // A file that was evicted meanwhile isn't damaged.
  if (whole || drop_damaged(core_, record.ref(), whole.error())) {
    ++verified_.files;
    verified_.bytes += disk_bytes_of(record.file.bytes);
    verified_.damaged_files += whole ? 0 : 1;
  }
  return true;
}

Scrubber::Scrubber(Core& core) : core_(core), pass_(std::in_place, core, random_key()) {}

void Scrubber::run() {
  using Seconds = std::chrono::duration<double>;
  const auto now = std::chrono::steady_clock::now();
  const double elapsed = std::min(Seconds(now - std::exchange(last_run_, now)).count(), kMaxCreditSeconds);
  {
    const TreeLock lock(core_);
    const Settings& settings = core_.settings;
    if (settings.scrub_interval.count() == 0) {
      return;
    }
    const double even_rate =
        static_cast<double>(core_.tree.totals().disk_bytes) / Seconds(settings.scrub_interval).count();
    credit_bytes_ = std::min(credit_bytes_, 0.0) +
                    elapsed * std::min(even_rate, static_cast<double>(settings.scrub_rate_bytes));
  }
  uint64_t checked_bytes = 0;
  for (bool wrapped = false; credit_bytes_ > 0 && !core_.stopping;) {
    const uint64_t before = pass_->verified().bytes;
    const auto more = pass_->next();
    if (!more || (!*more && std::exchange(wrapped, true))) {
      break;
    }
    checked_bytes += pass_->verified().bytes - before;
    credit_bytes_ -= static_cast<double>(pass_->verified().bytes - before);
    if (!*more) {
      pass_.emplace(core_);
    }
  }
  const TreeLock lock(core_);
  core_.counters.scrubbed_bytes += checked_bytes;
}

}  // namespace statecache::store
