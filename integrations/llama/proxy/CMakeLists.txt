find_package(Boost 1.81 CONFIG REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_package(spdlog REQUIRED)

# What reads the servers' APIs, apart so that it can be fuzzed.
add_library(statecache_llama_apis STATIC chat_requests.cpp json.cpp messages_reply.cpp reply_reader.cpp)
target_include_directories(statecache_llama_apis PUBLIC ${PROJECT_SOURCE_DIR}/integrations)
target_compile_options(statecache_llama_apis PRIVATE -O1)
target_link_libraries(statecache_llama_apis PRIVATE statecache_util)

add_executable(statecache-llama
  child.cpp daemon_link.cpp examine.cpp http.cpp infill.cpp job.cpp main.cpp metrics.cpp pool.cpp provenance.cpp
  proxy.cpp ram_cache.cpp server.cpp server_command.cpp shared_slots.cpp slot_content.cpp slot_file.cpp slot_run.cpp
  slot_saver.cpp store_terms.cpp supervisor.cpp turn_endings.cpp)
target_compile_definitions(statecache-llama PRIVATE STATECACHE_VERSION="${PROJECT_VERSION}")
# Tensors move in the libraries, and this compiles in half the time.
target_compile_options(statecache-llama PRIVATE -O1)
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_link_libraries(statecache-llama PRIVATE
  statecache_llama statecache_llama_apis statecache_log statecache_model_files statecache_protocol
  Boost::headers CLI11::CLI11 spdlog::spdlog)
