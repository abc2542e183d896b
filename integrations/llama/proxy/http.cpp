#include "llama/proxy/http.h"

#include <fcntl.h>
#include <poll.h>

#include <atomic>
#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>
#include <charconv>
#include <thread>

#include "llama/proxy/json.h"
#include "protocol/address.h"
#include "util/fail.h"
#include "util/log.h"
#include "util/text.h"
#include "util/try.h"

namespace statecache::proxy {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using Clock = std::chrono::steady_clock;
using Code = boost::system::error_code;
using Socket = asio::generic::stream_protocol::socket;
using namespace std::chrono_literals;

constexpr uint64_t kMaxBodyBytes = 100 << 20;  // as llama-server has it
constexpr uint32_t kMaxHeaderBytes = 64 << 10;
constexpr size_t kPieceBytes = 64 << 10;
constexpr int kMaxConnections = 512;
constexpr auto kConnectTime = 5s;
constexpr auto kClientTime = 120s;  // to send a request, or take a piece of a response
constexpr auto kSilenceTime = 1h;   // a long reply that isn't streamed is all silence

// Never run: every wait is a poll() of the calling thread.
asio::io_context& context() {
  static auto* const instance = new asio::io_context;
  return *instance;
}

// A stream for Beast's synchronous calls, which have no deadline of their own.
class Stream {
 public:
  explicit Stream(int watched_fd = -1) : watched_fd_(watched_fd) {}

  Socket& socket() { return socket_; }
  void allow(Clock::duration time) { deadline_ = Clock::now() + time; }

  Code prepare() {
    Code ignored;
    socket_.set_option(asio::ip::tcp::no_delay(true), ignored);
    Code code;
    socket_.non_blocking(true, code);
    return code;
  }

  Code connect(const Socket::endpoint_type& endpoint) {
    Code code;
    socket_ = Socket(context());
    if (socket_.open(endpoint.protocol(), code) || (code = prepare())) {
      return code;
    }
    if (::connect(socket_.native_handle(), endpoint.data(), endpoint.size()) == 0) {
      return {};
    }
    int number = errno;
    socklen_t size = sizeof number;
    if (number == EINPROGRESS && !(code = wait(POLLOUT))) {
      ::getsockopt(socket_.native_handle(), SOL_SOCKET, SO_ERROR, &number, &size);
    }
    return code ? code : Code(number, boost::system::system_category());
  }

  template <class Buffers>
  size_t read_some(const Buffers& buffers, Code& code) {
    return transfer(POLLIN, code, [&] { return socket_.read_some(buffers, code); });
  }
  template <class Buffers>
  size_t write_some(const Buffers& buffers, Code& code) {
    return transfer(POLLOUT, code, [&] { return socket_.write_some(buffers, code); });
  }
  // Beast's concepts ask for the throwing forms too, which nothing calls.
  template <class Buffers>
  size_t read_some(const Buffers& buffers);
  template <class Buffers>
  size_t write_some(const Buffers& buffers);

 private:
  template <class Call>
  size_t transfer(int16_t event, Code& code, const Call& call) {
    while (true) {
      const size_t bytes = call();
      if (code != asio::error::would_block || (code = wait(event))) {
        return bytes;
      }
    }
  }

  Code wait(int16_t event) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_ - Clock::now()).count();
    pollfd fds[] = {{socket_.native_handle(), event, 0}, {watched_fd_, POLLRDHUP, 0}};
    if (left <= 0 || ::poll(fds, 2, static_cast<int>(left)) == 0) {
      return asio::error::timed_out;
    }
    return fds[1].revents != 0 ? asio::error::operation_aborted : Code();
  }

  Socket socket_{context()};
  int watched_fd_;
  Clock::time_point deadline_;
};

Result<std::vector<asio::ip::tcp::endpoint>> resolve(const std::string& address) {
  SC_ASSIGN(const protocol::TcpAddress parsed, protocol::parse_tcp_address(address));
  Code code;
  const auto found =
      asio::ip::tcp::resolver(context()).resolve(parsed.host, std::to_string(parsed.port), code);
  if (code) {
    return util::fail(ErrorCode::Unavailable, "can't resolve {}: {}", util::quote(address), code.message());
  }
  return std::vector<asio::ip::tcp::endpoint>(found.begin(), found.end());
}

Error fault(const Code& code) {
  return {code == asio::error::timed_out ? ErrorCode::DeadlineExceeded : ErrorCode::Unavailable,
          code.message()};
}

bool concerns_one_hop(http::field name) {
  using enum http::field;
  return name == connection || name == keep_alive || name == proxy_connection || name == te ||
         name == trailer || name == transfer_encoding || name == upgrade || name == expect ||
         name == content_length;
}

