#include "statecache/capture.h"

#include <algorithm>

#include "client/held_rows.h"
#include "client/put_queue.h"
#include "tensor/paging.h"
#include "util/try.h"

namespace statecache {
namespace client {
namespace {

using model::Range;

// What a queued put owns.
struct Batch {
  Reservation reservation;
  std::vector<HeldRows> tensors;
};

bool extends(const Prompt& longer, const Prompt& shorter) {
  for (size_t i = 0; i < std::max(longer.tokens.size(), shorter.tokens.size()); ++i) {
    // One list stands for equal ones.
    const auto& start = shorter.tokens[i % shorter.tokens.size()];
    if (!std::equal(start.begin(), start.end(), longer.tokens[i % longer.tokens.size()].begin())) {
      return false;
    }
  }
  const size_t marks = shorter.marks.size();
  return longer.salt == shorter.salt && longer.marks.size() >= marks &&
         std::equal(shorter.marks.begin(), shorter.marks.end(), longer.marks.begin()) &&
         (longer.marks.size() == marks || longer.marks[marks].position >= shorter.length());
}

class Recorder {
 public:
  Recorder(Client client, std::shared_ptr<PutQueue> queue, const Manifest& manifest,
           const CaptureRequestShape& request, const CaptureOptions& options)
      : client_(std::move(client)),
        queue_(std::move(queue)),
        manifest_(manifest),
        request_(request),
        time_to_live_(options.time_to_live),
        reservation_(queue_->reservation()) {
    start_at(options.stored_tokens);
  }

  Status step(uint64_t tokens, std::span<const TensorSource> views) {
    SC_TRY(check_process());
    if (tokens == 0 || tokens < tokens_) {
      return util::invalid("the step ends at {} tokens, expected at least {}", tokens,
                           std::max<uint64_t>(tokens_, 1));
    }
    std::vector<std::optional<Layout>> sources(held_.size());
    for (const TensorSource& view : views) {
      SC_ASSIGN(const uint32_t tensor, manifest_.find_tensor(view.name));
      if (sources[tensor]) {
        return util::invalid("tensor {} is given twice", name_of(tensor));
      }
      SC_ASSIGN(sources[tensor], check_source(tensor, tokens, view));
    }
    SC_TRY(check_complete(tokens, sources));
    SC_TRY(copy(tokens, sources));
    tokens_ = tokens;
    return {};
  }

  Result<bool> commit(const Prompt& prompt) {
    SC_TRY(check_process());
    SC_TRY(model::validate_prompt(prompt, manifest_.batch()));
    const uint64_t tokens = prompt.length();
    const uint64_t least = std::max<uint64_t>(committed_ ? committed_->length() : stored_tokens_, 1);
    if (tokens < least || tokens > tokens_) {
      return util::invalid("the commit has {} tokens, expected at least {} and at most the {} computed",
                           tokens, least, tokens_);
    }
    if (committed_ && !extends(prompt, *committed_)) {
      return util::invalid(
          "the commit doesn't start with the {} tokens, the salt and the marks of the last one",
          committed_->length());
    }
    // The put would cut the prompt, and store the latest rows and state as those of the shorter one.
    SC_ASSIGN(const std::optional<Prompt> paged, model::paged_prompt(manifest_, prompt));
    if (paged && paged->length() != tokens) {
      return util::invalid("the commit has {} tokens, but the manifest's pages cover only {}", tokens,
                           paged->length());
    }
    committed_ = std::make_shared<const Prompt>(prompt);
    discard_after(tokens);
    if (overflowed_) {
      queue_->count_drop(fmt::format("a put was dropped: its copy would pass the queue's limit of {}",
                                     util::format_bytes(queue_->max_bytes())));
      return false;
    }
    // If it is dropped, its rows stay here and go with the next commit.
    return queue_->push([&] { return take_put(); });
  }

 private:
  const TensorSpec& spec(uint32_t tensor) const { return manifest_.tensors()[tensor]; }
  std::string name_of(uint32_t tensor) const { return util::quote(spec(tensor).name); }
  uint64_t end_row(uint32_t tensor, uint64_t tokens) const { return all_rows(manifest_, tensor, tokens).end; }

  Status check_process() const {
    if (queue_->is_inherited()) {
      return util::fail(ErrorCode::LeaseGone, "the capture belongs to the process that opened it");
    }
    return {};
  }

  void start_at(uint64_t tokens) {
    stored_tokens_ = tokens_ = tokens;
    held_.clear();
    for (uint32_t tensor = 0; tensor < manifest_.tensors().size(); ++tensor) {
      held_.emplace_back(spec(tensor).role == Role::State ? 0 : end_row(tensor, tokens));
    }
  }

