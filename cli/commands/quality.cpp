#include <algorithm>
#include <cstring>
#include <numeric>

#include "cli/files.h"
#include "cli/put_input.h"
#include "cli/request.h"
#include "cli/safetensors.h"
#include "cli/table.h"
#include "codec/segment_codec.h"
#include "manifest/geometry.h"
#include "manifest/stored_size.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::cli {
namespace {

constexpr Parameter kInputFlag = {"--input", "FILE", "Some or all of a prompt's tensors, as safetensors",
                                  true};
constexpr size_t kWorstTensors = 5;

// One tensor of the file, row after row.
struct Sample {
  TensorSpec spec;
  uint64_t rows = 1;
  uint64_t values = 1;
  std::vector<std::byte> bytes;
};

struct Outcome {
  uint64_t stored_bytes = 0;
  codec::ErrorSums sums;
};

// A way to store the tensors, and what came of it.
struct Setting {
  std::optional<TensorStorage> storage;  // nothing: the manifest's own
  uint64_t stored_bytes = 0;
  std::vector<double> errors;  // by tensor

  std::string_view name() const { return storage && storage->type ? to_string(*storage->type) : "manifest"; }
  double mean_error() const {
    return std::accumulate(errors.begin(), errors.end(), 0.0) / static_cast<double>(errors.size());
  }
};

std::vector<Setting> all_settings() {
  std::vector<Setting> settings(1);
  for (uint8_t number = 0; number < CacheQuantType::kCount; ++number) {
    const CacheQuantType type = *CacheQuantType::from_u8(number);
    settings.push_back({TensorStorage{.type = type}});
    if (type.group_values() > 1) {
      settings.push_back({TensorStorage{.type = type, .transform = true}});
    }
  }
  return settings;
}

// An axis that depends on the prompt's length may have any extent.
Status check_fits(const Manifest& manifest, uint32_t index, const safetensors::Tensor& tensor) {
  const TensorSpec& spec = manifest.tensors()[index];
  if (tensor.dtype != spec.dtype) {
    return util::invalid("tensor {} has dtype {}; expected {}", util::quote(spec.name),
                         to_string(tensor.dtype), to_string(spec.dtype));
  }
  const Shape shape = tensor.shape.empty() ? Shape{1} : tensor.shape;
  const std::string found =
      fmt::format("tensor {} has shape {}", util::quote(spec.name), safetensors::format_shape(shape));
  if (shape.size() != spec.shape.size()) {
    return util::invalid("{}; expected rank {}", found, spec.shape.size());
  }
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const uint64_t extent = spec.shape[axis].extent(manifest.batch(), 0);
    if (extent > 0 && shape[axis] != extent) {
      return util::invalid("{}: axis {} is {}; expected {}", found, axis, shape[axis], extent);
    }
  }
  return {};
}

Result<Sample> read_sample(const InputFile& file, const TensorSpec& spec, const safetensors::Tensor& tensor) {
  Sample sample{.spec = spec, .bytes = std::vector<std::byte>(tensor.bytes)};
  SC_TRY(file.read(tensor.offset, sample.bytes));
  if (!codec::all_finite(spec.dtype, sample.bytes.data(), tensor.bytes / size_of(spec.dtype))) {
    return util::invalid("tensor {} holds NaN or infinity, so it has no error to measure",
                         util::quote(spec.name));
  }
  if (spec.role != Role::State) {
    const size_t axis = model::token_axis(spec);
    sample.rows = tensor.shape[axis];
    const uint64_t outer =
        std::accumulate(tensor.shape.data(), tensor.shape.data() + axis, uint64_t{1}, std::multiplies());
    const uint64_t run = tensor.bytes / outer / sample.rows;
    std::vector<std::byte> by_row(tensor.bytes);
    for (uint64_t i = 0; i < outer * sample.rows; ++i) {
      std::memcpy(&by_row[(i % sample.rows * outer + i / sample.rows) * run], &sample.bytes[i * run], run);
    }
    sample.bytes = std::move(by_row);
  }
  sample.values = tensor.bytes / size_of(spec.dtype) / sample.rows;
  return sample;
}

void add_segment(const TensorStorage& storage, DType dtype, const std::byte* input, codec::Rows rows,
                 Outcome& outcome) {
  const size_t count = rows.count * rows.values;
  std::vector<std::byte> stored(codec::most_encoded_bytes(storage, dtype, rows));
  std::vector<std::byte> decoded(input, input + count * size_of(dtype));
  const codec::Encoded encoded = codec::encode_segment(storage, dtype, input, rows, stored.data());
  if (encoded.type) {
    codec::decode_segment(encoded, stored.data(), rows, dtype, decoded.data());
  }
  outcome.stored_bytes += encoded.type ? encoded.bytes : decoded.size();
  outcome.sums.add(dtype, input, decoded.data(), count);
}

