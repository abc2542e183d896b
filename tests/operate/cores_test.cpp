// What `threads = "auto"` comes to.
#include "daemon/server/cores.h"

#include <gtest/gtest.h>
#include <sched.h>

#include "support/files.h"
#include "support/process.h"

namespace statecache::test {
namespace {

TEST(Cores, FollowTheQuotaAndTheAffinity) {
  const TempDir dir;
  const auto with = [&](std::string_view cpu_max) {
    write_file(dir.path("cpu.max"), cpu_max);
    return daemon::usable_cores(dir.path("cpu.max"));
  };
  const size_t all = daemon::usable_cores(dir.path("absent"));
  EXPECT_EQ(with("max 100000\n"), all);
  EXPECT_EQ(with("900000000 100000\n"), all);
  EXPECT_EQ(with("50000 100000\n"), 1);
  EXPECT_EQ(with("150000 100000\n"), std::min<size_t>(all, 2));
  const int pinned = run_in_child([&] {
    cpu_set_t one{};
    CPU_SET(::sched_getcpu(), &one);
    return ::sched_setaffinity(0, sizeof one, &one) == 0 ? static_cast<int>(with("max 100000\n")) : 0;
  });
  EXPECT_EQ(pinned, 1);
}

}  // namespace
}  // namespace statecache::test
