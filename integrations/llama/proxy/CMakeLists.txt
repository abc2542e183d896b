find_package(Boost 1.81 CONFIG REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_package(spdlog REQUIRED)

add_executable(statecache-llama
  chat_requests.cpp child.cpp daemon_link.cpp examine.cpp http.cpp infill.cpp job.cpp
  json.cpp main.cpp messages_reply.cpp metrics.cpp pool.cpp provenance.cpp proxy.cpp ram_cache.cpp
  reply_reader.cpp server.cpp server_command.cpp shared_slots.cpp slot_content.cpp slot_file.cpp slot_run.cpp
  slot_saver.cpp store_terms.cpp supervisor.cpp turn_endings.cpp)
target_include_directories(statecache-llama PRIVATE ${PROJECT_SOURCE_DIR}/integrations)
target_compile_definitions(statecache-llama PRIVATE STATECACHE_VERSION="${PROJECT_VERSION}")
# Tensors move in the libraries, and this compiles in half the time.
target_compile_options(statecache-llama PRIVATE -O1)
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_link_libraries(statecache-llama PRIVATE
  statecache_llama statecache_log statecache_model_files statecache_protocol Boost::headers CLI11::CLI11 spdlog::spdlog)
