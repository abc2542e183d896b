#include <fmt/core.h>

#include <map>

#include <cmath>
#include "cli/files.h"
#include "cli/manifests.h"
#include "cli/table.h"
#include "cli/trace.h"
#include "eviction/simulator.h"
#include "manifest/enum_names.h"
#include "manifest/geometry.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/text_file.h"
#include "util/try.h"
#include "util/units.h"

namespace statecache::cli {
namespace {

using eviction::Hardware;
using eviction::Policy;
using eviction::Score;
using eviction::Trace;

constexpr auto kPolicyWords = model::words("default", "lru");
constexpr size_t kMaxSizes = 32;

// The name of each, and its bytes for a block of a trace.
using Storages = std::vector<std::pair<std::string, uint64_t>>;

std::string json_of(Score score) {
  return fmt::format("{:.6f}", score.rate());
}

std::string text_of(Score score) {
  return percent(score.hit_tokens, score.tokens);
}

double days_of(const Trace& trace) {
  return (trace.requests().back().seconds - trace.requests().front().seconds) / 86400;
}

Result<Report> replay_once(const Trace& trace, const Hardware& hardware, Policy policy) {
  const uint64_t blocks = hardware.disk_blocks;
  const eviction::Replay replay = eviction::replay(trace, hardware, policy);
  const std::string_view name = model::word_for(policy, kPolicyWords);
  return Report{
      .text = fmt::format(
          "{}, {}, policy {}\n{} of the tokens hit; {} in the second half\n{} written to the disk\n",
          count_of(trace.lookup_count(), "request"), count_of(blocks, "block"), name, text_of(replay.whole),
          text_of(replay.second_half), count_of(replay.written_blocks, "block")),
      .json = succeeded()
                  .raw("token_hit_rate", json_of(replay.whole))
                  .raw("second_half_token_hit_rate", json_of(replay.second_half))
                  .text("policy", name)
                  .number("capacity_blocks", blocks)
                  .number("memory_blocks", hardware.memory_blocks)
                  .number("written_blocks", replay.written_blocks)
                  .number("requests", trace.lookup_count())
                  .number("tokens", replay.whole.tokens)
                  .number("hit_tokens", replay.whole.hit_tokens)
                  .dump(),
  };
}

Result<std::vector<uint64_t>> parse_sizes(std::string_view text) {
  std::vector<uint64_t> sizes;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
    end = std::min(text.find(',', begin), text.size());
    if (const std::string_view item = util::trim(text.substr(begin, end - begin)); !item.empty()) {
      const auto size = util::parse_size(item);
      if (!size) {
        return util::invalid("--sizes has {}: {}", util::quote(item), size.error().message);
      }
      sizes.push_back(*size);
    }
  }
  if (sizes.empty() || sizes.size() > kMaxSizes) {
    return util::invalid("--sizes has {} sizes, expected 1 to {}", sizes.size(), kMaxSizes);
  }
  return sizes;
}

// The bytes of a trace's block, with every float row stored as that type, or exact.
Result<uint64_t> block_bytes(const Manifest& manifest, std::optional<CacheQuantType> type) {
  uint64_t bytes = 0;
  for (uint32_t index = 0; index < manifest.tensors().size(); ++index) {
    if (const TensorSpec& tensor = manifest.tensors()[index]; tensor.role != Role::State) {
      SC_ASSIGN(const uint64_t values, model::row_values(manifest, index, Trace::kBlockTokens));
      bytes += model::rows_of(tensor, {0, Trace::kBlockTokens}).size() *
               model::row_bytes(tensor.dtype, is_float(tensor.dtype) ? type : std::nullopt, values);
    }
  }
  if (bytes == 0) {
    return util::invalid("the manifest has no rows, and checkpoints can't be simulated from a trace");
  }
  return bytes;
}

// Packing takes a quarter off the exact bf16 of real models.
Result<Storages> block_bytes_by_storage(const Manifest& manifest) {
  SC_ASSIGN(const uint64_t exact, block_bytes(manifest, std::nullopt));
  Storages storages = {{"exact", exact}};
  if (std::ranges::all_of(manifest.tensors(), [](const TensorSpec& tensor) {
        return tensor.role == Role::State || tensor.dtype == DType::BF16;
      })) {
    storages.emplace_back("packed", exact - exact / 4);
  }
  for (uint8_t number = 0; number < CacheQuantType::kCount; ++number) {
    const CacheQuantType type = *CacheQuantType::from_u8(number);
    SC_ASSIGN(const uint64_t bytes, block_bytes(manifest, type));
    storages.emplace_back(to_string(type), bytes);
  }
  return storages;
}

Result<Report> replay_sizes(const Trace& trace, const Storages& storages, const std::vector<uint64_t>& sizes,
                            uint64_t memory_bytes, uint64_t daily_write_bytes) {
  using enum Column::Kind;
  Table table({{"SIZE", Number},
               {"TYPE"},
               {"BLOCKS", Number},
               {"DEFAULT", Number},
               {"LRU", Number},
               {"BELADY", Number},
               {"WRITTEN/DAY", Number}});
  std::vector<JsonObject> rows;
  std::map<Hardware, std::array<eviction::Replay, 3>> replays;
  for (const uint64_t size : sizes) {
    for (const auto& [name, bytes] : storages) {
      const uint64_t blocks = size / bytes;
      const Hardware hardware{blocks, memory_bytes / bytes,
                              daily_write_bytes == 0 ? 0 : std::max<uint64_t>(daily_write_bytes / bytes, 1),
                              std::min(eviction::kMaxExtentBytes / bytes, eviction::kMaxExtentTraceBlocks),
                              size % bytes / std::max<uint64_t>(bytes / Trace::kBlockTokens, 1)};
      if (!replays.contains(hardware)) {
        replays[hardware] = {eviction::replay(trace, hardware, Policy::Default),
                             eviction::replay(trace, hardware, Policy::Lru),
                             eviction::replay_with_foresight(trace, hardware)};
      }
      const auto& [learned, lru, belady] = replays[hardware];
      const uint64_t written = learned.written_blocks * bytes;
      const double daily =
          days_of(trace) > 0 ? std::min(static_cast<double>(written) / days_of(trace), 1e18) : 0;
      table.add({util::format_bytes(size), name, std::to_string(blocks), text_of(learned.whole),
                 text_of(lru.whole), text_of(belady.whole),
                 daily > 0 ? util::format_bytes(static_cast<uint64_t>(daily)) : "-"});
      rows.push_back(JsonObject()
                         .number("bytes", size)
                         .text("type", name)
                         .number("capacity_blocks", blocks)
                         .raw("default", json_of(learned.whole))
                         .raw("lru", json_of(lru.whole))
                         .raw("belady", json_of(belady.whole))
                         .number("written_bytes", written));
    }
  }
  const Score unlimited = eviction::replay(trace, {UINT64_MAX}, Policy::Lru).whole;
  return Report{
      .text = table.text() + fmt::format("\nAn unlimited disk gives {}.\n", text_of(unlimited)),
      .json = succeeded().objects("token_hit_rates", rows).raw("unlimited", json_of(unlimited)).dump(),
  };
}

Result<Trace> load_trace(const std::string& path, bool needs_times) {
  SC_ASSIGN(const std::string content, read_small_file(path, kMaxTraceBytes));
  auto trace = parse_trace(content);
  if (trace && needs_times && !(days_of(*trace) > 0)) {
    trace = util::invalid("a write budget needs a timestamp in each line, in milliseconds and rising");
  }
  return trace ? std::move(trace) : in_file(path, trace.error());
}

Result<uint64_t> size_or_zero(const Arguments& arguments, std::string_view flag) {
  auto size = arguments.has(flag) ? util::parse_size(arguments.text(flag)) : uint64_t{0};
  return size ? size
              : util::invalid("{} is {}: {}", flag, util::quote(arguments.text(flag)), size.error().message);
}

Result<Report> run_simulate(const Arguments& arguments) {
  const bool is_once = arguments.has("--capacity-blocks");
  if (is_once == arguments.has("--sizes") || (is_once && arguments.has("--manifest")) ||
      (!is_once && arguments.has("--policy"))) {
    return util::invalid(
        "expected either --capacity-blocks (optionally with --policy) or --sizes (optionally with "
        "--manifest)");
  }
  for (const auto& [in_blocks, in_bytes] : {std::pair("--memory-blocks", "--memory-capacity"),
                                            std::pair("--write-budget-blocks", "--disk-write-budget")}) {
    if (arguments.has(is_once ? in_bytes : in_blocks)) {
      return util::invalid("{} goes with --capacity-blocks, and {} with --sizes", in_blocks, in_bytes);
    }
  }
  if (is_once) {
    Hardware hardware;
    SC_ASSIGN(hardware.disk_blocks, arguments.number("--capacity-blocks", 0));
    SC_ASSIGN(hardware.memory_blocks, arguments.number("--memory-blocks", 0));
    SC_ASSIGN(hardware.daily_write_blocks, arguments.number("--write-budget-blocks", 0, 1));
    SC_ASSIGN(const size_t policy,
              model::find_word("policy", arguments.has("--policy") ? arguments.text("--policy") : "default",
                               kPolicyWords));
    SC_ASSIGN(const Trace trace, load_trace(arguments.text("--trace"), hardware.daily_write_blocks > 0));
    return replay_once(trace, hardware, static_cast<Policy>(policy));
  }
  SC_ASSIGN(const std::vector<uint64_t> sizes, parse_sizes(arguments.text("--sizes")));
  SC_ASSIGN(const uint64_t memory_bytes, size_or_zero(arguments, "--memory-capacity"));
  SC_ASSIGN(const uint64_t daily_write_bytes, size_or_zero(arguments, "--disk-write-budget"));
  SC_ASSIGN(const Trace trace, load_trace(arguments.text("--trace"), daily_write_bytes > 0));
  Storages storages = {{"recorded", std::llround(std::min(trace.token_bytes, 1e12) * Trace::kBlockTokens)}};
  if (arguments.has("--manifest") || trace.token_bytes == 0) {
    SC_ASSIGN(const Manifest manifest, choose_manifest(arguments));
    SC_ASSIGN(storages, block_bytes_by_storage(manifest));
  }
  return replay_sizes(trace, storages, sizes, memory_bytes, daily_write_bytes);
}

}  // namespace

Command simulate_command() {
  return {"simulate",
          "Replay a trace through the eviction policy, to size a disk",
          {{"--trace", "FILE", "Requests in Mooncake's format; - for standard input", true},
           {"--capacity-blocks", "N", "Replay once, with room for N blocks of 512 tokens"},
           {"--memory-blocks", "N", "Add a memory tier of N blocks"},
           {"--write-budget-blocks", "N", "Limit disk writes to N blocks a day"},
           {"--policy", "NAME", "The eviction policy: default or lru"},
           {"--manifest", "MANIFEST",
            "The model's manifest for --sizes; optional if the daemon recorded the trace"},
           {"--sizes", "LIST", "Compare cache types at these disk sizes, such as 200G,1T"},
           {"--memory-capacity", "SIZE", "Add a memory tier of this size"},
           {"--disk-write-budget", "SIZE", "Limit disk writes to this many bytes a day"}},
          run_simulate};
}

}  // namespace statecache::cli
