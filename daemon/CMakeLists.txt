find_package(spdlog REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL 3 REQUIRED)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)
pkg_check_modules(systemd REQUIRED IMPORTED_TARGET libsystemd)
find_package(tomlplusplus REQUIRED)

# All but main(), so that fuzzers can call the parsers.
add_library(statecache_daemon STATIC
  access.cpp fsck.cpp logging.cpp peer.cpp serve.cpp service.cpp
  admin/change.cpp admin/commands.cpp admin/inspect.cpp admin/report.cpp
  config/command_line.cpp config/config.cpp config/config_file.cpp config/listen_policy.cpp
  config/disks.cpp config/namespace_config.cpp config/settings.cpp
  metrics/activity.cpp metrics/metrics.cpp metrics/stats.cpp metrics/trace_recorder.cpp
  server/admin_server.cpp server/connection_table.cpp server/cores.cpp server/data_server.cpp
  server/http_server.cpp server/listener.cpp server/reactor.cpp server/session.cpp server/session_lookups.cpp
  server/socket_tls.cpp server/sockets.cpp server/tls_identity.cpp
  usage/ledger.cpp usage/meter.cpp usage/seen_text.cpp)
target_include_directories(statecache_daemon PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_definitions(statecache_daemon PRIVATE STATECACHE_VERSION="${PROJECT_VERSION}")
target_link_libraries(statecache_daemon
  PUBLIC statecache_store statecache_remote statecache_protocol statecache_tls nlohmann_json::nlohmann_json
  PRIVATE CLI11::CLI11 OpenSSL::Crypto spdlog::spdlog PkgConfig::prometheus PkgConfig::systemd tomlplusplus::tomlplusplus)
# Optimizing these takes long, and gains nothing on one command line or file. Not -O0: the linker would give
# the whole daemon these files' copies of std::string's functions.
set_source_files_properties(config/command_line.cpp config/config_file.cpp config/namespace_config.cpp
  PROPERTIES COMPILE_OPTIONS -O1)

add_executable(statecached main.cpp)
target_link_libraries(statecached PRIVATE statecache_daemon)
