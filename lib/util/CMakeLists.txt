find_package(cereal REQUIRED)
find_package(fmt REQUIRED)
find_package(Iconv REQUIRED)
find_package(OpenSSL 3 REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET GLOBAL libxxhash)

add_library(statecache_util STATIC checksum.cpp sha256.cpp text.cpp text_file.cpp units.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(statecache_util PRIVATE checksum_avx2.cpp checksum_avx512.cpp)
  set_source_files_properties(checksum_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-O2")
  # g++ 12 warns of its own AVX-512 intrinsics.
  set_source_files_properties(checksum_avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-O2;-Wno-uninitialized;$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>")
endif()
target_include_directories(statecache_util PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/lib)
target_link_libraries(statecache_util
  PUBLIC cereal::cereal fmt::fmt Threads::Threads
  PRIVATE Iconv::Iconv OpenSSL::Crypto PkgConfig::xxhash)

# Apart, so that engines link neither these nor spdlog.
if(NOT STATECACHE_BUILD_PROGRAMS)
  return()
endif()
find_package(spdlog REQUIRED)
add_library(statecache_log STATIC log.cpp)
target_link_libraries(statecache_log PUBLIC statecache_util PRIVATE spdlog::spdlog)
add_library(statecache_system STATIC files.cpp scheduling.cpp worker_thread.cpp)
target_link_libraries(statecache_system PUBLIC statecache_util)
