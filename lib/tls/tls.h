// TLS for both ends of a data connection, through OpenSSL.
//
// OpenSSL works on two bounded buffers and never sees the socket. So it can't wait or raise SIGPIPE, and a
// system call moves many records. No close_notify is sent, since frames tell their own length; destroying a
// session in a forked child therefore sends nothing. Every call leaves the thread's error queue empty.
#pragma once

#include <memory>
#include <string>

#include "statecache/error.h"
#include "util/bytes.h"

struct bio_st;
struct ssl_ctx_st;
struct ssl_st;

namespace statecache::protocol {

enum class TlsRole { Client, Server };

// A plain value.
struct TlsFiles {
  struct File {
    std::string path;  // empty for none
    std::string content;

    bool operator==(const File&) const = default;
  };

  // The certificate and its key are given together or not at all.
  static Result<TlsFiles> read(const std::string& certificate, const std::string& key,
                               const std::string& authorities);

  File certificate;
  File key;
  File authorities;  // with none, a client trusts the system's, and a server asks for no certificate

  bool operator==(const TlsFiles&) const = default;
};

// What sessions share. It never changes, so any thread may use it.
class TlsContext {
 public:
  static Result<std::shared_ptr<const TlsContext>> make(TlsRole role, TlsFiles files);
  TlsContext(const TlsContext&) = delete;
  TlsContext& operator=(const TlsContext&) = delete;
  ~TlsContext();

  const TlsFiles& files() const { return files_; }
  bool has_expired() const;  // its own certificate

 private:
  friend class TlsSession;
  explicit TlsContext(TlsFiles files) : files_(std::move(files)) {}

  TlsFiles files_;
  ssl_ctx_st* context_ = nullptr;
};

// One connection, for one thread at a time. Each call borrows a non-blocking socket, and does a bounded
// amount of work. It may outlive its context, and is of no use after an error. An error's message is only
// the cause, and its code is Refused if the peer doesn't accept this side's certificate.
class TlsSession {
 public:
  enum class Wait { Nothing, Readable, Writable };

  struct Step {
    size_t bytes = 0;
    Wait wait = Wait::Nothing;  // what the socket must be before the call is made again
  };

  static constexpr size_t kBufferBytes = 128 << 10;  // each way

  // The server's certificate must be for `host`, a DNS name or an IP address.
  static Result<std::unique_ptr<TlsSession>> as_client(const TlsContext& context, const std::string& host);
  static Result<std::unique_ptr<TlsSession>> as_server(const TlsContext& context);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession();

  // It is complete when there is nothing to wait for. The first call doesn't read from the socket.
  Result<Step> handshake(int socket);
  // Gives some bytes, or something to wait for.
  Result<Step> read(int socket, util::MutableBytes bytes);
  // Takes some bytes, which it may keep until flush(). Call it again with exactly those that are left.
  Result<Step> write(int socket, util::Bytes bytes);
  Result<Step> flush(int socket);

  // Whether it has taken bytes from the socket that nobody has read yet.
  bool has_input() const;

 private:
  TlsSession() = default;
  static Result<std::unique_ptr<TlsSession>> make(const TlsContext& context);

  Status fill(int socket);
  Result<size_t> decrypt(int socket, util::MutableBytes bytes);
  Error fault(int socket);

  ssl_st* ssl_ = nullptr;
  bio_st* network_ = nullptr;  // the socket's side of the buffers
  std::string host_;
  bool wants_input_ = false;  // during the handshake
};

}  // namespace statecache::protocol
