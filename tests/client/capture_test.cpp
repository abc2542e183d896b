#include "statecache/capture.h"

#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <random>

#include "client/fixture.h"

namespace statecache::test {
namespace {

using namespace std::chrono_literals;
using ::testing::HasSubstr;

Manifest every_role() {
  return manifest_of(R"(
      {"name": "key", "role": "key", "dtype": "f16", "shape": ["batch", 2, "prefix_tokens", 32]},
      {"name": "near", "role": "value", "window": 9, "dtype": "f32", "shape": ["batch", "prefix_tokens", 2, 8]},
      {"name": "pooled", "role": "rows", "dtype": "bf16", "shape": ["batch", {"prefix_tokens_div": 4}, 8]},
      {"name": "pending", "role": "state", "dtype": "bf16", "shape": ["batch", {"prefix_tokens_rem": 4}, 8]},
      {"name": "recurrent", "role": "state", "dtype": "f32", "shape": ["batch", 4, 4]})");
}

// The rows of tokens [begin, end) alone, and the state at `end`.
Tensors step_of(const Manifest& manifest, const Prompt& prompt, uint64_t begin, uint64_t end) {
  Tensors tensors;
  for (const TensorSpec& spec : manifest.tensors()) {
    const model::Range rows = spec.role == Role::State ? model::Range{} : model::rows_of(spec, {begin, end});
    tensors.push_back(make_rows(manifest, prompt, end, spec.name, rows));
  }
  return tensors;
}

Prompt first(const Prompt& prompt, uint64_t tokens) {
  return branch(prompt, tokens, tokens);
}

class Captures : public ::testing::Test {
 protected:
  Capture open(const Manifest& manifest, uint64_t prompt_tokens, uint64_t stored_tokens = 0) {
    return must(queue_.open(manifest, {1, prompt_tokens, 100}, {.stored_tokens = stored_tokens}));
  }
  static Status step(Capture& capture, const Manifest& manifest, const Prompt& prompt, uint64_t begin,
                     uint64_t end) {
    return capture.step(end, sources_of(step_of(manifest, prompt, begin, end)));
  }
  bool capture_whole(const Prompt& prompt) {
    Capture capture = open(dense(), prompt.length());
    must(step(capture, dense(), prompt, 0, prompt.length()));
    return must(capture.commit(prompt));
  }
  CaptureStats drained() {
    EXPECT_TRUE(queue_.drain(60s));
    return queue_.stats();
  }