// Cuts the sample as one put would.
Outcome measure(const Sample& sample, const TensorStorage& storage, uint32_t block_tokens) {
  TensorSpec spec = sample.spec;
  spec.storage = storage;
  const uint64_t piece_values = model::piece_values(spec);
  const uint64_t piece_rows = std::max<uint64_t>(piece_values / sample.values, 1);
  Outcome outcome;
  for (uint64_t row = 0, end = 1; row < sample.rows; row = end) {
    const bool is_kept = row == 0 && model::keeps_first_row(spec);
    if (spec.role != Role::State && !is_kept) {
      const uint64_t block = ((row + 1) * spec.shape[model::token_axis(spec)].n() - 1) / block_tokens;
      end = std::min(
          {row + piece_rows, sample.rows, model::rows_of(spec, {0, (block + 1) * block_tokens}).end});
    }
    for (uint64_t value = 0; value < sample.values; value += piece_values) {
      add_segment(is_kept ? TensorStorage{} : storage, spec.dtype,
                  &sample.bytes[(row * sample.values + value) * size_of(spec.dtype)],
                  {end - row, std::min(piece_values, sample.values - value)}, outcome);
    }
  }
  return outcome;
}

struct Survey {
  std::vector<Setting> settings = all_settings();
  std::vector<std::string> names;
  uint64_t values = 0;
  uint64_t raw_bytes = 0;
};

// Holds one tensor at a time.
Result<Survey> survey_of(const Manifest& manifest, const InputFile& file) {
  SC_ASSIGN(const auto tensors, list_tensors(file));
  Survey survey;
  for (const safetensors::Tensor& tensor : tensors) {
    SC_ASSIGN(const uint32_t index, manifest.find_tensor(tensor.name));
    SC_TRY(check_fits(manifest, index, tensor));
    if (!is_float(tensor.dtype) || tensor.bytes == 0) {
      continue;
    }
    SC_ASSIGN(const Sample sample, read_sample(file, manifest.tensors()[index], tensor));
    survey.names.push_back(tensor.name);
    survey.values += sample.rows * sample.values;
    survey.raw_bytes += tensor.bytes;
    for (Setting& setting : survey.settings) {
      const Outcome outcome =
          measure(sample, setting.storage.value_or(sample.spec.storage), manifest.block_tokens());
      setting.stored_bytes += outcome.stored_bytes;
      // Storing as f16 may overflow, and JSON has no infinity.
      setting.errors.push_back(std::min(1.0, outcome.sums.relative_rms()));
    }
  }
  if (survey.names.empty()) {
    return util::invalid("the sample has no float values");
  }
  return survey;
}

std::vector<size_t> worst_tensors(const Setting& setting) {
  std::vector<size_t> order(setting.errors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return setting.errors[index]; });
  std::erase_if(order, [&](size_t index) { return setting.errors[index] == 0; });
  order.resize(std::min(order.size(), kWorstTensors));
  return order;
}

Result<Report> run_quality(const Arguments& arguments) {
  SC_ASSIGN(const Manifest manifest, choose_manifest(arguments));
  const std::string path = arguments.text(kInputFlag.name);
  SC_ASSIGN(const InputFile file, InputFile::open(path));
  const auto survey = survey_of(manifest, file);
  if (!survey) {
    return in_file(path, survey.error());
  }
  using enum Column::Kind;
  Table table({{"TYPE"},
               {"TRANSFORM"},
               {"SIZE", Number},
               {"BITS", Number},
               {"ERROR", Number},
               {"WORST", Number},
               {"IN", Name}});
  const auto shown = [](double error) { return fmt::format("{:.5f}", error); };
  std::vector<JsonObject> types;
  for (const Setting& setting : survey->settings) {
    const std::vector<size_t> order = worst_tensors(setting);
    const double bits = 8 * static_cast<double>(setting.stored_bytes) / static_cast<double>(survey->values);
    const bool transform = setting.storage && setting.storage->transform;
    table.add({std::string(setting.name()), transform ? "yes" : "-", util::format_bytes(setting.stored_bytes),
               fmt::format("{:.2f}", bits), shown(setting.mean_error()),
               shown(std::ranges::max(setting.errors)),
               order.empty() ? "-" : util::printable(survey->names[order.front()])});
    std::vector<JsonObject> worst;
    worst.reserve(order.size());
    for (const size_t index : order) {
      worst.emplace_back()
          .text("name", survey->names[index])
          .raw("error", fmt::format("{:.6g}", setting.errors[index]));
    }
    JsonObject& json = types.emplace_back().text("type", setting.name());
    if (setting.storage) {
      json.boolean("transform", transform);
    }
    json.number("stored_bytes", setting.stored_bytes)
        .raw("bits", fmt::format("{:.6g}", bits))
        .raw("error", fmt::format("{:.6g}", setting.mean_error()))
        .objects("worst_tensors", worst);
  }
  std::string text = fmt::format("{}, {}; errors are relative RMS, by tensor\n{}",
                                 count_of(survey->names.size(), "float tensor"),
                                 util::format_bytes(survey->raw_bytes), table.text());
  const Setting& own = survey->settings.front();
  if (const std::vector<size_t> order = worst_tensors(own); !order.empty()) {
    text += "\nthe worst tensors as the manifest stores them:\n";
    for (const size_t index : order) {
      text += fmt::format("  {}  {}\n", shown(own.errors[index]), util::printable(survey->names[index]));
    }
  }
  return Report{.text = text,
                .json = succeeded()
                            .number("tensors", survey->names.size())
                            .number("raw_bytes", survey->raw_bytes)
                            .objects("types", types)
                            .dump()};
}

}  // namespace

Command quality_command() {
  return {"quality",
          "Measure each cache type's size and error on a sample",
          {kManifestFlag, kInputFlag},
          run_quality};
}

}  // namespace statecache::cli
