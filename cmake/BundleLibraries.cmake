# Runs when a wheel is installed into its staging directory. Copies the libraries that `module` and `programs`
# load, and the notices of those, of the libraries of `headers` and of nanobind.
set(package ${CMAKE_INSTALL_PREFIX}/statecache)
set(notices ${package}/licenses)
file(MAKE_DIRECTORY ${package}/lib ${notices})

# Every machine has glibc and the compiler's runtime.
file(GET_RUNTIME_DEPENDENCIES
  EXECUTABLES ${programs}
  MODULES ${module}
  RESOLVED_DEPENDENCIES_VAR libraries
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so")

set(origins ${headers})
foreach(library IN LISTS libraries)
  cmake_path(GET library FILENAME name)
  file(REAL_PATH ${library} original)
  file(COPY_FILE ${original} ${package}/lib/${name})
  list(APPEND origins ${original})
endforeach()

file(GLOB nanobind_notice ${nanobind_dir}/../../nanobind-*.dist-info/licenses/LICENSE)
file(COPY_FILE ${nanobind_notice} ${notices}/nanobind)
file(STRINGS ${nanobind_dir}/../ext/robin_map/include/tsl/robin_map.h robin_map_notice LIMIT_COUNT 23)
list(JOIN robin_map_notice "\n" robin_map_notice)
file(WRITE ${notices}/robin-map "${robin_map_notice}\n")

set(index "The libraries in this package, unmodified, and the source packages that they were built from:\n")
foreach(origin IN LISTS origins)
  # dpkg may know a file under /lib or under /usr/lib.
  string(REGEX REPLACE "^/usr/" "*/" pattern ${origin})
  execute_process(COMMAND dpkg-query --search ${pattern} OUTPUT_VARIABLE owner ERROR_QUIET)
  string(REGEX MATCH "^[^:]+" owner "${owner}")
  if(NOT owner OR NOT EXISTS /usr/share/doc/${owner}/copyright)
    message(WARNING "Found no notice for ${origin}. Add one before you give this wheel to others.")
    string(APPEND index "${origin}: no notice was found\n")
    continue()
  endif()
  file(COPY_FILE /usr/share/doc/${owner}/copyright ${notices}/${owner})
  execute_process(COMMAND dpkg-query --show [[--showformat=${source:Package} ${source:Version}\n]] ${owner}
    OUTPUT_VARIABLE source)
  string(REGEX MATCH "^[^\n]+" source "${source}")
  string(APPEND index "${origin}: see ${owner}; from ${source}\n")
endforeach()
file(WRITE ${notices}/INDEX "${index}")

# Debian's notices refer to these for the full texts.
if(IS_DIRECTORY /usr/share/common-licenses)
  file(COPY /usr/share/common-licenses DESTINATION ${notices})
endif()
