#include "remote/peers/valkey.h"

#include "util/try.h"

namespace statecache::peers {
namespace {

constexpr size_t kMaxErrorBytes = 200;

bool is_error(const Value& reply) {
  return reply.kind == Value::Kind::Error;
}

bool has_moved(const Value& reply) {
  return is_error(reply) && reply.text.starts_with("MOVED ");
}

}  // namespace

Status check_reply(const Value& reply) {
  return is_error(reply) ? util::fail(ErrorCode::Unavailable, "the directory answers: {}",
                                      util::printable(reply.text.substr(0, kMaxErrorBytes)))
                         : Status();
}

Valkey::Valkey(const Settings& settings)
    : url_(settings.directory),
      address_(join_address(url_.host, url_.port)),
      networks_(settings.networks),
      tls_(settings.directory_ca, settings.certificate, settings.key) {}

Result<client::Socket> Valkey::connect(const std::string& address, const Deadline& deadline) {
  while (auto idle = idle_.with([&](auto& sockets) { return sockets.extract(address); })) {
    if (idle.mapped().is_quiet()) {
      return std::move(idle.mapped());
    }
  }
  const client::Endpoint endpoint{.address = address, .is_unix = false, .server = "the directory"};
  SC_ASSIGN(client::ProcessFd fd, client::dial(endpoint, deadline));
  client::Socket socket(std::move(fd), endpoint);
  if (url_.has_tls) {
    SC_ASSIGN(auto session, tls_.begin(url_.host));
    SC_TRY(socket.start_tls(std::move(session), deadline));
  }
  const auto call = [&](const Command& command) -> Result<Value> {
    SC_TRY(send(socket, std::array{&command}, deadline));
    SC_ASSIGN(std::vector<Value> replies, receive(socket, 1, deadline));
    return std::move(replies.front());
  };
  if (!url_.password.empty()) {
    SC_ASSIGN(const Value reply, call(url_.user.empty() ? Command("", {"AUTH", url_.password})
                                                        : Command("", {"AUTH", url_.user, url_.password})));
    // The rest of the answer may repeat the password.
    if (is_error(reply)) {
      return util::fail(ErrorCode::Unavailable, "{} doesn't take the URL's user and password ({})",
                        socket.name(), util::quote(reply.text.substr(0, reply.text.find(' '))));
    }
  }
  if (url_.database != 0) {
    SC_ASSIGN(const Value reply, call(Command("", {"SELECT", std::to_string(url_.database)})));
    SC_TRY(check_reply(reply));
  }
  return socket;
}

Status Valkey::send(client::Socket& socket, std::span<const Command* const> commands,
                    const Deadline& deadline) {
  std::string bytes;
  for (const Command* command : commands) {
    bytes += command->bytes;
  }
  counters_.commands += commands.size();
  counters_.sent_bytes += bytes.size();
  return socket.send(util::as_bytes(bytes), {}, deadline);
}

Result<std::vector<Value>> Valkey::receive(client::Socket& socket, size_t count, const Deadline& deadline) {
  ReplyReader reader([&](util::MutableBytes bytes) {
    auto received = socket.receive_some(bytes, deadline);
    counters_.received_bytes += received ? *received : 0;
    return received;
  });
  std::vector<Value> replies(count);
  for (Value& reply : replies) {
    SC_ASSIGN(reply, reader.next());
  }
  if (!reader.is_drained()) {
    return util::fail(ErrorCode::Protocol, "{} sent more answers than were asked for", socket.name());
  }
  return replies;
}

Result<std::vector<Value>> Valkey::run_on(const Servers& servers, std::span<const Command> commands,
                                          const Deadline& deadline) {
  std::map<std::string, std::vector<const Command*>> by_server;
  for (const Command& command : commands) {
    const auto server = servers.lower_bound(command.slot);
    by_server[server == servers.end() ? address_ : server->second].push_back(&command);
  }
  std::vector<client::Socket> sockets;
  for (const auto& [address, own] : by_server) {
    SC_ASSIGN(client::Socket socket, connect(address, deadline));
    SC_TRY(send(socket, own, deadline));
    sockets.push_back(std::move(socket));
  }
  std::vector<Value> replies(commands.size());
  auto socket = sockets.begin();
  for (const auto& share : by_server) {
    const std::vector<const Command*>& own = share.second;
    SC_ASSIGN(std::vector<Value> received, receive(*socket, own.size(), deadline));
    // After a failover, the same name may lead to a server that takes writes again.
    if (std::ranges::none_of(received, is_error)) {
      idle_.with([&](auto& idle) {
        if (idle.size() < kMaxIdleSockets) {
          idle.emplace(share.first, std::move(*socket));
        }
      });
    }
    for (size_t i = 0; i < own.size(); ++i) {
      replies[own[i] - commands.data()] = std::move(received[i]);
    }
    ++socket;
  }
  return replies;
}

Result<Valkey::Servers> Valkey::find_servers(const Deadline& deadline) {
  std::vector<std::string> known{address_};
  for (const auto servers = servers_.get(); const auto& [slot, address] : *servers) {
    known.push_back(address);
  }
  SC_ASSIGN(const std::vector<Value> replies,
            run_on({{UINT16_MAX, known[searches_++ % known.size()]}},
                   std::array{Command("", {"CLUSTER", "SLOTS"})}, deadline));
  SC_TRY(check_reply(replies.front()));
  Servers servers;
  for (const Value& range : replies.front().items) {
    if (range.items.size() < 3 || range.items[2].items.size() < 2) {
      continue;
    }
    const std::vector<Value>& primary = range.items[2].items;
    const std::string& host = primary[0].text.empty() ? url_.host : primary[0].text;
    const std::string address = join_address(host, static_cast<uint16_t>(primary[1].integer));
    if (address != address_ && !networks_.contains(host)) {
      return util::fail(
          ErrorCode::Unavailable,
          "the directory's cluster has a server at {}, which isn't an IP address within peer_networks",
          util::quote(address));
    }
    servers[static_cast<uint16_t>(range.items[1].integer)] = address;
  }
  return servers;
}

Result<std::vector<Value>> Valkey::run(std::span<const Command> commands, const Deadline& deadline) {
  if (has_failed_.exchange(false) && !servers_.get()->empty()) {
    if (auto servers = find_servers(deadline)) {
      servers_.exchange(std::make_shared<const Servers>(*std::move(servers)));
    }
  }
  auto replies = run_on(*servers_.get(), commands, deadline);
  if (!replies) {
    has_failed_ = true;
  }
  if (!replies || std::ranges::none_of(*replies, has_moved)) {
    return replies;
  }
  SC_ASSIGN(const Servers servers, find_servers(deadline));
  servers_.exchange(std::make_shared<const Servers>(servers));
  std::vector<Command> moved;
  for (size_t i = 0; i < commands.size(); ++i) {
    if (has_moved((*replies)[i])) {
      moved.push_back(commands[i]);
    }
  }
  SC_ASSIGN(std::vector<Value> later, run_on(servers, moved, deadline));
  auto next = later.begin();
  for (Value& reply : *replies) {
    if (has_moved(reply)) {
      reply = std::move(*next++);
    }
  }
  return replies;
}

}  // namespace statecache::peers