Status send(Stream& stream, const Address& server, const Request& request, Clock::duration time) {
  const bool is_local = protocol::is_socket_path(server);
  Code code;
  stream.allow(kConnectTime);
  if (is_local) {
    code = stream.connect(asio::local::stream_protocol::endpoint(server));
  } else {
    SC_ASSIGN(const auto endpoints, resolve(server));
    for (const asio::ip::tcp::endpoint& endpoint : endpoints) {
      if (!(code = stream.connect(endpoint))) {
        break;
      }
    }
  }
  if (code) {
    return fault(code);
  }
  http::request<http::span_body<const char>> message;
  message.method_string(request.method);
  message.target(request.target);
  for (const auto& [name, value] : request.headers) {
    message.insert(name, value);
  }
  message.set(http::field::host, is_local ? "localhost" : server);
  message.keep_alive(false);
  message.body() = {request.body.data(), request.body.size()};
  message.content_length(request.body.size());
  stream.allow(time);
  http::write(stream, message, code);
  // A server may refuse a request, and close, before it has read all of it.
  return code && code != asio::error::broken_pipe ? Status(fault(code)) : Status();
}

}  // namespace

std::string path_of(const Request& request) {
  const std::string_view target =
      std::string_view(request.target).substr(0, request.target.find_first_of("?#"));
  std::string path;
  for (size_t at = 0; at < target.size(); ++at) {
    const char* digits = target.data() + at + 1;
    uint8_t byte = 0;
    const bool is_escape = target[at] == '%' && at + 2 < target.size() &&
                           std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    path += is_escape ? static_cast<char>(byte) : target[at];
    at += is_escape ? 2 : 0;
  }
  return path;
}

struct Caller::State {
  Stream stream;
  boost::beast::flat_buffer buffer;
  unsigned version = 11;
  bool is_head = false;
  bool keeps_alive = false;

  std::optional<Request> read_request() {
    http::request_parser<http::string_body> parser;
    parser.header_limit(kMaxHeaderBytes);
    parser.body_limit(kMaxBodyBytes);
    Code code;
    stream.allow(kClientTime);
    http::read_header(stream, buffer, parser, code);
    if (!code && boost::beast::iequals(parser.get()[http::field::expect], "100-continue")) {
      asio::write(stream, asio::buffer(std::string_view("HTTP/1.1 100 Continue\r\n\r\n")), code);
    }
    if (!code) {
      http::read(stream, buffer, parser, code);
    }
    auto& message = parser.get();
    keeps_alive = !code && message.keep_alive();
    is_head = message.method() == http::verb::head;
    if (code) {
      if (parser.got_some()) {
        Caller(*this).reply_error(code == http::error::body_limit ? 413 : 400,
                                  "bad request: " + code.message());
      }
      return std::nullopt;
    }
    version = message.version();
    Request request{message.method_string(), message.target(), {}, std::move(message.body())};
    for (const auto& field : message) {
      if (!concerns_one_hop(field.name())) {
        request.headers.emplace_back(field.name_string(), field.value());
      }
    }
    return request;
  }
};

int Caller::fd() const {
  return state_.stream.socket().native_handle();
}

bool Caller::has_left() const {
  pollfd watched{fd(), POLLRDHUP, 0};
  return ::poll(&watched, 1, 0) > 0;
}

void Caller::reply(const Response& response, std::string_view content_type) {
  http::response<http::span_body<const char>> message(http::status::ok, state_.version);
  message.result(response.status);
  message.set(http::field::content_type, content_type);
  message.keep_alive(state_.keeps_alive);
  message.content_length(response.body.size());
  message.body() = {response.body.data(), state_.is_head ? 0 : response.body.size()};
  Code code;
  state_.stream.allow(kClientTime);
  http::write(state_.stream, message, code);
  state_.keeps_alive &= !code;
}

void Caller::reply_error(unsigned status, std::string_view message) {
  const Json error = {{"code", status},
                      {"message", "statecache-llama: " + util::printable(message)},
                      {"type", status >= 500 ? "unavailable_error" : "invalid_request_error"}};
  reply({status, to_text({{"error", error}})});
}

