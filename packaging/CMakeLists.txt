# What `cmake --install` gives. Every path follows the prefix that it is given then.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# Builds all that is installed, and no tests.
add_custom_target(installable ALL)

# One shared library, which shows none of its dependencies. Until 1.0, each minor release has its own ABI.
set(parts statecache_llama statecache_client statecache_tls statecache_protocol statecache_codec statecache_tensor
  statecache_manifest statecache_util)
add_library(statecache_shared SHARED)
foreach(part IN LISTS parts)
  target_sources(statecache_shared PRIVATE $<TARGET_OBJECTS:${part}>)
endforeach()
target_link_libraries(statecache_shared PRIVATE ${parts})
target_link_options(statecache_shared PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(statecache_shared INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(statecache_shared INTERFACE cxx_std_20)
set_target_properties(statecache_shared PROPERTIES
  OUTPUT_NAME statecache
  EXPORT_NAME client
  LINKER_LANGUAGE CXX
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
add_dependencies(installable statecache_shared)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/statecache)
install(TARGETS statecache_shared EXPORT statecache)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/statecache TYPE INCLUDE)
install(EXPORT statecache NAMESPACE statecache:: FILE statecacheConfig.cmake DESTINATION ${package_dir})
# Source code that was written for an earlier release still builds.
write_basic_package_version_file(statecacheConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/statecacheConfigVersion.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH includes_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(statecache.pc.in statecache.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/statecache.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(NOT STATECACHE_BUILD_PROGRAMS)
  return()
endif()

add_dependencies(installable statecached statecache statecache-llama)
install(TARGETS statecached statecache statecache-llama)
install(PROGRAMS statecachectl TYPE BIN)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/config/ DESTINATION ${CMAKE_INSTALL_DATADIR}/statecache)
install(DIRECTORY helm DESTINATION ${CMAKE_INSTALL_DATADIR}/statecache)
install(FILES ${PROJECT_SOURCE_DIR}/README.md TYPE DOC)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs ${PROJECT_SOURCE_DIR}/examples TYPE DOC)

# systemd looks in lib/, whatever the directory for libraries is.
set(units ${PROJECT_SOURCE_DIR}/systemd)
install(FILES ${units}/statecached.socket ${units}/statecached-admin.socket DESTINATION lib/systemd/system)
install(FILES ${units}/sysusers.conf DESTINATION lib/sysusers.d RENAME statecache.conf)
install(CODE "
  set(service [[${units}/statecached.service]])
  set(bin_dir [[${CMAKE_INSTALL_BINDIR}]])
  include([[${PROJECT_SOURCE_DIR}/cmake/InstallService.cmake]])")

if(CMAKE_CROSSCOMPILING)
  message(STATUS "Leaving out man pages and completions: their generator must run on this machine")
  return()
endif()
add_subdirectory(help)
