// The daemon against a plain in-memory model, over random puts, lookups, reads and reopenings.
#include <filesystem>
#include <random>
#include <set>

#include "client/fixture.h"

namespace statecache::test {
namespace {

constexpr uint64_t kMaxTokens = 44;

constexpr std::string_view kRows = R"(
    {"name": "key", "role": "key", "dtype": "f16", "shape": ["batch", 2, "prefix_tokens", 4]},
    {"name": "pooled", "role": "rows", "dtype": "f32", "shape": ["batch", {"prefix_tokens_div": 3}, 2]})";
constexpr std::string_view kWindows = R"(
    {"name": "near.key", "role": "key", "dtype": "bf16", "window": 4, "shape": ["batch", "prefix_tokens", 2]},
    {"name": "near.value", "role": "value", "dtype": "u8", "window": 4, "shape": ["prefix_tokens", "batch"]},
    {"name": "far", "role": "rows", "dtype": "f64", "window": 13, "shape": ["batch", "prefix_tokens"]})";
constexpr std::string_view kPending = R"(
    {"name": "pending", "role": "state", "dtype": "f32", "shape": ["batch", {"prefix_tokens_rem": 3}, 2]})";
constexpr std::string_view kState = R"(
    {"name": "recurrent", "role": "state", "dtype": "f32", "shape": ["batch", 5]},
    {"name": "late", "role": "state", "dtype": "i32", "presence": {"prefix_at_least": 10}, "shape": ["scalar"]})";

std::vector<Manifest> all_roles() {
  const auto with = [](const std::vector<std::string_view>& parts, int batch) {
    std::string tensors;
    for (const std::string_view part : parts) {
      tensors += fmt::format("{}{}", tensors.empty() ? "" : ",", part);
    }
    return manifest_of(tensors, fmt::format(R"("block_tokens": 8, "batch": {},)", batch));
  };
  return {with({kRows}, 1),  with({kRows, kWindows}, 1), with({kRows, kPending}, 1),
          with({kState}, 1), with({kWindows}, 2),        with({kRows, kWindows, kPending, kState}, 2)};
}

// One put, as the model remembers it.
struct Stored {
  size_t place = 0;  // its namespace and manifest
  Prompt prompt;
  uint64_t extra_window_rows = 0;
  bool has_checkpoint = false;

  uint64_t first_window_row(uint32_t window) const {
    return prompt.length() - std::min(prompt.length(), window - 1 + extra_window_rows);
  }
};

uint64_t common_tokens(const Prompt& a, const Prompt& b) {
  const auto mark_at = [](const Prompt& prompt, uint64_t position) {
    const auto found = std::ranges::find(prompt.marks, position, &MediaMark::position);
    return found == prompt.marks.end() ? MediaMark{} : *found;
  };
  uint64_t length = 0;
  while (a.salt == b.salt && length < std::min(a.length(), b.length()) &&
         a.tokens[0][length] == b.tokens[0][length] && a.tokens.back()[length] == b.tokens.back()[length] &&
         mark_at(a, length) == mark_at(b, length)) {
    ++length;
  }
  return length;
}

// What is stored of one prompt.
class Holdings {
 public:
  Holdings(const std::vector<Stored>& puts, size_t place, const Manifest& manifest, const Prompt& prompt)
      : manifest_(manifest), prompt_(prompt) {
    for (const Stored& put : puts) {
      if (put.place == place) {
        related_.emplace_back(&put, common_tokens(put.prompt, prompt));
        reach_ = std::max(reach_, related_.back().second);
      }
    }
  }

  uint64_t reach() const { return reach_; }

  // Of a state tensor, at that prefix length; of any other, of the token at that position.
  bool has(const TensorSpec& tensor, uint64_t at) const {
    return std::ranges::any_of(related_, [&](const auto& related) {
      const Stored& put = *related.first;
      if (tensor.role == Role::State) {
        return put.has_checkpoint && put.prompt.length() == at && related.second == at;
      }
      return at < related.second && (tensor.window == 0 || at >= put.first_window_row(tensor.window));
    });
  }