  // The rows that a step to that length must bring.
  Range needed_rows(uint32_t tensor, uint64_t tokens) const {
    return model::rows_of(spec(tensor), {tokens_, tokens})
        .clip(model::rows_of_hit(manifest_, tensor, tokens));
  }

  ObservationPoint expected_point(uint32_t tensor, uint64_t tokens, const Shape& actual) const {
    std::vector<ObservationAxis> axes;
    for (const StateTensorDimension& axis : spec(tensor).shape) {
      axes.push_back(axis.kind() == StateTensorDimension::Kind::Batch
                         ? ObservationAxis::batch()
                         : ObservationAxis::known(axis.extent(manifest_.batch(), tokens)));
    }
    if (spec(tensor).role != Role::State && actual.size() == axes.size()) {
      const size_t axis = model::token_axis(spec(tensor));
      axes[axis] = ObservationAxis::known(
          std::clamp(actual[axis], needed_rows(tensor, tokens).size(), axes[axis].n()));
    }
    return {spec(tensor).name, std::move(axes)};
  }

  Result<Layout> check_source(uint32_t tensor, uint64_t tokens, const TensorSource& view) const {
    const uint64_t prediction = tokens - std::min(tokens, request_.prompt_tokens);
    const auto valid = request_.validate_actual(
        expected_point(tensor, tokens, view.shape),
        prediction == 0 ? CapturePhase::Prefill : CapturePhase::Decode, prediction, view.shape);
    if (!valid) {
      return util::invalid("{}", valid.error().message);
    }
    if (tokens < spec(tensor).due_at_tokens) {
      return util::invalid("tensor {} isn't due until {} tokens, and the step ends at {}", name_of(tensor),
                           spec(tensor).due_at_tokens, tokens);
    }
    SC_ASSIGN(Layout layout, Layout::of_source(view, manifest_, tensor, tokens));
    if (layout.rows().end != end_row(tensor, tokens)) {
      return util::invalid("tensor {}: its rows end at {}, expected {} after {} tokens", name_of(tensor),
                           layout.rows().end, end_row(tensor, tokens), tokens);
    }
    return layout;
  }

  Status check_complete(uint64_t tokens, const std::vector<std::optional<Layout>>& sources) const {
    if (tokens >= request_.prompt_tokens + request_.max_predictions) {
      return util::invalid("the step ends at {} tokens, past the request {}", tokens, to_string(request_));
    }
    bool has_state = false;
    for (uint32_t tensor = 0; tensor < sources.size(); ++tensor) {
      has_state |= spec(tensor).role == Role::State && sources[tensor] && !sources[tensor]->rows().empty();
    }
    for (uint32_t tensor = 0; tensor < sources.size(); ++tensor) {
      const bool is_needed =
          spec(tensor).role == Role::State
              ? has_state && !spec(tensor).optional && !model::rows_of_hit(manifest_, tensor, tokens).empty()
              : !needed_rows(tensor, tokens).empty();
      if (is_needed && !sources[tensor]) {
        return util::invalid("tensor {} is missing from the step to {} tokens", name_of(tensor), tokens);
      }
    }
    return {};
  }

  Status copy(uint64_t tokens, const std::vector<std::optional<Layout>>& sources) {
    if (overflowed_) {
      return {};
    }
    std::vector<uint64_t> row_values(sources.size());
    for (uint32_t tensor = 0; tensor < sources.size(); ++tensor) {
      SC_ASSIGN(row_values[tensor], model::row_values(manifest_, tensor, tokens));
    }
    discard_state();
    uint64_t bytes = 0;
    for (uint32_t tensor = 0; tensor < sources.size(); ++tensor) {
      const Range rows = sources[tensor] ? held_[tensor].rows_with(*sources[tensor]) : held_[tensor].rows();
      bytes += rows.size() * row_values[tensor] * size_of(spec(tensor).dtype);
    }
    // It stays set if memory runs out half way.
    overflowed_ = true;
    if (!reservation_.resize(bytes, queue_->max_bytes())) {
      start_at(stored_tokens_);
      reservation_.resize(0, 0);
      return {};
    }
    const uint64_t last_tokens = request_.prompt_tokens + request_.max_predictions - 1;
    for (uint32_t tensor = 0; tensor < sources.size(); ++tensor) {
      if (sources[tensor]) {
        const bool is_state = spec(tensor).role == Role::State;
        held_[tensor].append(*sources[tensor], row_values[tensor],
                             is_state ? 1 : end_row(tensor, last_tokens));
      }
    }
    overflowed_ = false;
    return {};
  }

