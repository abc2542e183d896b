// Moves the data socket's frames between clients and their sessions.
#include <sys/resource.h>
#include <sys/socket.h>

#include <boost/asio/post.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/use_awaitable.hpp>

#include "daemon/server/connection_table.h"
#include "daemon/server/cores.h"
#include "daemon/server/frame_memory.h"
#include "daemon/server/reactor.h"
#include "daemon/server/servers.h"
#include "daemon/server/session.h"
#include "daemon/server/write_ring.h"
#include "util/fail.h"
#include "util/text.h"
#include "util/worker_thread.h"

namespace statecache::daemon {
namespace {

using namespace std::chrono_literals;
using protocol::MessageType;

constexpr auto kHelloTimeout = 10s;
constexpr auto kHelloGrace = 250ms;  // before a silent newcomer can be displaced
constexpr auto kPeerGrace = 250ms;   // the same for another daemon that is idle
constexpr auto kMaxPutTime = 1h;
// A connection may always hold one frame of this size. More comes out of limits that all share, and that
// nobody waits for, so a stalled client can't hold up another.
constexpr uint64_t kOwnMessageBytes = 1 << 20;
constexpr uint64_t kSharedMessageBytes = 192 << 20;
constexpr uint64_t kSharedWriteBytes = 32 << 20;
constexpr uint64_t kSharedRingBytes = 256 << 20;
constexpr size_t kMaxWritesInFlight = 4;
constexpr uint64_t kMaxHelloBytes = 64 << 10;
constexpr uint64_t kReservedDescriptors = 512;  // for the index, block files and the admin socket
constexpr uint64_t kReactorDescriptors = 3;

// Each kind of work has its own pool, so that a slow disk or a burst of puts doesn't hold up lookups.
struct WorkerPools {
  WorkerPools(Service& served, TlsIdentity* identity, size_t threads)
      : service(served),
        tls(identity),
        lookups(2 * threads + 2),
        reads(2 * threads + 2),
        begins(threads + 2),
        writes(2 * threads),
        commits(2 * threads + 2) {}

  asio::thread_pool& pool_for(MessageType type) {
    if (type == MessageType::Read || type == MessageType::ReadBlocks || type == MessageType::ReportDamage) {
      return reads;
    }
    if (type == MessageType::BeginPut || type == MessageType::BeginBlocks) {
      return begins;  // it may wait for a sync
    }
    if (type == MessageType::ReadFeed || type == MessageType::Hint) {
      return advice;
    }
    if (protocol::is_for_peers(type)) {
      return type == MessageType::OpenExport ? peer_lookups : peer_reads;
    }
    const bool ends_put =
        type == MessageType::Commit || type == MessageType::CommitBlocks || type == MessageType::Abort;
    return ends_put ? commits : lookups;
  }

  Service& service;
  TlsIdentity* tls;
  ConnectionTable table;
  ByteLimit messages{kSharedMessageBytes};
  ByteLimit extra_writes{kSharedWriteBytes};
  ByteLimit rings{kSharedRingBytes};
  asio::thread_pool lookups;
  asio::thread_pool reads;
  asio::thread_pool begins;
  asio::thread_pool writes;
  asio::thread_pool commits;
  asio::thread_pool advice{4};  // feeds and hints, which no request of an engine waits for
  asio::thread_pool peer_lookups{1};
  asio::thread_pool peer_reads{4};
  asio::thread_pool tls_files{1};
};

// A stalled disk keeps the threads that were using it. Each pool gets as many more, so that the other disks
// are still served.
class SpareThreads {
 public:
  explicit SpareThreads(WorkerPools& pools)
      : pools_{&pools.lookups, &pools.reads, &pools.begins, &pools.writes, &pools.commits} {
    watcher_.emplace().repeat(
        [] { return kInterval; },
        [this, &store = pools.service.store()] {
          while (threads_.size() < std::min(store.stalled_calls(), kMaxEach) * pools_.size()) {
            threads_.emplace_back([pool = pools_[threads_.size() % pools_.size()]] { pool->attach(); });
          }
        });
  }

