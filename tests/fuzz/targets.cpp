#include "fuzz/targets.h"

#include <sstream>

#include "cli/answer.h"
#include "cli/models/gguf_cache.h"
#include "cli/models/hf_cache.h"
#include "cli/safetensors.h"
#include "cli/tokens.h"
#include "cli/trace.h"
#include "cli/warm_list.h"
#include "daemon/admin/commands.h"
#include "eviction/simulator.h"
#include "fuzz/checks.h"
#include "protocol/admin_line.h"
#include "protocol/frame.h"
#include "remote/bucket/bundle.h"
#include "remote/bucket/use_log.h"
#include "remote/envelope.h"
#include "remote/names.h"
#include "remote/peers/resp.h"
#include "remote/peers/settings.h"
#include "remote/s3/credential_answer.h"
#include "store/disk/block_file.h"
#include "store/index/clears.h"
#include "store/index/removal_history.h"
#include "support/gguf.h"
#include "support/must.h"
#include "util/text.h"
#include "util/units.h"

namespace statecache::test {
namespace {

Prompt sample_prompt() {
  Prompt prompt({1, 2, 3, 4, 5});
  prompt.salt = "salt";
  prompt.marks = {{1, 2, "digest"}};
  return prompt;
}

template <class Message>
bool parse_message(protocol::MessageType type, util::Bytes bytes) {
  const auto message =
      type == Message::kType ? protocol::decode<Message>(bytes) : Error{.message = "another type"};
  if (!taken(message)) {
    return false;
  }
  require(protocol::encode(*message) == util::as_text(bytes), "a message has two encodings");
  if constexpr (std::is_same_v<Message, protocol::Lookup> || std::is_same_v<Message, protocol::BeginPut>) {
    taken(model::validate_prompt(message->prompt, 2));
  }
  return true;
}

template <class... Messages>
bool parse_any(protocol::MessageType type, util::Bytes bytes) {
  return (parse_message<Messages>(type, bytes) || ...);
}

// A fuzzer can't guess a checksum, so the message is decoded whether or not it matches.
bool parse_frame(util::Bytes input) {
  using namespace protocol;
  FrameHeader header;
  if (input.size() < sizeof header) {
    return false;
  }
  std::memcpy(&header, input.data(), sizeof header);
  const util::Bytes message = input.subspan(sizeof header);
  taken(check_message(header, message));
  return taken(check_header(header)) &&
         parse_any<Failure, Done, Hello, Welcome, Lookup, Found, Attach, Release, Read, ReadBatch,
                   ReportDamage, BeginPut, PutPlan, Write, Commit, Committed, Abort, Admit, Admitted,
                   LookupBlocks, FoundBlocks, GetBlocks, GotBlocks, ReleaseAll, BeginBlocks, BlockPlan,
                   WriteBlocks, CommitBlocks, CommittedBlocks, ReadBlocks, BlockReads, OpenRing, Ring,
                   WriteInRing, ReadFeed, Changes, Hint, Hinted, OpenExport, Export, ReadExport, ExportBatch,
                   CloseExport, ReportOutcome>(header.type, message);
}

Seeds frame_seeds() {
  using namespace protocol;
  return {make_frame(Hello{.client_name = "name"}, 1),
          make_frame(Failure{ErrorCode::Busy, "busy"}, 1),
          make_frame(Lookup{.manifests = {{}}, .prompt = sample_prompt()}, 1),
          make_frame(Found{.omitted = {{1, 2}}}, 1),
          make_frame(Read{.tensors = {0, 1}}, 1),
          make_frame(ReadBatch{.files = {{.items = {{}, {}}}}, .next = model::ReadCursor{}}, 1),
          make_frame(LookupBlocks{.keys = {"a", "b"}}, 1),
          make_frame(BeginPut{.manifest_json = "{}", .prompt = sample_prompt(), .offers = {{}}}, 1),
          make_frame(PutPlan{.missing = {{}}}, 1),
          make_frame(Write{.pieces = {{}, {}}}, 1),
          make_frame(GotBlocks{.blocks = {{}}, .reads = {{}}, .block_of = {0}}, 1),
          make_frame(BeginBlocks{.blocks = {{"a", "b", 1}}}, 1),
          make_frame(WriteBlocks{.pieces = {{}}, .blocks = {0}}, 1),
          make_frame(Admit{}, 1),
          make_frame(BeginPut{.prompt = sample_prompt(), .terms = {1000, "user"}}, 1),
          make_frame(Hint{.name = "name", .manifests = {{}}, .keys = {"a"}}, 1),
          make_frame(OpenExport{.manifests = {{}}, .prompt = sample_prompt(), .held_tokens = {1}}, 1),
          make_frame(ExportBatch{.subjects = {0}, .footers = "footers"}, 1),
          make_frame(CloseExport{.damaged_batch = 1}, 1),
          make_frame(ReportOutcome{}, 1)};
}

template <class... Records>
bool parse_as(util::Bytes input) {
  const auto parse = [&](const auto& record) {
    require(!record || store::encode_record(*record) == util::as_text(input), "a record has two encodings");
    return taken(record) ? 1 : 0;
  };
  return (parse(store::decode_record<Records>(input)) + ...) > 0;
}

bool parse_record(util::Bytes input) {
  using namespace store;
  const bool is_extent = taken(decode_extent_record(input));
  return parse_as<ModelRecord, HighWaterMarks, JournalRecord, Clears, std::vector<PinRecord>,
                  std::vector<Removal>, VolumeLabel, WriteBalance>(input) ||
         is_extent;
}

Seeds record_seeds() {
  using namespace store;
  Clears clears;
  clears.add({"default", Digest{}});
  clears.add_salt(7);
  return {encode_record(ExtentRecord{.metadata = {.scope = {"default"}, .tokens = {0, 4}, .writer = "writer"},
                                     .nodes = {{.end = 2}, {.end = 4, .block = 1}}}),
          encode_record(JournalRecord{1, {{}, {}}}),
          encode_record(ModelRecord{.scope = {"default"}}),
          encode_record(clears),
          encode_record(VolumeLabel{.disks = {{.volume = 1, .path = "/disk"}}}),
          encode_record(std::vector<PinRecord>(2)),
          encode_record(std::vector<Removal>(2))};
}

// Goes on as a rebuild of the index would.
bool parse_block_footer(util::Bytes input) {
  const auto footer = store::parse_footer(input, 4096);
  if (!taken(footer)) {
    return false;
  }
  for (const store::BlockFooter& stored : footer->blocks) {
    const store::Block block = stored.block();
    const model::Range tokens = stored.metadata.tokens;
    block.key_at(tokens.begin + 1);
    require(block.follow(block.span(tokens), tokens.begin) == tokens.end,
            "a block parts from its own tokens");
  }
  return true;
}

Seeds footer_seeds() {
  const store::BlockFooter block{.metadata = {.scope = {"default"}, .tokens = {0, 5}, .writer = "writer"},
                                 .span = {sample_prompt().tokens.front(), sample_prompt().marks},
                                 .segments = {{.bytes = 64}, {.offset = 64, .bytes = 64}}};
  return {store::encode_record(store::Footer{.blocks = {block}}),
          store::encode_record(
              store::Footer{.chaining = store::Chaining::LinkedBlocks, .blocks = {block, block}})};
}

bool parse_manifest(util::Bytes input) {
  const auto manifest = Manifest::parse(util::as_text(input));
  if (!taken(manifest)) {
    return false;
  }
  const Manifest again = must(Manifest::parse(manifest->to_json()));
  require(again == *manifest && diff(again, *manifest).empty(), "a manifest changes when it is written out");
  taken(manifest->size(1000));
  taken(manifest->peak_size({manifest->batch(), 100, 50}));
  return true;
}

Seeds manifest_seeds() {
  return {R"({"version": 1, "label": "x", "batch": 2, "block_tokens": 16,
    "identity": {"weights": "w", "engine": "e", "adapter": "a", "extra": {"k": "v"},
      "topology": {"tensor": {"size": 2, "rank": 1}},
      "precision": {"policy": {"tier": "nvfp4", "caps": ["c"],
        "engine": [{"match": "*.q", "weight": "fp8/block128x128", "activation": "nvfp4/g16"}]}}},
    "storage": {"kv_storage": "f16", "cache_type_k": "q8_0", "cache_type_v": "iq4_nl"},
    "tensors": [
      {"name": "k.{layer}", "layers": [1, 3], "role": "key", "dtype": "bf16", "window": 8,
       "shape": ["batch", {"fixed": 2}, "prefix_tokens", 32]},
      {"name": "v.{layer}", "layers": 2, "role": "value", "dtype": "f16", "shape": ["prefix_tokens", 32]},
      {"name": "p", "role": "rows", "dtype": "f32", "store": "q4_0", "shape": [{"prefix_tokens_div": 4}, 8]},
      {"name": "r", "role": "state", "dtype": "u8", "presence": "optional", "shape": [{"prefix_tokens_rem": 4}]},
      {"name": "s", "role": "state", "dtype": "i32", "presence": {"prefix_at_least": 3}, "shape": ["scalar"]}]})"};
}

bool parse_safetensors(util::Bytes input) {
  const auto end = cli::safetensors::header_end(
      input.first(std::min(input.size(), cli::safetensors::kLengthBytes)), input.size());
  const auto tensors = end ? cli::safetensors::parse(input.first(*end), input.size()) : end.error();
  if (!taken(tensors)) {
    return false;
  }
  for (const auto& tensor : *tensors) {
    require(tensor.offset >= *end && tensor.offset <= input.size() &&
                tensor.bytes <= input.size() - tensor.offset,
            "a tensor lies outside its file");
  }
  return true;
}

Seeds safetensors_seeds() {
  std::vector<cli::safetensors::Tensor> tensors = {
      {"a", DType::F32, {2, 2}}, {"b", DType::U8, {3}}, {"c", DType::BF16, {0, 4}}};
  return {must(cli::safetensors::lay_out(tensors, {{"key", "value"}})) + std::string(19, 'x')};
}

bool parse_directory_reply(util::Bytes input) {
  peers::ReplyReader reader([&](util::MutableBytes room) -> Result<size_t> {
    const size_t count = std::min({room.size(), input.size(), size_t{7}});
    std::ranges::copy(input.first(count), room.begin());
    input = input.subspan(count);
    return count > 0 ? Result<size_t>(count) : Error{.message = "it has ended"};
  });
  return taken(reader.next());
}

Seeds directory_reply_seeds() {
  return {"*2\r\n$3\r\nabc\r\n*2\r\n:5\r\n$-1\r\n", "+OK\r\n", "-MOVED 1 a:2\r\n"};
}

bool parse_peer_setting(util::Bytes input) {
  const auto networks = peers::Networks::parse(util::as_text(input));
  if (taken(networks)) {
    const std::string printed = networks->to_string();
    require(must(peers::Networks::parse(printed)).to_string() == printed, "printing changes the networks");
  }
  return taken(peers::DirectoryUrl::parse(util::as_text(input))) || networks;
}

Seeds peer_setting_seeds() {
  return {"valkeys://me:a%40b@[::1]:7000/3", "10.0.0.0/8, fd00::/8 127.0.0.1"};
}

bool parse_token_file(util::Bytes input) {
  const auto lists = cli::parse_tokens(input);
  require(!lists || (!lists->empty() && !lists->front().empty()), "a token file gives no tokens");
  return taken(lists);
}

Seeds token_seeds() {
  return {"[1, 2, 4294967295]", "[[1, 2], [3, 4]]", R"({"tokens": [{"id": 1}, 2]})",
          std::string("\xef\xbb\xbf") + "1, 2\r\n3 4\n",
          std::string("\xff\xfe"
                      "1\0 \0"
                      "2\0",
                      8)};
}

bool parse_warm_list(util::Bytes input) {
  return taken(cli::parse_warm_list(util::as_text(input), "list"));
}

Seeds warm_list_seeds() {
  return {"one\r\n---\ntwo", R"(["a", {"prompt": "b"}])", "{\"messages\": [{\"content\": \"a\"}]}\n\"b\""};
}

bool parse_trace(util::Bytes input) {
  const auto trace = cli::parse_trace(util::as_text(input));
  if (trace) {
    const eviction::Score score = eviction::replay(*trace, {2, 1}, eviction::Policy::Lru).whole;
    require(score.hit_tokens <= score.tokens, "a replay hits more than was asked for");
  }
  return taken(trace);
}

Seeds trace_seeds() {
  return {
      R"({"timestamp": 5, "input_length": 600, "hash_ids": [1, 2]})",
      R"({"put_length": 3, "put_ids": [1], "steps": ["abc"], "new_tokens": 3, "row_bytes": 9, "checkpoint_bytes": 5})"
      "\n"
      R"({"input_length": 4, "hash_ids": [2], "steps": ["abcd"], "max_tokens": 3, "align": 1})"};
}

bool parse_admin_line(util::Bytes input) {
  const auto words = protocol::split_admin_line(util::as_text(input));
  for (size_t i = 0; words && i < words->size() && input.size() < protocol::kMaxAdminLineBytes / 4; ++i) {
    const std::string& word = (*words)[i];
    require(must(protocol::split_admin_line(protocol::quote_admin_word(word))) == std::vector{word},
            "quoting changes a word");
    if (const auto size = util::parse_size(word); taken(size)) {
      require(must(util::parse_size(util::exact_size(*size))) == *size, "printing changes a size");
    }
    if (const auto time = util::parse_duration(word); taken(time)) {
      require(must(util::parse_duration(util::exact_duration(*time))) == *time,
              "printing changes a duration");
    }
  }
  return taken(daemon::admin::parse_request(util::as_text(input)));
}

Seeds admin_seeds() {
  return {"stats\r", "clear --manifest=9f2c --namespace 'a b'", "pin 9f2c --for 1h30m --max-tokens 5",
          "set capacity \"1.5 GiB\"", "list --pinned"};
}

bool parse_admin_answer(util::Bytes input) {
  const auto answer = cli::Answer::parse(util::as_text(input));
  if (answer) {
    const std::string shown = answer->as_fields();
    require(util::is_utf8(shown) &&
                std::ranges::none_of(shown, [](char c) { return c >= 0 && c < ' ' && c != '\n'; }),
            "an answer isn't shown as plain text");
  }
  return taken(answer);
}

Seeds admin_answer_seeds() {
  return {
      R"({"ok":true,"stored_bytes":4096,"clients":[{"name":"a\u001b","rate":0.5}],"tags":["x",1],"b":null})"};
}

bool parse_credential_answer(util::Bytes input) {
  bool is_taken = false;
  for (const auto parse : {s3::parse_sts_answer, s3::parse_process_answer, s3::parse_agent_answer}) {
    if (const auto found = parse(util::as_text(input), "the source"); taken(found)) {
      is_taken = true;
      require(std::ranges::all_of(found->access_key + found->secret_key + found->session_token,
                                  [](char c) { return c > ' ' && c <= '~'; }),
              "a credential doesn't fit into a header");
    }
  }
  return is_taken;
}

Seeds credential_seeds() {
  return {R"({"Version": 1, "AccessKeyId": "id", "SecretAccessKey": "key", "SessionToken": "token"})",
          R"({"AccessKeyId": "id", "SecretAccessKey": "key", "Token": "t",
              "Expiration": "2030-01-02T03:04:05.6+07:00"})",
          "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>"
          "<AccessKeyId>id</AccessKeyId><SecretAccessKey>key</SecretAccessKey><SessionToken>t</SessionToken>"
          "<Expiration>2030-01-02T03:04:05Z</Expiration>"
          "</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"};
}

