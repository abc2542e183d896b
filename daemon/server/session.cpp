#include "daemon/server/session.h"

#include "manifest/enum_names.h"
#include "protocol/address.h"
#include "remote/exports.h"
#include "util/fail.h"
#include "util/scheduling.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::daemon {
namespace {

using protocol::Delivery;
using protocol::MessageType;

constexpr std::string_view kDrainingMessage = "the daemon is draining, and takes no puts";

static_assert(store::kMaxBatchFiles <= protocol::kMaxBatchFiles &&
              store::kMaxBatchSegments <= protocol::kMaxBatchSegments &&
              store::kMaxBatchBytes == protocol::kFullBatchBytes);

uint64_t next_connection() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

// Another version's Hello may have other fields.
Status check_version(util::Bytes hello) {
  uint32_t version = protocol::kProtocolVersion;
  if (hello.size() >= sizeof version) {
    std::memcpy(&version, hello.data(), sizeof version);
  }
  if (version != protocol::kProtocolVersion) {
    return util::fail(ErrorCode::VersionMismatch,
                      "the client speaks protocol version {}, and this daemon version {}", version,
                      protocol::kProtocolVersion);
  }
  return {};
}

Result<std::string> name_or(std::string_view fallback, std::string_view what, const std::string& name) {
  if (const Status valid = name.empty() ? Status() : model::validate_name(name); !valid) {
    return util::invalid("the {}: {}", what, valid.error().message);
  }
  return name.empty() ? std::string(fallback) : name;
}

// An inline payload is sent by a thread that must not wait for the disk.
bool needs_warming(Delivery delivery) {
  return delivery != Delivery::Descriptors;
}

Result<store::Terms> terms_of(const protocol::PutTerms& terms, const std::string& prompt_salt) {
  if (terms.time_to_live_ms > static_cast<uint64_t>(store::kMaxTimeToLive.count())) {
    return util::invalid("time_to_live is {} ms, expected at most 100 years", terms.time_to_live_ms);
  }
  return store::Terms{store::salt_tag_of(terms.user_salt.empty() ? prompt_salt : terms.user_salt),
                      terms.time_to_live_ms};
}

Error read_only_error(const std::string& namespace_name) {
  return util::fail(ErrorCode::Refused, "this client's access to namespace {} is read-only",
                    util::quote(namespace_name));
}

}  // namespace

Reply failure_reply(const Error& error, uint32_t request_id) {
  return {.frame = protocol::make_frame(protocol::Failure{error.code, error.message}, request_id),
          .closes = error.code == ErrorCode::Protocol};
}

uint64_t attach_payload(store::ReadBatch& batch, Reply& reply) {
  reply.files = std::move(batch.descriptors);
  uint64_t bytes = 0;
  for (size_t read = 0; read < batch.reads.size(); ++read) {
    const size_t file = batch.descriptor_of[read];
    for (const auto& [segment, rows] : batch.reads[read].items) {
      bytes += segment.bytes;
      Reply::FileBytes* last = reply.payload.empty() ? nullptr : &reply.payload.back();
      if (last != nullptr && last->file == file && last->offset + last->bytes == segment.offset) {
        last->bytes += segment.bytes;
      } else if (!reply.passes_files) {
        reply.payload.push_back({file, segment.offset, segment.bytes});
      }
    }
  }
  return bytes;
}

Session::Session(Service& service, Peer peer)
    : service_(service),
      store_(service.store()),
      caller_{.connection = next_connection()},
      peer_(std::move(peer)) {}

Reply Session::handle(const protocol::FrameHeader& header, util::Bytes message) {
  return conclude(header, [&] { return dispatch(header, message); });
}

std::optional<Reply> Session::handle_at_once(const protocol::FrameHeader& header, util::Bytes message) {
  if (!is_greeted() || message.size() > kMaxQuickMessageBytes || right() == Right::None) {
    return std::nullopt;
  }
  if (header.type == MessageType::Release || header.type == MessageType::ReleaseAll ||
      header.type == MessageType::Attach || header.type == MessageType::ReportOutcome) {
    return handle(header, message);
  }
  // With a bucket, a hit may wait for the lock of the queue of uploads.
  if (header.type != MessageType::Lookup || (service_.tier() != nullptr && service_.tier()->has_bucket())) {
    return std::nullopt;
  }
  auto reply = lookup_in_memory(header.request_id, message);
  return reply ? *std::move(reply) : conclude(header, [&] { return reply.error(); });
}