  Daemon daemon_{{.arguments = {"--capacity", "16M"}}};
  Client client_ = daemon_.client();
  CaptureQueue queue_{client_};
};

TEST_F(Captures, RandomStepsAndCommitsRestoreBitForBit) {
  const Manifest manifest = every_role();
  std::mt19937_64 random(5);
  for (uint32_t round = 0; round < 30; ++round) {
    const uint64_t prompt_tokens = 1 + random() % 60;
    const Prompt text = make_prompt(prompt_tokens + 40, round + 10);
    Capture capture = open(manifest, prompt_tokens);
    std::vector<uint64_t> committed;
    for (uint64_t done = 0; done < text.length();) {
      const uint64_t end = std::min(done + (random() % 2 == 0 ? 1 : 1 + random() % 30), text.length());
      // An engine gives either the new rows, or its whole cache.
      must(random() % 2 == 0 ? step(capture, manifest, text, done, end)
                             : capture.step(end, sources_of(make_state(manifest, text, end))));
      done = end;
      if (random() % 3 == 0 || done == text.length()) {
        ASSERT_TRUE(must(capture.commit(first(text, done))));
        committed.push_back(done);
      }
    }
    const CaptureStats stats = drained();
    ASSERT_EQ(stats.failed_puts, 0) << stats.last_error;
    EXPECT_EQ(stats.held_bytes, 0);
    for (const uint64_t tokens : committed) {
      EXPECT_TRUE(restores(client_, manifest, first(text, tokens), tokens)) << "round " << round;
    }
  }
}

TEST_F(Captures, RejectedAndUncommittedTokensAreNeverStored) {
  const Prompt guess = make_prompt(26);
  const Prompt truth = branch(guess, 22, 30);
  {
    Capture capture = open(dense(), 20);
    must(step(capture, dense(), guess, 0, 26));
    ASSERT_TRUE(must(capture.commit(first(guess, 22))));
    must(step(capture, dense(), truth, 22, 25));
    ASSERT_TRUE(must(capture.commit(first(truth, 25))));
    must(step(capture, dense(), truth, 25, 30));
  }
  EXPECT_EQ(drained().held_bytes, 0);
  EXPECT_TRUE(restores(client_, dense(), guess, 22));
  EXPECT_TRUE(restores(client_, dense(), truth, 25));
}

TEST_F(Captures, StateFromPastTheCommitIsNoCheckpoint) {
  const Prompt guess = make_prompt(26);
  Capture capture = open(every_role(), 20);
  must(step(capture, every_role(), guess, 0, 26));
  ASSERT_TRUE(must(capture.commit(first(guess, 22))));
  EXPECT_EQ(drained().stored_puts, 1);
  const Match match = must(client_.probe(every_role(), guess));
  EXPECT_EQ(match.tokens, 0);
  EXPECT_EQ(match.matched_tokens, 22);
}

TEST_F(Captures, TheStoredPrefixIsNeitherCopiedNorPutAgain) {
  const Prompt prompt = make_prompt(50);
  Capture capture = open(dense(), 50, 40);
  must(capture.step(50, sources_of(make_state(dense(), prompt))));
  EXPECT_EQ(queue_.stats().held_bytes, 10 * kDenseTokenBytes);
  ASSERT_TRUE(must(capture.commit(prompt)));
  const CaptureStats stats = drained();
  EXPECT_EQ(stats.failed_puts, 1);
  EXPECT_THAT(stats.last_error, HasSubstr("is given from row 40"));
}

TEST_F(Captures, ACommitMustEndWithAWholePage) {
  const Manifest paged = must(Manifest::parse(fmt::format(
      R"({{"version": 1, "identity": {{"weights": "w", "extra": {{"statecache.page_tokens": "16"}}}},
          "tensors": [{}]}})",
      kDenseTensors)));
  const Prompt prompt = make_prompt(40);
  must(put_state(client_, paged, first(prompt, 16)));
  Capture capture = open(paged, 40, 16);
  must(step(capture, paged, prompt, 16, 40));
  EXPECT_TRUE(fails(capture.commit(prompt), ErrorCode::InvalidArgument, "pages cover only 32"));
  ASSERT_TRUE(must(capture.commit(first(prompt, 32))));
  EXPECT_EQ(drained().stored_puts, 1);
  EXPECT_TRUE(restores(client_, paged, prompt, 32));
}

TEST_F(Captures, ABadStepNamesItsCauseAndChangesNothing) {
  const Manifest manifest = every_role();
  const Prompt prompt = make_prompt(200);
  Capture capture = open(manifest, 20);
  must(step(capture, manifest, prompt, 0, 20));
  const auto refusal = [&](uint64_t tokens, const Tensors& tensors) {
    const Status status = capture.step(tokens, sources_of(tensors));
    return status ? "accepted" : status.error().message;
  };
  const auto without = [&](std::string_view name) {
    Tensors tensors = step_of(manifest, prompt, 20, 21);
    std::erase_if(tensors, [&](const Tensor& tensor) { return tensor.name == name; });
    return tensors;
  };
  Tensors wide = step_of(manifest, prompt, 20, 21);
  wide[0].shape[1] = 3;
  EXPECT_THAT(refusal(21, wide), ::testing::AllOf(HasSubstr("'key'"), HasSubstr("axis 1")));
  EXPECT_THAT(refusal(23, step_of(manifest, prompt, 22, 23)), HasSubstr("axis 2"));
  EXPECT_THAT(refusal(21, without("key")), HasSubstr("'key' is missing"));
  EXPECT_THAT(refusal(21, without("recurrent")), HasSubstr("'recurrent' is missing"));
  EXPECT_THAT(refusal(19, step_of(manifest, prompt, 0, 19)), HasSubstr("expected at least 20"));
  EXPECT_THAT(refusal(120, step_of(manifest, prompt, 20, 120)), HasSubstr("prediction"));
  EXPECT_THAT(capture.commit(first(prompt, 21)).error().message, HasSubstr("at most the 20 computed"));

  ASSERT_TRUE(must(capture.commit(first(prompt, 20))));
  must(step(capture, manifest, prompt, 20, 21));
  EXPECT_THAT(capture.commit(branch(prompt, 5, 21)).error().message, HasSubstr("doesn't start with"));
  ASSERT_TRUE(must(capture.commit(first(prompt, 21))));
  drained();
  EXPECT_TRUE(restores(client_, manifest, prompt, 21));
}