  uint64_t hit(uint64_t max_tokens, uint32_t align) const {
    uint64_t length = std::min(max_tokens, reach_);
    while (length > 0 &&
           (length % align != 0 || model::outside_marks(prompt_, length) != length || !supplies(length))) {
      --length;
    }
    return length;
  }

 private:
  bool supplies(uint64_t length) const {
    for (uint32_t index = 0; index < manifest_.tensors().size(); ++index) {
      const TensorSpec& tensor = manifest_.tensors()[index];
      const model::Range rows = model::rows_of_hit(manifest_, index, length);
      if (tensor.role == Role::State && !rows.empty() && !has(tensor, length)) {
        return false;
      }
      for (uint64_t row = rows.begin; tensor.window > 0 && row < rows.end; ++row) {
        if (!has(tensor, row)) {
          return false;
        }
      }
    }
    return true;
  }

  const Manifest& manifest_;
  const Prompt& prompt_;
  std::vector<std::pair<const Stored*, uint64_t>> related_;
  uint64_t reach_ = 0;
};

class Oracle : public ::testing::TestWithParam<int> {
 protected:
  uint64_t below(uint64_t bound) { return random_() % bound; }
  const Manifest& manifest_at(size_t place) const { return manifests_[place % manifests_.size()]; }
  const Client& client_at(size_t place) const { return clients_[place / manifests_.size()]; }

  // Mostly a cut or a continuation of an earlier prompt, from few tokens so that prompts meet by chance too.
  Prompt random_prompt(size_t place) {
    Prompt prompt;
    prompt.tokens.resize(manifest_at(place).batch());
    prompt.salt = below(8) == 0 ? "salt" : "";
    for (int tries = 0; tries < 30 && !puts_.empty() && prompt.length() == 0; ++tries) {
      const Stored& earlier = puts_[below(puts_.size())];
      prompt = earlier.place == place ? earlier.prompt : prompt;
    }
    const uint64_t kept = below(3) == 0 ? prompt.length() : below(prompt.length() + 1);
    const uint64_t length = kept > 0 && below(3) == 0 ? kept : std::min(kMaxTokens, kept + 1 + below(20));
    for (auto& sequence : prompt.tokens) {
      sequence.resize(kept);
      while (sequence.size() < length) {
        sequence.push_back(static_cast<uint32_t>(below(2)));
      }
    }
    std::erase_if(prompt.marks, [&](const MediaMark& mark) { return mark.position + mark.length > kept; });
    if (length > kept && below(5) == 0) {
      prompt.marks.push_back({kept, 1 + below(length - kept), below(2) == 0 ? "cat" : "dog"});
    }
    return prompt;
  }

  Tensors tensors_of(const Stored& put) const {
    const Manifest& manifest = manifest_at(put.place);
    const uint64_t length = put.prompt.length();
    Tensors tensors;
    for (const TensorSpec& tensor : manifest.tensors()) {
      if (tensor.role != Role::State) {
        const model::Range tokens{tensor.window > 0 ? put.first_window_row(tensor.window) : 0, length};
        tensors.push_back(
            make_rows(manifest, put.prompt, length, tensor.name, model::rows_of(tensor, tokens)));
      } else if (put.has_checkpoint && length >= tensor.due_at_tokens) {
        tensors.push_back(make_rows(manifest, put.prompt, length, tensor.name, {}));
      }
    }
    return tensors;
  }

  uint64_t missing_bytes(const Stored& put, const Holdings& held) const {
    const Manifest& manifest = manifest_at(put.place);
    const uint64_t length = put.prompt.length();
    uint64_t bytes = 0;
    for (uint32_t index = 0; index < manifest.tensors().size(); ++index) {
      const TensorSpec& tensor = manifest.tensors()[index];
      const uint64_t row_bytes = must(model::row_values(manifest, index, length)) * size_of(tensor.dtype);
      if (tensor.role == Role::State) {
        bytes +=
            put.has_checkpoint && length >= tensor.due_at_tokens && !held.has(tensor, length) ? row_bytes : 0;
        continue;
      }
      for (uint64_t at = tensor.window > 0 ? put.first_window_row(tensor.window) : 0; at < length; ++at) {
        bytes += held.has(tensor, at) ? 0 : model::rows_of(tensor, {at, at + 1}).size() * row_bytes;
      }
    }
    return bytes;
  }

