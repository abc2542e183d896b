// The values, which need no daemon.
#include <statecache/cache_type.h>
#include <statecache/capture_shape.h>
#include <statecache/dimension.h>
#include <statecache/dtype.h>
#include <statecache/manifest.h>
#include <statecache/precision.h>
#include <statecache/prompt.h>
#include <statecache/value_json.h>

#include <sstream>

#include "program.h"

using namespace statecache;

namespace {

template <class Value>
std::string printed(const Value& value) {
  std::ostringstream stream;
  stream << value;
  return stream.str();
}

template <class Value>
bool prints_as(const Value& value, std::string_view text) {
  return to_string(value) == text && printed(value) == text;
}

template <class Value>
bool survives_json(const Value& value) {
  return must(from_json<Value>(to_json(value))) == value && !from_json<Value>("[[");
}

template <class Value>
bool hashes_apart(const Value& one, const Value& other) {
  const std::hash<Value> hash;
  return one != other && hash(one) == hash(Value(one)) && hash(one) != hash(other);
}

template <class Value>
std::string names(std::initializer_list<Value> values) {
  std::string text;
  for (const Value value : values) {
    text += (text.empty() ? "" : " ") + std::string(to_string(value));
  }
  return text;
}

void use_errors() {
  using enum ErrorCode;
  CHECK(names({InvalidArgument, UnknownManifest, MissingPrefix, LeaseGone, Damaged, NoSpace, Refused}) ==
        "invalid_argument unknown_manifest missing_prefix lease_gone damaged no_space refused");
  CHECK(names({Busy, Unavailable, DeadlineExceeded, Io, Protocol, VersionMismatch, Internal}) ==
        "busy unavailable deadline_exceeded io protocol version_mismatch internal");
  const Result<std::string> good = std::string("abc");
  CHECK(good.has_value() && *good == "abc" && good->size() == 3 && good.value() == "abc");
  const Status bad = Error{.code = Busy, .message = "later"};
  CHECK(Status() && !bad && !bad.has_value() && bad.error() == Error{Busy, "later"});
}

void use_words() {
  using D = DType;
  CHECK(names({D::F64, D::F32, D::F16, D::BF16, D::I32, D::U32, D::I64, D::U8}) ==
        "f64 f32 f16 bf16 i32 u32 i64 u8");
  CHECK(must(parse_dtype("BF16")) == D::BF16 && fails(parse_dtype("f8"), ErrorCode::InvalidArgument));
  CHECK(size_of(D::I64) == 8 && is_float(D::BF16) && !is_float(D::U8));
  CHECK(names({Role::Key, Role::Value, Role::Rows, Role::State}) == "key value rows state");
  CHECK(names({Transform::None, Transform::Rotated, Transform::Centered}) == "none rotated centered");
  CHECK(must(parse_kv_storage("Exact")) == KvStorage::Exact && prints_as(KvStorage::F16, "f16"));
  CHECK(survives_json(KvStorage::F16));
  using enum StopReason;
  CHECK(names({Complete, UnknownManifest, Diverged, Evicted}) ==
        "complete unknown_manifest diverged evicted");
  CHECK(names({Expired, NoCheckpoint, IncompleteWindow, Damaged}) ==
        "expired no_checkpoint incomplete_window damaged");
}

void use_cache_types() {
  using T = CacheQuantType;
  CHECK(names<T>({T::F32, T::F16, T::BF16, T::Q8_0, T::Q5_1, T::Q5_0, T::Q4_1, T::Q4_0, T::Iq4Nl}) ==
        "f32 f16 bf16 q8_0 q5_1 q5_0 q4_1 q4_0 iq4_nl");
  const T type = must(T::parse("Q8_0"));
  const T::Value value = type;
  CHECK(T() == T::F16 && prints_as(type, "q8_0") && printed(value) == "q8_0");
  CHECK(type.to_u8() == 3 && must(T::from_u8(3)) == type && !T::from_u8(T::kCount));
  CHECK(type.next() == T::Q5_1 && T(T::F32).prev() == T::Iq4Nl);
  CHECK(type.group_values() == 32 && type.group_bytes() == 34 && type.row_bytes(33) == 68);
  CHECK(survives_json(type) && hashes_apart(type, T()));
}

void use_dimensions() {
  using D = StateTensorDimension;
  const D pooled = must(D::prefix_tokens_div(4));
  const D pending = must(D::prefix_tokens_rem(4));
  const D heads = must(D::fixed(8));
  CHECK(D::batch().kind() == D::Kind::Batch && D::batch().extent(2, 11) == 2);
  CHECK(D::prefix_tokens().kind() == D::Kind::PrefixTokens && D::prefix_tokens().extent(2, 11) == 11);
  CHECK(pooled.kind() == D::Kind::PrefixTokensDiv && pooled.extent(2, 11) == 2);
  CHECK(pending.kind() == D::Kind::PrefixTokensRem && pending.extent(2, 11) == 3);
  CHECK(heads.kind() == D::Kind::Fixed && heads.n() == 8);
  CHECK(D::scalar().kind() == D::Kind::Scalar && D::scalar() == D());
  const CachePolicyError error = D::fixed(0).error();
  CHECK(!error.message.empty());
  CHECK(prints_as(pooled, "prefix_tokens_div(4)") && to_json(pooled) == R"({"prefix_tokens_div":4})");
  CHECK(survives_json(pooled) && hashes_apart(pooled, pending));
}

void use_precision() {
  using E = NumberFormat::Element;
  using S = NumberFormat::Scaling;
  const auto reads_as = [](std::string_view name, E element, S scaling) {
    const NumberFormat format = must(NumberFormat::parse(name));
    return format.element() == element && format.scaling() == scaling && prints_as(format, name);
  };
  CHECK(reads_as("bf16", E::BF16, S::None) && reads_as("f16", E::F16, S::None));
  CHECK(reads_as("f32", E::F32, S::None) && reads_as("i32", E::I32, S::None));
  CHECK(reads_as("fp8/tensor", E::Fp8, S::Tensor) && reads_as("fp8/token", E::Fp8, S::Token));
  CHECK(reads_as("fp8/channel", E::Fp8, S::Channel) && reads_as("fp8/block64x128", E::Fp8, S::Block));
  CHECK(reads_as("nvfp4/g16", E::Nvfp4, S::Group) && reads_as("mxfp4/g32", E::Mxfp4, S::Group));
  const NumberFormat block = must(NumberFormat::parse("fp8/block64x128"));
  CHECK(block.rows() == 64 && block.columns() == 128 && hashes_apart(block, NumberFormat()));

  const LinearFormats formats{.weight = block, .activation = NumberFormat()};
  CHECK(prints_as(formats, "weight fp8/block64x128, activation bf16"));
  CHECK(survives_json(formats) && hashes_apart(formats, LinearFormats()));
  const PrecisionPolicy policy{
      .tier = PrecisionTier::Nvfp4,
      .caps = {"w8a8_decode"},
      .engine = {PrecisionRule{.match = "lm_head", .formats = {}}, {.match = "*", .formats = formats}}};
  const ServePrecision precision = must(ServePrecision::from_policy(policy));
  CHECK(precision.policy() == policy && !ServePrecision().policy());
  CHECK(precision.formats_for("lm_head") == LinearFormats() && precision.formats_for("a.b") == formats);
  CHECK(names({PrecisionTier::Declared, PrecisionTier::Nvfp4}) == "declared nvfp4");
  CHECK(prints_as(ServePrecision(), "declared"));
  CHECK(survives_json(precision) && hashes_apart(precision, ServePrecision()));
}

void use_capture_shapes() {
  using A = ObservationAxis;
  using enum CapturePhase;
  CHECK(A::known(8).kind() == A::Kind::Known && A::known(8).n() == 8 && A::batch().kind() == A::Kind::Batch);
  CHECK(A::sequence().kind() == A::Kind::Sequence && A::token_rows().kind() == A::Kind::TokenRows);
  CHECK(A::context().kind() == A::Kind::Context && A::unknown().kind() == A::Kind::Unknown);
  CHECK(prints_as(A::known(8), "known(8)") && hashes_apart(A::batch(), A()));
  CHECK(prints_as(Prefill, "prefill") && survives_json(Decode));

  const CaptureRequestShape request{.batch = 2, .prompt_tokens = 10, .max_predictions = 4};
  const ObservationPoint point{.name = "scores", .axes = std::vector{A::token_rows(), A::context()}};
  const ObservationPoint vague{.name = "any", .axes = std::nullopt};
  CHECK(request.validate() && must(request.resolve(point, Prefill, 0)) == Shape{20, 10});
  CHECK(!must(request.resolve(vague, Decode, 1)) && request.validate_actual(point, Decode, 3, {2, 13}));
  CHECK(prints_as(point, "scores[token_rows, context]") && survives_json(point) &&
        hashes_apart(point, vague));
  CHECK(prints_as(request, "batch 2, prompt_tokens 10, max_predictions 4"));
  CHECK(survives_json(request) && hashes_apart(request, CaptureRequestShape()));

  using K = CaptureError::Kind;
  const CaptureError error = request.validate_actual(point, Decode, 3, {2, 12}).error();
  CHECK(error.kind == K::ExtentMismatch && error.axis == 1U && printed(error) == error.message);
  CHECK(request.validate_actual(point, Decode, 3, {2}).error().kind == K::RankMismatch);
  CHECK(request.resolve(point, Decode, 4).error().kind == K::InvalidPrediction);
  CHECK(CaptureRequestShape{0, 1, 1}.validate().error().kind == K::InvalidRequest);
  CHECK(CaptureRequestShape{UINT64_MAX, 2, 1}.resolve(point, Prefill, 0).error().kind == K::Overflow);
}

}  // namespace

