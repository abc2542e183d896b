# Makes the build refuse an include that goes against the layers in docs/architecture.md. A layer is a folder with
# targets, and may include the layers that those link, directly or not. CheckLayers.cmake does the checking.

# The targets of a directory and of all below it.
function(statecache_targets_under directory result)
  get_directory_property(targets DIRECTORY ${directory} BUILDSYSTEM_TARGETS)
  get_directory_property(children DIRECTORY ${directory} SUBDIRECTORIES)
  foreach(child IN LISTS children)
    statecache_targets_under(${child} more)
    list(APPEND targets ${more})
  endforeach()
  set(${result} ${targets} PARENT_SCOPE)
endfunction()

function(statecache_folder_of target result)
  get_target_property(directory ${target} SOURCE_DIR)
  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${directory})
  set(${result} ${folder} PARENT_SCOPE)
endfunction()

# The folders of a target and of every target of ours that it links.
function(statecache_linked_folders target result)
  statecache_folder_of(${target} folders)
  get_target_property(links ${target} LINK_LIBRARIES)
  list(FILTER links INCLUDE REGEX "^statecache")
  foreach(link IN LISTS links)
    statecache_linked_folders(${link} more)
    list(APPEND folders ${more})
  endforeach()
  list(REMOVE_DUPLICATES folders)
  set(${result} ${folders} PARENT_SCOPE)
endfunction()

# Call it once the layers' targets exist, and before any other does.
function(statecache_enforce_layers)
  # These two get the public API, which every layer may include, and no layer.
  set(layers include/statecache python/bindings)
  statecache_targets_under(${PROJECT_SOURCE_DIR} targets)
  foreach(target IN LISTS targets)
    statecache_folder_of(${target} layer)
    statecache_linked_folders(${target} folders)
    list(APPEND layers ${layer})
    list(APPEND uses_${layer} ${folders})
  endforeach()
  list(REMOVE_DUPLICATES layers)

  set(rules "set(layers ${layers})\n")
  set(patterns "")
  foreach(layer IN LISTS layers)
    list(REMOVE_DUPLICATES uses_${layer})
    string(APPEND rules "set(uses_${layer} ${uses_${layer}})\n")
    list(APPEND patterns ${PROJECT_SOURCE_DIR}/${layer}/*.h ${PROJECT_SOURCE_DIR}/${layer}/*.cpp)
  endforeach()
  set(rules_file ${PROJECT_BINARY_DIR}/layers.cmake)
  file(CONFIGURE OUTPUT ${rules_file} CONTENT "${rules}")

  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/CheckLayers.cmake)
  set(stamp ${PROJECT_BINARY_DIR}/layers.checked)
  add_custom_command(OUTPUT ${stamp}
    COMMAND ${CMAKE_COMMAND} -D root=${PROJECT_SOURCE_DIR} -D rules=${rules_file} -P ${script}
    COMMAND ${CMAKE_COMMAND} -E touch ${stamp}
    DEPENDS ${script} ${rules_file} ${sources}
    COMMENT "Checking statecache's layers"
    VERBATIM)
  add_custom_target(statecache_layers DEPENDS ${stamp})
  # Every other target builds on this one.
  add_dependencies(statecache_util statecache_layers)
endfunction()
