#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "manifest/limits.h"
#include "model/support.h"

namespace statecache::test {
namespace {

constexpr std::string_view kExample = R"({
  "version": 1,
  "label": "example hybrid",
  "identity": {
    "weights": "sha256:9f2c",
    "engine": "transformers",
    "adapter": "sha256:77aa",
    "precision": {"policy": {"tier": "nvfp4", "caps": ["w8a8_decode"], "engine": [
      {"match": "lm_head", "weight": "bf16", "activation": "bf16"}]}},
    "topology": {"tensor": {"size": 2, "rank": 0}},
    "extra": {"rope_theta": "500000"}
  },
  "batch": 1,
  "block_tokens": 256,
  "storage": {"kv_storage": "exact", "cache_type_k": "q8_0", "cache_type_v": "q4_0"},
  "tensors": [
    {"name": "layers.{layer}.key", "layers": [3, 7], "role": "key", "dtype": "bf16",
     "shape": ["batch", {"fixed": 8}, "prefix_tokens", {"fixed": 128}]},
    {"name": "layers.{layer}.value", "layers": [3, 7], "role": "value", "dtype": "bf16",
     "shape": ["batch", 8, "prefix_tokens", 128]},
    {"name": "layers.{layer}.recurrent", "layers": 3, "role": "state", "dtype": "f32",
     "shape": ["batch", 48, 128, 128]},
    {"name": "pooled", "role": "rows", "dtype": "bf16", "store": "q8_0",
     "shape": ["batch", {"prefix_tokens_div": 4}, 512]},
    {"name": "pending", "role": "state", "dtype": "bf16",
     "shape": ["batch", {"prefix_tokens_rem": 4}, 1024]},
    {"name": "position_delta", "role": "state", "dtype": "i32", "shape": ["scalar"]}
  ]
})";

// Replaces the first `from` in the example. `expected` is part of an error, or a field of a diff.
struct Edit {
  std::string from;
  std::string to;
  std::string expected;
};

Result<Manifest> edited(std::string_view from, std::string_view to) {
  std::string json(kExample);
  return Manifest::parse(json.replace(json.find(from), from.size(), to));
}

Manifest example() {
  return must(Manifest::parse(kExample));
}

std::vector<std::string> names_of(const Manifest& manifest) {
  std::vector<std::string> names;
  for (const TensorSpec& tensor : manifest.tensors()) {
    names.push_back(tensor.name);
  }
  return names;
}

TEST(Manifest, ReadsEveryField) {
  const Manifest manifest = example();
  EXPECT_EQ(manifest.label(), "example hybrid");
  const ManifestIdentity& identity = manifest.identity();
  EXPECT_EQ(identity.weights, "sha256:9f2c");
  EXPECT_EQ(identity.engine, "transformers");
  EXPECT_EQ(identity.adapter, "sha256:77aa");
  EXPECT_EQ(identity.topology.at("tensor"), (TopologyPlace{2, 0}));
  EXPECT_EQ(identity.extra.at("rope_theta"), "500000");
  EXPECT_EQ(manifest.precision().formats_for("lm_head"), LinearFormats{});
  EXPECT_EQ(manifest.storage(),
            (ManifestStorage{KvStorage::Exact, CacheQuantType::Q8_0, CacheQuantType::Q4_0}));
  EXPECT_THAT(
      names_of(manifest),
      ElementsAre("layers.0.recurrent", "layers.1.recurrent", "layers.2.recurrent", "layers.3.key",
                  "layers.3.value", "layers.7.key", "layers.7.value", "pending", "pooled", "position_delta"));
}

TEST(Manifest, HasDefaults) {
  const Manifest manifest = manifest_of(tensor_json("k", "key", "f64", R"("prefix_tokens")"));
  EXPECT_EQ(manifest.batch(), 1U);
  EXPECT_EQ(manifest.block_tokens(), 256U);
  EXPECT_EQ(manifest.precision(), ServePrecision());
  EXPECT_EQ(manifest.tensors()[0].storage, TensorStorage{});
}