Reply Session::resume(const protocol::FrameHeader& header, const Deferral& deferral) {
  if (!deferral.wait->leave()) {
    service_.tier()->count_late_lookup(*deferral.wait);
  }
  return conclude(header, deferral.answer);
}

Reply Session::conclude(const protocol::FrameHeader& header, const std::function<Result<Reply>()>& answer) {
  const Right held = right();
  // A connection that was promised descriptors can't read on without them, so its client must make another.
  const bool needs_write = (header.type == MessageType::Read || header.type == MessageType::ReadBlocks) &&
                           (features_ & protocol::kFeatureDescriptors) != 0;
  const bool is_revoked = is_greeted() && held < (needs_write ? Right::Write : Right::Read);
  auto reply = is_revoked ? refuse(held) : answer();
  if (reply) {
    return *std::move(reply);
  }
  const Error& error = reply.error();
  // The message may quote a prompt's marks, so only the code is logged.
  log::debug("a request of type {} from {} failed with {}", static_cast<int>(header.type),
             util::quote(caller_.name), to_string(error.code));
  if (is_greeted() && error.code != ErrorCode::UnknownManifest) {
    service_.clients().update(*client_, [](ClientRecord& client) { ++client.errors; });
  }
  Reply failure = failure_reply(error, header.request_id);
  failure.closes |= is_revoked || !is_greeted();
  return failure;
}

Right Session::right() const {
  return right_of(service_.config()->grants, caller_.namespace_name, peer_, token_digest_);
}

Error Session::refuse(Right held) const {
  const std::string name = util::quote(caller_.namespace_name);
  const std::string_view cause = held == Right::Read ? "it may only read"
                                 : !service_.config()->grants.contains(caller_.namespace_name)
                                     ? "the config has no such namespace"
                                 : token_digest_ ? "its token has no grant"
                                                 : "it has no grant, and gave no token";
  service_.refusals().add(fmt::format("client {} ({}) in namespace {}: {}", util::quote(caller_.name),
                                      peer_.user ? fmt::format("uid {}", *peer_.user) : "over TCP", name,
                                      cause));
  if (held == Right::Read) {
    return read_only_error(caller_.namespace_name);
  }
  const std::string lack =
      token_digest_ ? "token isn't valid for it"
      : peer_.user
          ? fmt::format(
                "user has no grant and it gave no token; set STATECACHE_TOKEN_FILE, or add \"user:{}\" to "
                "the namespace's write or read list in the daemon's config",
                *peer_.user)
          : "token is missing; set STATECACHE_TOKEN_FILE";
  return util::fail(ErrorCode::Refused,
                    "access to namespace {} is denied: it doesn't exist, or this client's {}", name, lack);
}

template <class Request>
Result<Reply> Session::answer(uint32_t request_id, util::Bytes message) {
  SC_ASSIGN(Request request, protocol::decode<Request>(message));
  SC_ASSIGN(const auto reply, serve(std::move(request)));
  return Reply{.frame = protocol::make_frame(reply, request_id)};
}