Relayed Caller::relay(const Address& server, const Request& request, const Headers& added,
                      const BodyFilter& filter) {
  Stream upstream(fd());
  const auto ended_by = [&](unsigned status, const Error& error) {
    state_.keeps_alive &= status == 0;
    return Relayed{.status = status, .server_fault = has_left() ? std::nullopt : std::optional(error)};
  };
  if (const Status sent = send(upstream, server, request, kSilenceTime); !sent) {
    return ended_by(0, sent.error());
  }
  boost::beast::flat_buffer buffer;
  buffer.reserve(kPieceBytes);
  http::response_parser<http::buffer_body> parser;
  parser.header_limit(kMaxHeaderBytes);
  parser.body_limit(UINT64_MAX);
  parser.skip(state_.is_head);
  Code code;
  if (http::read_header(upstream, buffer, parser, code); code) {
    return ended_by(0, fault(code));
  }

  const unsigned status = parser.get().result_int();
  const bool is_filtered = filter.pass && status == 200;
  const bool keeps_length = !is_filtered || !filter.changes_length;
  http::response<http::buffer_body> message(http::status::ok, state_.version);
  message.result(status);
  for (const auto& field : parser.get()) {
    if (!concerns_one_hop(field.name()) || (keeps_length && field.name() == http::field::content_length)) {
      message.insert(field.name_string(), field.value());
    }
  }
  for (const auto& [name, value] : added) {
    message.set(name, value);
  }
  if (!parser.is_done() && (!keeps_length || !parser.content_length())) {
    // An HTTP/1.0 client learns of the end by the close.
    message.chunked(state_.version >= 11);
    state_.keeps_alive &= state_.version >= 11;
  }
  message.keep_alive(state_.keeps_alive);
  http::response_serializer<http::buffer_body> serializer(message);
  state_.stream.allow(kClientTime);
  http::write_header(state_.stream, serializer, code);

  std::string piece(kPieceBytes, '\0');
  while (!code && !parser.is_done()) {
    parser.get().body() = {piece.data(), piece.size(), true};
    upstream.allow(kSilenceTime);
    if (http::read_some(upstream, buffer, parser, code); code && code != http::error::need_buffer) {
      return ended_by(status, fault(code));
    }
    const std::string_view got(piece.data(), piece.size() - parser.get().body().size);
    std::string sent = is_filtered ? filter.pass(got, parser.is_done()) : std::string(got);
    code = {};
    if (!sent.empty() || parser.is_done()) {
      message.body() = {sent.empty() ? nullptr : sent.data(), sent.size(), !parser.is_done()};
      state_.stream.allow(kClientTime);
      http::write(state_.stream, serializer, code);
      code = code == http::error::need_buffer ? Code() : code;
    }
  }
  state_.keeps_alive &= !code;
  return {.status = status, .is_whole = parser.is_done()};
}

Result<Response> fetch(const Address& server, const Request& request, std::chrono::seconds timeout,
                       int watched_fd) {
  Stream stream(watched_fd);
  SC_TRY(send(stream, server, request, timeout));
  boost::beast::flat_buffer buffer;
  buffer.reserve(kPieceBytes);
  http::response_parser<http::string_body> parser;
  parser.header_limit(kMaxHeaderBytes);
  parser.body_limit(kMaxBodyBytes);
  Code code;
  if (http::read(stream, buffer, parser, code); code) {
    return fault(code);
  }
  return Response{parser.get().result_int(), std::move(parser.get().body())};
}

struct Listener::State {
  asio::ip::tcp::acceptor acceptor{context()};
  std::atomic<int> connections = 0;
};

Result<Listener> Listener::open(const std::string& address) {
  SC_ASSIGN(const auto endpoints, resolve(address));
  Listener listener;
  listener.state_ = std::make_shared<State>();
  asio::ip::tcp::acceptor& acceptor = listener.state_->acceptor;
  Code code;
  if (acceptor.open(endpoints.front().protocol(), code) ||
      acceptor.set_option(asio::socket_base::reuse_address(true), code) ||
      acceptor.bind(endpoints.front(), code) || acceptor.listen(kMaxConnections, code)) {
    return util::fail(ErrorCode::Io, "can't listen on {}: {}", util::quote(address), code.message());
  }
  listener.address_ =
      fmt::format("{}:{}", address.substr(0, address.rfind(':')), acceptor.local_endpoint().port());
  return listener;
}

void Listener::serve(const Handler& handler) const {
  const auto converse = [this, &handler](const std::shared_ptr<Caller::State>& client) {
    Caller caller(*client);
    try {
      while (std::optional<Request> request = client->read_request()) {
        handler(caller, *request);
        if (!client->keeps_alive) {
          break;
        }
      }
    } catch (const std::exception& exception) {
      log::error("a request failed: {}", util::printable(exception.what()));
    }
    --state_->connections;
  };
  while (true) {
    auto client = std::make_shared<Caller::State>();
    Code code;
    if (state_->acceptor.accept(client->stream.socket(), code) || client->stream.prepare()) {
      std::this_thread::sleep_for(50ms);  // out of descriptors, most likely
    } else if (state_->connections >= kMaxConnections) {
      Caller(*client).reply_error(503, fmt::format("there are {} connections already", kMaxConnections));
    } else {
      try {
        ++state_->connections;
        std::thread(converse, client).detach();
      } catch (const std::system_error&) {
        --state_->connections;
        Caller(*client).reply_error(503, "the system has no thread to give");
      }
    }
  }
}

}  // namespace statecache::proxy
