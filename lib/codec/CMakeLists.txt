add_library(statecache_codec STATIC
  avx2.cpp codec.cpp kernels.cpp neon.cpp packing.cpp reference.cpp rows.cpp segment_codec.cpp transform.cpp)
# A fused multiply-add or reordered arithmetic would change the stored bytes.
target_compile_options(statecache_codec PRIVATE -fno-fast-math -ffp-contract=off)
target_link_libraries(statecache_codec PUBLIC statecache_tensor)