Result<Reply> Session::dispatch(const protocol::FrameHeader& header, util::Bytes message) {
  const uint32_t id = header.request_id;
  if (is_greeted() == (header.type == MessageType::Hello)) {
    return util::fail(ErrorCode::Protocol, "a connection starts with Hello, and has only one");
  }
  if (protocol::is_for_peers(header.type) && !is_peer()) {
    return util::fail(ErrorCode::Protocol, "this connection has no exports");
  }
  switch (header.type) {
    case MessageType::Hello:
      SC_TRY(check_version(message));
      return answer<protocol::Hello>(id, message);
    case MessageType::Lookup:
      return lookup(id, message);
    case MessageType::LookupBlocks:
    case MessageType::GetBlocks:
      return lookup_blocks(header, message);
    case MessageType::Attach:
      return answer<protocol::Attach>(id, message);
    case MessageType::Read:
      return read(id, message);
    case MessageType::ReadBlocks:
      return read_blocks(id, message);
    case MessageType::ReportDamage:
      return answer<protocol::ReportDamage>(id, message);
    case MessageType::Admit:
      return answer<protocol::Admit>(id, message);
    case MessageType::BeginPut:
      return answer<protocol::BeginPut>(id, message);
    case MessageType::Commit:
      return answer<protocol::Commit>(id, message);
    case MessageType::BeginBlocks:
      return answer<protocol::BeginBlocks>(id, message);
    case MessageType::CommitBlocks:
      return answer<protocol::CommitBlocks>(id, message);
    case MessageType::ReadFeed:
      return answer<protocol::ReadFeed>(id, message);
    case MessageType::Hint:
      return answer<protocol::Hint>(id, message);
    case MessageType::OpenExport:
      return answer<protocol::OpenExport>(id, message);
    case MessageType::ReadExport:
      return read_export(id, message);
    case MessageType::CloseExport: {
      SC_ASSIGN(const auto close, protocol::decode<protocol::CloseExport>(message));
      service_.tier()->exports()->close(caller_, close.damaged_batch);
      return Reply{};
    }
    case MessageType::ReleaseAll: {
      SC_ASSIGN(const auto release, protocol::decode<protocol::ReleaseAll>(message));
      store_.release(caller_, release.leases);
      return Reply{};
    }
    case MessageType::Release: {
      SC_ASSIGN(const auto release, protocol::decode<protocol::Release>(message));
      store_.release(caller_, {&release.lease, 1});
      return Reply{};
    }
    case MessageType::ReportOutcome: {
      SC_ASSIGN(const auto report, protocol::decode<protocol::ReportOutcome>(message));
      credit(service_.meter().note_outcome(series_of(report.manifest), report.outcome));
      return Reply{};
    }
    case MessageType::Abort:
      SC_TRY(protocol::decode<protocol::Abort>(message));
      end_put();
      return Reply{};
    case MessageType::OpenRing:  // it comes here only without may_have_ring()
      if ((features_ & protocol::kFeatureRing) != 0) {
        return refuse(right());
      }
      [[fallthrough]];
    default:
      return util::fail(ErrorCode::Protocol, "malformed frame: its type is {}, expected a request",
                        static_cast<int>(header.type));
  }
}

Result<protocol::Welcome> Session::serve(const protocol::Hello& hello) {
  SC_ASSIGN(caller_.namespace_name, name_or(protocol::kDefaultNamespace, "namespace", hello.namespace_name));
  SC_ASSIGN(caller_.name, name_or("unnamed", "client name", hello.client_name));
  if (!hello.credential.empty()) {
    token_digest_ = digest_of_token(hello.credential);
  }
  const Right held = right();
  if (held == Right::None) {
    return refuse(held);
  }
  // Root can reopen a descriptor for writing, and can connect under any user id. So readers get none.
  const uint64_t descriptors =
      peer_.is_local && held == Right::Write ? protocol::kFeatureDescriptors | protocol::kFeatureRing : 0;
  const uint64_t exports =
      service_.tier() != nullptr && service_.tier()->exports() != nullptr ? protocol::kFeatureExports : 0;
  features_ =
      hello.features & (descriptors | exports | protocol::kFeatureSharedDescriptors |
                        protocol::kFeatureBlockBatches | protocol::kFeatureFeedsAndHints |
                        protocol::kFeaturePacking | protocol::kFeatureOutcomes | protocol::kFeaturePutTerms);
  caller_.knows_packing = (features_ & protocol::kFeaturePacking) != 0;
  client_ = &service_.clients().join(caller_.namespace_name, caller_.name);
  return protocol::Welcome{.features = features_};
}

Result<protocol::Found> Session::serve(const protocol::Attach& attach) {
  SC_ASSIGN(store::LookupResult found, store_.attach(caller_, attach.lease, attach.manifest));
  return to_wire(std::move(found));
}

