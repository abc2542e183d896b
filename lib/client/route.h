// How a client reaches its daemon, and proves who it is. Thread-safe.
#pragma once

#include <sys/socket.h>

#include <memory>

#include "client/socket.h"
#include "client/tls_connector.h"
#include "statecache/client.h"

namespace statecache::client {

class Route {
 public:
  // It reads the environment now, and the files later.
  explicit Route(const ClientOptions& options);

  bool is_unix() const { return endpoint_.is_unix; }
  const std::string& address() const { return endpoint_.address; }

  // Connects, with TLS if that was chosen.
  Result<Socket> connect(const Deadline& deadline) const;
  // Empty if there is no token file.
  Result<std::string> token() const;
  // Fails if a token sent to that peer could be overheard, and the address didn't ask for that.
  Status check_token_is_safe(const sockaddr_storage& peer) const;

 private:
  enum class Scheme { None, Tcp, Tls, Unknown };

  Endpoint endpoint_;
  Scheme scheme_ = Scheme::None;
  std::string token_file_;
  TlsConnector tls_;
};

// The option, or if that is empty the environment variable.
std::string option_or_variable(const std::string& option, const char* variable);

}  // namespace statecache::client
