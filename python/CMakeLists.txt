# The native module of the Python package.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set(nanobind_DIR ${nanobind_dir})
find_package(nanobind CONFIG REQUIRED)

# From Python 3.12 on, a wheel's module serves every later Python too.
nanobind_add_module(_native STABLE_ABI NB_DOMAIN statecache NB_SUPPRESS_WARNINGS
  bindings/client.cpp bindings/model.cpp bindings/stored.cpp)
get_target_property(nanobind_library _native LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX ^nanobind)
target_compile_options(${nanobind_library} PRIVATE -w)
target_compile_definitions(_native PRIVATE STATECACHE_VERSION="${PROJECT_VERSION}")
target_link_libraries(_native PRIVATE statecache::client)
# Other extensions in the process can neither see nor replace what is linked in.
target_link_options(_native PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(_native PROPERTIES LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/statecache)

if(SKBUILD)
  include(${PROJECT_SOURCE_DIR}/cmake/Wheel.cmake)
endif()
