find_package(CLI11 2.1 REQUIRED)
find_package(CURL 7.87 REQUIRED)

# All but main(), so that tests and fuzzers can call the parsers.
file(GLOB commands CONFIGURE_DEPENDS commands/*.cpp)
file(GLOB models CONFIGURE_DEPENDS models/*.cpp)
add_library(statecache_cli STATIC
  admin.cpp answer.cpp arguments.cpp command_line.cpp commands.cpp dashboard.cpp engine/engine.cpp files.cpp
  manifests.cpp nearest_manifest.cpp parts.cpp progress.cpp put_input.cpp report.cpp request.cpp
  safetensors.cpp savings.cpp savings_page.cpp table.cpp terminal.cpp tokens.cpp trace.cpp warm_list.cpp ${commands} ${models})
target_include_directories(statecache_cli PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(statecache_cli PUBLIC statecache_client statecache_eviction statecache_model_files statecache_tensor
  PRIVATE statecache_codec CLI11::CLI11 CURL::libcurl)
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_DEFINITIONS STATECACHE_VERSION="${PROJECT_VERSION}")

# These move no tensors, and compile sooner this way. Not -O0: the linker would give the whole program that
# file's copies of std::string's functions.
set(light ${commands} ${models} answer.cpp command_line.cpp dashboard.cpp engine/engine.cpp manifests.cpp
  nearest_manifest.cpp parts.cpp savings.cpp savings_page.cpp warm_list.cpp)
set_source_files_properties(${light} PROPERTIES COMPILE_OPTIONS -O1)

add_executable(statecache main.cpp)
target_link_libraries(statecache PRIVATE statecache_cli)
