# What a wheel holds beside the Python sources: the native module, the programs in bin/, every library that
# they need in lib/, and the notices of all that is from others in licenses/.
install(TARGETS _native DESTINATION statecache)
install(TARGETS statecached statecache DESTINATION statecache/bin)

set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/lib)
set_target_properties(statecached statecache PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
foreach(target IN ITEMS _native statecached statecache)
  # Unlike a RUNPATH, an RPATH also finds what the libraries themselves need, so they stay unmodified.
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endforeach()

# libcurl brings a shared OpenSSL, which must not call into the copy that is linked in.
target_link_options(statecached PRIVATE LINKER:--exclude-libs,libssl.a:libcrypto.a)

# One header of each library that is compiled in.
set(headers "")
foreach(name IN ITEMS boost/version.hpp cereal/cereal.hpp CLI/CLI.hpp nlohmann/json.hpp openssl/evp.h)
  unset(header)
  find_file(header ${name} NO_CACHE REQUIRED)
  list(APPEND headers ${header})
endforeach()

install(CODE "
  set(module [[$<TARGET_FILE:_native>]])
  set(programs [[$<TARGET_FILE:statecached>;$<TARGET_FILE:statecache>]])
  set(headers [[${headers}]])
  set(nanobind_dir [[${nanobind_dir}]])
  include([[${CMAKE_CURRENT_LIST_DIR}/BundleLibraries.cmake]])")
