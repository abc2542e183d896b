add_test(NAME layers.WrongIncludesFailTheBuild
  COMMAND ${CMAKE_COMMAND} -D source=${PROJECT_SOURCE_DIR} -D work=${CMAKE_CURRENT_BINARY_DIR}/work
    -D generator=${CMAKE_GENERATOR} -D compiler=${CMAKE_CXX_COMPILER} "-Dprefixes=${CMAKE_PREFIX_PATH}"
    -P ${CMAKE_CURRENT_SOURCE_DIR}/layers_test.cmake)
set_tests_properties(layers.WrongIncludesFailTheBuild PROPERTIES TIMEOUT 300)