  Stored random_put(size_t place) {
    return {place, random_prompt(place), below(3) == 0 ? below(30) : 0, below(4) > 0};
  }

  void put_one(size_t place) {
    const Stored put = random_put(place);
    const Holdings held(puts_, place, manifest_at(place), put.prompt);
    const PutResult result =
        must(client_at(place).put(manifest_at(place), put.prompt, sources_of(tensors_of(put))));
    EXPECT_EQ(result.reused_tokens, held.reach());
    EXPECT_EQ(result.sent_bytes, missing_bytes(put, held));
    EXPECT_EQ(result.stored_bytes, result.sent_bytes);
    puts_.push_back(put);
  }

  // Both are planned before either commits. They share whole window rows, so that the order can't matter.
  void race_two(size_t place) {
    Stored first = random_put(place);
    first.extra_window_rows = kMaxTokens;
    Stored second = first;
    const uint64_t shared = model::outside_marks(first.prompt, below(first.prompt.length() + 1));
    second.prompt = branch(first.prompt, shared, shared + 1 + below(10), static_cast<uint32_t>(random_()));
    std::erase_if(second.prompt.marks, [&](const MediaMark& mark) { return mark.position >= shared; });
    second.extra_window_rows = second.prompt.length();
    first.extra_window_rows = first.prompt.length();
    std::vector<Put> open;
    for (const Stored& put : {first, second}) {
      const Tensors tensors = tensors_of(put);
      std::vector<TensorOffer> offers;
      for (const Tensor& tensor : tensors) {
        offers.push_back({tensor.name, 0});
      }
      open.push_back(must(client_at(place).begin_put(manifest_at(place), put.prompt, offers)));
      must(open.back().write(sources_of(tensors)));
      puts_.push_back(put);
    }
    must(open[0].commit());
    must(open[1].commit());
  }

  void look_up(size_t place) {
    const Manifest& manifest = manifest_at(place);
    const Prompt prompt = random_prompt(place);
    const LookupOptions options{.max_tokens = below(3) == 0 ? below(kMaxTokens) : UINT64_MAX,
                                .align = static_cast<uint32_t>(below(4) == 0 ? 1 + below(5) : 1)};
    const Holdings held(puts_, place, manifest, prompt);
    const Hit hit = must(client_at(place).lookup(manifest, prompt, options));
    ASSERT_EQ(hit.tokens(), held.hit(options.max_tokens, options.align));
    EXPECT_EQ(hit.match().matched_tokens, model::outside_marks(prompt, held.reach()));
    if (hit.tokens() > 0) {
      ++hits_;
      const Tensors expected = make_state(manifest, prompt, hit.tokens());
      EXPECT_EQ(must(read_like(hit, expected)), expected);
    }
  }

  void reopen() {
    const uint64_t how = below(3);
    if (how == 0) {
      EXPECT_EQ(daemon_.stop().status, 0);
    } else {
      daemon_.kill();
    }
    if (how == 2) {
      std::filesystem::remove_all(daemon_.data_dir() + "/index");
    }
    daemon_.start();
  }

  std::mt19937_64 random_{static_cast<uint64_t>(GetParam())};
  Daemon daemon_;
  const std::vector<Manifest> manifests_ = all_roles();
  const std::vector<Client> clients_ = {
      daemon_.client(),
      Client({.address = daemon_.socket(), .namespace_name = "other", .lookup_timeout = kPatience})};
  std::vector<Stored> puts_;
  int hits_ = 0;
};

TEST_P(Oracle, AgreesWithTheStore) {
  for (int step = 0; step < 1500 && !HasFailure(); ++step) {
    SCOPED_TRACE(step);
    const size_t place = below(manifests_.size()) + (below(6) == 0 ? manifests_.size() : 0);
    const uint64_t choice = below(200);
    if (choice == 0) {
      reopen();
    } else if (choice < 10) {
      race_two(place);
    } else if (choice < 60) {
      put_one(place);
    } else {
      look_up(place);
    }
  }
  EXPECT_GT(hits_, 300);
}

INSTANTIATE_TEST_SUITE_P(Seeds, Oracle, ::testing::Range(1, 5));

}  // namespace
}  // namespace statecache::test