  ~SpareThreads() {
    watcher_.reset();
    for (asio::thread_pool* pool : std::span(pools_).first(std::min(threads_.size(), pools_.size()))) {
      pool->stop();
    }
  }

 private:
  static constexpr std::chrono::milliseconds kInterval{500};
  static constexpr size_t kMaxEach = 64;

  const std::array<asio::thread_pool*, 5> pools_;
  std::vector<std::jthread> threads_;  // for the watcher
  std::optional<util::WorkerThread> watcher_;
};

class Connection {
 public:
  Connection(WorkerPools& pools, Socket& socket, ConnectionTable::ConnectionSlot& slot, bool is_local)
      : pools_(pools),
        socket_(socket),
        slot_(slot),
        session_(pools.service, peer_of(socket.fd(), is_local)),
        write_done_(socket.stream().get_executor()) {}

  awaitable<void> run(bool has_tls) {
    try {
      socket_.expire_after(std::min<Clock::duration>(kHelloTimeout, pools_.service.config()->stall_timeout));
      bool open = true;
      if (has_tls) {
        open = co_await shake_hands();
      }
      while (open) {
        open = co_await serve_frame();
      }
    } catch (const std::exception& error) {
      log::error("closing a connection after an exception: {}", util::printable(error.what()));
    }
    ::shutdown(socket_.fd(), SHUT_RDWR);
    co_await wait_for_writes(0);
    const std::function<void()> close = [this] { session_.close(); };
    co_await run_on(pools_.commits, close);
  }

 private:
  awaitable<bool> shake_hands() {
    bool open = co_await socket_.expect_tls();
    if (open) {
      std::shared_ptr<const protocol::TlsContext> context;
      const std::function<void()> refresh = [&] { context = pools_.tls->refresh(); };
      co_await run_on(pools_.tls_files, refresh);
      open = co_await socket_.start_tls(*context);
    }
    co_return open;
  }

  // Sets the deadline for a client that has nothing under way. Until its hello, the first one stands.
  void wait_as_idle() {
    const Clock::time_point now = Clock::now();
    if (const auto began = session_.put_began()) {
      socket_.expire_at(std::min(now + stall_timeout_, *began + kMaxPutTime));
    } else if (session_.is_greeted()) {
      socket_.never_expire();
      // A large fleet's idle connections mustn't keep an engine out.
      slot_.yields_at =
          now + (session_.is_peer() ? std::min<Clock::duration>(kPeerGrace, stall_timeout_) : stall_timeout_);
      spare_buffers_.clear();
    }
  }

  awaitable<bool> serve_frame() {
    stall_timeout_ = pools_.service.config()->stall_timeout;
    wait_as_idle();
    protocol::FrameHeader header;
    const util::MutableBytes header_bytes = std::as_writable_bytes(std::span(&header, 1));
    const size_t first = co_await socket_.read_some(header_bytes);
    if (first == 0) {
      co_return false;
    }
    if (session_.is_greeted()) {
      slot_.yields_at = Clock::time_point::max();
      socket_.expire_when_stalled(stall_timeout_);
    }
    // Whoever speaks another protocol may never send a whole header.
    const util::MutableBytes rest =
        header_bytes.subspan(header.magic == protocol::kFrameMagic ? first : sizeof header);
    bool open = co_await socket_.read(rest);
    if (!open) {
      co_return false;
    }
    if (const Status valid = check(header); !valid) {
      open = co_await refuse(valid.error(), 0);
    } else if (protocol::is_write(header.type)) {
      open = co_await take_write(header);
    } else if (header.type == MessageType::WriteInRing) {
      open = co_await take_write_in_ring(header);
    } else {
      open = co_await take_request(header);
    }
    co_return open;
  }

