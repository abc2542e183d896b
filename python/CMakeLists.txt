# The native module of the Python package.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set(nanobind_DIR ${nanobind_dir})
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_DOMAIN statecache NB_SUPPRESS_WARNINGS
  bindings/client.cpp bindings/model.cpp)
target_compile_options(nanobind-static PRIVATE -w)
target_compile_definitions(_native PRIVATE STATECACHE_VERSION="${PROJECT_VERSION}")
target_link_libraries(_native PRIVATE statecache::client)
# Other extensions in the process can neither see nor replace what is linked in.
target_link_options(_native PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(_native PROPERTIES LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/statecache)

if(SKBUILD)
  include(${PROJECT_SOURCE_DIR}/cmake/Wheel.cmake)
endif()
