# Runs at install time, when the prefix is known. Installs the unit `service` with its programs in `bin_dir`.
get_filename_component(prefix "${CMAKE_INSTALL_PREFIX}/" ABSOLUTE)
cmake_path(ABSOLUTE_PATH bin_dir BASE_DIRECTORY "${prefix}" NORMALIZE)
if(bin_dir MATCHES " ")
  set(quote "\"")
endif()
file(READ "${service}" unit)
string(REGEX REPLACE "=/usr/bin/(statecached?) " "=${quote}${bin_dir}/\\1${quote} " unit "${unit}")

set(target "${prefix}/lib/systemd/system/statecached.service")
message(STATUS "Installing: $ENV{DESTDIR}${target}")
file(WRITE "$ENV{DESTDIR}${target}" "${unit}")
file(CHMOD "$ENV{DESTDIR}${target}" PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
list(APPEND CMAKE_INSTALL_MANIFEST_FILES "${target}")
