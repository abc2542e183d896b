find_package(spdlog REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL 3 REQUIRED)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)
pkg_check_modules(systemd REQUIRED IMPORTED_TARGET libsystemd)
find_package(tomlplusplus REQUIRED)

# All but main(), so that fuzzers can call the parsers.
add_library(statecache_daemon STATIC
  access.cpp activity.cpp command_line.cpp config.cpp config_file.cpp exposure.cpp figures.cpp fsck.cpp logging.cpp
  metrics.cpp namespace_config.cpp peer.cpp
  serve.cpp service.cpp session.cpp session_lookups.cpp settings.cpp sockets.cpp trace_recorder.cpp
  admin/change.cpp admin/commands.cpp admin/inspect.cpp
  net/admin_server.cpp net/connection_table.cpp net/data_server.cpp net/http_server.cpp net/listener.cpp
  net/reactor.cpp net/socket_tls.cpp net/tls_identity.cpp)
target_include_directories(statecache_daemon PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_definitions(statecache_daemon PRIVATE STATECACHE_VERSION="${PROJECT_VERSION}")
target_link_libraries(statecache_daemon
  PUBLIC statecache_store statecache_tier statecache_wire nlohmann_json::nlohmann_json
  PRIVATE CLI11::CLI11 OpenSSL::Crypto spdlog::spdlog PkgConfig::prometheus PkgConfig::systemd tomlplusplus::tomlplusplus)
# Optimizing these takes long, and gains nothing on one command line or file. Not -O0: the linker would give
# the whole daemon these files' copies of std::string's functions.
set_source_files_properties(command_line.cpp config_file.cpp namespace_config.cpp PROPERTIES COMPILE_OPTIONS -O1)

add_executable(statecached main.cpp)
target_link_libraries(statecached PRIVATE statecache_daemon)