  Status check(const protocol::FrameHeader& header) const {
    if (Status valid = protocol::check_header(header); !valid) {
      return valid;
    }
    const bool is_write = protocol::is_write(header.type) || header.type == MessageType::WriteInRing;
    const uint64_t max_bytes = !session_.is_greeted() ? kMaxHelloBytes
                               : is_write             ? kOwnMessageBytes / 4
                                                      : protocol::kMaxMessageBytes;
    if (header.message_bytes > max_bytes) {
      return util::fail(ErrorCode::Protocol, "malformed frame: message_bytes is {}, expected at most {}{}",
                        header.message_bytes, max_bytes, session_.is_greeted() ? "" : " for a Hello");
    }
    if (header.descriptors > 0 || (header.payload_bytes > 0 && !is_write)) {
      return util::fail(ErrorCode::Protocol,
                        "malformed frame: no request has descriptors, and only Write a payload");
    }
    if (is_write && !session_.put_began()) {
      return util::fail(ErrorCode::Protocol, "a Write needs an open put");
    }
    if (header.type == MessageType::WriteInRing && !ring_) {
      return util::fail(ErrorCode::Protocol, "a WriteInRing needs a ring");
    }
    return {};
  }

  awaitable<bool> refuse(const Error& error, uint32_t request_id) {
    const Reply reply = failure_reply(error, request_id);
    const bool open = co_await send(reply);
    co_return open;
  }

  // Reads past a message that there is no room for, so that the connection and its leases last.
  awaitable<bool> refuse_large(const protocol::FrameHeader& header) {
    Buffer scratch;
    for (uint64_t left = header.message_bytes; left > 0;) {
      const util::MutableBytes chunk = scratch.resize(std::min<uint64_t>(left, 64 << 10));
      const bool open = co_await socket_.read(chunk);
      if (!open) {
        co_return false;
      }
      left -= chunk.size();
    }
    const Error error = util::fail(ErrorCode::Busy, "other large requests fill the limit of {}",
                                   util::format_bytes(kSharedMessageBytes));
    const bool open = co_await refuse(error, header.request_id);
    co_return open;
  }

  awaitable<bool> take_request(const protocol::FrameHeader& header) {
    const uint64_t shared_bytes = header.message_bytes > kOwnMessageBytes ? header.message_bytes : 0;
    std::shared_ptr<void> allowed = pools_.messages.take(shared_bytes);
    bool open = false;
    if (allowed == nullptr) {
      open = co_await refuse_large(header);
      co_return open;
    }
    Buffer buffer;
    const util::MutableBytes message = buffer.resize(header.message_bytes);
    open = co_await socket_.read(message);
    if (!open) {
      co_return false;
    }
    socket_.never_expire();
    slot_.yields_at = Clock::time_point::max();
    co_await wait_for_writes(0);
    Reply reply;
    // Handing a request to a pool and back takes longer than most lookups do.
    if (const Status whole = protocol::check_message(header, message); !whole) {
      reply = failure_reply(whole.error(), 0);
    } else if (header.type == MessageType::OpenRing && session_.may_have_ring()) {
      const std::function<void()> handle = [&] { reply = open_ring(header.request_id); };
      co_await run_on(pools_.lookups, handle);
    } else if (std::optional<Reply> quick = session_.handle_at_once(header, message)) {
      reply = *std::move(quick);
    } else {
      const std::function<void()> handle = [&] { reply = session_.handle(header, message); };
      co_await run_on(pools_.pool_for(header.type), handle);
    }
    buffer = {};
    if (reply.deferral) {
      const Deferral deferral = *std::move(reply.deferral);
      co_await wait_for_fetch(deferral);
      const std::function<void()> resume = [&] { reply = session_.resume(header, deferral); };
      co_await run_on(pools_.lookups, resume);
    }
    allowed.reset();
    open = co_await send(reply);
    co_return open;
  }

  // It holds no thread, so a slow bucket can't delay other lookups.
  awaitable<void> wait_for_fetch(const Deferral& deferral) {
    const auto timer = std::make_shared<asio::steady_timer>(write_done_.get_executor(), deferral.deadline);
    const bool is_running =
        deferral.wait->listen([timer] { asio::post(timer->get_executor(), [timer] { timer->cancel(); }); });
    boost::system::error_code ignored;
    auto token = asio::redirect_error(asio::use_awaitable, ignored);
    if (is_running) {
      co_await timer->async_wait(token);
    }
    deferral.wait->leave();
  }

