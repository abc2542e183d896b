// Strided and paged memory, and views that are wrong.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "client/fixture.h"

namespace statecache::test {
namespace {

// A tensor laid out at random: axes in any order, padded, reversed and paged. It is placed element by
// element, by the formula in tensor_view.h, and the memory between the elements keeps a pattern.
class Scattered {
 public:
  Scattered(const Tensor& tensor, std::optional<size_t> token_axis, std::mt19937& random)
      : tensor_(tensor), token_axis_(token_axis), strides_(tensor.shape.size()) {
    Shape extents = tensor.shape;
    if (token_axis && random() % 2 == 0) {
      page_rows_ = 1 + random() % 20;
      pages_.resize(extents[*token_axis] / page_rows_ + 3);
      std::iota(pages_.begin(), pages_.end(), 0);
      std::ranges::shuffle(pages_, random);
      extents[*token_axis] = page_rows_;
    }
    std::vector<size_t> order(extents.size());
    std::iota(order.rbegin(), order.rend(), 0);
    std::shuffle(order.begin() + static_cast<int>(random() % 2), order.end(), random);
    for (const size_t axis : order) {
      const bool reversed = random() % 6 == 0;
      strides_[axis] = reversed ? -page_stride_ : page_stride_;
      origin_ += reversed ? page_stride_ * static_cast<int64_t>(extents[axis] - 1) : 0;
      page_stride_ *= static_cast<int64_t>(extents[axis] + (random() % 3 == 0 ? 1 : 0));
    }
    memory.assign(
        static_cast<size_t>(page_stride_) * std::max<size_t>(pages_.size(), 1) * size_of(tensor.dtype), 0x5a);
  }

  template <class Memory>
  TensorView<Memory> view() {
    TensorView<Memory> result{tensor_.name, element(0), tensor_.dtype, tensor_.shape, strides_};
    if (page_rows_ > 0) {
      result.paging = Paging{page_rows_, page_stride_, pages_};
    }
    return result;
  }

  void place() {
    const size_t bytes = size_of(tensor_.dtype);
    for (size_t flat = 0; flat < tensor_.bytes.size() / bytes; ++flat) {
      int64_t offset = 0;
      size_t rest = flat;
      for (size_t axis = strides_.size(); axis-- > 0; rest /= tensor_.shape[axis]) {
        size_t index = rest % tensor_.shape[axis];
        if (page_rows_ > 0 && axis == token_axis_) {
          offset += pages_[index / page_rows_] * page_stride_;
          index %= page_rows_;
        }
        offset += static_cast<int64_t>(index) * strides_[axis];
      }
      std::memcpy(element(offset), &tensor_.bytes[flat * bytes], bytes);
    }
  }

  std::string memory;

 private:
  char* element(int64_t offset) {
    return &memory[static_cast<size_t>(origin_ + offset) * size_of(tensor_.dtype)];
  }

