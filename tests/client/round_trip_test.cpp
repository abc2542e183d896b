// What a put stores, a read gives back: through the real daemon, on both transports.
#include <algorithm>
#include <cmath>
#include <future>
#include <map>
#include <numeric>

#include "client/fixture.h"

namespace statecache::test {
namespace {

ON_EACH_TRANSPORT(Reads);
ON_EACH_TRANSPORT(Puts);

Manifest all_roles() {
  return manifest_of(R"(
      {"name": "key", "role": "key", "dtype": "bf16", "shape": ["batch", 2, "prefix_tokens", 8]},
      {"name": "value", "role": "value", "dtype": "f64", "shape": ["prefix_tokens", "batch", 3]},
      {"name": "sliding", "role": "key", "dtype": "f32", "window": 20, "shape": ["batch", 5, "prefix_tokens"]},
      {"name": "pooled", "role": "rows", "dtype": "u8", "shape": ["batch", {"prefix_tokens_div": 3}, 7]},
      {"name": "pending", "role": "state", "dtype": "f16", "shape": ["batch", {"prefix_tokens_rem": 3}, 7]},
      {"name": "recurrent", "role": "state", "dtype": "f32", "shape": ["batch", 3, 111, 113]},
      {"name": "delta", "role": "state", "dtype": "i64", "shape": ["scalar"]})",
                     R"("block_tokens": 16, "batch": 2,)");
}

// 16 tensors of 2 KiB a token: enough for several threads, pieces and frames.
Manifest wide_rows() {
  return manifest_of(R"({"name": "key.{layer}", "layers": 16, "role": "key", "dtype": "f16",
                         "shape": ["batch", 8, "prefix_tokens", 128]})",
                     "");
}

float largest_difference(const Tensor& left, const Tensor& right) {
  const std::vector<float> a = left.floats();
  const std::vector<float> b = right.floats();
  float largest = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    largest = std::isnan(a[i] - b[i]) ? INFINITY : std::max(largest, std::abs(a[i] - b[i]));
  }
  return largest;
}

TEST_P(Reads, EndAtTheTokenWherePromptsPart) {
  const Prompt prompt = make_prompt(100);
  EXPECT_EQ(must(client_.probe(dense(), prompt)).reason, StopReason::UnknownManifest);
  must(put_state(client_, dense(), prompt));
  for (const uint64_t shared : {1, 16, 37, 100}) {
    EXPECT_TRUE(restores(client_, dense(), branch(prompt, shared, 120), shared));
  }
  const Match limited = must(client_.probe(dense(), prompt, {.max_tokens = 99}));
  EXPECT_EQ(limited, (Match{99, 100, StopReason::Complete, limited.prefix_id}));
  EXPECT_EQ(must(client_.probe(dense(), prompt, {.align = 24})).tokens, 96);

  const Hit miss = must(client_.lookup(dense(), make_prompt(100, 7)));
  EXPECT_EQ(miss.tokens(), 0);
  EXPECT_FALSE(miss.has_tensor("key.0"));
  EXPECT_TRUE(fails(read_like(miss, make_state(dense(), prompt)), ErrorCode::InvalidArgument, "miss"));
}

TEST_P(Reads, GiveEveryRoleAtEachCheckpoint) {
  const Manifest manifest = all_roles();
  const Prompt prompt = make_prompt(80);
  for (const uint64_t tokens : {2, 33, 70}) {
    must(put_state(client_, manifest, make_prompt(tokens)));
    EXPECT_TRUE(restores(client_, manifest, prompt, tokens));
  }
  const Prompt other = branch(prompt, 50, 80);
  EXPECT_TRUE(restores(client_, manifest, other, 33));
  EXPECT_EQ(must(client_.probe(manifest, other)).matched_tokens, 50);
}

TEST_P(Reads, KnowWhichStateTheHitLacks) {
  const Manifest manifest = manifest_of(R"(
      {"name": "always", "role": "state", "dtype": "i32", "shape": [4]},
      {"name": "late", "role": "state", "dtype": "u32", "shape": [4], "presence": {"prefix_at_least": 10}},
      {"name": "maybe", "role": "state", "dtype": "f32", "shape": [4], "presence": "optional"},
      {"name": "rest", "role": "state", "dtype": "f32", "shape": [{"prefix_tokens_rem": 4}]})");
  const Prompt prompt = make_prompt(8);
  const Tensors state = make_state(manifest, prompt);
  must(client_.put(manifest, prompt, sources_of({state[0]})));

  const Hit hit = must(client_.lookup(manifest, prompt));
  EXPECT_FALSE(hit.has_tensor("late"));
  EXPECT_FALSE(hit.has_tensor("maybe"));
  EXPECT_TRUE(hit.has_tensor("rest"));
  const Tensors present = {state[0], state[2]};
  EXPECT_EQ(must(read_like(hit, present)), present);
  EXPECT_TRUE(fails(read_like(hit, state), ErrorCode::InvalidArgument, "'maybe' isn't in this hit"));
}

