#include <cstring>
#include <numeric>
#include <random>

#include "client/fixture.h"
#include "statecache/llama.h"

namespace statecache::test {
namespace {

using llama::Translator;
using State = std::vector<std::byte>;

// Writes states by the format's description, apart from the translator's own writer.
struct Engine {
  bool is_slot_file = true;
  bool has_full = true;
  uint32_t window = 0;
  bool has_recurrent = false;
  bool has_mrope = false;
  bool is_transposed = false;
  bool has_values = true;
  uint32_t streams = 1;
  uint32_t stream = 0;
  int32_t type = 1;  // f16
  uint32_t version = 2;
  uint32_t rotation = 0;
  std::vector<uint32_t> checkpoints;
  const Engine* draft = nullptr;
  uint32_t draft_lag = 0;

  static constexpr uint32_t kValues = 34;

  template <class Number>
  static void add(State& state, std::initializer_list<Number> numbers) {
    const auto bytes = std::as_bytes(std::span(numbers));
    state.insert(state.end(), bytes.begin(), bytes.end());
  }

  void add_attention(State& state, const std::vector<uint32_t>& positions) const {
    add<uint32_t>(state, {streams});
    state.resize(state.size() + 4 * size_t{stream});
    add(state, {static_cast<uint32_t>(positions.size())});
    const Prompt prompt = make_prompt(std::ranges::max(positions) + 1);
    for (const uint32_t position : positions) {
      add<uint32_t>(state, {position, 1});
      if (has_mrope) {
        add(state, {position, position});
      }
      if (has_mrope && version > 2) {
        add(state, {prompt.tokens.front()[position]});
      }
      add(state, {stream});
    }
    add<uint32_t>(state, {is_transposed ? 1U : 0U, 2});
    if (version > 3) {
      add(state, {rotation, rotation});
    }
    for (uint32_t run = 0; run < (has_values ? 4 : 2); ++run) {
      const bool by_value = is_transposed && run >= 2;
      add(state, {type});
      by_value ? add<uint32_t>(state, {2, kValues}) : add<uint64_t>(state, {2 * uint64_t{kValues}});
      for (size_t at = 0; at < positions.size() * kValues; ++at) {
        const size_t cell = by_value ? at % positions.size() : at / kValues;
        const size_t value = by_value ? at / positions.size() : at % kValues;
        add(state, {static_cast<uint16_t>(0x3000 + run * 97 + positions[cell] * 37 + value)});
      }
    }
    state.resize(state.size() + 4 * size_t{streams - stream - 1});
  }

  void add_context(State& state, uint32_t length, const std::vector<uint32_t>& window_positions,
                   bool is_partial = false) const {
    if (has_full && !is_partial) {
      add_attention(state, last(length, length));
    }
    if (window > 0) {
      add_attention(state, window_positions);
    }
    if (has_recurrent) {
      add<uint32_t>(state, {1, length - 1, 0, 0, 5});
      add<uint32_t>(state, {0, 8, 0, length, 7, 0, 8, 0, length, 9});  // two layers' r
      add<uint32_t>(state, {0, 0, 0, 0, 0, 0});                        // and their s, which is empty
    }
  }

  static void add_sized_buffer(State& state, const Engine* engine, uint32_t length, bool is_partial) {
    State buffer;
    if (engine != nullptr) {
      add<uint32_t>(buffer, {0xaf143cd8, 0});
      engine->add_context(buffer, length, engine->window_at(length), is_partial);
    }
    add<uint64_t>(state, {buffer.size()});
    state.insert(state.end(), buffer.begin(), buffer.end());
  }

  void add_tokens(State& state, uint32_t length) const {
    add<uint32_t>(state, {0x67677371, version});
    version > 2 ? add<uint32_t>(state, {length + 4, UINT32_MAX, 1, length}) : add(state, {length});
    const Prompt prompt = make_prompt(length);
    for (const uint32_t token : prompt.tokens.front()) {
      add(state, {token});
    }
    state.resize(state.size() + (version > 2 ? 4 : 0));  // no media
  }

