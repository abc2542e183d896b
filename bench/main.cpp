// statecache-bench. docs/performance.md gives the method.
#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <exception>

#include "bench/measurements.h"
#include "util/text.h"

namespace statecache::bench {
namespace {

struct Measurement {
  std::string_view name;
  void (*run)(Report&);
  std::vector<std::string_view> ratios;

  bool answers_to(std::string_view word) const {
    return word == name || std::ranges::count(ratios, word) > 0;
  }
};

const std::vector<Measurement> kMeasurements = {
    {"read",
     measure_reads,
     {"read_one_thread", "read_memcpy", "read_q8_one_thread", "read_q8_memcpy", "read_layers_memcpy",
      "read_tokens_first_memcpy", "read_q8_tokens_first_memcpy", "read_paged_memcpy", "read_transform_q8",
      "tcp_memcpy", "tls_tcp", "read_valkey", "tcp_valkey", "cold_disk", "cold_layers_disk"}},
    {"put", measure_puts, {"put_valkey", "put_disk", "durable_q8_disk"}},
    {"extents",
     measure_extents,
     {"put_full_empty", "chat_read", "chat_read_layers", "small_put_valkey", "small_get_valkey"}},
    {"lookup", measure_lookups, {"lookup_valkey"}},
    {"codec",
     measure_codecs,
     {"encode_q8_0", "decode_q8_0", "encode_q5_1", "decode_q5_1", "encode_q5_0", "decode_q5_0", "encode_q4_1",
      "decode_q4_1", "encode_q4_0", "decode_q4_0", "encode_iq4_nl", "decode_iq4_nl"}},
    {"latency", measure_latency, {"lookup_loaded_idle"}},
    {"small",
     measure_small_models,
     {"small_put_memcpy", "small_read_memcpy", "many_put_memcpy", "many_read_memcpy"}},
    {"sharing", measure_sharing, {}},
    {"scale", measure_scale, {"put_scale", "read_scale"}},
    {"restart", measure_restarts, {"restart_scale", "restart_put_scale", "lookup_scale"}},
    {"memory", measure_memory, {}},
    {"manifests", measure_manifests, {"restart_manifests"}},
};

void print_usage(std::FILE* stream) {
  fmt::print(stream,
             "Usage: statecache-bench [--json] [--only NAME]\n"
             "  --json       end with one line of JSON that has the ratios\n"
             "  --only NAME  run one of these measurements, or one of their ratios:\n");
  for (const Measurement& measurement : kMeasurements) {
    fmt::print(stream, "    {}", measurement.name);
    for (const std::string_view ratio : measurement.ratios) {
      fmt::print(stream, "{} {}", ratio == measurement.ratios.front() ? ":" : ",", ratio);
    }
    fmt::print(stream, "\n");
  }
  fmt::print(stream, "It needs 4 GiB of memory beside the page cache, and 12 GiB of disk under TMPDIR.\n");
}

int refuse(std::string_view what, std::string_view word) {
  fmt::print(stderr, "statecache-bench: {} {}\n", what, util::quote(word));
  print_usage(stderr);
  return 2;
}

int run(const std::vector<std::string_view>& arguments) {
  bool json = false;
  std::string_view only;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i] == "--json") {
      json = true;
    } else if (arguments[i] == "--only") {
      if (++i == arguments.size()) {
        return refuse("expected a name after", "--only");
      }
      only = arguments[i];
    } else if (arguments[i] == "--help" || arguments[i] == "-h") {
      print_usage(stdout);
      return 0;
    } else {
      return refuse("unknown argument", arguments[i]);
    }
  }
  const auto is_chosen = [&](const Measurement& measurement) {
    return only.empty() || measurement.answers_to(only);
  };
  if (std::ranges::none_of(kMeasurements, is_chosen)) {
    return refuse("unknown name", only);
  }

  Report report(std::ranges::count(kMeasurements, only, &Measurement::name) > 0 ? "" : std::string(only));
  for (const Measurement& measurement : kMeasurements) {
    if (is_chosen(measurement)) {
      measurement.run(report);
      std::fflush(stdout);
    }
  }
  if (json) {
    fmt::print("{}\n", report.json());
  }
  return 0;
}

}  // namespace
}  // namespace statecache::bench

int main(int argc, char** argv) {
  try {
    return statecache::bench::run({argv + 1, argv + argc});
  } catch (const std::exception& exception) {
    std::fprintf(stderr, "statecache-bench: %s\n", exception.what());
    return 1;
  }
}