TEST_P(Reads, DecodeEveryCacheType) {
  // The values span 16, so each bound is a little over the type's largest rounding error on that span.
  const std::map<std::string, float> bounds = {{"f32", 0},     {"f16", 0},     {"bf16", 0},
                                               {"q8_0", 0.04}, {"q5_1", 0.28}, {"q5_0", 0.52},
                                               {"q4_1", 0.56}, {"q4_0", 1.02}, {"iq4_nl", 1.5}};
  const Prompt prompt = make_prompt(40);
  for (const auto& [type, bound] : bounds) {
    SCOPED_TRACE(type);
    // Neither row is whole groups, and the state's takes several pieces.
    const Manifest manifest = manifest_of(fmt::format(
        R"({{"name": "key", "role": "key", "dtype": "f16", "store": "{0}", "shape": [3, "prefix_tokens", 25]}},
           {{"name": "state", "role": "state", "dtype": "f32", "store": "{0}", "shape": [7, 10001]}})",
        type));
    const Tensors state = make_state(manifest, prompt);
    EXPECT_EQ(must(client_.put(manifest, prompt, sources_of(state))).stored_bytes,
              must(manifest.size(40)).stored_bytes);
    const Hit hit = must(client_.lookup(manifest, prompt));
    for (const Tensor& tensor : state) {
      for (const Tensor& like : {tensor, tensor.as(DType::F64)}) {
        const float difference = largest_difference(must(read_like(hit, {like}))[0], tensor);
        EXPECT_LE(difference, bound);
        EXPECT_EQ(difference > 0, bound > 0);
      }
    }
  }
}

TEST_P(Reads, ConvertToAnyFloatDtype) {
  const Prompt prompt = make_prompt(40);
  must(put_state(client_, dense(), prompt));
  const Tensors state = make_state(dense(), prompt);
  const Tensors converted = {state[0].as(DType::F64), state[1].as(DType::F32), state[2].as(DType::BF16),
                             state[3]};
  EXPECT_EQ(must(read_like(must(client_.lookup(dense(), prompt)), converted)), converted);
}

TEST_P(Reads, TakeARangeOfSomeTensors) {
  const Manifest manifest = all_roles();
  const Prompt prompt = make_prompt(70);
  must(put_state(client_, manifest, prompt));
  const Hit hit = must(client_.lookup(manifest, prompt));
  const auto rows = [&](const char* name, model::Range range) {
    return make_rows(manifest, prompt, 70, name, range);
  };

  const Tensors middle = {rows("value", {5, 55}), rows("pooled", {1, 18}), rows("sliding", {51, 55}),
                          rows("delta", {})};
  EXPECT_EQ(must(read_like(hit, middle, {.begin_token = 5, .end_token = 55})), middle);
  const Tensors none = {rows("sliding", {})};
  EXPECT_EQ(must(read_like(hit, none, {.end_token = 30})), none);

  Tensors whole = blank({rows("key", {0, 70})});
  TensorBuffer buffer = whole[0].buffer();
  buffer.first_row = 0;
  must(hit.read({&buffer, 1}, {.begin_token = 21}));
  must(hit.read({&buffer, 1}, {.end_token = 21}));
  EXPECT_EQ(whole[0], rows("key", {0, 70}));
}

TEST_P(Reads, GoOnOverManyBatches) {
  const Prompt prompt = make_prompt(16 * 70 + 3);
  must(put_state(client_, dense(), prompt));
  EXPECT_TRUE(restores(client_, dense(), prompt, prompt.length()));
}

TEST_P(Reads, AnnounceCompleteTensorsInOrder) {
  const Prompt prompt = make_prompt(300);
  Tensors state = make_state(wide_rows(), prompt);
  must(client_.put(wide_rows(), prompt, sources_of(state)));
  std::ranges::reverse(state);
  const Hit hit = must(client_.lookup(wide_rows(), prompt));
  std::vector<size_t> in_order(state.size());
  std::iota(in_order.begin(), in_order.end(), 0);

  for (const uint32_t threads : {1, 3}) {
    EXPECT_EQ(must(read_like(hit, state, {.threads = threads})), state);
    Tensors tensors = blank(state);
    std::vector<size_t> announced;
    const auto on_tensor = [&](size_t index) {
      EXPECT_EQ(tensors[index], state[index]);
      EXPECT_TRUE(threads > 1 || index > 0 || tensors.back() != state.back())
          << "the first waited for the last";
      announced.push_back(index);
    };
    must(hit.read(buffers_of(tensors), {.threads = threads, .on_tensor = on_tensor}));
    EXPECT_EQ(announced, in_order);
    const auto throwing = [](size_t) { throw std::runtime_error("no room"); };
    EXPECT_TRUE(fails(read_like(hit, state, {.threads = threads, .on_tensor = throwing}), ErrorCode::Internal,
                      "no room"));
  }
}

