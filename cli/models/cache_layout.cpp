#include "cli/models/cache_layout.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "cli/report.h"
#include "util/fail.h"

namespace statecache::cli {
namespace {

using enum CacheAxis::Kind;

// One item of the manifest's `tensors`.
struct Entry {
  CacheTensor tensor;
  std::vector<size_t> layers;
};

std::vector<Entry> entries_of(const CacheLayout& layout) {
  std::vector<Entry> entries;
  for (size_t layer = 0; layer < layout.layers.size(); ++layer) {
    for (const CacheTensor& tensor : layout.layers[layer]) {
      auto entry = std::ranges::find(entries, tensor, &Entry::tensor);
      if (entry == entries.end()) {
        entry = entries.insert(entry, {tensor, {}});
      }
      entry->layers.push_back(layer);
    }
  }
  return entries;
}

std::string axis_text(const CacheAxis& axis) {
  switch (axis.kind) {
    case Tokens:
      return R"("prefix_tokens")";
    case Groups:
      return fmt::format(R"({{"prefix_tokens_div": {}}})", axis.size);
    case UnfinishedGroup:
      return fmt::format(R"({{"prefix_tokens_rem": {}}})", axis.size);
    case Fixed:
      break;
  }
  return std::to_string(axis.size);
}

std::string entry_text(const Entry& entry, DType dtype, const StorageSetting& storage) {
  const auto& [tensor, layers] = entry;
  std::string options = tensor.window == 0 ? "" : fmt::format(R"( "window": {},)", tensor.window);
  const auto& type = tensor.role == Role::Value ? storage.values : storage.keys;
  if (type && tensor.role != Role::State) {
    options += fmt::format(R"( "store": "{}",)", to_string(*type));
  }
  std::string axes;
  for (const CacheAxis& axis : tensor.axes) {
    axes += ", " + axis_text(axis);
  }
  return fmt::format(R"(    {{"name": "layers.{{layer}}.{}", "role": "{}", "dtype": "{}",{}
     "shape": ["batch"{}],
     "layers": {}}})",
                     tensor.name, to_string(tensor.role), to_string(tensor.dtype.value_or(dtype)), options,
                     axes,
                     layers.back() + 1 == layers.size() ? std::to_string(layers.size())
                                                        : fmt::format("[{}]", fmt::join(layers, ", ")));
}

// Such as `"name": "value"`.
std::string member(std::string_view name, std::string_view value) {
  return fmt::format(R"("{}": {})", name, json_string(value));
}

}  // namespace

std::string manifest_text(const CacheLayout& layout, const std::string& weights,
                          const StorageSetting& storage) {
  const DType dtype = layout.dtype.value();
  std::vector<std::string> tensors;
  for (const Entry& entry : entries_of(layout)) {
    tensors.push_back(entry_text(entry, dtype, storage));
  }
  std::vector<std::string> identity = {member("weights", weights), member("engine", layout.engine)};
  if (!layout.extra.empty()) {
    JsonObject extra;
    for (const auto& [name, value] : layout.extra) {
      extra.text(name, value);
    }
    identity.push_back(R"("extra": )" + extra.dump());
  }
  return fmt::format(R"({{
  "version": 1,
  {},
  "identity": {{
    {}
  }},{}
  "tensors": [
{}
  ]
}}
)",
                     member("label", fmt::format("{}, {}", layout.model_type, to_string(dtype))),
                     fmt::join(identity, ",\n    "),
                     storage.transform ? "\n  \"storage\": {\"transform\": true}," : "",
                     fmt::join(tensors, ",\n"));
}

uint64_t group_padding_bytes(const CacheLayout& layout, uint64_t tokens) {
  uint64_t total = 0;
  for (const CacheTensors& layer : layout.layers) {
    for (const CacheTensor& tensor : layer) {
      uint64_t row_bytes = size_of(tensor.dtype.value_or(layout.dtype.value()));
      uint64_t rows = 0;
      for (const CacheAxis& axis : tensor.axes) {
        if (axis.kind == Fixed) {
          row_bytes *= axis.size;
        } else if (axis.kind == Groups) {
          rows = tokens % axis.size == 0 ? 0 : 1;
        } else if (axis.kind == UnfinishedGroup) {
          rows = axis.size - tokens % axis.size;
        }
      }
      total += rows * row_bytes;
    }
  }
  return total;
}

Error cannot_describe(std::string_view subject, std::string_view reason, std::string_view alternative) {
  return util::invalid("can't describe {}: {}. Write a manifest by hand (docs/manifest.md), or {}", subject,
                       reason, alternative);
}

}  // namespace statecache::cli