TEST(Manifest, OrdersAndFindsTensorsByNumber) {
  const Manifest manifest =
      manifest_of(tensor_json("l{layer}.s", "state", "u8", "1", R"(, "layers": [10, 2, 1])") + "," +
                  tensor_json("l02.s", "state", "u8", "1") + "," + tensor_json("l", "state", "u8", "1"));
  EXPECT_THAT(names_of(manifest), ElementsAre("l", "l1.s", "l02.s", "l2.s", "l10.s"));
  for (uint32_t i = 0; i < manifest.tensors().size(); ++i) {
    EXPECT_EQ(must(manifest.find_tensor(manifest.tensors()[i].name)), i);
  }
  EXPECT_EQ(message_of(example().find_tensor("layers.7.kye")),
            "the manifest has no tensor 'layers.7.kye'; did you mean 'layers.7.key'?");
  EXPECT_THAT(message_of(example().find_tensor("Pooled")), HasSubstr("did you mean 'pooled'?"));
  EXPECT_THAT(message_of(example().find_tensor("zzz")), HasSubstr("'position_delta'"));
}

TEST(Manifest, AppliesTheFirstStorageRuleThatIsSet) {
  const auto stored = [](const char* role, const char* dtype, const char* own, const std::string& storage) {
    return manifest_of(tensor_json("t", role, dtype, R"("prefix_tokens")", own),
                       R"("storage": {)" + storage + "},")
        .tensors()[0]
        .storage;
  };
  const std::string all = R"("kv_storage": "f16", "cache_type_k": "q8_0", "cache_type_v": "q4_0")";
  const TensorStorage rounded{CacheQuantType::F16, true};
  EXPECT_EQ(stored("key", "f32", R"(, "store": "Iq4Nl")", all), TensorStorage{CacheQuantType::Iq4Nl});
  EXPECT_EQ(stored("key", "f32", R"(, "store": "exact")", all), TensorStorage{});
  EXPECT_EQ(stored("key", "f32", "", all), TensorStorage{CacheQuantType::Q8_0});
  EXPECT_EQ(stored("value", "f32", "", all), TensorStorage{CacheQuantType::Q4_0});
  EXPECT_EQ(stored("rows", "f32", "", all), rounded);
  EXPECT_EQ(stored("value", "f64", "", R"("kv_storage": "f16", "cache_type_k": "q8_0")"), rounded);
  EXPECT_EQ(stored("rows", "f32", "", R"("cache_type_k": "q8_0")"), TensorStorage{});
  EXPECT_EQ(stored("state", "f32", "", all), TensorStorage{});
  EXPECT_EQ(stored("state", "f32", R"(, "store": "f16")", all), TensorStorage{CacheQuantType::F16});
  EXPECT_EQ(stored("key", "u8", "", all), TensorStorage{});
  EXPECT_EQ(stored("rows", "i64", "", all), TensorStorage{});
}

TEST(Manifest, ReadsFilesAsPeopleSaveThem) {
  std::string crlf = "\xEF\xBB\xBF\r\n";
  std::string utf16 = "\xFF\xFE";
  for (const char character : kExample) {
    crlf += character == '\n' ? std::string("\r\n\r\n") : std::string(1, character);
    utf16 += {character, '\0'};
  }
  EXPECT_EQ(must(Manifest::parse(crlf)), example());
  EXPECT_EQ(must(Manifest::parse(utf16)), example());
}

TEST(Manifest, ShippedExamplesParse) {
  for (const std::string name : {"dense", "hybrid", "sliding-window", "pooled"}) {
    std::ostringstream content;
    content << std::ifstream(std::filesystem::path(STATECACHE_CONFIG_DIR) / (name + ".json")).rdbuf();
    const Manifest manifest = must(Manifest::parse(content.str()));
    EXPECT_GT(must(manifest.size(1000)).stored_bytes, 0U) << name;
    if (name == "dense") {
      EXPECT_EQ(must(manifest.size(8192)), (PayloadSize{1 << 30, 1 << 30}));
    }
  }
}