void use_values() {
  use_errors();
  use_words();
  use_cache_types();
  use_dimensions();
  use_precision();
  use_capture_shapes();
}

void use_manifests() {
  const Manifest manifest = must(Manifest::parse(R"({
    "version": 1, "label": "frozen", "batch": 2, "block_tokens": 16,
    "identity": {"weights": "w", "engine": "e", "adapter": "a", "extra": {"rope_theta": "500000"},
                 "topology": {"tensor": {"size": 2, "rank": 1}}},
    "storage": {"kv_storage": "f16", "cache_type_k": "q8_0"},
    "tensors": [
      {"name": "key", "role": "key", "dtype": "f32", "shape": ["batch", "prefix_tokens", 32], "window": 5},
      {"name": "late", "role": "state", "dtype": "i32", "shape": [2], "presence": {"prefix_at_least": 9}},
      {"name": "spare", "role": "state", "dtype": "u8", "shape": [4], "presence": "optional"},
      {"name": "value", "role": "value", "dtype": "f32", "shape": ["batch", "prefix_tokens", 32]}]})"));
  const Digest& id = manifest.id();
  CHECK(to_hex(id) == "e3a89310e6dffeac789e56be8938fa12c22f532932ce5c2dd462573ff0a04b5b");
  CHECK(manifest.label() == "frozen" && manifest.batch() == 2 && manifest.block_tokens() == 16);
  CHECK(must(Manifest::parse(manifest.to_json())) == manifest);
  CHECK(fails(Manifest::parse("{}"), ErrorCode::InvalidArgument));

  const ManifestIdentity& identity = manifest.identity();
  CHECK(identity.weights == "w" && identity.engine == "e" && identity.adapter == "a");
  CHECK(identity.precision == ServePrecision() && identity.extra.at("rope_theta") == "500000");
  CHECK(manifest.precision() == identity.precision);
  CHECK(identity.topology.at("tensor") == TopologyPlace{.size = 2, .rank = 1});
  const ManifestStorage& storage = manifest.storage();
  CHECK(storage.kv_storage == KvStorage::F16 && storage.cache_type_k == CacheQuantType::Q8_0);
  CHECK(!storage.cache_type_v && !storage.transform && storage.max_error == 0);

  const std::vector<TensorSpec>& tensors = manifest.tensors();
  const TensorSpec& key = tensors.at(0);
  CHECK(key.name == "key" && key.role == Role::Key && key.dtype == DType::F32 && key.window == 5);
  CHECK(key.shape.at(1) == StateTensorDimension::prefix_tokens() && key.storage.type == CacheQuantType::Q8_0);
  CHECK(tensors.at(1).due_at_tokens == 9 && tensors.at(2).optional);
  const TensorStorage& value = tensors.at(must(manifest.find_tensor("value"))).storage;
  CHECK(value.type == CacheQuantType::F16 && value.allows_overflow && !value.transform &&
        value.max_error == 0);
  CHECK(manifest.shape(0, 10) == Shape{2, 4, 32} && !manifest.find_tensor("valve"));
  const PayloadSize size = must(manifest.size(10));
  CHECK(size.raw_bytes == 4 * 256 + 8 + 4 + 10 * 256 && size.stored_bytes == 4 * 68 + 8 + 4 + 10 * 128);
  CHECK(must(manifest.peak_size({.batch = 2, .prompt_tokens = 7, .max_predictions = 4})) == size);

  std::string json = manifest.to_json();
  const Manifest other = must(Manifest::parse(json.replace(json.find("500000"), 1, "6")));
  const std::vector<ManifestDifference> differences = diff(manifest, other);
  CHECK(differences.size() == 1 && differences[0].field == "identity.extra.rope_theta");
  CHECK(differences[0].left == R"("500000")" && differences[0].right == R"("600000")");
  CHECK(hashes_apart(manifest, other));
}
