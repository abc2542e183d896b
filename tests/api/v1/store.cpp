// The calls that go to the daemon.
#include <statecache/admin.h>
#include <statecache/admission.h>
#include <statecache/capture.h>
#include <statecache/client.h>
#include <statecache/tensor_view.h>

#include <numeric>

#include "program.h"

using namespace statecache;
using namespace std::chrono_literals;

namespace {

constexpr uint64_t kWidth = 32;
constexpr Timeout kPatience = 60s;

Manifest manifest_of(const std::string& weights) {
  return must(Manifest::parse(R"({"version": 1, "block_tokens": 16, "identity": {"weights": ")" + weights +
                              R"("}, "tensors": [
    {"name": "key", "role": "key", "dtype": "f32", "shape": ["prefix_tokens", 32]}]})"));
}

Prompt prompt_of(uint64_t length) {
  std::vector<uint32_t> tokens(length);
  std::iota(tokens.begin(), tokens.end(), 100);
  return Prompt(tokens);
}

std::vector<float> rows_of(uint64_t first_row, uint64_t end_row) {
  std::vector<float> values((end_row - first_row) * kWidth);
  std::iota(values.begin(), values.end(), static_cast<float>(first_row * kWidth));
  return values;
}

std::vector<TensorSource> sources_of(const std::vector<float>& rows) {
  return {{.name = "key", .data = rows.data(), .dtype = DType::F32, .shape = {rows.size() / kWidth, kWidth}}};
}

std::vector<float> read_rows(const Hit& hit, uint64_t rows, const ReadOptions& options = {}) {
  std::vector<float> values(rows * kWidth);
  const TensorBuffer buffers[] = {{"key", values.data(), DType::F32, {rows, kWidth}}};
  CHECK(hit.read(buffers, options));
  return values;
}

void put_and_look_up(const Client& client) {
  const Manifest manifest = manifest_of("rank 0");
  CHECK(must(client.probe(manifest, prompt_of(40))).reason == StopReason::UnknownManifest);
  const PutResult first = must(client.put(manifest, prompt_of(20), sources_of(rows_of(0, 20)),
                                          PutOptions{.sync = true, .timeout = kPatience}));
  CHECK(first.tokens == 20 && first.reused_tokens == 0 && first.exact_segments == 0);
  CHECK(first.sent_bytes == 20 * kWidth * 4 && first.stored_bytes == first.sent_bytes);
  CHECK(fails(client.put(manifest, prompt_of(40), sources_of(rows_of(30, 40))), ErrorCode::MissingPrefix));
  CHECK(must(client.put(manifest, prompt_of(40), sources_of(rows_of(20, 40)))).reused_tokens == 20);

  Hit hit =
      must(client.lookup(manifest, prompt_of(50),
                         LookupOptions{.max_tokens = 39, .align = 4, .lease = 10min, .timeout = kPatience}));
  const Match match = hit.match();
  CHECK(hit.tokens() == 36 && match.tokens == 36 && match.matched_tokens == 40 &&
        match.prefix_id != Digest{});
  CHECK(hit.has_tensor("key") && read_rows(hit, 36) == rows_of(0, 36));
  std::vector<size_t> done;
  const ReadOptions range{.part = 0,
                          .begin_token = 10,
                          .end_token = 30,
                          .threads = 2,
                          .on_tensor = [&](size_t index) { done.push_back(index); },
                          .timeout = kPatience};
  CHECK(read_rows(hit, 20, range) == rows_of(10, 30) && done == std::vector<size_t>{0});
  const LeaseId lease = hit.lease_id();
  CHECK(read_rows(must(client.attach(lease, manifest, kPatience)), 36) == rows_of(0, 36));
  hit.release();
  CHECK(fails(hit.read_stored(std::vector<std::string>{"key"}, [](const StoredSegment&) {}),
              ErrorCode::LeaseGone));

  const Manifest ranks[] = {manifest, manifest_of("rank 1")};
  must(client.put(ranks[1], prompt_of(25), sources_of(rows_of(1, 26))));
  CHECK(must(client.probe(ranks, prompt_of(50))).tokens == 25);
  hit = must(client.lookup(ranks, prompt_of(50)));
  CHECK(hit.has_tensor("key", 1) && read_rows(hit, 25, {.part = 1}) == rows_of(1, 26));
}

