// A store on three disks, for the tests here and those of faults.
#pragma once

#include <nlohmann/json.hpp>

#include "store/support.h"

namespace statecache::test {

class SeveralDisks : public ::testing::Test {
 protected:
  static constexpr uint32_t kPrompts = 12;

  // Each takes one file.
  static Prompt prompt_of(uint32_t number) { return make_prompt(16, 100 + number); }

  void put_all() const {
    for (uint32_t number = 0; number < kPrompts; ++number) {
      must(put_state(client_, dense(), prompt_of(number), {.sync = true}));
    }
  }

  // It reads each.
  size_t count_hits() const {
    size_t hits = 0;
    for (uint32_t number = 0; number < kPrompts; ++number) {
      if (must(client_.probe(dense(), prompt_of(number))).tokens > 0) {
        EXPECT_TRUE(restores(client_, dense(), prompt_of(number), 16));
        ++hits;
      }
    }
    return hits;
  }

  size_t files_on(std::string_view disk) const { return files_under(daemon_.disk(disk) + "/blocks").size(); }

  nlohmann::json status_of(std::string_view name) const {
    const nlohmann::json status = nlohmann::json::parse(daemon_.admin("status"));
    for (const nlohmann::json& disk : status.at("disks")) {
      if (disk.at("path") == daemon_.disk(name)) {
        return disk;
      }
    }
    throw std::runtime_error("status lacks that disk");
  }

  bool becomes(std::string_view disk, const std::string& state) const {
    return eventually([&] { return status_of(disk).at("state") == state; });
  }

  bool takes_a_put(uint32_t seed) const {
    return eventually([&] {
             return put_state(client_, dense(), make_prompt(200, seed), {.sync = true}).has_value();
           }) &&
           restores(client_, dense(), make_prompt(200, seed), 200);
  }

  void restart_with(std::vector<std::string> disks) {
    daemon_.kill();
    daemon_.options().disks = std::move(disks);
    daemon_.start();
  }

  Daemon daemon_{
      {.arguments = {"--capacity", "64M", "--extent-size", "0"}, .started = false, .disks = kThreeDisks}};
  const Client client_{{.address = daemon_.socket(),
                        .namespace_name = "default",
                        .name = "writer",
                        .lookup_timeout = kPatience}};
};

// "one" has the index.
class EachDisk : public SeveralDisks, public ::testing::WithParamInterface<std::string> {
 protected:
  std::vector<std::string> other_disks() const {
    std::vector<std::string> disks = kThreeDisks;
    std::erase(disks, GetParam());
    return disks;
  }
};

#define ON_EACH_DISK(suite)                                          \
  using suite = EachDisk;                                            \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values("one", "two"), \
                           [](const auto& test) { return test.param; })

}  // namespace statecache::test
