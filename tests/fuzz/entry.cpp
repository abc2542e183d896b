// libFuzzer's entry points. FUZZ_TARGET names the target; its seeds are written to FUZZ_CORPUS.
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "fuzz/targets.h"
#include "protocol/address.h"

namespace {

const statecache::test::FuzzTarget* chosen = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int*, char***) {
  using statecache::protocol::environment;
  for (const auto& target : statecache::test::fuzz_targets()) {
    chosen = target.name == environment("FUZZ_TARGET") ? &target : chosen;
  }
  if (chosen == nullptr) {
    for (const auto& target : statecache::test::fuzz_targets()) {
      std::puts(std::string(target.name).c_str());
    }
    std::exit(environment("FUZZ_TARGET").empty() ? 0 : 2);
  }
  int number = 0;
  for (const std::string& seed :
       environment("FUZZ_CORPUS").empty() ? std::vector<std::string>() : chosen->seeds()) {
    std::ofstream(environment("FUZZ_CORPUS") + "/seed-" + std::to_string(++number), std::ios::binary) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen->parse(std::as_bytes(std::span(data, size)));
  return 0;
}