// Every store is keyed by ids: if this changes, they all go cold.
TEST(ManifestId, IsPinned) {
  EXPECT_EQ(to_hex(example().id()), "b767a77532d27f66d4c6d6d99771b297ad4adb00430dc5bcb15f4cd8cc0a077b");
}

TEST(ManifestId, IgnoresSpelling) {
  const std::vector<Edit> edits = {
      {"example hybrid", "another label"},
      {R"("batch": 1,)", ""},
      {R"("block_tokens": 256,)", ""},
      {R"("kv_storage": "exact",)", ""},
      {"[3, 7]", "[7, 3]"},
      {R"("layers": 3)", R"("layers": [2, 0, 1])"},
      {R"({"fixed": 8})", "8"},
      {R"({"fixed": 8})", R"({"Fixed": 8})"},
      {R"("role": "key", "dtype": "bf16")", R"("dtype": "BF16", "role": "Key")"},
      {R"("role": "key")", R"("role": "key", "store": "Q8_0", "window": null)"},
      {R"("dtype": "f32")", R"("dtype": "f32", "store": "EXACT", "presence": "Required")"},
      {R"("dtype": "i32")", R"("dtype": "i32", "store": "exact")"},
      {R"("prefix_tokens")", R"("PREFIX_TOKENS")"},
      {"nvfp4", "NVFP4"},
      {R"("weight": "bf16")", R"("weight": "BF16")"},
      {"transformers", R"(\u0074ransformers)"},
      {R"({"tensor":)", R"({"pipeline": {"size": 1, "rank": 0}, "Tensor":)"},
  };
  for (const Edit& edit : edits) {
    const Manifest other = must(edited(edit.from, edit.to));
    EXPECT_EQ(other, example()) << edit.to;
    EXPECT_EQ(std::hash<Manifest>()(other), std::hash<Manifest>()(example()));
    EXPECT_TRUE(diff(other, example()).empty()) << edit.to;
  }
  EXPECT_EQ(must(edited(R"(["w8a8_decode"])", R"(["a", "b"])")),
            must(edited(R"(["w8a8_decode"])", R"(["b", "a"])")));
  const std::string a = tensor_json("a", "key", "f16", R"("prefix_tokens")");
  const std::string b = tensor_json("b", "state", "f16", "1");
  EXPECT_EQ(manifest_of(a + "," + b), manifest_of(b + "," + a, R"("storage": {"cache_type_k": null},)"));
  EXPECT_EQ(manifest_of(a), must(Manifest::parse(R"({"tensors": [)" + a + R"(], "version": 1, "identity": {
      "weights": "w", "adapter": null, "precision": "Declared", "topology": {}, "extra": {}}})")));
  EXPECT_EQ(manifest_of(tensor_json("s{layer}", "state", "f16", "1", R"(, "layers": 1)")),
            manifest_of(tensor_json("s0", "state", "f16", "1")));
}