TEST_F(Captures, WhatTheStoreWouldNotTakeIsRefusedAndCounted) {
  EXPECT_EQ(queue_.open(dense(), {1, 100'000, 1}).error().code, ErrorCode::Refused);
  EXPECT_EQ(queue_.open(dense(), {2, 10, 1}).error().code, ErrorCode::InvalidArgument);
  daemon_.kill();
  EXPECT_EQ(queue_.open(dense(), {1, 10, 1}).error().code, ErrorCode::Unavailable);
  EXPECT_EQ(queue_.stats().refused, 2);
  EXPECT_EQ(queue_.stats().admitted, 0);
}

TEST_F(Captures, AFullQueueDropsWithoutWaitingAndTheRowsGoWithTheNextCommit) {
  queue_ = CaptureQueue(client_, {.max_puts = 2});
  const Prompt prompt = make_prompt(50);
  Capture capture = open(dense(), 50);
  daemon_.pause();
  for (uint64_t done = 0; done < 40; done += 10) {
    must(step(capture, dense(), prompt, done, done + 10));
    EXPECT_EQ(must(capture.commit(first(prompt, done + 10))), done < 20);
  }
  EXPECT_FALSE(queue_.drain(1ms));
  daemon_.resume();
  EXPECT_EQ(drained().dropped_puts, 2);
  must(step(capture, dense(), prompt, 40, 50));
  ASSERT_TRUE(must(capture.commit(prompt)));
  EXPECT_EQ(drained().stored_puts, 3);
  EXPECT_TRUE(restores(client_, dense(), prompt, 50));
}

TEST_F(Captures, CopiesStayWithinTheirBound) {
  queue_ = CaptureQueue(client_, {.max_bytes = 50 * kDenseTokenBytes});
  {
    Capture holder = open(dense(), 30);
    must(step(holder, dense(), make_prompt(30, 7), 0, 30));
    EXPECT_FALSE(capture_whole(make_prompt(21)));
    EXPECT_EQ(queue_.stats().held_bytes, 30 * kDenseTokenBytes);
    EXPECT_THAT(queue_.stats().last_error, HasSubstr("limit of 50.0 KiB"));
  }
  EXPECT_TRUE(capture_whole(make_prompt(50)));
  EXPECT_EQ(drained().dropped_puts, 1);
  EXPECT_TRUE(restores(client_, dense(), make_prompt(50), 50));
}

TEST_F(Captures, AChildOfAForkStartsWithAnEmptyQueue) {
  const Prompt parents = make_prompt(30, 1);
  const Prompt childs = make_prompt(30, 2);
  Capture capture = open(dense(), 30);
  must(step(capture, dense(), parents, 0, 30));
  const pid_t child = ::fork();
  if (child == 0) {
    const bool is_right = capture.commit(parents).error().code == ErrorCode::LeaseGone &&
                          queue_.stats() == CaptureStats{} && capture_whole(childs) && queue_.drain(60s);
    ::_exit(is_right ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(::waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  ASSERT_TRUE(must(capture.commit(parents)));
  EXPECT_EQ(drained().stored_puts, 1);
  EXPECT_TRUE(restores(client_, dense(), parents, 30));
  EXPECT_TRUE(restores(client_, dense(), childs, 30));
}

}  // namespace
}  // namespace statecache::test