TEST_P(Reads, PassOnStoredSegmentsCutToTheHit) {
  const Manifest manifest = manifest_of(R"(
      {"name": "exact", "role": "rows", "dtype": "f32", "shape": ["prefix_tokens", 64]},
      {"name": "small", "role": "rows", "dtype": "f32", "store": "q8_0", "shape": ["prefix_tokens", 64]})");
  const Prompt prompt = make_prompt(40);
  must(put_state(client_, manifest, prompt));
  const Hit hit = must(client_.lookup(manifest, branch(prompt, 21, 40)));

  std::map<std::string_view, uint64_t> bytes;
  const std::string names[] = {"exact", "small"};
  must(hit.read_stored(names, [&](const StoredSegment& segment) {
    bytes[segment.tensor] += segment.bytes.size();
    if (segment.tensor == "small") {
      EXPECT_EQ(segment.type, CacheQuantType(CacheQuantType::Q8_0));
      return;
    }
    const model::Range rows{segment.first_row, segment.first_row + segment.rows};
    EXPECT_FALSE(segment.type);
    EXPECT_TRUE(std::ranges::equal(segment.bytes, make_rows(manifest, prompt, 21, "exact", rows).bytes));
  }));
  EXPECT_EQ(bytes["exact"], 21 * 64 * 4);
  EXPECT_EQ(bytes["small"], 21 * 2 * 34);
}

TEST_P(Reads, ShareOneLeaseAmongRanks) {
  const std::vector<Manifest> ranks = {dense(), manifest_of(kDenseTensors, R"("block_tokens": 10,)")};
  const Prompt prompt = make_prompt(60);
  must(put_state(client_, ranks[0], prompt));
  must(put_state(client_, ranks[1], make_prompt(45)));
  Hit hit = must(client_.lookup(ranks, prompt, {.align = 4}));
  ASSERT_EQ(hit.tokens(), 44);
  const Tensors state = make_state(ranks[1], prompt, 44);
  EXPECT_EQ(must(read_like(hit, state, {.part = 1})), state);
  EXPECT_TRUE(fails(read_like(hit, state, {.part = 2}), ErrorCode::InvalidArgument, "part is 2"));

  const Client worker = new_client();
  must(worker.attach(hit.lease_id(), ranks[0])).release();
  const Hit attached = must(worker.attach(hit.lease_id(), ranks[1]));
  EXPECT_EQ(attached.tokens(), 44);
  EXPECT_EQ(must(read_like(attached, state)), state);

  const Client stranger({.address = address(), .namespace_name = "other"});
  EXPECT_TRUE(fails(stranger.attach(hit.lease_id(), ranks[0]), ErrorCode::LeaseGone));
  EXPECT_EQ(must(stranger.probe(ranks[0], prompt)).tokens, 0);

  hit.release();
  EXPECT_TRUE(fails(read_like(hit, state), ErrorCode::LeaseGone));
  EXPECT_TRUE(eventually([&] { return fails(read_like(attached, state), ErrorCode::LeaseGone); }));
}

TEST_P(Reads, OutliveTheirClient) {
  const Prompt prompt = make_prompt(20);
  must(put_state(client_, dense(), prompt));
  const Hit hit = must(new_client().lookup(dense(), prompt));
  EXPECT_EQ(must(read_like(hit, make_state(dense(), prompt))), make_state(dense(), prompt));
}

TEST_P(Puts, SendOnlyWhatIsMissing) {
  const Prompt first = make_prompt(50);
  const Prompt second = branch(first, 37, 90);
  const auto sending = [](uint64_t tokens, uint64_t reused) {
    return PutResult{tokens, reused, (tokens - reused) * kDenseTokenBytes,
                     (tokens - reused) * kDenseTokenBytes};
  };
  EXPECT_EQ(must(put_state(client_, dense(), first)), sending(50, 0));
  EXPECT_EQ(must(put_state(client_, dense(), first)), sending(50, 50));
  EXPECT_EQ(must(put_state(client_, dense(), second, {.sync = true})), sending(90, 37));
  EXPECT_TRUE(restores(client_, dense(), first, 50));
  EXPECT_TRUE(restores(client_, dense(), second, 90));
}

TEST_P(Puts, TakeASuffixOnlyAfterItsPrefix) {
  const Manifest manifest = dense();
  const Prompt prompt = make_prompt(50);
  Tensors suffix;
  for (const TensorSpec& spec : manifest.tensors()) {
    suffix.push_back(make_rows(manifest, prompt, 50, spec.name, {30, 50}));
  }
  must(put_state(client_, manifest, make_prompt(29)));
  EXPECT_TRUE(fails(client_.put(manifest, prompt, sources_of(suffix)), ErrorCode::MissingPrefix, "key.0"));
  must(put_state(client_, manifest, make_prompt(30)));
  EXPECT_EQ(must(client_.put(manifest, prompt, sources_of(suffix))).reused_tokens, 30);
  EXPECT_TRUE(restores(client_, manifest, prompt, 50));
}