// The input is an object's record, since no fuzzer would find its checksum, or else its name.
bool parse_bucket_object(util::Bytes input) {
  const std::string_view text = util::as_text(input);
  const std::string sealed = remote::seal("name", text);
  const auto blocks = remote::unseal_bundle("name", sealed);
  require(!blocks || remote::seal_bundle("name", *blocks) == sealed, "writing changes a bundle");
  const auto uses = remote::unseal_uses("name", sealed);
  require(!uses || remote::seal_uses("name", *uses) == sealed, "writing changes a use log");
  const auto place = remote::Place::parse(text);
  require(!place || place->tags.size() <= remote::kMaxBundleBlocks, "a bundle has too many blocks");
  return taken(blocks) || taken(uses) || place.has_value();
}

Seeds bucket_object_seeds() {
  return {remote::seal_bundle("", {{Digest{1}, "first"}, {Digest{2}, ""}}).substr(remote::kEnvelopeHeadBytes),
          remote::seal_uses("", {{1, 2, 3}, {4, 5, 6}}).substr(remote::kEnvelopeHeadBytes),
          remote::Folder({"chat", Digest{7}}, 9).bundles() + remote::BundleName{1, {2, 3}}.text()};
}

bool has_manifest(const Result<cli::CacheLayout>& layout) {
  return taken(layout) && taken(Manifest::parse(cli::manifest_text(*layout, "weights")));
}

