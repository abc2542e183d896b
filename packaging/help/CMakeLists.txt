# The man pages and shell completions. Their generator links the programs' tables, and isn't installed.
add_executable(generate_help completions.cpp main.cpp man_page.cpp program.cpp)
target_link_libraries(generate_help PRIVATE statecache_cli statecache_daemon)
target_compile_definitions(generate_help PRIVATE STATECACHE_VERSION="${PROJECT_VERSION}")
# It runs once, so only the time to compile it matters.
target_compile_options(generate_help PRIVATE -O0)
set_target_properties(generate_help PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

set(share ${CMAKE_CURRENT_BINARY_DIR}/share)
set(pages ${share}/man/man1/statecache.1 ${share}/man/man8/statecached.8)
add_custom_command(OUTPUT ${pages}
  COMMAND generate_help ${share}
  DEPENDS generate_help
  COMMENT "Generating man pages and completions"
  VERBATIM)
add_custom_target(statecache_help DEPENDS ${pages})
add_dependencies(installable statecache_help)
install(DIRECTORY ${share}/man/ TYPE MAN)
install(DIRECTORY ${share}/bash-completion ${share}/fish ${share}/zsh TYPE DATA)