TEST(ManifestId, FollowsEveryChangeOfMeaning) {
  const std::vector<Edit> edits = {
      {"9f2c", "9F2C", "identity.weights"},
      {"transformers", "vllm", "identity.engine"},
      {R"("adapter": "sha256:77aa",)", "", "identity.adapter"},
      {"nvfp4", "declared", "identity.precision.policy.tier"},
      {"w8a8_decode", "W8A8_decode", "identity.precision.policy.caps"},
      {"lm_head", "lm_*", "identity.precision.policy.engine[0]"},
      {R"("weight": "bf16")", R"("weight": "fp8/g64")", "identity.precision.policy.engine[0]"},
      {R"("activation": "bf16")", R"("activation": "fp8/g64")", "identity.precision.policy.engine[0]"},
      {R"("bf16"}])", R"("bf16"}, {"match": "*", "weight": "f16", "activation": "f16"}])",
       "identity.precision.policy.engine[1]"},
      {R"("rank": 0)", R"("rank": 1)", "identity.topology.tensor.rank"},
      {R"("size": 2)", R"("size": 4)", "identity.topology.tensor.size"},
      {R"("tensor":)", R"("expert":)", "identity.topology.expert"},
      {"500000", "50000", "identity.extra.rope_theta"},
      {R"(theta": "5)", R"(theta5": ")", "identity.extra.rope_theta"},
      {R"("batch": 1)", R"("batch": 2)", "batch"},
      {" 256", " 128", "block_tokens"},
      {R"("exact")", R"("f16")", "storage.kv_storage"},
      {"q8_0", "q5_0", "storage.cache_type_k"},
      {"q4_0", "q4_1", "storage.cache_type_v"},
      {"[3, 7]", "[3]", "tensors[layers.7.key]"},
      {R"("pooled")", R"("Pooled")", "tensors[Pooled]"},
      {R"("rows")", R"("value")", "tensors[pooled].role"},
      {R"("i32")", R"("u32")", "tensors[position_delta].dtype"},
      {R"("scalar")", "1", "tensors[position_delta].shape"},
      {R"(_div": 4)", R"(_div": 8)", "tensors[pooled].shape"},
      {R"(_rem": 4)", R"(_div": 4)", "tensors[pending].shape"},
      {"48, 128", "128, 48", "tensors[layers.0.recurrent].shape"},
      {R"("store": "q8_0",)", "", "tensors[pooled].store"},
      {R"("role": "key")", R"("role": "key", "store": "exact")", "tensors[layers.3.key].store"},
      {R"("role": "key")", R"("role": "key", "window": 4)", "tensors[layers.3.key].window"},
      {R"("i32")", R"("i32", "presence": "optional")", "tensors[position_delta].presence"},
      {R"("i32")", R"("i32", "presence": {"prefix_at_least": 4})", "tensors[position_delta].presence"},
  };
  std::set<Digest> ids = {example().id()};
  for (const Edit& edit : edits) {
    SCOPED_TRACE(edit.from + " -> " + edit.to);
    const Manifest other = must(edited(edit.from, edit.to));
    EXPECT_TRUE(ids.insert(other.id()).second);
    EXPECT_EQ(diff(example(), other).at(0).field, edit.expected);
    const Manifest again = must(Manifest::parse(other.to_json()));
    EXPECT_EQ(again, other);
    EXPECT_EQ(again.label(), other.label());
    EXPECT_EQ(again.tensors(), other.tensors());
  }
}

TEST(ManifestId, TellsCloseMeaningsApart) {
  const auto with_precision = [](const std::string& precision) {
    return must(Manifest::parse(R"({"version": 1, "identity": {"weights": "w", "precision": )" + precision +
                                R"(}, "tensors": [)" + tensor_json("s", "state", "f16", "1") + "]}"));
  };
  EXPECT_NE(with_precision(R"("declared")"), with_precision(R"({"policy": {"tier": "declared"}})"));
  const std::string a = R"({"match": "a*", "weight": "f16", "activation": "f16"})";
  const std::string b = R"({"match": "*b", "weight": "f32", "activation": "f16"})";
  EXPECT_NE(with_precision(R"({"policy": {"engine": [)" + a + "," + b + "]}}"),
            with_precision(R"({"policy": {"engine": [)" + b + "," + a + "]}}"));

  // They differ on overflow.
  const std::string storage = R"("storage": {"kv_storage": "f16"},)";
  const Manifest rounded = manifest_of(tensor_json("k", "key", "f32", R"("prefix_tokens")"), storage);
  const Manifest typed =
      manifest_of(tensor_json("k", "key", "f32", R"("prefix_tokens")", R"(, "store": "f16")"), storage);
  EXPECT_NE(rounded, typed);
  EXPECT_THAT(diff(rounded, typed), ElementsAre(ManifestDifference{"tensors[k].store", "", R"("f16")"}));
}

TEST(ManifestDiff, ShowsThePrecisionEntryAndKeepsTextPrintable) {
  EXPECT_THAT(
      diff(example(), must(edited(R"("weight": "bf16")", R"("weight": "nvfp4/g16")"))),
      ElementsAre(ManifestDifference{"identity.precision.policy.engine[0]",
                                     R"({"activation":"bf16","match":"lm_head","weight":"bf16"})",
                                     R"({"activation":"bf16","match":"lm_head","weight":"nvfp4/g16"})"}));
  EXPECT_EQ(diff(example(), must(edited("transformers", R"(a\u202eb)"))).at(0).right, R"("a\u202eb")");
}

