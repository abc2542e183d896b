find_package(CLI11 2.1 REQUIRED)

# All but main(), so that tests and fuzzers can call the parsers.
file(GLOB commands CONFIGURE_DEPENDS commands/*.cpp)
add_library(statecache_cli STATIC
  admin.cpp arguments.cpp command_line.cpp commands.cpp files.cpp put_input.cpp report.cpp request.cpp
  safetensors.cpp tokens.cpp ${commands})
target_include_directories(statecache_cli PUBLIC ${PROJECT_SOURCE_DIR}/tools)
target_link_libraries(statecache_cli PUBLIC statecache_client statecache_model PRIVATE CLI11::CLI11)
# Optimizing CLI11 takes long, and gains nothing on one command line.
set_source_files_properties(command_line.cpp PROPERTIES
  COMPILE_OPTIONS -O0 COMPILE_DEFINITIONS STATECACHE_VERSION="${PROJECT_VERSION}")

add_executable(statecache main.cpp)
target_link_libraries(statecache PRIVATE statecache_cli)
