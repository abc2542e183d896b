cmake_minimum_required(VERSION 3.25)
project(statecache VERSION 0.1.0 LANGUAGES CXX)

include(CMakeDependentOption)
option(STATECACHE_BUILD_PROGRAMS "Build the daemon and the CLI, beside the client" ${PROJECT_IS_TOP_LEVEL})
cmake_dependent_option(STATECACHE_BUILD_TESTS "Build the tests and the benchmark" ${PROJECT_IS_TOP_LEVEL}
  STATECACHE_BUILD_PROGRAMS OFF)
option(STATECACHE_INSTALL "Add install rules, and build what only they need" ${PROJECT_IS_TOP_LEVEL})
option(STATECACHE_WERROR "Treat warnings as errors" OFF)
set(STATECACHE_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")
set(STATECACHE_PYTHON "" CACHE FILEPATH "An interpreter that has nanobind; adds the target _native")

include(cmake/Layers.cmake)
include(cmake/Options.cmake)

add_subdirectory(lib/util)
add_subdirectory(lib/model)
add_subdirectory(lib/codec)
add_subdirectory(lib/wire)
add_subdirectory(lib/client)
add_subdirectory(lib/llama)

if(STATECACHE_BUILD_PROGRAMS)
  add_subdirectory(lib/eviction)
  add_subdirectory(lib/store)
  add_subdirectory(lib/s3)
  add_subdirectory(lib/tier)
  add_subdirectory(daemon)
  add_subdirectory(tools)
endif()

statecache_enforce_layers()

if(SKBUILD)
  add_subdirectory(python)
elseif(EXISTS "${STATECACHE_PYTHON}")
  set(Python_EXECUTABLE ${STATECACHE_PYTHON})
  add_subdirectory(python EXCLUDE_FROM_ALL)
endif()

if(STATECACHE_INSTALL)
  add_subdirectory(packaging)
endif()

if(STATECACHE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
