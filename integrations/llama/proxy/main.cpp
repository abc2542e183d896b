// statecache-llama. docs/llama.md is its manual.
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <filesystem>
#include <thread>

#include "llama/proxy/proxy.h"
#include "llama/proxy/supervisor.h"
#include "manifest/stored_size.h"
#include "protocol/address.h"
#include "util/fail.h"
#include "util/help.h"
#include "util/log.h"
#include "util/text.h"
#include "util/try.h"
#include "util/units.h"

namespace statecache::proxy {
namespace {

constexpr int kBadUsage = 2;
constexpr int kFailed = 3;
constexpr size_t kMaxReplicas = 64;
constexpr std::chrono::milliseconds kTendInterval{50};

struct Arguments {
  std::string listen = "127.0.0.1:8080";
  ClientOptions client;
  std::string timeout = "1s";
  size_t replicas = 1;
  std::vector<std::string> upstreams;
  std::optional<uint32_t> cache_ram_mib;
  std::string slot_directory;
  std::string cache_type_k;
  std::string cache_type_v;
  CacheSettings cache;
};

void describe(CLI::App& app, Arguments& arguments) {
  app.footer(
      "Give llama-server's command after --, as in:\n"
      "  statecache-llama --replicas 2 -- llama-server -m model.gguf\n"
      "LLAMA_API_KEY is the key for the proxy's own calls to the servers.");
  app.set_version_flag("--version", "statecache-llama " STATECACHE_VERSION, "Print the version and exit");
  app.add_option("--listen", arguments.listen, "Where clients connect; " + arguments.listen + " by default")
      ->type_name("HOST:PORT");
  app.add_option("--connect", arguments.client.address, "The daemon's socket, host:port or tls://host:port")
      ->type_name("ADDRESS");
  app.add_option("--namespace", arguments.client.namespace_name, "The daemon's namespace")->type_name("NAME");
  app.add_option("--client-name", arguments.client.name, "The proxy's name in `statecache clients`")
      ->type_name("NAME");
  const auto add_file = [&](const char* flag, std::string& path, const char* help) {
    app.add_option(flag, path, help)->type_name("FILE")->check(CLI::ExistingFile.description(""));
  };
  add_file("--token-file", arguments.client.token_file, "A file with the namespace's access token");
  add_file("--tls-ca", arguments.client.tls_ca, "Use TLS to the daemon, and trust these PEM authorities");
  add_file("--tls-certificate", arguments.client.tls_certificate,
           "The proxy's PEM certificate chain, for the daemon");
  add_file("--tls-key", arguments.client.tls_key, "The PEM private key of --tls-certificate");
  app.add_option("--timeout", arguments.timeout,
                 "How long to wait for a lookup; " + arguments.timeout + " by default")
      ->type_name("DURATION");
  auto* replicas =
      app.add_option("--replicas", arguments.replicas, "How many servers to start; 1 by default");
  replicas->type_name("N")->check(CLI::Range(size_t{1}, kMaxReplicas).description(""));
  auto* upstream =
      app.add_option("--upstream", arguments.upstreams, "A server that is running; may be repeated");
  upstream->type_name("URL")->excludes(replicas);
  app.add_option("--slot-dir", arguments.slot_directory, "The upstreams' --slot-save-path; else memory")
      ->type_name("DIR")
      ->check(CLI::ExistingDirectory.description(""));
  app.add_option("--model", arguments.cache.model,
                 "The upstreams' GGUF, if their own path doesn't lead to it")
      ->type_name("FILE")
      ->needs(upstream);
  app.add_option("--cache-ram", arguments.cache_ram_mib,
                 "Slot files to keep for each upstream; 8192 by default")
      ->type_name("MIB")
      ->needs(upstream);
  app.add_option("--cache-type-k", arguments.cache_type_k, "What keys are stored as; exact by default")
      ->type_name("TYPE");
  app.add_option("--cache-type-v", arguments.cache_type_v, "The same for values")->type_name("TYPE");
  app.add_flag("--transform", arguments.cache.transform, "Tame outlier channels before quantizing");
  app.add_option("--max-error", arguments.cache.max_error,
                 "Store rows in the smallest type within this relative RMS error")
      ->type_name("NUMBER")
      ->check(CLI::Range(model::kLeastMaxError, model::kGreatestMaxError).description(""));
  app.add_option("--sliding-window", arguments.cache.sliding_window,
                 "The model's window, if its GGUF doesn't tell")
      ->type_name("N");
}

Result<Address> address_of(const std::string& url) {
  constexpr std::string_view kScheme = "http://";
  std::string address = url.substr(util::to_lower(url).starts_with(kScheme) ? kScheme.size() : 0);
  address.erase(address.find_last_not_of('/') + 1);
  // It isn't quoted, since it may hold a password.
  if (address.find_first_of("/@") != std::string::npos || !protocol::parse_tcp_address(address)) {
    return util::invalid("an --upstream isn't of the form http://HOST:PORT");
  }
  return address;
}

Status check(Arguments& arguments) {
  if (arguments.cache.command.empty() == arguments.upstreams.empty()) {
    return util::invalid("give either llama-server's command after --, or --upstream; see --help");
  }
  if (!arguments.upstreams.empty() && arguments.slot_directory.empty()) {
    return util::invalid(
        "--upstream needs --slot-dir: the directory that the servers have as --slot-save-path");
  }
  for (std::string& upstream : arguments.upstreams) {
    SC_ASSIGN(upstream, address_of(upstream));
    if (std::ranges::count(arguments.upstreams, upstream) > 1 || arguments.upstreams.size() > kMaxReplicas) {
      return util::invalid("give each --upstream once, and at most {}", kMaxReplicas);
    }
  }
  const auto timeout = util::parse_duration(arguments.timeout);
  if (!timeout || timeout->count() == 0 || *timeout > std::chrono::hours(1)) {
    return util::invalid("--timeout is {}, expected a duration such as 500ms, up to 1h",
                         util::quote(arguments.timeout));
  }
  arguments.client.lookup_timeout = *timeout;
  if (!arguments.cache_type_k.empty()) {
    SC_ASSIGN(arguments.cache.cache_type_k, CacheQuantType::parse(arguments.cache_type_k));
  }
  if (!arguments.cache_type_v.empty()) {
    SC_ASSIGN(arguments.cache.cache_type_v, CacheQuantType::parse(arguments.cache_type_v));
  }
  if (const CacheSettings& cache = arguments.cache;
      cache.transform && !cache.cache_type_k && !cache.cache_type_v && cache.max_error == 0) {
    return util::invalid("--transform needs --cache-type-k, --cache-type-v or --max-error");
  }
  if (arguments.cache_ram_mib) {
    arguments.cache.upstream_cache_ram_bytes = uint64_t{*arguments.cache_ram_mib} << 20;
  }
  return {};
}

Result<std::vector<Server>> servers_of(const Arguments& arguments, PrivateDirectory& directory) {
  std::vector<Server> servers;
  if (!arguments.upstreams.empty()) {
    const SlotDirectory slots{arguments.slot_directory};
    slots.sweep();
    for (const Address& address : arguments.upstreams) {
      servers.emplace_back(address, slots, protocol::environment("LLAMA_API_KEY"));
    }
    return servers;
  }
  SC_ASSIGN(const ServerCommand command, ServerCommand::parse(arguments.cache.command));
  const bool is_in_memory = arguments.slot_directory.empty();
  SC_ASSIGN(directory, PrivateDirectory::make(is_in_memory ? "/dev/shm" : arguments.slot_directory));
  for (size_t replica = 0; replica < arguments.replicas; ++replica) {
    const std::string socket = fmt::format("{}/{}.sock", directory.path, replica);
    SC_TRY(protocol::check_socket_path(socket));
    servers.emplace_back(socket, SlotDirectory{directory.path, is_in_memory}, command.api_key());
  }
  return servers;
}

// Without a name, the port tells one proxy from another.
ClientOptions client_options(const Arguments& arguments, const Listener& listener) {
  ClientOptions options = arguments.client;
  options.name = options.name.empty() ? protocol::environment("STATECACHE_CLIENT_NAME") : options.name;
  if (options.name.empty()) {
    options.name = "statecache-llama" + listener.address().substr(listener.address().rfind(':'));
  }
  return options;
}

// Each file in a RAM cache is open.
void raise_descriptor_limit() {
  if (rlimit limit{}; ::getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &limit);
  }
}

// Returns only if it can't start.
Status serve(const Arguments& arguments) {
  sigset_t endings;
  ::sigemptyset(&endings);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    ::sigaddset(&endings, signal);
  }
  ::pthread_sigmask(SIG_BLOCK, &endings, nullptr);
  raise_descriptor_limit();
  SC_ASSIGN(const Listener listener, Listener::open(arguments.listen));
  PrivateDirectory directory;
  SC_ASSIGN(std::vector<Server> servers, servers_of(arguments, directory));
  Pool pool(std::move(servers));
  Counters counters;
  DaemonLink daemon(client_options(arguments, listener), pool.size(), counters);
  SlotSaver saver(pool, daemon, counters);
  Proxy proxy(pool, saver, daemon, counters);

