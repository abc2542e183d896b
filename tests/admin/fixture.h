// The real daemon and CLI, and state to work on. Failures throw.
#pragma once

#include "cli/harness.h"
#include "support/assertions.h"
#include "support/daemon.h"
#include "util/unique_fd.h"

namespace statecache::test {

// A connection to the admin socket that uses none of the client's code.
class AdminConnection {
 public:
  explicit AdminConnection(const std::string& path);

  void send(std::string_view bytes);
  void finish();  // sends no more
  Json receive();

 private:
  util::UniqueFd fd_;
  std::string received_;
};

// The CLI on a pseudo-terminal of 80 by 24.
class OnTerminal {
 public:
  OnTerminal(const Words& command_line, ProcessOptions options);

  // Waits for the text, and returns all that came up to its end since the last call.
  std::string read_until(std::string_view text);
  void type(std::string_view keys);
  void resize(uint16_t columns, uint16_t rows);
  bool echoes() const;
  Process& process() { return process_.value(); }

 private:
  util::UniqueFd master_;
  util::UniqueFd slave_;
  std::optional<Process> process_;
  std::string received_;
};

::testing::AssertionResult holds(const std::string& text, std::string_view part);
::testing::AssertionResult fits(const std::string& text, size_t columns);

// 64 tokens a block, and 128 bytes a token. `more` is further tensors, each after a comma.
Manifest small_manifest(const std::string& weights = "test", const std::string& more = "");

class AdminFixture : public CliFixture {
 protected:
  AdminFixture();

  Json raw(const std::string& line) const;
  Client client_named(const std::string& name, const std::string& namespace_name = "default") const;
  void store(const Prompt& prompt) const { must(put_state(client_, manifest_, prompt)); }
  uint64_t stored_tokens(const Prompt& prompt) const { return must(client_.probe(manifest_, prompt)).tokens; }
  std::string id_of(const Prompt& prompt) const {
    return to_hex(must(client_.probe(manifest_, prompt)).prefix_id);
  }
  // The flags that name a prompt under manifest_.
  Words naming(const Prompt& prompt) const;
  void damage_a_block() const;

  std::string config_path_ = write("statecached.toml", "capacity = \"256M\"\n");
  Daemon daemon_{{.arguments = {"--config", config_path_}}};
  Client client_ = client_named("engine");
  Manifest manifest_ = small_manifest();
  Prompt prompt_ = make_prompt(200);
};

}  // namespace statecache::test