  const Tensor& tensor_;
  std::optional<size_t> token_axis_;
  std::vector<int64_t> strides_;
  int64_t origin_ = 0;
  int64_t page_stride_ = 1;
  uint32_t page_rows_ = 0;
  std::vector<uint32_t> pages_;
};

TEST(Views, OfAnyLayoutGiveAndTakeTheSameState) {
  const Daemon daemon;
  const Client client = daemon.client();
  const Manifest manifest = manifest_of(R"(
      {"name": "a", "role": "key", "dtype": "f16", "shape": ["batch", 3, "prefix_tokens", 8]},
      {"name": "b", "role": "value", "dtype": "f64", "shape": [2, 3, "prefix_tokens"]},
      {"name": "c", "role": "rows", "dtype": "u8", "shape": [{"prefix_tokens_div": 2}, 2, 5]},
      {"name": "d", "role": "key", "dtype": "f32", "window": 9, "shape": ["prefix_tokens"]},
      {"name": "e", "role": "state", "dtype": "f64", "shape": [3, 77, 73]})");
  for (uint32_t seed = 1; seed <= 30; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Prompt prompt = make_prompt(2 + random() % 60, seed);
    const Tensors state = make_state(manifest, prompt);
    const auto scatter = [&](const Tensor& tensor, size_t index) {
      const TensorSpec& spec = manifest.tensors()[index];
      return Scattered(
          tensor, spec.role == Role::State ? std::nullopt : std::optional(model::token_axis(spec)), random);
    };
    std::vector<Scattered> inputs;
    std::vector<TensorSource> sources;
    inputs.reserve(state.size());
    for (size_t i = 0; i < state.size(); ++i) {
      inputs.push_back(scatter(state[i], i));
      inputs.back().place();
      sources.push_back(inputs.back().view<const void>());
    }
    must(client.put(manifest, prompt, sources));
    EXPECT_TRUE(restores(client, manifest, prompt, prompt.length()));

    const Hit hit = must(client.lookup(manifest, prompt));
    for (size_t i = 0; i < state.size(); ++i) {
      const Tensor tensor = is_float(state[i].dtype) && seed % 2 == 0 ? state[i].as(DType::BF16) : state[i];
      Scattered output = scatter(tensor, i);
      Scattered expected = output;
      expected.place();
      must(hit.read(std::vector{output.view<void>()}));
      EXPECT_TRUE(output.memory == expected.memory) << tensor;
    }
  }
}

TEST(Views, OfALargeReadMayHaveAnyAlignment) {
  const Daemon daemon;
  const Manifest manifest = manifest_of(
      R"({"name": "key", "role": "key", "dtype": "u8", "shape": [8, "prefix_tokens", 1024]})", "");
  const Prompt prompt = make_prompt(1100);
  const Tensor tensor = make_state(manifest, prompt)[0];
  must(daemon.client().put(manifest, prompt, std::vector{tensor.source()}));
  const Hit hit = must(daemon.client().lookup(manifest, prompt));
  for (const size_t shift : {0, 1, 16}) {
    std::string memory(tensor.bytes.size() + 32, 'x');
    std::string expected = memory;
    std::memcpy(&expected[shift], tensor.bytes.data(), tensor.bytes.size());
    must(hit.read(std::vector{TensorBuffer{"key", &memory[shift], DType::U8, tensor.shape}}));
    EXPECT_TRUE(memory == expected) << shift;
  }
}

template <class View>
using Spoilers = std::vector<std::pair<std::string, std::function<void(View&)>>>;

// Each spoils a view of 'key.0' at 40 tokens.
template <class View>
Spoilers<View> common_faults() {
  static const uint32_t pages[] = {0, 1, 4'000'000'000};
  const auto paged = [](uint32_t rows, int64_t stride, size_t count) {
    return [=](View& view) {
      view.strides = {0, 512, 32, 1};
      view.paging = Paging{rows, stride, {pages, count}};
    };
  };
  return {
      {"did you mean 'key.0'", [](View& view) { view.name = "kei.0"; }},
      {"'key.1' is", [](View& view) { view.name = "key.1"; }},
      {"'key.0': its dtype is i32, expected f16", [](View& view) { view.dtype = DType::I32; }},
      {"its dtype is number 99", [](View& view) { view.dtype = static_cast<DType>(99); }},
      {"its rank is 3, expected 4", [](View& view) { view.shape.pop_back(); }},
      {"'key.0': axis 1 of [1, 5, 40, 32] has extent 5, expected 4", [](View& view) { view.shape[1] = 5; }},
      {"axis 2 has extent 18446744073709551615", [](View& view) { view.shape[2] = UINT64_MAX; }},
      {"its data is null", [](View& view) { view.data = nullptr; }},
      {"it has 2 strides, expected 4",
       [](View& view) {
         view.strides = {32, 1};
       }},
      {"axis 1 overflows",
       [](View& view) {
         view.strides = {0, INT64_MIN / 2, 32, 1};
       }},
      {"first_row is", [](View& view) { view.first_row = UINT64_MAX; }},
      {"paging without strides",
       [](View& view) {
         view.paging = Paging{16, 2048, pages};
       }},
      {"page_rows is 0", paged(0, 2048, 3)},
      {"its page table has 2 pages, expected 3", paged(16, 2048, 2)},
      {"overflows at page 4000000000", paged(16, int64_t{1} << 40, 3)},
  };
}

TEST(Views, ThatAreWrongStoreNothing) {
  const Daemon daemon;
  const Client client = daemon.client();
  const Prompt prompt = make_prompt(40);
  const Tensors state = make_state(dense(), prompt);
  auto faults = common_faults<TensorSource>();
  faults.emplace_back("its dtype is f32, expected f16", [](auto& view) { view.dtype = DType::F32; });
  faults.emplace_back("has extent 41, expected at most 40", [](auto& view) { view.shape[2] = 41; });
  faults.emplace_back("expected them to end by row 40", [](auto& view) { view.first_row = 1; });
  faults.emplace_back("its rows end at 39, expected 40", [](auto& view) {
    view.first_row = 0;
    view.shape[2] = 39;
  });
  for (const auto& [message, spoil] : faults) {
    std::vector<TensorSource> sources = sources_of(state);
    spoil(sources[0]);
    EXPECT_TRUE(fails(client.put(dense(), prompt, sources), ErrorCode::InvalidArgument, message)) << message;
  }
  EXPECT_TRUE(fails(client.put(dense(), Prompt(), {}), ErrorCode::InvalidArgument));
  EXPECT_EQ(daemon.stat("stored_bytes"), 0);
}

TEST(Views, ThatAreWrongAreLeftUntouched) {
  const Daemon daemon;
  const Prompt prompt = make_prompt(40);
  const Tensors state = make_state(dense(), prompt);
  must(put_state(daemon.client(), dense(), prompt));
  const Hit hit = must(daemon.client().lookup(dense(), prompt));
  auto faults = common_faults<TensorBuffer>();
  faults.emplace_back("axis 2 has extent 39", [](auto& view) { view.shape[2] = 39; });
  faults.emplace_back("holds rows 1 to 41, expected room for rows 0 to 40",
                      [](auto& view) { view.first_row = 1; });
  faults.emplace_back("axis 1 has stride 0", [](auto& view) { view.strides = {0, 0, 32, 1}; });
  for (const auto& [message, spoil] : faults) {
    Tensors tensors = blank(state);
    std::vector<TensorBuffer> buffers = buffers_of(tensors);
    spoil(buffers[0]);
    EXPECT_TRUE(fails(hit.read(buffers), ErrorCode::InvalidArgument, message)) << message;
    EXPECT_EQ(tensors, blank(state));
  }
  EXPECT_TRUE(fails(read_like(hit, state, {.threads = 257}), ErrorCode::InvalidArgument, "threads is 257"));
  EXPECT_TRUE(fails(read_like(hit, state, {.begin_token = 2, .end_token = 1}), ErrorCode::InvalidArgument,
                    "begin_token"));
  EXPECT_TRUE(
      fails(daemon.client().lookup(dense(), prompt, {.align = 0}), ErrorCode::InvalidArgument, "align"));
  EXPECT_EQ(must(read_like(hit, state)), state);
}

}  // namespace
}  // namespace statecache::test
