#include "bench/lookups.h"

#include "bench/measurements.h"
#include "bench/valkey.h"
#include "support/must.h"
#include "support/tensors.h"
#include "util/sha256.h"

namespace statecache::bench {
namespace {

constexpr uint64_t kTokens = 32 << 10;
constexpr uint64_t kBlockTokens = 256;

// What a client of Valkey does in place of a lookup: one command for each block's chained hash.
void append_chain(std::string& text, const Prompt& prompt, bool stores) {
  util::Sha256 hash;
  Digest key{};
  for (uint64_t begin = 0; begin < prompt.length(); begin += kBlockTokens) {
    const std::span block(prompt.tokens.front().data() + begin, kBlockTokens);
    key = hash.raw(std::as_bytes(std::span(key))).raw(std::as_bytes(block)).finish();
    const std::string_view name(reinterpret_cast<const char*>(key.data()), key.size());
    stores ? ValkeyConnection::append_command(text, {"SET", name, "rows"})
           : ValkeyConnection::append_command(text, {"EXISTS", name});
  }
}

}  // namespace

Prompt parted(const Prompt& stored) {
  // No stored prompt has that seed.
  return test::branch(stored, stored.length() - kOwnTokens, stored.length(), UINT32_MAX);
}

Side lookup_side(std::string label, test::Daemon& daemon, const Manifest& manifest,
                 std::vector<Prompt> prompts) {
  for (Prompt& prompt : prompts) {
    prompt = parted(prompt);
  }
  const auto run = [client = daemon.client(), manifest, prompts = std::move(prompts)] {
    for (uint64_t count = 0; count < kLookupsPerRun; ++count) {
      const Prompt& prompt = prompts[count % prompts.size()];
      if (test::must(client.lookup(manifest, prompt)).tokens() != prompt.length() - kOwnTokens) {
        throw std::runtime_error("a lookup fell short");
      }
    }
  };
  return {.label = std::move(label), .daemon = &daemon, .run = run};
}

void measure_lookups(Report& report) {
  const auto program = Valkey::find("lookup_valkey");
  if (!program) {
    return;
  }
  // Narrow rows, though wide enough for each hit to be checked for read-ahead, as the 8B-class shape's would.
  const Manifest manifest = test::must(Manifest::parse(R"({"version": 1, "identity": {"weights": "bench"},
      "tensors": [{"name": "layers.{layer}", "layers": 64, "role": "rows", "dtype": "f16",
                   "shape": ["prefix_tokens", 4]}]})"));
  const Prompt prompt = test::make_prompt(kTokens);
  test::Daemon daemon;
  test::must(test::put_state(daemon.client(), manifest, prompt, {.sync = true}));
  Side ours = lookup_side("lookup, with its lease", daemon, manifest, {prompt});
  ours.ratio = "lookup_valkey";

  const Valkey valkey(*program, false);
  ValkeyConnection connection = valkey.connect();
  const auto walk = [&](bool stores) {
    std::string text;
    append_chain(text, prompt, stores);
    connection.send(text);
    for (uint64_t block = 0; block < kTokens / kBlockTokens; ++block) {
      if (connection.receive_line() != (stores ? "+OK" : ":1")) {
        throw std::runtime_error("Valkey lacks a key");
      }
    }
  };
  walk(true);
  const Side theirs{.label = "Valkey EXISTS, pipelined", .peer = valkey.pid(), .run = [&] {
                      for (uint64_t count = 0; count < kLookupsPerRun; ++count) {
                        walk(false);
                      }
                    }};
  report.compare("Hits of 32,768 tokens", Work::calls(kLookupsPerRun), [&] { return theirs; }, {ours});
}

}  // namespace statecache::bench