TEST(ManifestErrors, NameThePlaceAndTheNearestWord) {
  const std::vector<Edit> edits = {
      {R"("version": 1,)", "", "version: this required field is missing"},
      {R"("version": 1)", R"("version": "1")", "version: expected the number 1, not the string '1'"},
      {R"("version": 1)", R"("version": 0)", "version: expected the number 1, not 0"},
      {R"("version")", R"("Version")", "did you mean 'version'?"},
      {"block_tokens", "block_token", "did you mean 'block_tokens'?"},
      {R"("weights": "sha256:9f2c",)", "", "identity.weights: this required field is missing"},
      {"sha256:9f2c", "", "identity.weights: the string can't be empty"},
      {"sha256:9f2c", std::string(4097, 'a'), "identity.weights: the string has 4097 bytes"},
      {"adapter", "adaptor", "identity: unknown field 'adaptor'"},
      {"nvfp4", "nvfp8", "identity.precision.policy.tier: unknown tier 'nvfp8'"},
      {R"("w8a8_decode")", R"("a", "a")", "caps[1]: duplicate capability 'a'"},
      {R"("weight": "bf16")", R"("weight": "fp8/tokn")", "did you mean 'fp8/token'?"},
      {R"(, "activation": "bf16")", "", "engine[0].activation: this required field is missing"},
      {R"("bf16"}])", R"("bf16"}, {"match": "lm_head", "weight": "f16", "activation": "f16"}])",
       "identity.precision.policy.engine[1].match: duplicate glob 'lm_head'"},
      {R"("tensor":)", R"("tensors":)", "identity.topology: unknown topology axis 'tensors'"},
      {R"("tensor":)", R"("Tensor": {"size": 1, "rank": 0}, "tensor":)", "duplicate axis 'tensor'"},
      {R"("rank": 0)", R"("rank": 2)",
       "identity.topology.tensor.rank: expected an integer from 0 to 1, not 2"},
      {R"("500000")", "500000", "identity.extra.rope_theta: expected a string, not 500000"},
      {R"("batch": 1)", R"("batch": 0)", "batch: expected a positive integer up to 1024, not 0"},
      {R"("batch": 1)", R"("batch": 1.5)", "not 1.5"},
      {R"("batch": 1)", R"("batch": true)", "not true"},
      {R"("batch": 1)", R"("batch": 1, "batch": 1)", "duplicate key 'batch'"},
      {R"("role": "value")", R"("role": "value", "role": "key")", "tensors[1]: duplicate key 'role'"},
      {" 256", " 65537", "block_tokens: expected a positive integer up to 65536"},
      {" 256", " 1e999", "invalid JSON at line 14"},
      {"256,", "256,,", "invalid JSON at line 14, column 23"},
      {" 256", std::string(40, '['), "nests deeper than 32 levels"},
      {R"("exact")", R"("q8_0")", "storage.kv_storage: unknown KV storage 'q8_0' (expected exact or f16)"},
      {"q4_0", "iq4nll", "did you mean 'iq4_nl'?"},
      {R"("store": "q8_0")", R"("store": "exakt")", "did you mean 'exact'?"},
      {R"("rows")", R"("row")", "tensors[3].role (tensor 'pooled'): unknown role 'row'"},
      {R"("f32")", R"("fp32")", "did you mean 'f32'?"},
      {R"("prefix_tokens")", R"("prefix_token")", "did you mean 'prefix_tokens'?"},
      {R"({"fixed": 8})", R"({"fixed": 0})",
       "tensors[0].shape[1].fixed (tensor 'layers.{layer}.key'): expected a positive"},
      {R"({"fixed": 8})", "-8", "not -8"},
      {R"({"fixed": 8})", "4294967304", "not 4294967304"},
      {R"({"fixed": 8})", R"("fixed")", "fixed needs a number"},
      {R"({"fixed": 8})", R"({"batch": 8})", "batch takes no number"},
      {R"({"fixed": 8})", R"({"fixed": 8, "batch": 1})", "expected an axis"},
      {R"(_div": 4)", R"(_div": 0)", "expected a positive integer"},
      {R"(_rem": 4)", R"(_rem": -1)", "expected a positive integer"},
      {R"({"fixed": 8})", R"("scalar")", "scalar is valid only as a shape's sole entry"},
      {R"(["scalar"])", "[]", "a shape needs an axis"},
      {R"(["scalar"])", "[1, 1, 1, 1, 1, 1, 1, 1, 1]", "9 entries; the limit is 8"},
      {R"(["scalar"])", "[2147483647, 2147483647, 2147483647]", "the size overflows"},
      {R"("prefix_tokens")", "4", "exactly one prefix_tokens or prefix_tokens_div axis, not 0"},
      {R"({"fixed": 8})", R"({"prefix_tokens_div": 2})", "axis, not 2"},
      {R"({"fixed": 8})", R"({"prefix_tokens_rem": 2})", "needs the role state"},
      {R"("i32")", R"("i32", "store": "f32")", "integer tensors are stored exact"},
      {R"("i32")", R"("i32", "window": 4)", "a window applies only to the roles"},
      {R"("rows")", R"("rows", "window": 4)", "a window applies only to a prefix_tokens axis"},
      {R"("role": "key")", R"("role": "key", "window": 0)", "expected a positive integer"},
      {R"("rows")", R"("rows", "presence": "optional")", "presence applies only to the role state"},
      {R"("i32")", R"("i32", "presence": "optinal")", "did you mean 'optional'?"},
      {R"("i32")", R"("i32", "presence": {"prefix_at_least": 0})", "expected a positive integer"},
      {"[3, 7]", "[3, 3]", "duplicate layer 3"},
      {"[3, 7]", "[]", "the list can't be empty"},
      {R"("layers": 3)", R"("layers": 0)", "expected a positive integer up to 4096"},
      {R"("layers": 3)", R"("layers": 4096)", "the limit of 4096 tensors"},
      {R"("layers": 3,)", "", "a name with {layer} needs the field layers"},
      {R"("rows")", R"("rows", "layers": 1)", "layers applies only to a name with {layer}"},
      {"pooled", "layers.7.key", "duplicate tensor name 'layers.7.key', also in tensors[0]"},
      {"pooled", "", "a name can't be empty"},
      {"pooled", "__metadata__", "safetensors files reserve this name"},
      {"pooled", std::string(257, 'a'), "has 257 bytes; the limit is 256"},
      {"pooled", R"(a\u001b[2J)", R"('a\x1b[2J' holds a control character)"},
  };
  for (const Edit& edit : edits) {
    EXPECT_THAT(message_of(edited(edit.from, edit.to)), HasSubstr(edit.expected)) << edit.to;
  }
  EXPECT_THAT(message_of(Manifest::parse(manifest_json(""))), HasSubstr("at least one tensor"));
  EXPECT_THAT(message_of(Manifest::parse("[]")), HasSubstr("expected an object, not a list"));
  EXPECT_THAT(message_of(Manifest::parse(std::string(kExample) + "{}")), HasSubstr("invalid JSON"));
  EXPECT_THAT(message_of(Manifest::parse(std::string(kExample) + std::string(model::kMaxManifestBytes, ' '))),
              HasSubstr("the limit is 4194304"));
}

TEST(ManifestErrors, ANewerVersionComesBeforeItsUnknownFields) {
  const Error error = edited(R"("version": 1)", R"("added_later": 1, "version": 2)").error();
  EXPECT_EQ(error.code, ErrorCode::VersionMismatch);
  EXPECT_THAT(error.message, HasSubstr("version 2, which is newer"));
}

TEST(ManifestErrors, EveryCutOffFileIsRefused) {
  for (size_t length = 0; length < kExample.size(); ++length) {
    ASSERT_THAT(message_of(Manifest::parse(kExample.substr(0, length))), HasSubstr("invalid JSON at line"));
  }
}

}  // namespace
}  // namespace statecache::test