Result<protocol::Changes> Session::serve(protocol::ReadFeed&& request) {
  std::unique_ptr<store::Feed> feed = std::move(feed_);  // a failure ends it
  if (feed == nullptr || request.manifests != feed_request_.manifests || request.salt != feed_request_.salt) {
    feed.reset();
    SC_ASSIGN(feed, store_.open_feed(caller_, request.manifests, request.salt));
    feed_request_ = std::move(request);
  }
  SC_ASSIGN(store::FeedBatch batch, feed->read());
  feed_ = std::move(feed);
  return protocol::Changes{std::move(batch.changes), batch.is_current};
}

Status Session::check_delivery(Delivery delivery) const {
  if (delivery > Delivery::Inline ||
      (delivery != Delivery::Inline && (features_ & protocol::kFeatureDescriptors) == 0)) {
    return util::invalid("this connection has no delivery {}", static_cast<int>(delivery));
  }
  return {};
}

template <class MakeMessage>
Reply Session::reply_with_batch(store::ReadBatch& batch, Delivery delivery, uint32_t request_id,
                                const MakeMessage& make_message) {
  Reply reply{.passes_files = delivery != Delivery::Inline && batch.payload.empty()};
  const uint64_t bytes = batch.payload.empty() ? attach_payload(batch, reply) : batch.payload.size();
  reply.frame = protocol::make_frame(make_message(), request_id, reply.passes_files ? 0 : bytes,
                                     static_cast<uint16_t>(reply.passes_files ? reply.files.size() : 0));
  reply.frame += batch.payload;
  service_.clients().update(*client_, [&](ClientRecord& client) { client.read_bytes += bytes; });
  return reply;
}

Result<Reply> Session::read(uint32_t request_id, util::Bytes message) {
  const auto started = Clock::now();
  SC_ASSIGN(protocol::Read request, protocol::decode<protocol::Read>(message));
  SC_TRY(check_delivery(request.delivery));
  const bool shares_descriptors = (features_ & protocol::kFeatureSharedDescriptors) != 0;
  SC_ASSIGN(store::ReadBatch batch,
            store_.read(caller_, {request.lease, request.manifest, request.tokens, std::move(request.tensors),
                                  request.cursor, needs_warming(request.delivery), shares_descriptors}));
  service_.latency(Call::Read).add(started);
  count_restored(request.manifest, batch);
  return reply_with_batch(batch, request.delivery, request_id, [&] {
    return protocol::ReadBatch{std::move(batch.reads), batch.next};
  });
}

Result<Reply> Session::read_blocks(uint32_t request_id, util::Bytes message) {
  const auto started = Clock::now();
  SC_ASSIGN(protocol::ReadBlocks request, protocol::decode<protocol::ReadBlocks>(message));
  SC_TRY(check_delivery(request.delivery));
  SC_ASSIGN(store::WholeBlocks whole, store_.read_blocks(caller_, request.leases,
                                                         {.manifest = request.manifest,
                                                          .tensors = std::move(request.tensors),
                                                          .warm = needs_warming(request.delivery)}));
  service_.latency(Call::Read).add(started);
  count_restored(request.manifest, whole.batch);
  return reply_with_batch(whole.batch, request.delivery, request_id, [&] {
    return protocol::BlockReads{whole.blocks, std::move(whole.batch.reads), std::move(whole.block_of)};
  });
}

Result<protocol::Export> Session::serve(protocol::OpenExport&& request) {
  return service_.tier()->exports()->open(caller_, std::move(request),
                                          service_.config()->tier.peers.max_exports);
}

Result<Reply> Session::read_export(uint32_t request_id, util::Bytes message) {
  SC_ASSIGN(const auto request, protocol::decode<protocol::ReadExport>(message));
  SC_ASSIGN(remote::Exports::Batch batch, service_.tier()->exports()->read(caller_, request));
  Reply reply{.frame = protocol::make_frame(batch.message, request_id, batch.bytes)};
  for (store::HitExport::Block& block : batch.blocks) {
    for (const model::Range run : block.runs) {
      reply.payload.push_back({reply.files.size(), run.begin, run.size()});
    }
    reply.files.push_back(std::move(block.file));
  }
  service_.clients().update(*client_, [&](ClientRecord& client) { client.read_bytes += batch.bytes; });
  return reply;
}

Result<protocol::Done> Session::serve(const protocol::ReportDamage& report) {
  SC_TRY(store_.report_damage(caller_, report.lease, report.file_id));
  return protocol::Done{};
}