  std::atomic<int> status = 0;
  std::vector<std::jthread> supervisors;
  for (size_t replica = 0; replica < pool.size(); ++replica) {
    supervisors.emplace_back([&, replica](const std::stop_token& stop) {
      if (const Status ran = Supervisor(pool, replica, arguments.cache).run(stop); !ran) {
        log::error("{}", ran.error().message);
        status = ran.error().code == ErrorCode::InvalidArgument ? kBadUsage : kFailed;
        ::kill(::getpid(), SIGTERM);
      }
    });
    std::thread([&saver, replica] {
      while (true) {
        saver.tend(replica);
        std::this_thread::sleep_for(kTendInterval);
      }
    }).detach();
  }
  std::thread([&] {
    listener.serve([&](Caller& caller, Request& request) { proxy.handle(caller, request); });
  }).detach();
  fmt::print("listening on http://{}\n", listener.address());
  std::fflush(stdout);

  int signal = 0;
  ::sigwait(&endings, &signal);
  // If a server hangs a supervisor, this ends us all the same, and the servers with us.
  ::alarm(20);
  proxy.settle(std::chrono::seconds(10));
  std::ranges::for_each(supervisors, &std::jthread::request_stop);
  supervisors.clear();
  if (std::error_code ignored; !directory.path.empty()) {
    std::filesystem::remove_all(directory.path, ignored);
  }
  // The detached threads still use all of the above.
  std::_Exit(status);
}

