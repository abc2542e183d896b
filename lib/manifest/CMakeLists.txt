find_package(nlohmann_json 3.11 REQUIRED GLOBAL)

add_library(statecache_manifest STATIC
  capture_shape.cpp
  enum_names.cpp
  geometry.cpp
  json.cpp
  json_field.cpp
  json_output.cpp
  manifest.cpp
  manifest_diff.cpp
  manifest_id.cpp
  manifest_input.cpp
  manifest_size.cpp
  precision.cpp
  prompt.cpp
  stored_size.cpp
  value_input.cpp
  values.cpp)
target_link_libraries(statecache_manifest PUBLIC statecache_util nlohmann_json::nlohmann_json)