Result<Manifest> Session::manifest_of(const Digest& id, const std::string& json) {
  if (!json.empty()) {
    SC_ASSIGN(last_manifest_, Manifest::parse(json));
    if (last_manifest_->id() != id) {
      return util::invalid("the manifest's id is {}, and the request has {}", to_hex(last_manifest_->id()),
                           to_hex(id));
    }
  } else if (!last_manifest_ || last_manifest_->id() != id) {
    last_manifest_ = store_.find_manifest(caller_, id);
  }
  if (!last_manifest_) {
    return util::fail(ErrorCode::UnknownManifest, "the namespace holds nothing under manifest {}",
                      to_hex(id));
  }
  return *last_manifest_;
}

Result<protocol::Admitted> Session::serve(const protocol::Admit& admit) {
  SC_ASSIGN(const Manifest manifest, manifest_of(admit.manifest, admit.manifest_json));
  SC_ASSIGN(Admission admission,
            store_.admit(caller_, manifest, {admit.batch, admit.prompt_tokens, admit.max_predictions}));
  if (service_.draining) {
    admission = {.size = admission.size, .reason = std::string(kDrainingMessage)};
  }
  if (right() != Right::Write) {
    admission = {.size = admission.size, .reason = read_only_error(caller_.namespace_name).message};
  }
  return protocol::Admitted{admission.admitted, admission.size.raw_bytes, admission.size.stored_bytes,
                            admission.fitting_tokens, admission.reason};
}

Status Session::begin_put(const Digest& manifest_id, const std::string& manifest_json,
                          const BeginWith& begin) {
  if (put_) {
    return util::fail(ErrorCode::Protocol,
                      "a connection has one put at a time, and this one's is still open");
  }
  if (const Right held = right(); held != Right::Write) {
    return refuse(held);
  }
  put_began_ = Clock::now();
  SC_ASSIGN(const Manifest manifest, manifest_of(manifest_id, manifest_json));
  // Counted first, so that a drain that has seen none in flight is never followed by one.
  ++service_.puts_in_flight;
  auto put = service_.draining ? Error{ErrorCode::Refused, std::string(kDrainingMessage)} : begin(manifest);
  if (!put) {
    --service_.puts_in_flight;
    return put.error();
  }
  put_ = *std::move(put);
  put_is_exact_ = std::ranges::none_of(manifest.tensors(),
                                       [](const TensorSpec& spec) { return spec.storage.type.has_value(); });
  return {};
}

Result<protocol::PutPlan> Session::serve(protocol::BeginPut&& begin) {
  SC_ASSIGN(const store::Terms terms, terms_of(begin.terms, begin.prompt.salt));
  std::optional<TracedPut> traced;
  SC_TRY(begin_put(begin.manifest, begin.manifest_json, [&](const Manifest& manifest) {
    if (!begin.block && service_.trace() != nullptr) {
      traced = TracedPut{manifest, begin.prompt};
    }
    store::PutSubject subject = std::move(begin.prompt);
    if (begin.block) {
      subject = *std::move(begin.block);
    }
    return store_.begin_put(caller_, manifest, std::move(subject), begin.offers, terms);
  }));
  traced_put_ = std::move(traced);
  return protocol::PutPlan{put_->reused_tokens().front(), put_->missing()};
}

Result<protocol::BlockPlan> Session::serve(const protocol::BeginBlocks& begin) {
  SC_ASSIGN(const store::Terms terms, terms_of(begin.terms, ""));
  SC_TRY(begin_put(begin.manifest, begin.manifest_json, [&](const Manifest& manifest) {
    return store_.begin_blocks(caller_, manifest, begin.blocks, terms);
  }));
  return protocol::BlockPlan{put_->reused_tokens()};
}

void Session::attempt_write(const std::function<Status()>& write) {
  util::yield_to_short_work();
  if (!written_.get()) {
    return;
  }
  Status status;
  try {
    status = right() == Right::Write
                 ? write()
                 : util::fail(ErrorCode::Refused, "the grant was withdrawn while the put was in flight");
  } catch (const std::exception& exception) {
    status = Error{ErrorCode::Internal, exception.what()};
  }
  written_.with([&](Status& first) { first = first ? status : first; });
}

