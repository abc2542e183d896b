// Targets for what a bucket or a peer sends, and for the settings and files that lead to a bucket.
#include <sys/mman.h>
#include <unistd.h>

#include "codec/packing.h"
#include "daemon/config/config_file.h"
#include "fuzz/checks.h"
#include "protocol/credential_file.h"
#include "remote/bucket/label.h"
#include "remote/bucket/object_body.h"
#include "remote/bucket/upload_queue.h"
#include "remote/clears/clear_log.h"
#include "remote/clears/clear_record.h"
#include "remote/clears/clear_rules.h"
#include "remote/names.h"
#include "remote/s3/address.h"
#include "remote/s3/aws_config.h"
#include "remote/s3/xml.h"
#include "store/disk/block_file.h"
#include "support/must.h"
#include "util/checksum.h"
#include "util/unique_fd.h"

namespace statecache::test {
namespace {

constexpr std::string_view kName = "clears";

// The input is the list's record, since no fuzzer would find its checksum.
bool parse_clears(util::Bytes input) {
  bool is_taken = false;
  for (const uint32_t version : {remote::kObjectVersion, remote::kEvictionsVersion}) {
    const auto list =
        remote::open_record<remote::ClearRules>(kName, remote::seal(kName, util::as_text(input), version));
    if (!taken(list)) {
      continue;
    }
    is_taken = true;
    const auto again =
        must(remote::open_record<remote::ClearRules>(kName, remote::seal_record(kName, *list)));
    require(again.rules == list->rules && again.evictions == list->evictions, "writing changes the clears");
    remote::ClearRules merged;
    merged.merge(*list);
    require(merged.covers(*list), "a merge loses a clear");
    merged.merge(merged.next({"default"}, 1));
    merged.generation_of({"default", Digest{1}});
  }
  return is_taken;
}

Seeds clears_seeds() {
  remote::ClearRules list{.rules = {{{"default"}, 5}, {{std::nullopt, Digest{2}}, 6}}};
  const std::string without_evictions = remote::seal_record(kName, list);
  const store::ModelNamespace scope{"default", Digest{1}};
  list.evictions = {.writers = {{"writer", 7}},
                    .cuts = {{{scope, 9, Digest{3}, Digest{4}}, 8}, {{scope, 16, Digest{}, Digest{5}}, 9}},
                    .salts = {{77, 10}}};
  return {without_evictions.substr(remote::kEnvelopeHeadBytes),
          remote::seal_record(kName, list).substr(remote::kEnvelopeHeadBytes)};
}

// The record in a store's file `tier`.
bool parse_clear_log(util::Bytes input) {
  using State = remote::ClearLog::State;
  bool is_taken = false;
  for (const uint32_t version : {remote::kObjectVersion, remote::kEvictionsVersion}) {
    const auto state = remote::open_record<State>(kName, remote::seal(kName, util::as_text(input), version));
    if (taken(state)) {
      is_taken = true;
      const State again = must(remote::open_record<State>(kName, remote::seal_record(kName, *state)));
      require(again.applied.rules == state->applied.rules && again.pending.size() == state->pending.size() &&
                  again.pending_evictions == state->pending_evictions,
              "writing changes the log");
    }
  }
  return is_taken;
}

Seeds clear_log_seeds() {
  remote::ClearLog::State state{"fleet", 5, {.rules = {{{"default"}, 5}}}, {{"chat", Digest{2}}}};
  const std::string without_evictions = remote::seal_record(kName, state);
  state.pending_evictions = {.writers = {{"writer", 7}}, .salts = {{77, 10}}};
  return {without_evictions.substr(remote::kEnvelopeHeadBytes),
          remote::seal_record(kName, state).substr(remote::kEnvelopeHeadBytes)};
}

// An object without its checksum: a u16 length, the list of blocks that a peer sends too, and the body.
bool parse_blocks_and_body(util::Bytes input) {
  constexpr uint64_t kMaxSegmentBytes = 1 << 20;
  constexpr size_t kPartBytes = 13;
  uint16_t length = 0;
  if (input.size() < sizeof length) {
    return false;
  }
  std::memcpy(&length, input.data(), sizeof length);
  input = input.subspan(sizeof length);
  const auto blocks = store::decode_blocks(input.first(std::min<size_t>(length, input.size())));
  if (!taken(blocks) || length > input.size()) {
    return false;
  }
  for (const store::BlockFooter& block : *blocks) {
    if (!taken(store::check_footer(block, kMaxSegmentBytes))) {
      return false;
    }
  }
  const auto expand = [&](size_t part_bytes) -> Result<std::string> {
    remote::BodyExpander expander(remote::code_planes_of(*blocks));
    std::string stored;
    for (util::Bytes left = input.subspan(length); !left.empty();) {
      const util::Bytes part = left.first(std::min(left.size(), part_bytes));
      left = left.subspan(part.size());
      SC_TRY(expander.write(part, [&](util::Bytes bytes) {
        stored += util::as_text(bytes);
        return Status();
      }));
    }
    return stored;
  };
  const auto whole = expand(SIZE_MAX);
  const auto in_parts = expand(kPartBytes);
  require(whole ? in_parts && *in_parts == *whole : !in_parts, "a body depends on how it arrives");
  return taken(whole);
}

Seeds blocks_and_body_seeds() {
  constexpr uint32_t kValues = 128;
  const codec::CodePlane plane = codec::code_plane_of(kValues);
  const model::Segment segment{.piece = {.rows = 2, .values = kValues / 2},
                               .encoding = model::Segment::kPacked,
                               .bytes = static_cast<uint32_t>(plane.offset + plane.bytes)};
  const store::BlockFooter block{.metadata = {.scope = {"default"}, .tokens = {0, 2}, .terms = {7, 1000}},
                                 .span = {{1, 2}},
                                 .segments = {segment}};
  const std::string list = store::encode_blocks({block});
  return {util::encode(static_cast<uint16_t>(list.size())) + list + std::string(plane.offset, 'f') +
          must(remote::compress_codes(util::as_bytes(std::string(plane.bytes, 'c'))))};
}

// Goes on as gc would.
bool parse_s3_answer(util::Bytes input) {
  const std::string_view xml = util::as_text(input);
  const auto page = s3::parse_page(xml);
  for (const s3::Object& object : page ? page->objects : std::vector<s3::Object>()) {
    remote::Place::parse(object.key);
    remote::Label::of(object, std::chrono::hours(1)).renewal_us();
  }
  const bool has_versions = taken(s3::parse_version_page(xml));
  const bool has_code = !s3::parse_error_code(xml).empty();
  return taken(page) || has_versions || has_code;
}

Seeds s3_answer_seeds() {
  return {
      "<ListBucketResult><IsTruncated>true</IsTruncated><NextContinuationToken>t</NextContinuationToken>"
      "<Contents><Key>data/a&amp;b</Key><Size>12</Size>"
      "<LastModified>2030-01-02T03:04:05.000Z</LastModified></Contents></ListBucketResult>",
      "<ListVersionsResult><IsTruncated>true</IsTruncated><NextKeyMarker>k</NextKeyMarker>"
      "<NextVersionIdMarker>v</NextVersionIdMarker>"
      "<Version><Key>k</Key><VersionId>1</VersionId><IsLatest>false</IsLatest></Version>"
      "<DeleteMarker><Key>k</Key><VersionId>2</VersionId><IsLatest>true</IsLatest></DeleteMarker>"
      "</ListVersionsResult>",
      R"(<?xml version="1.0" encoding="UTF-8"?><Error><Code>NoSuchKey</Code></Error>)"};
}

// An object's metadata, or the name of an end.
bool parse_label(util::Bytes input) {
  const std::string text(util::as_text(input));
  const remote::Label label = remote::Label::of(s3::Version{.metadata = text}, {});
  label.renewal_us();
  require(remote::Label::of(s3::Version{.metadata = label.metadata()}, {}).metadata() == label.metadata(),
          "writing changes a label");
  return remote::End::parse(text).has_value() || label.metadata() == text;
}

Seeds label_seeds() {
  return {remote::Label{5, 6, 7, true}.metadata(), remote::Label{}.metadata(),
          "3ee63ad5-10-" + std::string(64, 'a')};
}

// For a parser that takes a path.
template <class Parser>
auto parse_as_file(util::Bytes input, Parser parse) {
  const util::UniqueFd file(::memfd_create("input", MFD_CLOEXEC));
  require(::write(file.get(), input.data(), input.size()) == std::ssize(input), "the file can't be written");
  return parse("/proc/self/fd/" + std::to_string(file.get()));
}

// The input is the slots of a store's file `uploads`, without their checksums.
bool parse_upload_queue(util::Bytes input) {
  constexpr size_t kSlotBytes = 56;
  const size_t slots = input.size() / kSlotBytes;
  std::string file;
  for (; input.size() >= kSlotBytes; input = input.subspan(kSlotBytes)) {
    file += util::as_text(input.first(kSlotBytes));
    file += util::encode(util::checksum(input.first(kSlotBytes)));
  }
  file += util::as_text(input);
  remote::UploadQueue queue;
  must(parse_as_file(util::as_bytes(file), [&](const std::string& path) { return queue.load(path); }));
  require(queue.size() == slots, "the queue loses or invents an upload");
  const store::PrefixRef pushed{Digest{1}, 1};
  queue.push({&pushed, 1});
  require(queue.size() == slots + 1, "a new upload takes the place of a waiting one");
  return input.empty();
}

Seeds upload_queue_seeds() {
  return {std::string(56, '\1') + std::string(56, '\0')};
}

bool parse_credential_file(util::Bytes input) {
  const auto token = parse_as_file(input, protocol::read_token);
  require(!token || (!token->empty() && token->find('\n') == std::string::npos), "a token isn't one line");
  return taken(token);
}

Seeds credential_file_seeds() {
  return {"# note\r\n\n  0123456789abcdef \n", std::string("\xff\xfe"
                                                           "a\0b\0\n\0",
                                                           8)};
}

bool parse_config_file(util::Bytes input) {
  return taken(parse_as_file(input, daemon::read_config_file));
}

Seeds config_file_seeds() {
  return {
      "capacity = \"1GiB\"  # note\nthreads = 2\nallow_insecure_listen = true\n"
      "data_dir = ['/a', '/b']\n[namespaces.chat]\nquota = 1.5\n"};
}

bool parse_aws_profile(util::Bytes input) {
  const auto profile = parse_as_file(input, s3::read_profile);
  return taken(profile) && !profile->empty();
}

Seeds aws_profile_seeds() {
  const std::string name = s3::profile_name();
  return {"[" + name + "]\r\naws_access_key_id = id # note\naws_secret_access_key='key'\n[other]\nregion=b",
          "; note\n[profile " + name + "]\ncredential_process = a \"b\" #c\ns3 =\n  endpoint_url = x\n"};
}

bool parse_bucket_address(util::Bytes input) {
  const bool is_endpoint = taken(s3::parse_endpoint(util::as_text(input)));
  return taken(s3::parse_http_url(util::as_text(input))) || is_endpoint;
}

Seeds bucket_address_seeds() {
  return {"https://s3.example.com", "http://[::1]:9000/path?query"};
}

}  // namespace

std::vector<FuzzTarget> fleet_targets() {
  return {{"fleet_clears", parse_clears, clears_seeds},
          {"clear_logs", parse_clear_log, clear_log_seeds},
          {"upload_queues", parse_upload_queue, upload_queue_seeds},
          {"credential_files", parse_credential_file, credential_file_seeds},
          {"object_bodies", parse_blocks_and_body, blocks_and_body_seeds},
          {"s3_answers", parse_s3_answer, s3_answer_seeds},
          {"object_labels", parse_label, label_seeds},
          {"config_files", parse_config_file, config_file_seeds},
          {"aws_profiles", parse_aws_profile, aws_profile_seeds},
          {"bucket_addresses", parse_bucket_address, bucket_address_seeds}};
}

}  // namespace statecache::test