  // The next frame is read while the pool encodes and writes this one.
  awaitable<bool> take_write(const protocol::FrameHeader& header) {
    const size_t size = header.message_bytes + header.payload_bytes;
    socket_.never_expire();
    co_await wait_for_writes(kMaxWritesInFlight - 1);
    std::shared_ptr<void> allowed = pools_.extra_writes.take(writes_in_flight_ == 0 ? 0 : size);
    if (allowed == nullptr) {
      co_await wait_for_writes(0);
      spare_buffers_.resize(1);
    }
    Buffer buffer;
    if (!spare_buffers_.empty()) {
      buffer = std::move(spare_buffers_.back());
      spare_buffers_.pop_back();
    }
    const util::MutableBytes bytes = buffer.resize(size);
    socket_.expire_when_stalled(stall_timeout_);
    bool open = co_await socket_.read(bytes);
    if (!open) {
      co_return false;
    }
    const util::Bytes message = bytes.first(header.message_bytes);
    if (const Status whole = protocol::check_message(header, message); !whole) {
      open = co_await refuse(whole.error(), 0);
    } else {
      start_write(header.type, std::move(buffer), std::move(allowed), message, bytes.subspan(message.size()));
    }
    co_return open;
  }

  void start_write(MessageType type, Buffer buffer, std::shared_ptr<void> allowed, util::Bytes message,
                   util::Bytes payload) {
    asio::post(pools_.writes, [this, type, home = write_done_.get_executor(), buffer = std::move(buffer),
                               allowed = std::move(allowed), message, payload]() mutable {
      session_.write(type, message, payload);
      allowed.reset();
      asio::post(home, [this, spare = std::move(buffer)]() mutable {
        if (spare_buffers_.empty()) {
          spare_buffers_.push_back(std::move(spare));
        }
        note_write_done();
      });
    });
    ++writes_in_flight_;
  }

  Reply open_ring(uint32_t request_id) {
    ring_.reset();
    auto opened = WriteRing::open(pools_.rings);
    if (!opened) {
      return failure_reply(opened.error(), request_id);
    }
    Reply reply{.frame = protocol::make_frame(protocol::Ring{}, request_id, 0, 1), .passes_files = true};
    reply.files.push_back(opened->take_descriptor());
    ring_ = *std::move(opened);
    return reply;
  }

  awaitable<bool> take_write_in_ring(const protocol::FrameHeader& header) {
    const util::MutableBytes message = ring_->next_message().resize(header.message_bytes);
    bool open = co_await socket_.read(message);
    if (!open) {
      co_return false;
    }
    if (const Status whole = protocol::check_message(header, message); !whole) {
      open = co_await refuse(whole.error(), 0);
      co_return open;
    }
    socket_.never_expire();
    const uint64_t write = ring_->start_write();
    asio::post(pools_.writes,
               [this, home = write_done_.get_executor(), write, message, slot = ring_->slot_of(write)] {
                 session_.write_slot(message, slot);
                 asio::post(home, [this, write] {
                   ring_->finish_write(write);
                   note_write_done();
                 });
               });
    ++writes_in_flight_;
    while (!ring_->may_answer()) {
      co_await wait_for_writes(writes_in_flight_ - 1);
    }
    const Reply reply{.frame = protocol::make_frame(protocol::Done{}, header.request_id)};
    open = co_await send(reply);
    co_return open;
  }

  void note_write_done() {
    --writes_in_flight_;
    write_done_.cancel();
  }

  awaitable<void> wait_for_writes(size_t max_left) {
    boost::system::error_code ignored;
    auto token = asio::redirect_error(asio::use_awaitable, ignored);
    while (writes_in_flight_ > max_left) {
      write_done_.expires_at(Clock::time_point::max());
      co_await write_done_.async_wait(token);
    }
  }

  awaitable<bool> send(const Reply& reply) {
    socket_.expire_when_stalled(stall_timeout_);
    const util::Bytes frame = util::as_bytes(reply.frame);
    bool open = false;
    if (reply.passes_files) {
      open = co_await socket_.write(frame, reply.files);
    } else {
      open = co_await socket_.write(frame);
    }
    for (size_t i = 0; open && i < reply.payload.size(); ++i) {
      const Reply::FileBytes& part = reply.payload[i];
      const int file = reply.files[part.file].get();
      open = co_await socket_.send_file(file, part.offset, part.bytes);
    }
    co_return open && !reply.closes;
  }