void Session::write(MessageType type, util::Bytes message, util::Bytes payload) {
  attempt_write([&]() -> Status {
    protocol::WriteBlocks write;
    if (type == MessageType::WriteBlocks) {
      SC_ASSIGN(write, protocol::decode<protocol::WriteBlocks>(message));
    } else {
      SC_ASSIGN(auto plain, protocol::decode<protocol::Write>(message));
      write = {.pieces = std::move(plain.pieces), .payload_checksum = plain.payload_checksum};
    }
    if (util::checksum(payload) != write.payload_checksum) {
      return util::fail(ErrorCode::Protocol, "malformed Write: its payload fails its checksum");
    }
    return put_->write(write.pieces, write.blocks, payload);
  });
}

void Session::write_slot(util::Bytes message, util::Bytes slot) {
  attempt_write([&]() -> Status {
    SC_ASSIGN(const auto write, protocol::decode<protocol::WriteInRing>(message));
    if (write.payload_bytes > slot.size()) {
      return util::fail(ErrorCode::Protocol,
                        "malformed WriteInRing: payload_bytes is {}, expected at most {}",
                        write.payload_bytes, slot.size());
    }
    util::Bytes payload = slot.first(write.payload_bytes);
    // The codecs rely on values that stay as they checked them. Exact bytes that change only fail their
    // checksum.
    if (!put_is_exact_) {
      thread_local std::vector<std::byte> copy;
      copy.assign(payload.begin(), payload.end());
      payload = copy;
    }
    return put_->write(write.pieces, write.blocks, payload);
  });
}

Result<std::vector<model::PutSize>> Session::commit_put(bool sync) {
  if (!put_) {
    return util::fail(ErrorCode::Protocol, "there is no put to commit");
  }
  const Right held = right();
  const Status written = held == Right::Write ? written_.get() : refuse(held);
  auto committed = written ? put_->commit(sync) : written.error();
  const uint64_t reused_tokens = put_->reused_tokens().size() == 1 ? put_->reused_tokens().front() : 0;
  if (const auto trace = committed && traced_put_ ? service_.trace() : nullptr) {
    trace->record_put(caller_.namespace_name, traced_put_->manifest, std::move(traced_put_->prompt),
                      reused_tokens, committed->sizes.front().stored_bytes);
  }
  end_put();
  if (!committed) {
    return committed.error();
  }
  if (service_.tier() != nullptr) {
    service_.tier()->note_put(committed->prefixes, reused_tokens, time_to_live());
  }
  service_.latency(Call::Put).add(put_began_);
  bool is_first_non_finite = false;
  service_.non_finite_puts += committed->non_finite ? 1 : 0;
  service_.clients().update(*client_, [&](ClientRecord& client) {
    for (const model::PutSize& size : committed->sizes) {
      ++client.puts;
      client.put_bytes += size.stored_bytes;
    }
    is_first_non_finite = committed->non_finite && client.non_finite_puts++ == 0;
  });
  if (is_first_non_finite) {
    log::warning("client {} stored NaN or infinity; `evict --writer` removes what it stored",
                 util::quote(caller_.name));
  }
  return std::move(committed->sizes);
}

Result<protocol::Committed> Session::serve(const protocol::Commit& commit) {
  SC_ASSIGN(const std::vector<model::PutSize> sizes, commit_put(commit.sync));
  return protocol::Committed{sizes.front().stored_bytes, sizes.front().exact_segments};
}

Result<protocol::CommittedBlocks> Session::serve(const protocol::CommitBlocks& commit) {
  SC_ASSIGN(std::vector<model::PutSize> sizes, commit_put(commit.sync));
  return protocol::CommittedBlocks{std::move(sizes)};
}

void Session::end_put() {
  if (put_) {
    put_.reset();
    --service_.puts_in_flight;
  }
  traced_put_.reset();
  (void)written_.exchange({});
}

void Session::close() {
  feed_.reset();
  end_put();
  if (is_peer()) {
    service_.tier()->exports()->close(caller_);
  }
  if (is_greeted()) {
    store_.disconnect(caller_);
    service_.clients().leave(*std::exchange(client_, nullptr));
  }
}

}  // namespace statecache::daemon
