// The calls that the proxy makes to a llama-server. Immutable, so threads may share it.
// ErrorCode::Refused is the server's answer; Unavailable and DeadlineExceeded mean that none came.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>

#include "llama/files.h"
#include "llama/http.h"

namespace statecache::proxy {

using Json = nlohmann::json;
using Tokens = std::vector<uint32_t>;

// What a server tells of itself.
struct ServerFacts {
  struct Lora {
    std::string path;
    double scale = 0;

    bool operator==(const Lora&) const = default;
  };

  std::string model_path;
  std::string build;
  std::string instance;  // differs for each run of the server, where the build tells
  uint32_t slots = 0;
  uint64_t slot_tokens = 0;
  std::vector<Lora> loras;

  bool operator==(const ServerFacts&) const = default;
};

class Server {
 public:
  Server(Address address, std::string slot_directory, const std::string& api_key);

  const Address& address() const { return address_; }
  const std::string& slot_directory() const { return slot_directory_; }
  // The proxy's own servers are the ones on Unix sockets.
  bool is_upstream() const { return address_.find('/') == std::string::npos; }

  // The same server, called with a client's credentials.
  Server with_credentials(Headers credentials) const;

  Status check_health() const;
  Result<ServerFacts> facts() const;

  // These two go under a client's own credentials, so that one without a key gets nothing done.
  // `body` is a chat request's.
  Result<Response> apply_template(const Headers& credentials, const std::string& body) const;
  Result<Response> tokenize(const Headers& credentials, const Json& content) const;

  // Brings a slot to exactly those tokens, and gives the number that it reused.
  Result<uint64_t> prefill(uint32_t slot, std::span<const uint32_t> tokens, int watched_fd = -1) const;
  // A slot that is still working is waited for.
  Status erase(uint32_t slot) const;
  // Leaves no prompt's state in any slot, also on a server that has no slot directory and so can't erase.
  Status overwrite_slots() const;
  // Whether it keeps prompts outside its slots (--cache-ram), which no call empties. Changes every slot.
  Result<bool> has_ram_cache() const;
  Status restore(uint32_t slot, const SlotFile& file, uint64_t tokens) const;
  Result<std::span<const std::byte>> save(uint32_t slot, SlotFile& file) const;

 private:
  Result<Json> call(std::string method, std::string target, std::string body, std::chrono::seconds timeout,
                    int watched_fd = -1) const;
  Result<Json> act(uint32_t slot, std::string_view action, const std::string& file) const;
  Status fill_slots(const Tokens& prompt) const;

  Address address_;
  std::string slot_directory_;
  Headers headers_;
};

// Nothing unless it is a list of token ids.
std::optional<Tokens> tokens_of(const Json& list);

// A member of an object, or null.
const Json& member(const Json& object, const char* name);

}  // namespace statecache::proxy