void read_pages_and_segments(const Client& client) {
  const Hit hit = must(client.lookup(manifest_of("rank 0"), prompt_of(8)));
  std::vector<float> pool(4 * kWidth);
  const uint32_t pages[] = {1, 0};
  const TensorView<void> paged[] = {
      {.name = "key",
       .data = pool.data(),
       .dtype = DType::F32,
       .shape = {4, kWidth},
       .strides = {kWidth, 1},
       .first_row = 4,
       .paging = Paging{.page_rows = 2, .page_stride = 2 * kWidth, .pages = pages}}};
  CHECK(hit.read(paged, {.begin_token = 4}) && pool[0] == 6 * kWidth && pool[2 * kWidth] == 4 * kWidth);

  uint64_t rows = 0;
  CHECK(hit.read_stored(std::vector<std::string>{"key"}, [&](const StoredSegment& segment) {
    CHECK(segment.tensor == "key" && segment.first_row == rows && segment.first_value == 0);
    CHECK(segment.values == kWidth && segment.bytes.size() == segment.rows * kWidth * 4);
    CHECK(!segment.type && segment.transform == Transform::None && segment.parameters.empty());
    rows += segment.rows;
  }));
  CHECK(rows >= 8);
}

void key_by_salt_and_media(const Client& client) {
  const Manifest manifest = manifest_of("media");
  Prompt prompt = prompt_of(12);
  prompt.salt = "tenant";
  prompt.marks = {MediaMark{.position = 4, .length = 3, .digest = "a cat"}};
  CHECK(prompt.length() == 12 && prompt.tokens.size() == 1 && prompt != Prompt());
  must(client.put(manifest, prompt, sources_of(rows_of(0, 12))));
  CHECK(must(client.probe(manifest, prompt)).tokens == 12);
  prompt.marks[0].digest = "a dog";
  CHECK(must(client.probe(manifest, prompt)).tokens == 4);
  prompt.salt = "another";
  CHECK(must(client.probe(manifest, prompt)).tokens == 0);
}

void put_in_steps(const Client& client) {
  const Manifest manifest = manifest_of("steps");
  const TensorOffer offers[] = {{.name = "key", .first_row = 0}};
  Put put = must(client.begin_put(manifest, prompt_of(3), offers));
  put = must(client.begin_put(manifest, prompt_of(10), offers));
  CHECK(put.missing() == std::vector{MissingRows{.name = "key", .begin_row = 0, .end_row = 10}});
  CHECK(put.write(sources_of(rows_of(0, 10)), kPatience));
  CHECK(must(client.probe(manifest, prompt_of(10))).tokens == 0 && must(put.commit(kPatience)).tokens == 10);
  CHECK(read_rows(must(client.lookup(manifest, prompt_of(10))), 10) == rows_of(0, 10));
}

void use_keyed_blocks(const Client& client) {
  const Manifest manifest = manifest_of("keyed");
  const std::vector<float> head = rows_of(0, 16);
  const std::vector<float> tail = rows_of(16, 21);
  const std::vector<TensorSource> sources[] = {sources_of(head), sources_of(tail)};
  const KeyedBlock blocks[] = {{.key = "a", .parent = "", .tokens = 16, .sources = sources[0]},
                               {.key = "b", .parent = "a", .tokens = 5, .sources = sources[1]}};
  CHECK(must(client.put_blocks(manifest, blocks)).at(1).tokens == 5);
  const std::string keys[] = {"a", "b", "c"};
  CHECK(must(client.probe_blocks(manifest, keys, kPatience)) == std::vector<uint64_t>{16, 5, 0});
  const std::vector<Hit> hits =
      must(client.get_blocks(manifest, keys, BlockOptions{.lease = 10min, .timeout = kPatience}));
  CHECK(read_rows(hits.at(1), 5) == tail && hits.at(2).tokens() == 0);
}

