// A real daemon with namespaces, and its tenants. They come over TCP unless a test asks for a local one.
#pragma once

#include "operate/support.h"
#include "store/support.h"

namespace statecache::test {

class Tenants : public ::testing::Test {
 protected:
  Tenants() {
    for (const char* name : {"red", "blue", "green", "reader", "stranger"}) {
      write_file(dir_.path(name), token_of(name) + "\n");
    }
  }

  static std::string token_of(std::string_view name) { return fmt::format("s3cret-0123456789-{}", name); }

  // A namespace that the token of the same name may write to.
  static std::string table(std::string_view name, std::string_view more = "") {
    return fmt::format("[namespaces.{0}]\nwrite = ['token-file:{0}']\n{1}\n", name, more);
  }

  void start(const std::string& config) {
    write_file(config_path_, config);
    daemon_.start();
  }

  void reload(const std::string& config) {
    write_file(config_path_, config);
    order(daemon_, "reload");
  }

  ClientOptions options_of(const std::string& namespace_name, const std::string& token_name) const {
    ClientOptions options = Daemon::client_options(daemon_.tcp_address());
    options.namespace_name = namespace_name;
    options.token_file = token_name.empty() ? "" : dir_.path(token_name);
    return options;
  }

  Client client(const std::string& namespace_name, const std::string& token_name) const {
    return Client(options_of(namespace_name, token_name));
  }
  Client client(const std::string& name) const { return client(name, name); }

  Client local_client(const std::string& namespace_name, const std::string& token_name) const {
    ClientOptions options = options_of(namespace_name, token_name);
    options.address = daemon_.socket();
    return Client(options);
  }

  uint64_t used_bytes(const std::string& name) const {
    return Json::parse(daemon_.admin("stats")).at("namespaces").at(name).at("used_bytes");
  }

  std::string metrics() const {
    const std::string address = Json::parse(daemon_.admin("status")).at("metrics_listen");
    return run_program({"bash", "-c",
                        R"(exec 3<>"/dev/tcp/${0/://}"; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3)",
                        address})
        .out;
  }

  TempDir dir_;
  std::string config_path_ = dir_.path("statecache.toml");
  Daemon daemon_{{.tcp = true,
                  .arguments = {"--config", config_path_, "--socket-mode", "666", "--log-level", "debug",
                                "--metrics-listen", "127.0.0.1:0"},
                  .started = false}};
  Manifest manifest_ = dense();
  Prompt prompt_ = make_prompt(40);
};

}  // namespace statecache::test