int run(int argc, char** argv) {
  Arguments arguments;
  CLI::App app("Lets llama-server replicas share one persistent prompt cache", "statecache-llama");
  describe(app, arguments);
  char** separator = std::find(argv, argv + argc, std::string_view("--"));
  arguments.cache.command.assign(std::min(separator + 1, argv + argc), argv + argc);
  Status outcome;
  try {
    app.parse(static_cast<int>(separator - argv), argv);
    outcome = check(arguments);
  } catch (const CLI::CallForHelp&) {
    fmt::print("{}", util::help_of(app, 30));
    return 0;
  } catch (const CLI::Success& success) {
    return app.exit(success);
  } catch (const CLI::ParseError& error) {
    outcome = util::invalid("{}", util::printable(error.what()));
  }
  if (outcome) {
    spdlog::set_default_logger(spdlog::stderr_logger_mt("statecache-llama"));
    spdlog::set_pattern("%Y-%m-%dT%T.%eZ statecache-llama %l: %v", spdlog::pattern_time_type::utc);
    outcome = serve(arguments);
  }
  fmt::print(stderr, "statecache-llama: {}\n", outcome.error().message);
  return outcome.error().code == ErrorCode::InvalidArgument ? kBadUsage : kFailed;
}

}  // namespace
}  // namespace statecache::proxy

int main(int argc, char** argv) {
  try {
    return statecache::proxy::run(argc, argv);
  } catch (const std::exception& exception) {
    std::fprintf(stderr, "statecache-llama: %s\n", exception.what());
    return statecache::proxy::kFailed;
  }
}