bool parse_model_config(util::Bytes input) {
  return has_manifest(cli::hf_cache_layout(util::as_text(input), DType::BF16));
}

Seeds model_config_seeds() {
  const std::string size = R"({"model_type": "a", "n_layer": 2, "n_embd": 8, "n_head": 2, )";
  return {
      size + R"("compress_ratios": [4, 128], "sliding_window": 4, "index_head_dim": 2})",
      size +
          R"("hybrid_override_pattern": "M*", "state_size": 2, "per_layer_config": {"1": {"head_dim": 2}}})",
      size + R"("kv_lora_rank": 4, "qk_rope_head_dim": 2, "index_head_dim": 2, "index_topk_pattern": "FS",
              "rope_scaling": {"type": "longrope", "original_max_position_embeddings": 4}})",
      R"({"text_config": )" + size + R"("n_head_kv": 2, "block_configs": [{"attention": {"no_op": true}},
              {"attention": {"n_heads_in_group": 2}}]}})"};
}

bool parse_gguf(util::Bytes input) {
  std::istringstream stream{std::string(util::as_text(input))};
  const auto metadata = model_files::GgufMetadata::parse(stream);
  return taken(metadata) && has_manifest(cli::gguf_cache_layout(*metadata));
}

Seeds gguf_seeds() {
  const auto model = [](const char* architecture) {
    return GgufWriter(architecture)
        .number("block_count", 2)
        .number("embedding_length", 8)
        .number("attention.head_count", 2);
  };
  return {model("gemma2").number("attention.sliding_window", 4).bytes(),
          model("jamba")
              .list("attention.head_count_kv", {0, 1})
              .number("ssm.conv_kernel", 4)
              .number("ssm.inner_size", 16)
              .number("ssm.state_size", 2)
              .bytes()};
}