void admit_and_capture(const Client& client) {
  const Manifest manifest = manifest_of("captured");
  const CaptureRequestShape request{.batch = 1, .prompt_tokens = 10, .max_predictions = 3};
  const Admission taken = must(client.admit(manifest, request, kPatience));
  CHECK(taken.admitted && taken.size.raw_bytes == 12 * kWidth * 4 && taken.reason.empty());
  const CaptureRequestShape huge{.batch = 1, .prompt_tokens = 1'000'000, .max_predictions = 1};
  const Manifest wide = must(Manifest::parse(R"({"version": 1, "identity": {"weights": "wide"}, "tensors": [
    {"name": "key", "role": "key", "dtype": "f32", "shape": ["prefix_tokens", 4096]}]})"));
  const Admission refused = must(client.admit(wide, huge));
  CHECK(!refused.admitted && refused.fitting_tokens < huge.prompt_tokens && !refused.reason.empty());

  const CaptureQueue queue(client, CaptureQueueOptions{.max_bytes = 1 << 20, .max_puts = 4});
  CHECK(fails(queue.open(wide, huge), ErrorCode::Refused));
  must(client.put(manifest, prompt_of(4), sources_of(rows_of(0, 4))));
  {
    Capture capture = must(queue.open(manifest, request));
    capture = must(queue.open(manifest, request, CaptureOptions{.stored_tokens = 4, .timeout = kPatience}));
    CHECK(capture.step(10, sources_of(rows_of(4, 10))) && capture.step(11, sources_of(rows_of(10, 11))));
    CHECK(must(capture.commit(prompt_of(11))) && queue.drain(60s));
  }
  const CaptureStats stats = queue.stats();
  CHECK(stats.admitted == 2 && stats.refused == 1 && !stats.last_error.empty() && stats.held_bytes == 0);
  CHECK(stats.stored_puts == 1 && stats.dropped_puts == 0 && stats.failed_puts == 0 &&
        stats.queued_puts == 0);
  CHECK(read_rows(must(client.lookup(manifest, prompt_of(11))), 11) == rows_of(0, 11));
}

}  // namespace

void use_store(const std::string& socket, const std::string& admin_socket) {
  const Client client(ClientOptions{.address = socket,
                                    .namespace_name = "frozen",
                                    .name = "first release",
                                    .lookup_timeout = 60s,
                                    .transfer_timeout = 60s});
  put_and_look_up(client);
  read_pages_and_segments(client);
  key_by_salt_and_media(client);
  put_in_steps(client);
  use_keyed_blocks(client);
  admit_and_capture(client);

  const std::string absent = socket + ".none";
  const auto probe = [](ClientOptions options) {
    return Client(std::move(options)).probe(manifest_of("rank 0"), prompt_of(8));
  };
  CHECK(must(probe({.address = socket, .namespace_name = "other", .lookup_timeout = 60s})).tokens == 0);
  CHECK(fails(probe({.address = absent}), ErrorCode::Unavailable));
  CHECK(fails(probe({.address = socket, .token_file = absent}), ErrorCode::InvalidArgument));
  // A socket path has no TLS, whatever the options.
  CHECK(probe({.address = socket,
               .lookup_timeout = 60s,
               .tls_ca = absent,
               .tls_certificate = absent,
               .tls_key = absent}));

  const AdminOptions admin{.socket = admin_socket, .timeout = 60s};
  CHECK(must(admin_command("clients --namespace frozen", admin)).find("first release") != std::string::npos);
  CHECK(must(admin_command("no-such-command", admin)).find(R"("ok":false)") != std::string::npos);
}