  void discard_state() {
    for (uint32_t tensor = 0; tensor < held_.size(); ++tensor) {
      if (spec(tensor).role == Role::State) {
        held_[tensor] = HeldRows();
      }
    }
  }

  void discard_after(uint64_t tokens) {
    if (std::exchange(tokens_, tokens) == tokens) {
      return;
    }
    discard_state();
    uint64_t bytes = 0;
    for (uint32_t tensor = 0; tensor < held_.size(); ++tensor) {
      held_[tensor].truncate(end_row(tensor, tokens));
      bytes += held_[tensor].bytes();
    }
    reservation_.resize(bytes, UINT64_MAX);
  }

  PutQueue::Job take_put() {
    auto batch = std::make_shared<const Batch>(Batch{std::move(reservation_), std::move(held_)});
    start_at(tokens_);
    return [client = client_, manifest = manifest_, prompt = committed_, time_to_live = time_to_live_,
            batch = std::move(batch)] {
      std::vector<TensorSource> sources;
      for (uint32_t tensor = 0; tensor < batch->tensors.size(); ++tensor) {
        const HeldRows& held = batch->tensors[tensor];
        if (manifest.tensors()[tensor].role != Role::State || !held.rows().empty()) {
          sources.push_back(held.source(manifest, tensor, prompt->length()));
        }
      }
      return client.put(manifest, *prompt, sources, {.time_to_live = time_to_live});
    };
  }

  Client client_;
  std::shared_ptr<PutQueue> queue_;
  Manifest manifest_;
  CaptureRequestShape request_;
  std::chrono::milliseconds time_to_live_;

  uint64_t stored_tokens_ = 0;  // in the store or on their way there
  uint64_t tokens_ = 0;         // where the latest step ended
  std::shared_ptr<const Prompt> committed_;
  std::vector<HeldRows> held_;  // for each tensor, what came after stored_tokens_
  Reservation reservation_;
  bool overflowed_ = false;  // rows were lost, so no later put can be whole
};

}  // namespace
}  // namespace client

struct Capture::State : client::Recorder {
  using Recorder::Recorder;
};

Capture::Capture(std::unique_ptr<State> state) : state_(std::move(state)) {}
Capture::Capture(Capture&&) noexcept = default;
Capture& Capture::operator=(Capture&&) noexcept = default;
Capture::~Capture() = default;

Status Capture::step(uint64_t tokens, std::span<const TensorSource> sources) {
  return client::without_exceptions([&] { return state_->step(tokens, sources); });
}

Result<bool> Capture::commit(const Prompt& committed) {
  return client::without_exceptions([&] { return state_->commit(committed); });
}

struct CaptureQueue::State {
  Client client;
  CaptureQueueOptions options;
  std::shared_ptr<client::PutQueue> queue;  // guarded by lock_process()

  std::shared_ptr<client::PutQueue> own_queue() {
    const auto lock = client::lock_process();
    if (!queue || queue->is_inherited()) {
      queue = client::PutQueue::make(options);
    }
    return queue;
  }
};

CaptureQueue::CaptureQueue(Client client, CaptureQueueOptions options)
    : state_(std::make_shared<State>(State{std::move(client), options})) {}

Result<Capture> CaptureQueue::open(const Manifest& manifest, const CaptureRequestShape& request,
                                   const CaptureOptions& options) const {
  return client::without_exceptions([&]() -> Result<Capture> {
    SC_TRY(manifest.peak_size(request));
    if (options.stored_tokens > request.prompt_tokens) {
      return util::invalid("stored_tokens is {}, expected at most the prompt's {}", options.stored_tokens,
                           request.prompt_tokens);
    }
    const auto admit = [&]() -> Status {
      SC_ASSIGN(const Admission admission, state_->client.admit(manifest, request, options.timeout));
      if (!admission.admitted) {
        return Error{ErrorCode::Refused, admission.reason};
      }
      return {};
    };
    std::shared_ptr<client::PutQueue> queue = state_->own_queue();
    const Status admitted = admit();
    queue->count_admission(admitted);
    if (!admitted) {
      return admitted.error();
    }
    return Capture(
        std::make_unique<Capture::State>(state_->client, std::move(queue), manifest, request, options));
  });
}

bool CaptureQueue::drain(std::chrono::milliseconds timeout) const {
  return state_->own_queue()->drain(timeout);
}

CaptureStats CaptureQueue::stats() const {
  return state_->own_queue()->stats();
}

}  // namespace statecache
