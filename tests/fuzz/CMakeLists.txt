set(libraries statecache_cli statecache_daemon statecache_llama statecache_llama_apis)
set(targets disk_targets.cpp fleet_targets.cpp llama_targets.cpp targets.cpp)
statecache_test(fuzz SOURCES seeds_test.cpp ${targets} LIBRARIES ${libraries})
target_include_directories(fuzz_test PRIVATE ${PROJECT_SOURCE_DIR}/integrations)
list(TRANSFORM targets PREPEND tests/fuzz/)

# The fuzzer needs clang. Only the parsers are compiled with it; they come first on the link line, and so
# replace their namesakes in the libraries.
find_program(CLANGXX clang++)
add_library(fuzz_entry OBJECT EXCLUDE_FROM_ALL entry.cpp)  # for the linter
target_include_directories(fuzz_entry PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(fuzz_entry PRIVATE statecache_util)
if(NOT CLANGXX)
  return()
endif()

file(GLOB model RELATIVE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/lib/manifest/*.cpp
  ${PROJECT_SOURCE_DIR}/lib/tensor/*.cpp ${PROJECT_SOURCE_DIR}/cli/models/hf_*.cpp)
set(flags -std=c++20 -O1 -gline-tables-only -fsanitize=fuzzer,address,undefined -fno-sanitize=vptr
  -fno-sanitize-recover=all -DCEREAL_THREAD_SAFE=1)
foreach(source IN ITEMS ${model}
    lib/util/text.cpp lib/util/units.cpp lib/protocol/admin_line.cpp lib/protocol/frame.cpp lib/protocol/messages.cpp
    lib/store/disk/block_file.cpp lib/store/index/keys.cpp lib/store/index/records.cpp
    lib/remote/s3/credential_answer.cpp lib/remote/s3/credentials.cpp lib/remote/s3/xml.cpp
    lib/remote/bucket/bundle.cpp lib/remote/names.cpp lib/remote/bucket/use_log.cpp
    daemon/admin/commands.cpp lib/remote/peers/networks.cpp lib/remote/peers/resp.cpp lib/remote/peers/settings.cpp
    cli/models/cache_layout.cpp cli/models/gguf_cache.cpp cli/report.cpp lib/model_files/gguf.cpp
    cli/files.cpp cli/safetensors.cpp cli/tokens.cpp cli/trace.cpp cli/warm_list.cpp lib/eviction/recording.cpp
    lib/codec/packing.cpp lib/eviction/ghost_caches.cpp lib/eviction/reuse_estimate.cpp lib/eviction/reuse_tracker.cpp
    lib/remote/clears/clear_rules.cpp lib/remote/envelope.cpp lib/remote/clears/evictions.cpp
    lib/remote/bucket/label.cpp lib/remote/bucket/object_body.cpp
    lib/remote/s3/address.cpp lib/remote/s3/aws_config.cpp lib/util/text_file.cpp
    daemon/config/config_file.cpp daemon/usage/ledger.cpp integrations/llama/state_format.cpp
    cli/answer.cpp lib/protocol/credential_file.cpp lib/remote/bucket/upload_queue.cpp
    integrations/llama/proxy/chat_requests.cpp integrations/llama/proxy/json.cpp
    integrations/llama/proxy/messages_reply.cpp integrations/llama/proxy/reply_reader.cpp
    tests/fuzz/entry.cpp ${targets})
  string(REPLACE / _ object ${source}.o)
  list(APPEND objects ${object})
  # The daemon uses toml++'s shared library. Its header-only form has assertions that mere bad input trips.
  set(definitions)
  if(source MATCHES config_file)
    set(definitions -DTOML_HEADER_ONLY=0 -DTOML_SHARED_LIB=1)
  endif()
  add_custom_command(OUTPUT ${object} DEPENDS ${PROJECT_SOURCE_DIR}/${source} DEPFILE ${object}.d
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${CLANGXX} ${flags} ${definitions} -MD -MF ${object}.d
      -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/lib
      -I${PROJECT_SOURCE_DIR}/integrations -I${PROJECT_SOURCE_DIR}/tests -c ${PROJECT_SOURCE_DIR}/${source} -o ${object})
endforeach()

set(archives statecache_daemon statecache_remote statecache_peers statecache_client
  statecache_s3 statecache_store statecache_eviction statecache_codec
  statecache_tls statecache_protocol statecache_system statecache_log statecache_util)
list(TRANSFORM archives REPLACE "(.+)" "$<TARGET_FILE:\\1>" OUTPUT_VARIABLE archive_files)
add_custom_command(OUTPUT statecache-fuzz DEPENDS ${objects} ${archives}
  COMMAND ${CLANGXX} ${flags} ${objects} ${archive_files} -lrocksdb -lspdlog -lfmt -lssl -lcrypto -lxxhash
    -lcurl -lexpat -ltomlplusplus -lzstd -o statecache-fuzz)
add_custom_target(fuzzer DEPENDS statecache-fuzz)