  WorkerPools& pools_;
  Socket& socket_;
  ConnectionTable::ConnectionSlot& slot_;
  Session session_;
  std::chrono::milliseconds stall_timeout_{};
  asio::steady_timer write_done_;  // cancelled as a signal
  size_t writes_in_flight_ = 0;
  std::vector<Buffer> spare_buffers_;
  std::optional<WriteRing> ring_;
};

size_t thread_count(const Config& config) {
  return config.threads > 0 ? config.threads : usable_cores();
}

// Connections must leave descriptors for the work that they ask for.
uint64_t connections_that_fit(size_t reactors) {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur -
         std::min<uint64_t>(kReservedDescriptors + reactors * kReactorDescriptors, limit.rlim_cur * 3 / 4);
}

class DataServer final : public Server {
 public:
  DataServer(Service& service, std::span<const Listener> listeners, TlsIdentity* tls)
      : pools_(service, tls, thread_count(*service.config())),
        reactors_each_(std::max<size_t>(1, thread_count(*service.config()) / (tls == nullptr ? 2 : 1))),
        reactors_(reactors_each_ * (service.config()->tier.peers.is_on() ? 2 : 1)) {
    for (const Listener& listener : listeners) {
      acceptor_.listen(listener, [this, is_local = listener.is_unix()](util::UniqueFd fd) {
        accept(std::move(fd), is_local);
      });
    }
  }

  bool is_responsive() const override { return std::ranges::all_of(reactors_, &Reactor::is_responsive); }

 private:
  // Keeps a connection counted, and in its slot, for as long as its handler exists.
  struct ConnectionGuard {
    ConnectionGuard(WorkerPools& owner, std::shared_ptr<ConnectionTable::ConnectionSlot> taken)
        : pools(owner), slot(std::move(taken)) {
      ++pools.service.connections;
    }
    ~ConnectionGuard() { --pools.service.connections; }

    WorkerPools& pools;
    std::shared_ptr<ConnectionTable::ConnectionSlot> slot;
  };

  static awaitable<void> serve(ConnectionGuard& guard, Socket& socket, bool is_local) {
    Connection connection(guard.pools, socket, *guard.slot, is_local);
    // The slot names the descriptor, so it must go first.
    const std::shared_ptr<void> leave(nullptr, [&guard](void*) { guard.pools.table.leave(guard.slot); });
    const bool has_tls = !is_local && guard.pools.tls != nullptr;
    co_await connection.run(has_tls);
  }

  void accept(util::UniqueFd fd, bool is_local) {
    const uint64_t limit =
        std::min(pools_.service.config()->max_connections, connections_that_fit(reactors_.size()));
    auto slot = pools_.table.admit(fd.get(), limit, Clock::now() + kHelloGrace);
    if (slot == nullptr) {
      ++pools_.service.refused_connections;
      const Reply reply = failure_reply(
          util::fail(ErrorCode::Busy, "the daemon has {} connections, which is its limit", limit), 0);
      ::send(fd.get(), reply.frame.data(), reply.frame.size(), MSG_NOSIGNAL);
      return;
    }
    const auto guard = std::make_shared<ConnectionGuard>(pools_, std::move(slot));
    // With peers, TCP has threads of its own, so that sending to them doesn't delay local engines.
    const size_t first = is_local ? 0 : reactors_.size() - reactors_each_;
    reactors_[first + next_reactor_++ % reactors_each_].serve(
        std::move(fd), [guard, is_local](Socket& socket) { return serve(*guard, socket, is_local); });
  }

  WorkerPools pools_;
  SpareThreads spare_threads_{pools_};
  const size_t reactors_each_;
  std::vector<Reactor> reactors_;
  size_t next_reactor_ = 0;
  Reactor acceptor_;  // last, so that it stops first
};

}  // namespace

std::unique_ptr<Server> serve_data(Service& service, std::span<const Listener> listeners, TlsIdentity* tls) {
  return std::make_unique<DataServer>(service, listeners, tls);
}

}  // namespace statecache::daemon