constexpr FuzzTarget kTargets[] = {
    {"frames", parse_frame, frame_seeds},
    {"records", parse_record, record_seeds},
    {"block_footers", parse_block_footer, footer_seeds},
    {"manifests", parse_manifest, manifest_seeds},
    {"safetensors", parse_safetensors, safetensors_seeds},
    {"directory_replies", parse_directory_reply, directory_reply_seeds},
    {"peer_settings", parse_peer_setting, peer_setting_seeds},
    {"token_files", parse_token_file, token_seeds},
    {"warm_lists", parse_warm_list, warm_list_seeds},
    {"traces", parse_trace, trace_seeds},
    {"admin_lines", parse_admin_line, admin_seeds},
    {"admin_answers", parse_admin_answer, admin_answer_seeds},
    {"credential_answers", parse_credential_answer, credential_seeds},
    {"bucket_objects", parse_bucket_object, bucket_object_seeds},
    {"model_configs", parse_model_config, model_config_seeds},
    {"gguf", parse_gguf, gguf_seeds},
};

}  // namespace

std::span<const FuzzTarget> fuzz_targets() {
  static const std::vector<FuzzTarget> all = [] {
    std::vector<FuzzTarget> joined(std::begin(kTargets), std::end(kTargets));
    for (const auto& more : {disk_targets(), fleet_targets(), llama_targets()}) {
      joined.insert(joined.end(), more.begin(), more.end());
    }
    return joined;
  }();
  return all;
}

}  // namespace statecache::test