  State save(uint32_t length, const std::vector<uint32_t>& window_positions) const {
    State state;
    is_slot_file ? add_tokens(state, length) : add<uint32_t>(state, {0xaf143cd8, stream});
    add_context(state, length, window_positions);
    if (!checkpoints.empty()) {
      add<uint32_t>(state, {0x504b4353, 1, static_cast<uint32_t>(checkpoints.size())});
    }
    for (const uint32_t checkpoint : checkpoints) {
      add<uint32_t>(state, {checkpoint, 0, checkpoint - 1, checkpoint - 1});
      add_sized_buffer(state, this, checkpoint, true);
      add_sized_buffer(state, draft, checkpoint, true);
      add<uint64_t>(state, {0});
    }
    if (draft != nullptr) {
      add<uint32_t>(state, {0x54464453, 1});
      add_sized_buffer(state, draft, length - draft_lag, false);
      add<uint64_t>(state, {0});
    }
    return state;
  }
  State save(uint32_t length) const { return save(length, window_at(length)); }

  std::vector<uint32_t> window_at(uint32_t length) const { return last(length, window + 3 - version); }

  static std::vector<uint32_t> last(uint32_t length, uint32_t count) {
    std::vector<uint32_t> positions(std::min(length, count));
    std::iota(positions.begin(), positions.end(), length - positions.size());
    return positions;
  }

  llama::TranslatorOptions options() const {
    return {.weights = "w",
            .build = "b",
            .sliding_window = window,
            .draft_sliding_window = draft == nullptr ? 0 : draft->window};
  }
  Translator translator() const { return must(Translator::learn(save(5), options())); }
};

class Llama : public ::testing::Test {
 protected:
  void put(const Translator& translator, const State& state) {
    const llama::Sequence sequence = must(translator.split(state));
    must(client_.put(translator.manifest(), make_prompt(sequence.length), sequence.sources));
  }
  State get(const Translator& translator, uint64_t max_tokens) {
    const Prompt prompt = make_prompt(1000);
    const Hit hit = must(client_.lookup(translator.manifest(), prompt, {.max_tokens = max_tokens}));
    State state(hit.tokens() == 0 ? 0 : translator.state_bytes(hit.tokens()));
    if (!state.empty()) {
      must(translator.join(hit, prompt, state));
    }
    return state;
  }

