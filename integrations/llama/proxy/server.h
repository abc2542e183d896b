// The calls that the proxy makes to a llama-server. Immutable, so threads may share it.
// ErrorCode::Refused is the server's answer; Unavailable and DeadlineExceeded mean that none came.
#pragma once

#include <span>

#include "llama/proxy/http.h"
#include "llama/proxy/json.h"
#include "llama/proxy/slot_file.h"

namespace statecache::proxy {

// The server answers most calls between two batches, and a batch on a CPU can take minutes.
constexpr std::chrono::seconds kCallTime{600};

struct Lora {
  std::string path;
  float scale = 0;

  bool operator==(const Lora&) const = default;
};

// What a server tells of itself.
struct ServerFacts {
  std::string model_path;
  std::string build;
  std::string instance;  // differs for each run of the server, where the build tells
  uint32_t slots = 0;
  uint64_t slot_tokens = 0;

  bool operator==(const ServerFacts&) const = default;
};

struct Prefilled {
  uint64_t tokens = 0;
  uint64_t reused_tokens = 0;
};

// What tokenizing does about special tokens.
enum class Special : uint8_t { None, Parsed, ParsedAndAdded };

class Server {
 public:
  Server(Address address, SlotDirectory slot_directory, const std::string& api_key);

  const Address& address() const { return address_; }
  const SlotDirectory& slot_directory() const { return slot_directory_; }
  // The proxy's own servers are the ones on Unix sockets.
  bool is_upstream() const { return address_.find('/') == std::string::npos; }

  // The same server, called with a client's credentials, so that one without a key gets nothing done.
  Server with_credentials_of(const Request& request) const;

  // It fails early if `watched_fd` is a socket whose peer leaves.
  Result<Json> post(const std::string& target, const Json& body, int watched_fd = -1) const;
  Result<Json> get(const std::string& target, std::chrono::seconds timeout = kCallTime) const;

  Result<ServerFacts> facts() const;
  Result<std::vector<Lora>> loras() const;
  Result<Tokens> tokenize(const Json& content, Special special) const;
  Result<Tokens> tokenize_chat(const Json& chat_request) const;

  // Brings a slot to exactly those tokens. `fields` go into the request.
  Result<Prefilled> prefill(uint32_t slot, std::span<const uint32_t> tokens,
                            const Json& fields = Json::object(), int watched_fd = -1) const;
  // Brings a slot to the end of a chat request's messages, with the checkpoints that the server makes for
  // them.
  Result<Prefilled> prefill_chat(uint32_t slot, Json chat_request, int watched_fd) const;
  // Leaves no prompt's state in any slot, also on a server that has no slot directory and so can't erase.
  Status overwrite_slots() const;
  // Whether it keeps prompts outside its slots (--cache-ram). Changes every slot.
  Result<bool> has_ram_cache() const;
  // For each slot, the id of its latest request, or null.
  Result<Json::array_t> latest_tasks() const;
  // False too if the server doesn't tell.
  bool is_working(uint32_t slot) const;

  // These wait for a slot that is still working.
  Status erase(uint32_t slot) const;
  Status restore(uint32_t slot, const SlotFile& file) const;
  // Null if the slot is empty.
  Result<std::shared_ptr<const SlotFile>> save(uint32_t slot) const;

 private:
  Result<Json> call(Request request, std::chrono::seconds timeout, int watched_fd) const;
  Result<Json> act(uint32_t slot, std::string_view action, const std::string& file) const;
  Status fill_slots(const Tokens& prompt) const;

  Address address_;
  SlotDirectory slot_directory_;
  Headers headers_;
};

Headers credentials_of(const Request& request);

}  // namespace statecache::proxy
