find_package(GTest REQUIRED)
include(GoogleTest)

# statecache_test(NAME SOURCES ... LIBRARIES ...) builds NAME_test, and registers its cases as NAME.*.
function(statecache_test name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "SOURCES;LIBRARIES")
  add_executable(${name}_test ${ARG_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${ARG_LIBRARIES} GTest::gmock GTest::gtest_main)
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  # Optimizing GoogleTest's macros takes longer than running them.
  target_compile_options(${name}_test PRIVATE -O0)
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  gtest_discover_tests(${name}_test TEST_PREFIX ${name}. DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
endfunction()

add_subdirectory(support)
add_subdirectory(${PROJECT_SOURCE_DIR}/bench bench)
add_subdirectory(faults EXCLUDE_FROM_ALL)

# Every other folder with a CMakeLists.txt, so that none can be forgotten.
file(GLOB lists CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */CMakeLists.txt)
list(TRANSFORM lists REPLACE "/.*" "" OUTPUT_VARIABLE folders)
list(REMOVE_ITEM folders support faults)
foreach(folder IN LISTS folders)
  add_subdirectory(${folder})
endforeach()

statecache_test(model
  SOURCES model/checksum_test.cpp model/geometry_test.cpp model/manifest_test.cpp model/values_test.cpp
  LIBRARIES statecache_tensor PkgConfig::xxhash)
target_compile_definitions(model_test PRIVATE STATECACHE_CONFIG_DIR="${PROJECT_SOURCE_DIR}/config")

statecache_test(codec
  SOURCES codec/contract_test.cpp codec/packing_test.cpp codec/transform_test.cpp codec/vector_test.cpp
  LIBRARIES statecache_codec)
target_compile_definitions(codec_test PRIVATE
  STATECACHE_GGML_VECTORS="${CMAKE_CURRENT_SOURCE_DIR}/codec/ggml-blocks.safetensors")

statecache_test(llama SOURCES llama/translator_test.cpp LIBRARIES statecache_test_support statecache_llama)
