#include <fmt/core.h>

#include <map>

#include "cli/files.h"
#include "cli/request.h"
#include "cli/table.h"
#include "cli/trace.h"
#include "manifest/enum_names.h"
#include "manifest/geometry.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"
#include "util/units.h"

namespace statecache::cli {
namespace {

using eviction::Policy;
using eviction::Score;
using eviction::Trace;

constexpr auto kPolicyWords = model::words("default", "lru");
constexpr size_t kMaxSizes = 32;

std::string json_of(Score score) {
  return fmt::format("{:.6f}", score.rate());
}

std::string text_of(Score score) {
  return percent(score.hit_tokens, score.tokens);
}

Result<Report> replay_once(const Trace& trace, uint64_t blocks, Policy policy) {
  const eviction::Replay replay = eviction::replay(trace, blocks, policy);
  const std::string_view name = model::word_for(policy, kPolicyWords);
  return Report{
      .text = fmt::format("{}, {}, policy {}\n{} of the tokens hit; {} in the second half\n",
                          count_of(trace.requests().size(), "request"), count_of(blocks, "block"), name,
                          text_of(replay.whole), text_of(replay.second_half)),
      .json = succeeded()
                  .raw("token_hit_rate", json_of(replay.whole))
                  .raw("second_half_token_hit_rate", json_of(replay.second_half))
                  .text("policy", name)
                  .number("capacity_blocks", blocks)
                  .number("requests", trace.requests().size())
                  .number("tokens", replay.whole.tokens)
                  .number("hit_tokens", replay.whole.hit_tokens)
                  .dump(),
  };
}

Result<std::vector<uint64_t>> parse_sizes(std::string_view text) {
  std::vector<uint64_t> sizes;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
    end = std::min(text.find(',', begin), text.size());
    const std::string_view item = text.substr(begin, end - begin);
    if (const size_t first = item.find_first_not_of(' '); first != std::string_view::npos) {
      const auto size = util::parse_size(item.substr(first, item.find_last_not_of(' ') + 1 - first));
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
    return util::invalid("the manifest has no rows, and a trace says nothing of checkpoints");
  }
  return bytes;
}

Result<Report> replay_sizes(const Trace& trace, const Manifest& manifest,
                            const std::vector<uint64_t>& sizes) {
  using enum Column::Kind;
  std::vector<std::optional<CacheQuantType>> types = {std::nullopt};
  for (uint8_t number = 0; number < CacheQuantType::kCount; ++number) {
    types.emplace_back(*CacheQuantType::from_u8(number));
  }
  Table table({{"SIZE", Number},
               {"TYPE"},
               {"BLOCKS", Number},
               {"DEFAULT", Number},
               {"LRU", Number},
               {"BELADY", Number}});
  std::vector<JsonObject> rows;
  std::map<std::pair<uint64_t, uint64_t>, std::array<Score, 3>> by_blocks;
  for (const uint64_t size : sizes) {
    for (const auto type : types) {
      SC_ASSIGN(const uint64_t bytes, block_bytes(manifest, type));
      const uint64_t blocks = size / bytes;
      const uint64_t extent_blocks =
          std::min(eviction::kMaxExtentBytes / bytes, eviction::kMaxExtentTraceBlocks);
      if (!by_blocks.contains({blocks, extent_blocks})) {
        by_blocks[{blocks, extent_blocks}] = {
            eviction::replay(trace, blocks, Policy::Default, extent_blocks).whole,
            eviction::replay(trace, blocks, Policy::Lru, extent_blocks).whole,
            eviction::replay_with_foresight(trace, blocks).whole};
      }
      const auto& [learned, lru, belady] = by_blocks[{blocks, extent_blocks}];
      const std::string name(type ? to_string(*type) : "exact");
      table.add({util::format_bytes(size), name, std::to_string(blocks), text_of(learned), text_of(lru),
                 text_of(belady)});
      rows.push_back(JsonObject()
                         .number("bytes", size)
                         .text("type", name)
                         .number("capacity_blocks", blocks)
                         .raw("default", json_of(learned))
                         .raw("lru", json_of(lru))
                         .raw("belady", json_of(belady)));
    }
  }
  const Score unlimited = eviction::replay(trace, UINT64_MAX, Policy::Lru).whole;
  return Report{
      .text = table.text() + fmt::format("\nAn unlimited disk gives {}.\n", text_of(unlimited)),
      .json = succeeded().objects("token_hit_rates", rows).raw("unlimited", json_of(unlimited)).dump(),
  };
}

Result<Trace> load_trace(const std::string& path) {
  SC_ASSIGN(const std::string content, read_small_file(path, kMaxTraceBytes));
  auto trace = parse_trace(content);
  return trace ? std::move(trace) : in_file(path, trace.error());
}

Result<Report> run_simulate(const Arguments& arguments) {
  const bool is_once = arguments.has("--capacity-blocks");
  if (is_once == arguments.has("--sizes") || is_once == arguments.has("--manifest") ||
      (!is_once && arguments.has("--policy"))) {
    return util::invalid("expected --capacity-blocks and perhaps --policy, or else --manifest and --sizes");
  }
  if (is_once) {
    SC_ASSIGN(const uint64_t blocks, arguments.number("--capacity-blocks", 0));
    SC_ASSIGN(const size_t policy,
              model::find_word("policy", arguments.has("--policy") ? arguments.text("--policy") : "default",
                               kPolicyWords));
    SC_ASSIGN(const Trace trace, load_trace(arguments.text("--trace")));
    return replay_once(trace, blocks, static_cast<Policy>(policy));
  }
  SC_ASSIGN(const std::vector<uint64_t> sizes, parse_sizes(arguments.text("--sizes")));
  SC_ASSIGN(const Manifest manifest, load_manifest(arguments.text("--manifest")));
  SC_ASSIGN(const Trace trace, load_trace(arguments.text("--trace")));
  return replay_sizes(trace, manifest, sizes);
}

}  // namespace

Command simulate_command() {
  return {"simulate",
          "Replay a trace through the eviction policy, to size a disk",
          {{"--trace", "FILE", "Requests in Mooncake's format; - for standard input", true},
           {"--capacity-blocks", "N", "Replay once, with room for N blocks of 512 tokens"},
           {"--policy", "NAME", "default or lru"},
           {"--manifest", "FILE", "The model, for --sizes"},
           {"--sizes", "LIST", "Compare cache types at these disk sizes, such as 200G,1T"}},
          run_simulate};
}

}  // namespace statecache::cli