  Daemon daemon_;
  Client client_ = daemon_.client();
};

TEST_F(Llama, EveryArrangementComesBackByteForByte) {
  for (Engine engine : std::vector<Engine>{{},
                                           {.is_slot_file = false},
                                           {.is_transposed = true, .streams = 3},
                                           {.has_values = false},
                                           {.type = 8},
                                           {.window = 8},
                                           {.has_full = false, .has_recurrent = true},
                                           {.has_recurrent = true, .has_mrope = true},
                                           {.window = 8, .has_recurrent = true, .is_transposed = true}}) {
    for (engine.version = 2; engine.version <= 4; ++engine.version) {
      daemon_.admin("clear --all");
      const Translator translator = engine.translator();
      EXPECT_EQ(translator.needs_checkpoints(), engine.window > 0 || engine.has_recurrent);
      put(translator, engine.save(300));
      EXPECT_TRUE(get(translator, 300) == engine.save(300)) << translator.manifest().to_json();
      EXPECT_TRUE(get(translator, 77) == (translator.needs_checkpoints() ? State() : engine.save(77)));
    }
  }
}

TEST_F(Llama, TheServersCheckpointsAreStoredToo) {
  const Engine dense{.version = 4};
  const Engine hybrid{.window = 4, .has_recurrent = true, .version = 4};
  for (const Engine& plain : std::vector<Engine>{{.window = 8, .is_transposed = true, .version = 4},
                                                 {.has_full = false, .has_recurrent = true, .version = 4},
                                                 {.has_recurrent = true, .has_mrope = true, .version = 4},
                                                 {.has_recurrent = true, .version = 4, .draft = &dense},
                                                 {.window = 8, .version = 4, .draft = &hybrid}}) {
    daemon_.admin("clear --all");
    Engine engine = plain;
    engine.checkpoints = {40, 96};
    const Translator translator = plain.translator();
    const State state = engine.save(120);
    const llama::Outline outline = must(translator.outline(state));
    EXPECT_EQ(outline.lengths, (std::vector<uint64_t>{40, 96, 120}));
    uint64_t stored = 0;
    for (const uint64_t length : outline.lengths) {
      const llama::Sequence sequence =
          must(translator.split_at(state, length, std::exchange(stored, length)));
      must(client_.put(translator.manifest(), Prompt(sequence.tokens), sequence.sources));
      EXPECT_TRUE(get(translator, length + 5) == plain.save(length)) << length;
    }
    EXPECT_FALSE(translator.split_at(state, 60));
    EXPECT_FALSE(translator.split_at(state, 121));
  }
}

TEST_F(Llama, ADraftModelThatLagsShortensThePut) {
  const Engine draft{.type = 30, .version = 4};
  const Engine engine{.version = 4, .draft = &draft};
  put(engine.translator(), Engine{.version = 4, .draft = &draft, .draft_lag = 2}.save(50));
  EXPECT_TRUE(get(engine.translator(), 50) == engine.save(48));
  const Engine hybrid{
      .has_recurrent = true, .version = 4, .checkpoints = {2}, .draft = &draft, .draft_lag = 2};
  EXPECT_EQ(must(hybrid.translator().outline(hybrid.save(50))).lengths, std::vector<uint64_t>{2});
}

TEST(LlamaState, RotatedRowsHaveAManifestOfTheirOwn) {
  EXPECT_NE((Engine{.type = 8, .version = 4}.translator().manifest().id()),
            (Engine{.type = 8, .version = 4, .rotation = 64}.translator().manifest().id()));
}

TEST(LlamaState, MediaIsRefused) {
  const Engine engine{.version = 4};
  State state = engine.save(3);
  state[4 * (6 + 3)] = std::byte{1};
  EXPECT_TRUE(fails(engine.translator().split(state), ErrorCode::InvalidArgument, "it has media"));
}

TEST_F(Llama, ServersWithOtherStreamsOrTranspositionShareRows) {
  const Engine writer{.is_transposed = true, .streams = 4, .stream = 2};
  const Engine reader{.is_slot_file = false};
  put(writer.translator(), writer.save(40));
  EXPECT_TRUE(get(reader.translator(), 33) == reader.save(33));
}

TEST_F(Llama, AWrappedWindowIsSortedAndItsEarlierRowsServeEarlierLengths) {
  for (const bool is_transposed : {false, true}) {
    daemon_.admin("clear --all");
    const Engine engine{.window = 8, .is_transposed = is_transposed};
    std::vector<uint32_t> positions = Engine::last(100, 20);
    positions.push_back(3);  // a cell that nothing has overwritten yet
    std::ranges::shuffle(positions, std::mt19937(1));
    put(engine.translator(), engine.save(100, positions));
    EXPECT_TRUE(get(engine.translator(), 100) == engine.save(100));
    EXPECT_TRUE(get(engine.translator(), 89) == engine.save(89));
    EXPECT_TRUE(get(engine.translator(), 88).empty());
  }
}

TEST_F(Llama, RestoredRowsAreLeftOutOfTheNextPut) {
  const Engine engine;
  llama::TranslatorOptions options = engine.options();
  options.cache_type_k = CacheQuantType::Q8_0;
  const Translator translator = must(Translator::learn(engine.save(5), options));
  const State state = engine.save(50);
  const llama::Sequence sequence = must(translator.split(state, 40));
  EXPECT_TRUE(
      fails(client_.put(translator.manifest(), make_prompt(50), sequence.sources), ErrorCode::MissingPrefix));
  put(translator, engine.save(40));
  EXPECT_EQ(must(client_.put(translator.manifest(), make_prompt(50), sequence.sources)).reused_tokens, 40);
}

TEST_F(Llama, NanAndInfinityAreNeitherSplitNorJoined) {
  // Each state ends with its last row, but for the recurrent one's two empty runs.
  const std::tuple<Engine, size_t, uint16_t> cases[] = {
      {{}, 2, 0x7e00},
      {{.is_transposed = true}, 2, 0xfc00},
      {{.window = 8}, 2, 0x7e00},
      {{.type = 30}, 2, 0x7fc0},
      {{.type = 8}, 34, 0x7e00},  // the scale of a block of q8_0
      {{.has_full = false, .has_recurrent = true}, 26, 0x7fc0}};
  for (const auto& [engine, bytes_from_end, bits] : cases) {
    daemon_.admin("clear --all");
    const Translator translator = engine.translator();
    State state = engine.save(20);
    const llama::Sequence sequence = must(translator.split(state));
    std::memcpy(&state[state.size() - bytes_from_end], &bits, sizeof bits);
    EXPECT_TRUE(fails(translator.split(state), ErrorCode::InvalidArgument, "NaN or infinity"));

    // The sources point into the state, and the plain API takes any bits.
    must(client_.put(translator.manifest(), make_prompt(20), sequence.sources));
    const Hit hit = must(client_.lookup(translator.manifest(), make_prompt(21)));
    EXPECT_TRUE(
        fails(translator.join(hit, make_prompt(21), state), ErrorCode::InvalidArgument, "NaN or infinity"));
  }
}

TEST(LlamaState, QuantizedCodesMayLookLikeNan) {
  const Engine engine{.type = 8};
  State state = engine.save(20);
  std::fill(state.end() - 32, state.end(), std::byte{0xff});
  EXPECT_TRUE(engine.translator().split(state));
}

TEST(LlamaState, WhatCannotBeAccountedForIsRefused) {
  const Engine engine{.window = 8, .has_recurrent = true};
  const Translator translator = engine.translator();
  const auto refused = [&](const State& state, std::string_view cause) {
    return fails(translator.split(state), ErrorCode::InvalidArgument, cause);
  };
  const State whole = engine.save(12);
  for (size_t size = 0; size < whole.size(); ++size) {
    ASSERT_FALSE(translator.split(std::span(whole).first(size))) << size;
  }
  State changed = whole;
  changed.push_back({});
  EXPECT_TRUE(refused(changed, "refused at byte"));
  changed = whole;
  changed[4] = std::byte{5};
  EXPECT_TRUE(
      fails(Translator::learn(changed, engine.options()), ErrorCode::InvalidArgument, "version is 5"));
  EXPECT_TRUE(refused(engine.save(12, {3, 4, 5, 6, 7, 9, 10, 11}), "last 3 of 12 positions in its window"));
  EXPECT_TRUE(refused(engine.save(12, {3, 4, 5, 6, 7, 8, 9, 10, 11, 11}), "position 11 twice"));
  EXPECT_TRUE(refused(engine.save(12, {2, 3, 4, 5, 6, 7, 8, 9, 10}), "different positions"));
  EXPECT_TRUE(
      refused(Engine{.window = 8, .has_recurrent = true, .type = 30}.save(12), "other layers, types"));
  EXPECT_TRUE(fails(Translator::learn(whole, {.weights = "w", .build = "b"}), ErrorCode::InvalidArgument,
                    "window isn't known"));
}

TEST(LlamaState, ViewsOfADamagedStateStayWithinIt) {
  const Engine draft{.version = 4};
  const Engine engine{.window = 8,
                      .has_recurrent = true,
                      .is_transposed = true,
                      .version = 4,
                      .checkpoints = {1},
                      .draft = &draft};
  const Translator translator = engine.translator();
  std::mt19937 random(2);
  int refusals = 0;
  for (int round = 0; round < 2000; ++round) {
    State state = engine.save(2);
    state[random() % state.size()] = static_cast<std::byte>(random());
    (void)Translator::learn(state, engine.options());
    const auto sequence = translator.split_at(state, 1 + round % 2);
    refusals += sequence ? 0 : 1;
    for (const TensorSource& source : sequence ? sequence->sources : std::vector<TensorSource>()) {
      const auto bytes =
          std::reduce(source.shape.begin(), source.shape.end(), size_of(source.dtype), std::multiplies());
      ASSERT_LE(static_cast<const std::byte*>(source.data) + bytes, state.data() + state.size());
    }
  }
  EXPECT_GT(refusals, 100);
}

}  // namespace
}  // namespace statecache::test
