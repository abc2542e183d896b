// A non-blocking stream socket whose every wait ends by a deadline. For one thread at a time.
#pragma once

#include <string>
#include <vector>

#include "client/deadline.h"
#include "client/process.h"
#include "tls/tls.h"
#include "util/bytes.h"
#include "util/text.h"

namespace statecache::client {

struct Endpoint {
  std::string address;
  bool is_unix = true;
  bool in_default_dir = false;  // which must then be private
  std::string_view server = "the daemon";

  // For messages.
  std::string name() const { return fmt::format("{} at {}", server, util::quote(address)); }
};

// Descriptors that came with some bytes.
struct PassedFds {
  std::vector<ProcessFd> fds;
  bool truncated = false;  // this process had no room for some
};

// Waits for poll events. False once the deadline has passed.
bool wait_for(int fd, short events, const Deadline& deadline);

// Connects. Name resolution and a full backlog count against the deadline.
Result<ProcessFd> dial(const Endpoint& endpoint, const Deadline& deadline);

class Socket {
 public:
  Socket(ProcessFd fd, const Endpoint& endpoint) : fd_(std::move(fd)), name_(endpoint.name()) {}

  const std::string& name() const { return name_; }

  // Shakes hands. All that follows goes through the session.
  Status start_tls(std::unique_ptr<protocol::TlsSession> session, const Deadline& deadline);

  // These try once even if the deadline has passed.
  Status send(util::Bytes head, util::Bytes tail, const Deadline& deadline);
  Status receive(util::MutableBytes bytes, const Deadline& deadline, PassedFds* passed = nullptr);
  Result<size_t> receive_some(util::MutableBytes bytes, const Deadline& deadline,
                              PassedFds* passed = nullptr);

  // Whether it is open in this process, with nothing to read and no hang-up.
  bool is_quiet() const;

 private:
  // Waits if the call that set errno should be made again, and fails otherwise.
  Status await_retry(short events, const Deadline& deadline) const;
  // Waits for what the step asks for, or passes its error on.
  Status await_step(const Result<protocol::TlsSession::Step>& step, const Deadline& deadline) const;
  // Fails if the answer to the handshake is a frame.
  Status check_answers_in_tls() const;
  Status send_tls(util::Bytes head, util::Bytes tail, const Deadline& deadline);
  Result<size_t> receive_some_tls(util::MutableBytes bytes, const Deadline& deadline);

  ProcessFd fd_;
  std::string name_;
  std::unique_ptr<protocol::TlsSession> tls_;  // null without TLS
};

}  // namespace statecache::client
