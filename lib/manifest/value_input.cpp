#include "manifest/value_input.h"

#include <limits>

#include "manifest/geometry.h"
#include "manifest/limits.h"
#include "statecache/value_json.h"
#include "util/fail.h"
#include "util/text.h"

namespace statecache {
namespace model {
namespace {

constexpr uint64_t kMaxUint64 = std::numeric_limits<uint64_t>::max();

// An axis is spelled "word", {"word": n}, or just n.
template <class Kind>
struct AxisSpelling {
  Kind kind;
  std::optional<JsonField> number;
};

template <class Kind>
Result<AxisSpelling<Kind>> read_axis_spelling(const JsonField& field, Words valid, Kind bare_kind,
                                              bool (*takes_number)(Kind)) {
  if (field.is_number()) {
    return AxisSpelling<Kind>{bare_kind, field};
  }
  std::string word;
  std::optional<JsonField> number;
  if (field.is_string()) {
    SC_ASSIGN(word, field.text());
  } else if (const auto members = field.members(1); members && members->size() == 1) {
    std::tie(word, number) = members->front();
  } else {
    return field.expected("an axis (a word, a number or an object with one field)");
  }
  const Result<size_t> index = find_word("axis", word, valid);
  if (!index) {
    return field.error(index.error().message);
  }
  const auto kind = static_cast<Kind>(*index);
  if (takes_number(kind) && !number) {
    return field.error(fmt::format(R"({0} needs a number: write {{"{0}": n}})", valid[*index]));
  }
  if (!takes_number(kind) && number) {
    return field.error(fmt::format(R"({0} takes no number: write "{0}")", valid[*index]));
  }
  return AxisSpelling<Kind>{kind, std::move(number)};
}

Result<LinearFormats> read_format_fields(const JsonField& field) {
  LinearFormats formats;
  SC_ASSIGN(const JsonField weight, field.require("weight"));
  SC_ASSIGN(formats.weight, weight.parsed(NumberFormat::parse));
  SC_ASSIGN(const JsonField activation, field.require("activation"));
  SC_ASSIGN(formats.activation, activation.parsed(NumberFormat::parse));
  return formats;
}

Result<PrecisionRule> read_rule(const JsonField& field) {
  SC_TRY(field.check_fields(words("match", "weight", "activation")));
  PrecisionRule rule;
  SC_ASSIGN(const JsonField match, field.require("match"));
  SC_ASSIGN(rule.match, match.name());
  SC_ASSIGN(rule.formats, read_format_fields(field));
  return rule;
}

Result<PrecisionPolicy> read_policy(const JsonField& field) {
  SC_TRY(field.check_fields(words("tier", "caps", "engine")));
  PrecisionPolicy policy;
  if (const auto tier = field.find("tier")) {
    SC_ASSIGN(const size_t index, tier->word("tier", kTierWords));
    policy.tier = static_cast<PrecisionTier>(index);
  }
  if (const auto caps = field.find("caps")) {
    SC_ASSIGN(const auto entries, caps->elements(kMaxPrecisionCaps));
    for (const JsonField& entry : entries) {
      SC_ASSIGN(const std::string cap, entry.name());
      if (!policy.caps.insert(cap).second) {
        return entry.error(fmt::format("duplicate capability {}", util::quote(cap)));
      }
    }
  }
  if (const auto engine = field.find("engine")) {
    SC_ASSIGN(const auto entries, engine->elements(kMaxPrecisionRules));
    for (const JsonField& entry : entries) {
      SC_ASSIGN(policy.engine.emplace_back(), read_rule(entry));
    }
  }
  return policy;
}

Result<ObservationAxis> read_observation_axis(const JsonField& field) {
  using Kind = ObservationAxis::Kind;
  const auto takes_number = [](Kind kind) { return kind == Kind::Known; };
  SC_ASSIGN(const auto axis,
            read_axis_spelling<Kind>(field, kObservationAxisWords, Kind::Known, takes_number));
  SC_ASSIGN(const uint64_t n, axis.number ? axis.number->integer(0, kMaxUint64) : uint64_t{0});
  switch (axis.kind) {
    case Kind::Known:
      return ObservationAxis::known(n);
    case Kind::Batch:
      return ObservationAxis::batch();
    case Kind::Sequence:
      return ObservationAxis::sequence();
    case Kind::TokenRows:
      return ObservationAxis::token_rows();
    case Kind::Context:
      return ObservationAxis::context();
    case Kind::Unknown:
      break;
  }
  return ObservationAxis::unknown();
}

}  // namespace

Result<StateTensorDimension> read_dimension(const JsonField& field) {
  using Kind = StateTensorDimension::Kind;
  SC_ASSIGN(const auto axis, read_axis_spelling(field, kDimensionWords, Kind::Fixed, has_number));
  SC_ASSIGN(const uint64_t number, axis.number ? axis.number->integer(1, kMaxInt32) : uint64_t{1});
  const auto n = static_cast<int32_t>(number);
  switch (axis.kind) {
    case Kind::Batch:
      return StateTensorDimension::batch();
    case Kind::PrefixTokens:
      return StateTensorDimension::prefix_tokens();
    case Kind::PrefixTokensDiv:
      return *StateTensorDimension::prefix_tokens_div(n);
    case Kind::PrefixTokensRem:
      return *StateTensorDimension::prefix_tokens_rem(n);
    case Kind::Fixed:
      return *StateTensorDimension::fixed(n);
    case Kind::Scalar:
      break;
  }
  return StateTensorDimension::scalar();
}

Result<ServePrecision> read_precision(const JsonField& field) {
  if (!field.is_object()) {
    static constexpr auto kWords = words("declared");
    const Result<std::string> word = field.text();
    if (word && find_word("precision", *word, kWords)) {
      return ServePrecision();
    }
    Error error = field.expected(R"("declared" or {"policy": ...})");
    error.message += word ? util::suggestion(*word, kWords) : "";
    return error;
  }
  SC_TRY(field.check_fields(words("policy")));
  SC_ASSIGN(const JsonField policy_field, field.require("policy"));
  SC_ASSIGN(PrecisionPolicy policy, read_policy(policy_field));
  auto precision = ServePrecision::from_policy(std::move(policy));
  if (!precision) {
    return util::invalid("{}.{}", policy_field.path(), precision.error().message);
  }
  return precision;
}

}  // namespace model

using model::JsonField;

template <>
Result<StateTensorDimension> from_json(std::string_view json) {
  SC_ASSIGN(const JsonField field, JsonField::parse(json));
  return model::read_dimension(field);
}

template <>
Result<CacheQuantType> from_json(std::string_view json) {
  SC_ASSIGN(const JsonField field, JsonField::parse(json));
  return field.parsed(CacheQuantType::parse);
}

template <>
Result<KvStorage> from_json(std::string_view json) {
  SC_ASSIGN(const JsonField field, JsonField::parse(json));
  return field.parsed(parse_kv_storage);
}

template <>
Result<LinearFormats> from_json(std::string_view json) {
  SC_ASSIGN(const JsonField field, JsonField::parse(json));
  SC_TRY(field.check_fields(model::words("weight", "activation")));
  return model::read_format_fields(field);
}

template <>
Result<ServePrecision> from_json(std::string_view json) {
  SC_ASSIGN(const JsonField field, JsonField::parse(json));
  return model::read_precision(field);
}

template <>
Result<CapturePhase> from_json(std::string_view json) {
  SC_ASSIGN(const JsonField field, JsonField::parse(json));
  SC_ASSIGN(const size_t index, field.word("phase", model::kPhaseWords));
  return static_cast<CapturePhase>(index);
}

template <>
Result<ObservationPoint> from_json(std::string_view json) {
  SC_ASSIGN(const JsonField field, JsonField::parse(json));
  SC_TRY(field.check_fields(model::words("name", "axes")));
  ObservationPoint point;
  SC_ASSIGN(const JsonField name, field.require("name"));
  SC_ASSIGN(point.name, name.text());
  if (const auto axes = field.find("axes")) {
    SC_ASSIGN(const auto entries, axes->elements(model::kMaxObservationRank));
    point.axes.emplace();
    for (const JsonField& entry : entries) {
      SC_ASSIGN(point.axes->emplace_back(), model::read_observation_axis(entry));
    }
  }
  return point;
}

template <>
Result<CaptureRequestShape> from_json(std::string_view json) {
  static constexpr auto kFields = model::words("batch", "prompt_tokens", "max_predictions");
  SC_ASSIGN(const JsonField field, JsonField::parse(json));
  SC_TRY(field.check_fields(kFields));
  std::array<uint64_t, kFields.size()> numbers{};
  for (size_t i = 0; i < kFields.size(); ++i) {
    SC_ASSIGN(const JsonField number, field.require(kFields[i]));
    SC_ASSIGN(numbers[i], number.integer(1, model::kMaxUint64));
  }
  return CaptureRequestShape{numbers[0], numbers[1], numbers[2]};
}

}  // namespace statecache
