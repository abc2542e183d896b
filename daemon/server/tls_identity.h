// The daemon's certificate, which follows its files. Thread-safe.
#pragma once

#include <memory>
#include <mutex>

#include "daemon/config/config.h"
#include "tls/tls.h"

namespace statecache::daemon {

class TlsIdentity {
 public:
  // Null if the settings ask for plain TCP.
  static Result<std::unique_ptr<TlsIdentity>> load(const Config& config);

  // Reads the files, and takes them up if they have changed. Files that can't be used are logged once,
  // and the last good ones stay in use.
  std::shared_ptr<const protocol::TlsContext> refresh();

 private:
  explicit TlsIdentity(std::shared_ptr<const protocol::TlsContext> context)
      : context_(std::move(context)), tried_(context_->files()) {}

  Status renew();

  std::mutex mutex_;
  std::shared_ptr<const protocol::TlsContext> context_;
  protocol::TlsFiles tried_;
  Status outcome_;      // of trying those
  std::string logged_;  // the fault that still stands
};

}  // namespace statecache::daemon