TEST_P(Puts, GoInStepsInAnyOrder) {
  const Manifest manifest = dense();
  const Prompt prompt = make_prompt(60);
  must(put_state(client_, manifest, make_prompt(10)));
  const std::vector<TensorOffer> offers = {{"value.1"}, {"key.0"}, {"value.0"}, {"key.1"}};
  Put put = must(new_client().begin_put(manifest, prompt, offers));
  ASSERT_EQ(put.missing().size(), 4);
  EXPECT_EQ(put.missing()[0], (MissingRows{"key.0", 10, 60}));

  for (const model::Range rows : {model::Range{41, 60}, {0, 20}, {25, 45}, {20, 25}}) {
    for (const TensorOffer& offer : offers) {
      const Tensor tensor = make_rows(manifest, prompt, 60, offer.name, rows);
      TensorSource source = tensor.source();
      source.first_row = rows.begin;
      must(put.write({&source, 1}));
    }
  }
  EXPECT_EQ(must(client_.probe(manifest, prompt)).tokens, 10);
  EXPECT_EQ(must(put.commit()).sent_bytes, 50 * kDenseTokenBytes);
  EXPECT_TRUE(fails(put.commit(), ErrorCode::LeaseGone, "committed"));
  EXPECT_TRUE(restores(client_, manifest, prompt, 60));
}

TEST_P(Puts, StoreNothingUnlessComplete) {
  const Prompt prompt = make_prompt(40);
  const Tensors state = make_state(dense(), prompt);
  const std::vector<TensorSource> sources = sources_of(state);
  const std::vector<TensorOffer> offers = {{"key.0"}, {"key.1"}, {"value.0"}, {"value.1"}};
  EXPECT_TRUE(fails(client_.put(dense(), prompt, std::span(sources).first(3)), ErrorCode::InvalidArgument,
                    "value.1"));
  must(must(client_.begin_put(dense(), prompt, offers)).write(sources));

  Put put = must(client_.begin_put(dense(), prompt, offers));
  must(put.write(std::span(sources).first(3)));
  EXPECT_TRUE(fails(put.commit(), ErrorCode::InvalidArgument, "'value.1': rows 0 to 40"));
  EXPECT_TRUE(fails(put.write(sources), ErrorCode::InvalidArgument, "'value.1': rows 0 to 40"));

  Tensors half_checkpoint = make_state(all_roles(), prompt);
  std::erase_if(half_checkpoint, [](const Tensor& tensor) { return tensor.name == "recurrent"; });
  EXPECT_TRUE(fails(client_.put(all_roles(), prompt, sources_of(half_checkpoint)), ErrorCode::InvalidArgument,
                    "recurrent"));

  EXPECT_EQ(must(client_.probe(dense(), prompt)).tokens, 0);
  EXPECT_TRUE(eventually([&] { return daemon_.block_files().empty(); }));
  must(client_.put(dense(), prompt, sources));
}

TEST_P(Puts, KeepSaltsAndMediaApart) {
  Prompt prompt = make_prompt(40);
  prompt.marks = {{20, 10, "one image"}};
  must(put_state(client_, dense(), prompt));
  prompt.marks[0].digest = "another";
  EXPECT_TRUE(restores(client_, dense(), prompt, 20));
  prompt.salt = "tenant";
  EXPECT_EQ(must(client_.probe(dense(), prompt)).tokens, 0);
}

TEST_P(Puts, ComeFromEightClientsAtOnce) {
  const Prompt shared = make_prompt(40);
  for (const bool one_client_object : {false, true}) {
    std::vector<std::future<void>> workers;
    for (uint32_t worker = 0; worker < 8; ++worker) {
      workers.push_back(std::async(std::launch::async, [&, worker] {
        const Client client = one_client_object ? client_ : new_client();
        for (uint32_t round = 0; round < 6; ++round) {
          // Pairs of workers race to store the same prompt.
          const Manifest manifest = round % 2 == 0 ? dense() : all_roles();
          const uint32_t seed = (one_client_object ? 1000 : 2000) + worker / 2 * 10 + round;
          const Prompt prompt = branch(shared, 7 * round, 50 + worker / 2, seed);
          must(put_state(client, manifest, prompt));
          EXPECT_TRUE(restores(client, manifest, prompt, prompt.length()));
        }
      }));
    }
    for (std::future<void>& worker : workers) {
      worker.get();
    }
  }
}

}  // namespace
}  // namespace statecache::test
